"""The time for the waits in Memory. It begins as the wall clock, and ignores its steps."""

import time
from dataclasses import replace

from nomad_gpu.core.records import Clock, Memory
from nomad_gpu.nvidia import driver_files


def with_clock(memory: Memory) -> Memory:
    """Gives it a clock, unless it has one from this boot."""
    boot = driver_files.epoch().boot
    if memory.clock and memory.clock.boot == boot:
        return memory
    return replace(memory, clock=Clock(boot, time.time() - time.monotonic()))


def now(memory: Memory) -> float:
    return time.monotonic() + memory.clock.offset if memory.clock else time.time()


def on_the_wall(memory: Memory, at: float) -> float:
    """A time from Memory as today's wall clock would give it."""
    step = time.time() - now(memory)
    return at + round(step)
