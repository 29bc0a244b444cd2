"""The locks that say which long operations are alive: one file for each run.

The lock belongs to an open file, and not to a process. So it ends with a run that was killed, and
also with one that failed in a thread of the plugin. Anyone can test it without taking it.
"""

import fcntl
import os
import secrets
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nomad_gpu.state import files

_FLOCK = struct.Struct("hhqqi4x")  # C's struct flock: type, whence, start, length and pid


def _whole_file(lock_type: int) -> bytes:
    return _FLOCK.pack(lock_type, os.SEEK_SET, 0, 0, 0)


class RunLocks:
    """The folder that has a lock file for each live run."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def new_run(self) -> Iterator[str]:
        """The id of a run that is alive until this ends."""
        run_id = secrets.token_hex(8)
        path = self._path(run_id)
        with files.explained("lock", path):
            files.make_folder(self._folder.parent)
        # One at a time, or a file could be taken for a leftover before it is locked.
        with files.locked(self._folder / "lock"), files.explained("lock", path):
            self._remove_leftovers()
            descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _whole_file(fcntl.F_WRLCK))
            os.fchmod(descriptor, 0o644)  # only now, so that no other user can lock it first
        try:
            yield run_id
        finally:
            with suppress(OSError):
                path.unlink()
            os.close(descriptor)

    def is_alive(self, run_id: str) -> bool:
        path = self._path(run_id)
        with files.explained("read", path), suppress(FileNotFoundError), path.open("rb") as file:
            in_the_way = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _whole_file(fcntl.F_RDLCK))
            return bool(_FLOCK.unpack(in_the_way)[0] == fcntl.F_WRLCK)
        return False

    def _path(self, run_id: str) -> Path:
        return self._folder / f"{run_id}.lock"

    def _remove_leftovers(self) -> None:
        """Removes the files of runs that were killed before they could do so."""
        for path in self._folder.glob("*.lock"):
            if not self.is_alive(path.stem):
                path.unlink(missing_ok=True)
