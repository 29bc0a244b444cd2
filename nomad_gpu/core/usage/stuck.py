"""Tells a utilization figure that has stuck from one that shows work.

After a process dies in the middle of a kernel, the driver can go on reporting the same figure for
days. Calling a working holder idle is the worse mistake, so a figure counts as 0 only when it stays
the same, no process is listed, no memory is in use, and GPM sees no engine at work.
"""

from typing import NamedTuple

from nomad_gpu.model import Readings

_STUCK_AFTER = 10.0  # seconds, in which the slowest of the figures is read twice
_FIGURES = ("gpu_percent", "encoder_percent", "decoder_percent", "memory_percent")


class Evidence(NamedTuple):
    """What else is known of a device that says it is busy. None means that it cannot be read."""

    has_memory_in_use: bool | None = None  # this also shows a process that a pid namespace hides
    has_process: bool | None = None
    # GPM, which misses no process between two samples, saw an engine work, or one cannot be read.
    engines_may_have_run: bool = False


class StuckCheck:
    """The check of one device's samples, which must be given to it in order."""

    def __init__(self) -> None:
        self._seen: object = None  # the latest sample's figures and evidence
        self._since = 0.0  # when those last changed
        self._is_believed = False  # the first sample has nothing to be compared with

    def checked(self, readings: Readings, evidence: Evidence, now: float) -> Readings:
        """The readings, with a stuck figure as 0, or as unknown while that is not certain."""
        if readings.busy_percent is None:
            return readings
        seen = readings.gpu_percent, readings.encoder_percent, readings.decoder_percent, evidence
        signs = evidence.has_memory_in_use, evidence.has_process
        is_suspect = bool(readings.busy_percent) and False in signs and True not in signs
        was_doubted = self._seen is not None and not self._is_believed
        if seen != self._seen or not is_suspect:
            self._is_believed = self._seen is not None or not is_suspect
            self._seen, self._since = seen, now
        has_stayed = now >= self._since + _STUCK_AFTER
        if has_stayed:
            self._is_believed = False
        if self._is_believed:
            if was_doubted and readings.working is False:  # it took a process to move the figure
                return readings._replace(working=True)
            return readings
        is_certain = has_stayed and None not in signs and not evidence.engines_may_have_run
        figures = {name: 0 if is_certain else None for name in _FIGURES if getattr(readings, name)}
        return readings._replace(
            stuck_percent=readings.busy_percent,
            working=False if is_certain else None,
            **figures,
        )
