"""Tells a utilization figure that has stuck from one that shows work.

After a process dies in the middle of a kernel, the driver can go on reporting the same figure for
days. Calling a working holder idle is the worse mistake, so each figure gets one of three answers:

- It is believed if something is on the device, or if it or the evidence has lately changed.
- It counts as 0 once it has stayed the same on a device that is certainly empty.
- Otherwise it is unknown, so the holder is neither charged nor idle.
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

    @property
    def looks_empty(self) -> bool:
        """Whether the memory or the process list shows nothing, and neither shows anything."""
        if self.has_memory_in_use or self.has_process:
            return False
        return self.has_memory_in_use is False or self.has_process is False

    @property
    def is_certainly_empty(self) -> bool:
        both_show_nothing = self.has_memory_in_use is False and self.has_process is False
        return both_show_nothing and not self.engines_may_have_run


class StuckCheck:
    """The check of one device's samples, which must be given to it in order."""

    def __init__(self) -> None:
        self._latest: object = None  # the latest sample's figures and evidence
        self._same_since = 0.0  # the time of the first sample that had those
        self._has_ever_changed = False
        self._is_doubted = False  # whether the latest figure was not believed

    def checked(self, readings: Readings, evidence: Evidence, now: float) -> Readings:
        """The readings, with a stuck figure as 0, or as unknown while that is not certain."""
        if readings.busy_percent is None:
            return readings
        sample = readings.gpu_percent, readings.encoder_percent, readings.decoder_percent, evidence
        if sample != self._latest:
            self._has_ever_changed = self._latest is not None
            self._latest, self._same_since = sample, now
        has_stayed = now >= self._same_since + _STUCK_AFTER
        has_lately_changed = self._has_ever_changed and not has_stayed

        if readings.busy_percent and evidence.looks_empty and not has_lately_changed:
            self._is_doubted = True
            if has_stayed and evidence.is_certainly_empty:
                return _overruled(readings, percent=0, working=False)
            return _overruled(readings, percent=None, working=None)

        was_doubted, self._is_doubted = self._is_doubted, False
        if was_doubted and readings.working is False:  # it took a process to move the figure
            return readings._replace(working=True)
        return readings


def _overruled(readings: Readings, percent: int | None, working: bool | None) -> Readings:
    """The readings with `percent` in place of each figure that is up."""
    figures = {name: percent for name in _FIGURES if getattr(readings, name)}
    return readings._replace(stuck_percent=readings.busy_percent, working=working, **figures)
