"""Simulated NVML: how busy a GPU, its instances and its processes are.

An MPS client's work is credited to the MPS server, as NVIDIA documents it.
"""

import ctypes
import time
from collections.abc import Sequence
from typing import Any

from nomad_gpu.sim.hardware import SimulatedProcess
from nomad_gpu.sim.nvml.abi import Kind, Library, Pointer, Target, fill, pointee, put, symbol
from nomad_gpu.sim.nvml.codes import CallRefused, Code, require

_MPS_SERVER_PID = 1  # a process of no allocation
_GPM_REFRESH = 0.1
# The kernel calls behind an instance's sample. A session prepares each GPU once, and each of its
# samples once for each instance.
_CALLS_FOR_A_SAMPLE, _CALLS_TO_PREPARE_A_GPU, _CALLS_TO_PREPARE_A_SAMPLE = 10, 2034, 600
# The ids of GPM's metrics.
_ANY_WORK, _SMS, _TENSOR_CORES, _BANDWIDTH, _FIRST_DECODER, _FIRST_ENCODER = 1, 2, 5, 10, 30, 166


def _load(processes: Sequence[SimulatedProcess], engine: str) -> float:
    """The percentage of the time for which those processes keep an engine busy."""
    return float(min(sum(getattr(each, f"{engine}_percent") for each in processes), 100))


def _running_on_whole(target: Target) -> list[SimulatedProcess]:
    require(not target.card.mig, Code.NOT_SUPPORTED)
    return target.card.running()


@symbol("nvmlDeviceGetUtilizationRates", Kind.GPU, Kind.MIG)
def _utilization(target: Target, out: Pointer) -> None:
    busy = max(int(_load(_running_on_whole(target), "gpu")), target.card.stuck_percent)
    fill(out, gpu=busy, memory=busy * 4 // 9)


@symbol("nvmlDeviceGetEncoderUtilization", Kind.GPU, Kind.MIG)
def _encoder_utilization(target: Target, out: Pointer, period: Pointer) -> None:
    put(out, int(_load(_running_on_whole(target), "encoder")))
    put(period, 167_000)


@symbol("nvmlDeviceGetDecoderUtilization", Kind.GPU, Kind.MIG)
def _decoder_utilization(target: Target, out: Pointer, period: Pointer) -> None:
    put(out, int(_load(_running_on_whole(target), "decoder")))
    put(period, 167_000)


def _busy_processes(target: Target) -> list[SimulatedProcess]:
    running = _running_on_whole(target)
    busy = [p for p in running if p.gpu_percent or p.encoder_percent or p.decoder_percent]
    require(busy and not target.library.node.read().hides_processes, Code.NOT_FOUND)
    return busy


def _put_samples(busy: Sequence[SimulatedProcess], out: Any, room: int) -> None:
    require(out and len(busy) <= room, Code.INSUFFICIENT_SIZE)
    for at, process in enumerate(busy):
        entry = out[at]
        entry.pid = _MPS_SERVER_PID if process.mps_client else process.pid
        entry.timeStamp, entry.smUtil = int(time.time() * 10**6), int(process.gpu_percent)
        entry.encUtil, entry.decUtil = process.encoder_percent, process.decoder_percent


@symbol("nvmlDeviceGetProcessUtilization", Kind.GPU, Kind.MIG)
def _process_utilization(target: Target, out: Any, count: Pointer, since: int) -> None:
    busy, room = _busy_processes(target), pointee(count).value
    put(count, len(busy))
    _put_samples(busy, out, room)


@symbol("nvmlDeviceGetProcessesUtilizationInfo", Kind.GPU, Kind.MIG)
def _processes_utilization(target: Target, out: Pointer) -> None:
    busy, room = _busy_processes(target), pointee(out).processSamplesCount
    fill(out, processSamplesCount=len(busy))
    _put_samples(busy, pointee(out).procUtilArray, room)


def _has_gpm(target: Target) -> bool:
    return target.card.model.capability >= (9, 0) and bool(target.card.model.profiles)


@symbol("nvmlGpmQueryDeviceSupport", Kind.GPU, Kind.MIG)
def _gpm_support(target: Target, out: Pointer) -> None:
    fill(out, isSupportedDevice=_has_gpm(target))


def _address(sample: Any) -> int:
    return ctypes.c_void_p.from_buffer(sample).value or 0


@symbol("nvmlGpmSampleAlloc")
def _allocate_sample(library: Library, out: Pointer) -> None:
    address = len(library.gpm_samples) + 1
    library.gpm_samples[address] = None
    ctypes.c_void_p.from_buffer(pointee(out)).value = address


def _take_sample(target: Target, processes: Sequence[SimulatedProcess], sample: Any) -> None:
    require(_has_gpm(target), Code.NOT_SUPPORTED)
    require(_address(sample) in target.library.gpm_samples, Code.INVALID_ARGUMENT)
    busy = _load(processes, "gpu")
    metrics = {
        _ANY_WORK: max(busy, target.card.stuck_percent),
        _SMS: busy * 8 / 9,
        _TENSOR_CORES: busy * 5 / 9,
        _BANDWIDTH: busy * 3 / 9,
        _FIRST_DECODER: _load(processes, "decoder"),
    }
    if target.card.model.capability >= (12, 0):
        metrics[_FIRST_ENCODER] = _load(processes, "encoder")
    target.library.gpm_samples[_address(sample)] = time.monotonic(), metrics


@symbol("nvmlGpmSampleGet", Kind.GPU)
def _sample_of_card(target: Target, sample: Any) -> None:
    _take_sample(target, _running_on_whole(target), sample)


@symbol("nvmlGpmMigSampleGet", Kind.GPU)
def _sample_of_instance(target: Target, instance_id: int, sample: Any) -> None:
    has_work = any(gi.id == instance_id and gi.compute for gi in target.card.instances)
    require(has_work, Code.INVALID_ARGUMENT)
    prepared = target.library.gpm_prepared
    costs = {
        target.card.uuid: _CALLS_TO_PREPARE_A_GPU,
        (target.card.uuid, instance_id, _address(sample)): _CALLS_TO_PREPARE_A_SAMPLE,
    }
    first_calls = sum(calls for each, calls in costs.items() if each not in prepared)
    target.hold(instance_id, first_calls + _CALLS_FOR_A_SAMPLE)
    prepared.update(costs)
    on_it = [each for each in target.card.running() if each.gpu_instance == instance_id]
    _take_sample(target, on_it, sample)


@symbol("nvmlGpmMetricsGet")
def _gpm_metrics(library: Library, out: Pointer) -> None:
    request = pointee(out)
    older, newer = (
        library.gpm_samples.get(_address(s)) for s in (request.sample1, request.sample2)
    )
    if older is None or newer is None or newer[0] <= older[0] + _GPM_REFRESH:
        raise CallRefused(Code.INVALID_ARGUMENT)
    for metric in request.metrics[: request.numMetrics]:
        metric.nvmlReturn = 0 if metric.metricId in newer[1] else Code.NOT_SUPPORTED
        metric.value = newer[1].get(metric.metricId, 0xBAD)
