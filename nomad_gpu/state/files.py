"""Reading, writing and locking one file. Every failure is a StateError that names the fix."""

import errno
import fcntl
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from nomad_gpu.errors import BusyError, StateError

T = TypeVar("T")

FORMAT = 1
_PROBE = bytes(16384)  # about what a change writes
_FIXES = {
    errno.ENOSPC: "free some space",
    errno.EDQUOT: "free some space",
    errno.EROFS: "make it writable, or set another state_dir",
    errno.EACCES: "run as root",
    errno.EPERM: "run as root",
}


class DamagedError(StateError):
    """The file is there, but has nothing that can be used."""


class _StoredFile(msgspec.Struct):
    """What every stored file is: the version of its format, around its contents."""

    format: int
    contents: msgspec.Raw = msgspec.Raw(b"null")


@contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turns an OSError into a StateError that names the file and the fix."""
    try:
        yield
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, "check state_dir")
        raise StateError(f"cannot {action} {path}: {error.strerror}", fix=fix) from None


def stamp(path: Path) -> object:
    """A value that changes whenever the file does."""
    with suppress(OSError):
        stat = path.stat()
        return stat.st_ino, stat.st_mtime_ns, stat.st_size
    return None


def read(path: Path, kind: type[T]) -> T | None:
    """A stored file's contents, or None if there is no such file."""
    with explained("read", path):
        try:
            data = path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None
    try:
        envelope = msgspec.json.decode(data, type=_StoredFile)
        if envelope.format > FORMAT:
            raise StateError(
                f"{path} has format {envelope.format}, from a newer nomad-gpu",
                fix="install that again",
            )
        return msgspec.json.decode(envelope.contents, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise DamagedError(f"{path} is damaged ({error})") from None


def write(path: Path, contents: object) -> None:
    data = msgspec.json.format(msgspec.json.encode({"format": FORMAT, "contents": contents}))
    draft = path.with_name(f".{path.name}.{threading.get_native_id()}")
    with explained("write", path):
        make_folder(path.parent)
        try:
            with draft.open("wb") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(data + b"\n")
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            with suppress(OSError):
                draft.unlink()
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)  # or a power cut could undo the rename
        finally:
            os.close(folder)


def nearest_existing(folder: Path) -> Path:
    """The folder, or else the one in which it would be made."""
    return next(each for each in (folder, *folder.parents) if os.path.lexists(each))


def require_writable(folder: Path) -> None:
    """Raises unless a file could be stored in the folder now. It leaves nothing there."""
    existing = nearest_existing(folder)
    with explained("write to", existing), tempfile.TemporaryFile(dir=existing) as probe:
        probe.write(_PROBE)
        probe.flush()


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o755)


@contextmanager
def locked(path: Path, if_taken: BusyError | None = None) -> Iterator[None]:
    """Waits for the lock, unless there is an error to refuse with. A killed owner frees it."""
    with explained("lock", path):
        make_folder(path.parent)
        descriptor = os.open(path, os.O_CREAT | os.O_RDWR, 0o600)
    try:
        if if_taken is None:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        else:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise if_taken from None
        yield
    finally:
        os.close(descriptor)
