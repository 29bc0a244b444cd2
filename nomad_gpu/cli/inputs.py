"""Reading the files that commands are given."""

from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from nomad_gpu.errors import ConfigError


def read_bytes(source: Path | BinaryIO, largest: int) -> bytes:
    try:
        with source.open("rb") if isinstance(source, Path) else nullcontext(source) as stream:
            data = stream.read(largest + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {_name(source)}: {error.strerror}") from None
    if len(data) > largest:
        raise ConfigError(f"{_name(source)} is over {largest // 1024} KiB; is it the right file?")
    return data


def read_text(source: Path | BinaryIO, largest: int) -> str:
    try:
        return read_bytes(source, largest).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{_name(source)} is not UTF-8 text; save it as UTF-8") from None


def _name(source: Path | BinaryIO) -> str:
    return str(source) if isinstance(source, Path) else "standard input"
