"""The stops that were begun and are not yet settled: one file for each allocation.

A stop is written here before Nomad is asked, so that a lost answer or a crash cannot hide it.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from nomad_gpu.errors import StateError
from nomad_gpu.state import files

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenStop:
    """The record of a stop that is not settled. This is a file format, like core/records.py."""

    allocation: str  # its id
    namespace: str
    subject: str  # with the next two, its entry in the history
    reason: str
    evidence: dict[str, str]
    sent_at: float  # by the wall clock
    is_system: bool = False  # then it stays open until it has ended, and Nomad has been prompted
    confirmed: bool = False  # Nomad has taken it, and it is in the history


class StopJournal:
    """The open stops in one state_dir. `fallback` takes them while that cannot be written."""

    def __init__(self, folder: Path, fallback: Path) -> None:
        self._folders = (folder / "stops", fallback / "stops")
        self._lock = folder / "stops.lock"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The lock that is held from the last check of the intent until Nomad has answered.

        So whoever changes the intent and then takes this knows that no stop is about to be sent.
        """
        with ExitStack() as stack:
            with suppress(StateError):  # then nobody can change the intent either
                stack.enter_context(files.locked(self._lock))
            yield

    def all(self) -> list[OpenStop]:
        found = {}
        for folder in self._folders:
            for path in sorted(folder.glob("*.json")):
                with suppress(StateError):  # a damaged record must not hide the others
                    if stop := files.read(path, OpenStop):
                        found[stop.allocation] = stop
        return list(found.values())

    def unconfirmed(self) -> list[OpenStop]:
        return [stop for stop in self.all() if not stop.confirmed]

    def put(self, stop: OpenStop) -> None:
        """Stores the record. A full disk never keeps work on a faulty GPU, so this cannot fail."""
        usual, fallback = self._paths(stop)
        try:
            files.write(usual, stop)
            _remove(fallback)
        except StateError as error:
            log.warning("%s", error)
            with suppress(StateError):
                files.write(fallback, stop)

    def remove(self, stop: OpenStop) -> None:
        for path in self._paths(stop):
            _remove(path)

    def _paths(self, stop: OpenStop) -> list[Path]:
        return [folder / f"{quote(stop.allocation, safe='')}.json" for folder in self._folders]


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
