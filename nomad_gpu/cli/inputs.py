"""The files that commands are given, read with a message for each way that can fail."""

from nomad_gpu.errors import ConfigError
from nomad_gpu.reading import Source, as_text, name_of, read_limited


def read_bytes(source: Source, largest: int) -> bytes:
    try:
        return read_limited(source, largest)
    except OSError as error:
        raise ConfigError(f"cannot read {name_of(source)}: {error.strerror}") from None


def read_text(source: Source, largest: int) -> str:
    return as_text(read_bytes(source, largest), source)
