"""Reads that any number of viewers share, so that more viewers put no more load on Nomad.

A request never waits for Nomad. It gets the latest result, and starts the next read if that is due.
So nothing is read while nobody looks.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from nomad_gpu.errors import NomadError, NomadGpuError

T = TypeVar("T", covariant=True)

_FORGOTTEN_AFTER = 60.0  # a result that nobody has asked for
_MOST_EARLY = 3  # reads in a row


@dataclass(frozen=True)
class Latest(Generic[T]):
    """What is known of one thing. It keeps its value through an error that may pass."""

    value: T | None = None
    error: NomadGpuError | None = None
    read_at: float = 0.0  # of the value, by the wall clock

    @property
    def age(self) -> float:
        return time.time() - self.read_at

    @property
    def edition(self) -> tuple[float, str]:
        """What changes whenever its value or its error does."""
        return self.read_at, str(self.error)


class Pace:
    """Runs one read at a time, and first the one whose last turn was longest ago.

    Each read earns a pause of the `least` seconds, or of `rest` times as long as it took. One that
    has nothing to show yet may go early, and its pause then comes on top.
    """

    def __init__(
        self, least: float, rest: float = 0.0, monotonic: Callable[[], float] = time.monotonic
    ) -> None:
        self.monotonic = monotonic
        self._least, self._rest = least, rest
        self._lock = threading.Lock()
        self._waiting: set[SharedRead[Any]] = set()
        self._is_reading, self._due, self._early = False, -math.inf, 0

    def ask(self, read: "SharedRead[Any]") -> None:
        with self._lock:
            self._waiting.add(read)
            first = min(self._waiting, key=lambda each: each.began_at)
            is_early = self.monotonic() < self._due
            may_be_early = first.began_at == -math.inf and self._early < _MOST_EARLY
            if self._is_reading or (is_early and not may_be_early):
                return
            self._waiting.remove(first)
            self._is_reading, self._early = True, self._early + 1 if is_early else 0
            first.began_at = self.monotonic()
        threading.Thread(target=self._run, args=[first], daemon=True).start()

    def _run(self, read: "SharedRead[Any]") -> None:
        began = self.monotonic()
        took = self.monotonic() - began if read.run() else 0.0  # a timeout put no load on Nomad
        with self._lock:
            self._due = max(self._due, self.monotonic()) + max(self._least, took * self._rest)
            self._is_reading = False


class SharedRead(Generic[T]):
    """One thing that is read again and again at a pace, and at most `every` so many seconds."""

    def __init__(self, read: Callable[[], T], pace: Pace, every: float = 0.0) -> None:
        self.began_at = -math.inf  # of its latest turn
        self._read, self._pace, self._every = read, pace, every
        self._latest: Latest[T] = Latest()
        self._asked_at = -math.inf

    def latest(self, may_read: bool = True) -> Latest[T]:
        now = self._pace.monotonic()
        if now > self._asked_at + _FORGOTTEN_AFTER:
            self._latest, self.began_at = Latest(), -math.inf
        self._asked_at = now
        if may_read and now >= self.began_at + self._every:
            self._pace.ask(self)
        return self._latest

    def run(self) -> bool:
        """Takes its turn. Returns whether the read worked."""
        try:
            self._latest = Latest(self._read(), read_at=time.time())
        except NomadGpuError as error:
            may_pass = isinstance(error, NomadError) and error.is_transient
            self._latest = replace(self._latest, error=error) if may_pass else Latest(error=error)
        except Exception:
            logging.exception("unexpected error")
            bug = NomadGpuError("nomad-gpu has a bug", fix="see what `nomad-gpu ui` has printed")
            self._latest = Latest(error=bug)
        return self._latest.error is None
