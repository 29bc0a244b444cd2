"""The monitor's readings: a sample as often as Nomad asks, and a window of them every round."""

import time
from collections.abc import Collection, Mapping

from nomad_gpu.core.usage.activity import Window
from nomad_gpu.model import Readings
from nomad_gpu.nvidia.watcher import Watcher


class Sampling:
    """Takes the samples, and keeps those of the window that is open."""

    def __init__(self, watcher: Watcher) -> None:
        self.interval: float | None = None  # none are due until Nomad asks for them
        self._watcher = watcher
        self._due = 0.0
        self._samples: list[Mapping[str, Readings]] = []
        self._began = time.monotonic()

    def take_if_due(self, now: float, lead: float) -> Mapping[str, Readings] | None:
        """A new sample if one is due within `lead` seconds, or else None."""
        if not self.interval or now < self._due - lead:
            return None
        self._due = max(self._due, now - lead) + self.interval
        self._samples.append(self._watcher.sample())
        return self._samples[-1]

    def close_window(self, held: Collection[str]) -> Window | None:
        """What was seen since the last call. It is not worked out while no device is held."""
        samples, self._samples = self._samples, []
        began, self._began = self._began, time.monotonic()
        if not held:
            return None
        samples = samples or [self._watcher.sample()]  # Nomad may ask for one a minute
        return Window(began, self._began, samples, self._watcher.process_work(held))
