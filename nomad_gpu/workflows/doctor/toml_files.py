"""Reads the TOML files in which the NVIDIA Container Toolkit and Podman have their settings."""

from pathlib import Path
from typing import TypeVar

import msgspec

from nomad_gpu.errors import ConfigError
from nomad_gpu.user_files import as_text, read_regular

T = TypeVar("T")

_LARGEST = 1 << 20


def read_toml(path: Path, kind: type[T]) -> T:
    """The file's settings. A missing file has the defaults, as it has for both programs."""
    try:
        return msgspec.toml.decode(as_text(read_regular(path, _LARGEST), path), type=kind)
    except FileNotFoundError:
        return kind()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}", fix="run as root") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid ({error})", fix="correct that") from None
