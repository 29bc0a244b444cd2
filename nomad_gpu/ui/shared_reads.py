"""Reads that any number of viewers share, so that more viewers put no more load on Nomad.

A request never waits for Nomad. It gets the latest result, and starts the next read if that is due.
So nothing is read while nobody looks.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from nomad_gpu.errors import NomadError, NomadGpuError

T = TypeVar("T", covariant=True)

_FORGOTTEN_AFTER = 60.0  # a result that nobody has asked for
_PATIENCE = 5.0  # with a read, beyond twice as long as the last one took


@dataclass(frozen=True)
class Latest(Generic[T]):
    """What is known of one thing. It keeps its value through an error that may pass."""

    value: T | None = None
    error: NomadGpuError | None = None
    read_at: float = 0.0  # of the value, by the wall clock
    is_overdue: bool = False  # Nomad is taking very long over the next


class Pace:
    """Runs one read at a time, and first the one whose last turn was longest ago.

    It then pauses for the `least` seconds, or for `rest` times as long as the read took.
    """

    def __init__(
        self, least: float, rest: float = 0.0, monotonic: Callable[[], float] = time.monotonic
    ) -> None:
        self.monotonic = monotonic
        self._least, self._rest = least, rest
        self._lock = threading.Lock()
        self._waiting: set[SharedRead[Any]] = set()
        self._due = -math.inf

    def ask(self, read: "SharedRead[Any]") -> None:
        with self._lock:
            self._waiting.add(read)
            if self.monotonic() < self._due:
                return
            first = min(self._waiting, key=lambda each: each.began_at)
            self._waiting.remove(first)
            self._due = math.inf
        threading.Thread(target=self._run, args=[first], daemon=True).start()

    def _run(self, read: "SharedRead[Any]") -> None:
        took = 0.0
        try:
            took = read.run()
        finally:
            self._due = self.monotonic() + max(self._least, took * self._rest)


class SharedRead(Generic[T]):
    """One thing that is read again and again at a pace, and at most `every` so many seconds."""

    def __init__(self, read: Callable[[], T], pace: Pace, every: float = 0.0) -> None:
        self.began_at = -math.inf  # of its latest turn
        self._read, self._pace, self._every = read, pace, every
        self._latest: Latest[T] = Latest()
        self._asked_at, self._overdue_at, self._took = -math.inf, math.inf, 0.0

    def latest(self) -> Latest[T]:
        now = self._pace.monotonic()
        if now > self._asked_at + _FORGOTTEN_AFTER:
            self._latest, self.began_at = Latest(), -math.inf
        self._asked_at = now
        if now >= self.began_at + self._every:
            self._pace.ask(self)
        return replace(self._latest, is_overdue=now > self._overdue_at)

    def run(self) -> float:
        """Takes its turn. Returns how long the read took, or 0 if it failed."""
        self.began_at = began = self._pace.monotonic()
        self._overdue_at = began + 2 * self._took + _PATIENCE
        try:
            self._latest = Latest(self._read(), read_at=time.time())
        except NomadGpuError as error:
            may_pass = isinstance(error, NomadError) and error.is_transient
            self._latest = replace(self._latest, error=error) if may_pass else Latest(error=error)
        else:
            self._took = self._pace.monotonic() - began
            return self._took
        finally:
            self._overdue_at = math.inf
        return 0.0
