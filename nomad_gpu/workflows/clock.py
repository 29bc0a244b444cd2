"""The time for the waits in Observed. It begins as the wall clock, and ignores its steps."""

import time
from dataclasses import replace

from nomad_gpu.core.records import Clock, Observed
from nomad_gpu.nvidia import driver_files


def with_clock(observed: Observed) -> Observed:
    """The record with a clock of this boot, which is made if it has none."""
    boot = driver_files.epoch().boot
    if observed.clock and observed.clock.boot == boot:
        return observed
    return replace(observed, clock=Clock(boot, time.time() - time.monotonic()))


def now(observed: Observed) -> float:
    return observed.time_at(time.monotonic()) if observed.clock else time.time()


def on_the_wall(observed: Observed, at: float) -> float:
    """A time from Observed as today's wall clock would give it."""
    step = time.time() - now(observed)
    return at + round(step)
