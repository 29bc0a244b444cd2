"""Reads which processes have done work on a whole GPU. The driver cannot say with MIG on."""

import time
from collections import defaultdict

import pynvml

from nomad_gpu.model import ProcessWork
from nomad_gpu.nvidia.child.calls import Handle, device_get

_FIRST_LOOK_SECONDS = 5.0
# The driver's "not found", and the binding's error when the call succeeds with nothing to report.
_NO_SAMPLES = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_SUCCESS)


class ProcessMeter:
    """The reader of one GPU's buffer of samples, which goes on from where it stopped."""

    def __init__(self, handle: Handle) -> None:
        self.refusal: int | None = None  # the code with which the driver last failed to say
        self._handle = handle
        self._read_at: float | None = None  # by the monotonic clock

    def read(self) -> list[ProcessWork] | None:
        """The processes that worked since the last call. None if the driver does not say.

        An empty list proves nothing alone: the library gives one too when it gets no samples.
        """
        now = time.monotonic()
        seconds = _FIRST_LOOK_SECONDS
        if self._read_at is not None:
            seconds = min(now - self._read_at, 2 * _FIRST_LOOK_SECONDS)
        self._read_at = now
        try:
            since_us = int((time.time() - seconds) * 10**6)
            samples = device_get("ProcessUtilization", self._handle, since_us)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
                raise
            if error.value in _NO_SAMPLES:
                return []
            self.refusal = error.value
            return None
        percents = defaultdict(list)
        for sample in samples:
            percents[sample.pid].append(max(sample.smUtil, sample.encUtil, sample.decUtil))
        # Some drivers pad the list with empty entries, or fill it with impossible figures.
        percents.pop(0, None)
        if any(max(each) > 100 for each in percents.values()):
            return None
        return [ProcessWork(pid, round(sum(each) / len(each))) for pid, each in percents.items()]
