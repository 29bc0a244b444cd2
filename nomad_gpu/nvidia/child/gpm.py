"""Reads what the engines of a GPU or its instances did, from GPU Performance Monitoring (GPM).

Hopper and later have it. A figure is the mean between two samples, so nothing falls between two
readings, and the first sample gives none. A driver can claim support and then fail every sample.

An instance's first two samples in a session take hundreds of kernel calls each, and later ones take
ten. Those two are therefore taken one at a time, by `prepare`.
"""

from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import pynvml

from nomad_gpu.model import Gpu
from nomad_gpu.nvidia.child.calls import ABSENT, Handle, optional

# The ids of metrics. Each video engine has its own.
_ANY_WORK, _SMS, _TENSOR_CORES, _BANDWIDTH = 1, 2, 5, 10
_DECODERS = (*range(30, 38), *range(40, 48), 50, 51)  # video, JPEG and optical flow
_ENCODERS = tuple(range(166, 170))
_FIRST_WITH_ENCODERS = 11.0  # of the GPUs with MIG. The drivers for earlier ones may lack the ids
_NO_SUCH_ENGINE = (*ABSENT, pynvml.NVML_ERROR_INVALID_ARGUMENT, pynvml.NVML_ERROR_NOT_FOUND)
_NOISE_PERCENT = 0.01


class Activity(NamedTuple):
    """Percentages of a GPU or a GPU instance. For video, it is that of the busiest engine."""

    gpu: int | None = None
    sm: int | None = None
    tensor: int | None = None
    bandwidth: int | None = None
    encoder: int | None = None
    decoder: int | None = None
    working: bool | None = None  # None unless it was, or every engine is known to have rested
    engines_may_have_run: bool = False  # by every metric but `gpu`, which can stick


class Gpm:
    """The meters of one GPU: one for each GPU instance, or one (under None) for the whole card."""

    def __init__(self, gpu: Gpu, handle: Handle) -> None:
        self._gpu, self._handle = gpu, handle
        self._ids = [_ANY_WORK, _SMS, _TENSOR_CORES, _BANDWIDTH]
        if gpu.mig_enabled:  # a whole card has queries of its own for video
            self._ids += _DECODERS
            if (gpu.compute_capability or 0) >= _FIRST_WITH_ENCODERS:
                self._ids += _ENCODERS

    def prepare(self) -> bool:
        """Takes one of the slow first samples. Returns whether more of them are left."""
        waiting = [meter for meter in self._meters.values() if not meter.is_prepared]
        if waiting:
            waiting[0].prepare()
        return not all(meter.is_prepared for meter in waiting)

    def read(self) -> dict[int | None, Activity]:
        """What each prepared one did since the last call, which must be over 100 ms ago."""
        return {key: meter.read() for key, meter in self._meters.items() if meter.is_prepared}

    @property
    def is_supported(self) -> bool:
        return bool(self._meters)

    @cached_property
    def _meters(self) -> dict[int | None, "_Meter"]:
        if not self._gpu.may_have_gpm:
            return {}
        support = optional(pynvml.nvmlGpmQueryDeviceSupport, self._handle)
        if not (support and support.isSupportedDevice):
            return {}
        instances: set[int | None] = {None}
        if self._gpu.mig_enabled:
            instances = {mig.gpu_instance_id for mig in self._gpu.mig_devices} - {None}
        request = _MetricsRequest(self._ids)
        with suppress(pynvml.NVMLError):  # no room for the samples
            return {each: _Meter(self._handle, each, request) for each in instances}
        return {}


class _MetricsRequest:
    """The structure that asks for the metrics. It is large, so a GPU's meters share one."""

    def __init__(self, ids: list[int]) -> None:
        self.structure = pynvml.c_nvmlGpmMetricsGet_t()
        self.structure.version = pynvml.NVML_GPM_METRICS_GET_VERSION
        self.structure.numMetrics = len(ids)
        self.metrics: dict[int, Any] = dict(zip(ids, self.structure.metrics, strict=False))
        for metric_id, metric in self.metrics.items():
            metric.metricId = metric_id


class _Meter:
    """The two samples of one GPU or GPU instance. They are freed when the process ends."""

    def __init__(self, handle: Handle, instance: int | None, request: _MetricsRequest) -> None:
        self._handle, self._instance, self._request = handle, instance, request
        self._older, self._newer = pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()
        self._slow_samples = 0 if instance is None else 2  # that are still to be taken
        self._has_sample = False
        self._ids = list(request.metrics)  # less those that it turns out to lack
        self._answered = {_ANY_WORK}  # those that it is known to have
        self._latest: tuple[object, Activity] = None, Activity()  # with the answers that gave it

    @property
    def is_prepared(self) -> bool:
        return not self._slow_samples

    def prepare(self) -> None:
        self._slow_samples -= 1
        self._take_sample()

    def read(self) -> Activity:
        had_sample = self._has_sample
        self._has_sample = self._take_sample()
        if not (had_sample and self._has_sample):
            return Activity()
        structure = self._request.structure
        structure.sample1, structure.sample2 = self._older, self._newer
        if optional(pynvml.nvmlGpmMetricsGet, structure) is None:
            return Activity()
        return self._activity()

    def _take_sample(self) -> bool:
        self._older, self._newer = self._newer, self._older
        if self._instance is None:
            taken = optional(pynvml.nvmlGpmSampleGet, self._handle, self._newer)
        else:
            taken = optional(pynvml.nvmlGpmMigSampleGet, self._handle, self._instance, self._newer)
        return taken is not None

    def _activity(self) -> Activity:
        answers = self._answers()
        if answers != self._latest[0]:  # an idle device's stay the same
            self._latest = answers, _activity_of(*answers)
        return self._latest[1]

    def _answers(self) -> tuple[dict[int, float], bool]:
        """The metrics that were answered, and whether one failed that the GPU may have."""
        values, has_failure = {}, False
        for metric_id in list(self._ids):
            metric = self._request.metrics[metric_id]
            if metric.nvmlReturn in _NO_SUCH_ENGINE and metric_id not in self._answered:
                self._ids.remove(metric_id)
            elif metric.nvmlReturn != pynvml.NVML_SUCCESS:
                has_failure = True
            elif 0 <= metric.value < float("inf"):  # so not NaN, as for an engine that is not there
                values[metric_id] = metric.value
        self._answered.update(values)
        return values, has_failure


def _activity_of(values: dict[int, float], has_failure: bool) -> Activity:
    busy = {key for key, value in values.items() if value >= _NOISE_PERCENT} - {_BANDWIDTH}
    working = None
    if busy:
        working = True
    elif _ANY_WORK in values and not has_failure:
        working = False
    percent = {key: min(round(value), 100) for key, value in values.items()}
    return Activity(
        percent.get(_ANY_WORK),
        percent.get(_SMS),
        percent.get(_TENSOR_CORES),
        percent.get(_BANDWIDTH),
        max((value for key, value in percent.items() if key in _ENCODERS), default=None),
        max((value for key, value in percent.items() if key in _DECODERS), default=None),
        working,
        has_failure or bool(busy - {_ANY_WORK}),
    )
