"""The one reader of files that a user names, which may be huge, endless or not text."""

import os
import stat
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from nomad_gpu.errors import ConfigError

Source = Path | BinaryIO  # a file, or standard input


def name_of(source: Source) -> str:
    return str(source) if isinstance(source, Path) else "standard input"


def read_limited(source: Source, largest: int) -> bytes:
    """A file's contents, unless over `largest` bytes. An OSError is left to the caller."""
    with source.open("rb") if isinstance(source, Path) else nullcontext(source) as stream:
        data = stream.read(largest + 1)
    if len(data) > largest:
        cause = f"{name_of(source)} is over {largest // 1024} KiB"
        raise ConfigError(cause, fix="check that it is the right file")
    return data


def read_bytes(source: Source, largest: int) -> bytes:
    """The contents of a file that a command was given, with a message for any failure."""
    try:
        return read_limited(source, largest)
    except OSError as error:
        raise ConfigError(f"cannot read {name_of(source)}: {error.strerror}") from None


def read_text(source: Source, largest: int) -> str:
    return as_text(read_bytes(source, largest), source)


def read_regular(path: Path, largest: int) -> bytes:
    """The contents of a file that is read again and again, and so cannot be a pipe or a device."""
    if not stat.S_ISREG(path.stat().st_mode) and str(path) != os.devnull:
        raise ConfigError(f"{path} is not a regular file", fix="save its contents in one")
    return read_limited(path, largest)


def as_text(data: bytes, source: Source) -> str:
    """A file's contents as UTF-8 text, without any byte order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{name_of(source)} is not UTF-8 text", fix="save it as UTF-8") from None
