"""The timer of the readings that a GPU can do without: GPM, its counters, its processes' work.

One of these that hangs is no verdict on the GPU, which could cost its jobs their place. The scan
that follows judges the GPU by the usual queries, and if it is well, it goes without them a while.
"""

import time
from collections.abc import Callable, Sequence

from nomad_gpu.model import GPM_INTERVAL, Gpu, Scan

HUNG = "a query of its activity or counters hung, so those are left out for an hour"
_PERIOD = 4.5
_RESPITE = 3600.0
PREPARING_STEP = 0.5  # seconds, after which no more of GPM's slow samples are begun for a reading
_LEFT_TO_OTHERS = 5.0  # after a MIG change, since those samples keep an instance from being removed


class Schedule:
    """The timer of the extra readings, and the GPUs that go without them."""

    def __init__(self, first_wait: float) -> None:
        """Sets the timer up. `first_wait` replaces PREPARING_STEP for a session's first reading."""
        self._first_wait = first_wait
        self._unprepared: list[Gpu] = []  # those with instances that GPM cannot measure yet
        self._prepare_from = 0.0
        self._due = 0.0
        self._is_first = True  # GPM's first sample in a session gives no readings
        self._given_up_until: dict[str, float] = {}

    def begin_session(self, scan: Scan) -> None:
        self._due, self._is_first = 0.0, True
        self._unprepared = [gpu for gpu in scan.gpus if gpu.mig_devices and gpu.may_have_gpm]
        for failure in scan.failures:  # it was the GPU that hung, whatever it was asked
            self._given_up_until.pop(failure.uuid or "", None)

    def allowed(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        now = time.monotonic()
        return [gpu for gpu in gpus if now >= self._given_up_until.get(gpu.uuid, 0.0)]

    def prepare_gpm(self, take_sample: Callable[[Gpu], bool]) -> None:
        """Takes slow first samples for a while. `take_sample` returns whether its GPU has more."""
        until = time.monotonic() + (self._first_wait if self._is_first else PREPARING_STEP)
        self._unprepared = self.allowed(self._unprepared)
        while self._unprepared and self._prepare_from <= time.monotonic() < until:
            if not take_sample(self._unprepared[0]):
                del self._unprepared[0]

    def note_mig_change(self) -> None:
        self._prepare_from = time.monotonic() + _LEFT_TO_OTHERS

    def due(self, gpus: Sequence[Gpu]) -> list[Gpu]:
        """The GPUs whose next sample is to have the extras."""
        return self.allowed(gpus) if time.monotonic() >= self._due else []

    def were_read(self) -> None:
        self._due = time.monotonic() + (GPM_INTERVAL if self._is_first else _PERIOD)
        self._is_first = False

    def give_up(self, uuid: str) -> None:
        self._given_up_until[uuid] = time.monotonic() + _RESPITE
