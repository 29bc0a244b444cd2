"""A bounded log of what was stopped or changed, and why."""

import heapq
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from nomad_gpu.errors import StateError
from nomad_gpu.state import files

log = logging.getLogger(__name__)

LARGEST_FILE = 512 * 1024  # each ring has two: the current one and the one before
# On-demand GPUs can write thousands of these in a day, so they have a ring of their own.
ROUTINE = (
    *("on-demand", "on-demand-dropped", "on-demand-failed", "keep-room", "turned-away", "retry"),
    *("eviction-declined", "mps-start", "mps-stop"),
)


@dataclass(frozen=True)
class Entry:
    """One line of the history."""

    time: float
    action: str
    subject: str
    reason: str
    evidence: dict[str, str] = field(default_factory=dict)
    format: int = files.FORMAT

    @property
    def is_routine(self) -> bool:
        """Whether it is of a kind that is too frequent to displace any other."""
        return self.action in ROUTINE


class History:
    """The log in one state_dir, which any process can add to."""

    def __init__(self, path: Path) -> None:
        self._path, self._routine = path, path.with_suffix(".routine.jsonl")
        self.origin: dict[str, str] = {}  # evidence of who asked, for each entry from here on
        self.written = 0  # how many entries this has been given

    def record(
        self, action: str, subject: str, reason: str, level: int = logging.INFO, /, **evidence: str
    ) -> None:
        """Adds an entry for what its caller did, and logs it."""
        self.add(Entry(time.time(), action, subject, reason, self.origin | evidence), level)

    def add(self, entry: Entry, level: int = logging.INFO) -> None:
        """Adds an entry as it is, and logs it.

        This never fails: the act has happened, whether or not it can be written down.
        """
        log.log(level, "%s %s: %s", entry.action, entry.subject, entry.reason)
        self.written += 1
        line, path = msgspec.json.encode(entry), self._routine if entry.is_routine else self._path
        try:
            with files.locked(self._path.with_suffix(".lock")), files.explained("write", path):
                if path.exists() and path.stat().st_size > LARGEST_FILE:
                    path.replace(path.with_suffix(".old.jsonl"))
                with path.open("ab") as file:
                    file.write(b"\n" + line)  # so that a line cut short spoils no other
        except StateError as error:
            log.warning("%s", error)

    def has_stop_of(self, allocation_id: str) -> bool:
        """Whether that allocation's stop is recorded. Like `record`, this never fails."""
        with suppress(StateError):
            stops = (entry for entry in self.entries() if entry.action == "stop")
            return any(entry.evidence.get("allocation") == allocation_id for entry in stops)
        return False

    def stamp(self) -> object:
        return files.stamp(self._path), files.stamp(self._routine)

    def entries(self) -> list[Entry]:
        """Every entry that is still kept, the oldest first."""
        return list(heapq.merge(_ring(self._path), _ring(self._routine), key=lambda e: e.time))


def _ring(current: Path) -> list[Entry]:
    """The entries in a file and in the one before it."""
    found = []
    for path in (current.with_suffix(".old.jsonl"), current):
        with files.explained("read", path), suppress(FileNotFoundError):
            for line in path.read_bytes().splitlines():
                with suppress(msgspec.DecodeError, UnicodeDecodeError):
                    found.append(msgspec.json.decode(line, type=Entry))
    return found
