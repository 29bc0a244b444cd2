"""The limits that a batch job puts on itself in its meta, and that its node holds it to."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from nomad_gpu.text import parse_duration, span

TIME_LIMIT, IDLE_LIMIT = "gpu_time_limit", "gpu_idle_limit"  # the keys
# The task in which the parts of a `run --nodes` job wait for each other. No limit counts that time.
MEETING_TASK = "nomad-gpu-meeting"


@dataclass(frozen=True)
class RunLimits:
    """The limits of an allocation that runs, in seconds. One that it does not have is 0."""

    time: float
    idle: float
    started_at: float  # by its node's wall clock


def limit_in(meta: Mapping[str, str], key: str) -> float:
    """The seconds that a job's meta has under that key, or 0 unless it has a duration there."""
    with suppress(ValueError):
        return parse_duration(meta.get(key, ""))
    return 0.0


def why_over(limits: RunLimits, ran_for: float, idle_for: Sequence[float | None]) -> str:
    """Which limit an allocation has reached, if any. `idle_for` has a time for each of its devices.

    A device's idle time may be unknown, and may have begun before the task did, in an image's pull.
    """
    if limits.time and ran_for >= limits.time:
        return f"it has run for its time limit of {span(limits.time)}"
    idle = min((seconds or 0.0 for seconds in idle_for), default=0.0)
    if limits.idle and min(idle, ran_for) >= limits.idle:
        return f"it has been idle for its limit of {span(limits.idle)}"
    return ""
