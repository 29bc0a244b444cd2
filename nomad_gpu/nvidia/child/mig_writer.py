"""The driver calls for each step of a MIG change."""

import ctypes

import pynvml

from nomad_gpu.core.mig.compute_slots import slots_taken_by
from nomad_gpu.core.mig.profiles import slices_of
from nomad_gpu.core.mig.steps import (
    AddCompute,
    AddInstance,
    RemoveCompute,
    RemoveInstance,
    SetMode,
    Step,
)
from nomad_gpu.errors import DriverError, ModePendingError
from nomad_gpu.nvidia.child import mig_tables
from nomad_gpu.nvidia.child.calls import ABSENT, Handle, optional

_COMPUTE_KINDS = 16
_PLACE_REFUSED = (
    *ABSENT,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES,
)


def perform(gpu: Handle, step: Step) -> None:
    match step:
        case SetMode(enabled):
            # The call succeeds even when the switch does not, and says so only in its result.
            if code := pynvml.nvmlDeviceSetMigMode(gpu, int(enabled)):
                raise ModePendingError(str(pynvml.NVMLError(code)), code)
        case AddInstance(partition):
            place = pynvml.c_nvmlGpuInstancePlacement_t(partition.start, partition.size)
            create = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement
            create(gpu, partition.profile_id, ctypes.byref(place))
        case AddCompute():
            _add_compute(_instance_at(gpu, step.partition.start), step)
        case RemoveCompute(partition, compute_id):
            instance = _instance_at(gpu, partition.start)
            compute = pynvml.nvmlGpuInstanceGetComputeInstanceById(instance, compute_id)
            pynvml.nvmlComputeInstanceDestroy(compute)
        case RemoveInstance(partition):
            pynvml.nvmlGpuInstanceDestroy(_instance_at(gpu, partition.start))


def _instance_at(gpu: Handle, start: int) -> Handle:
    for instance in mig_tables.read_instances(gpu):
        if instance.start == start:
            return pynvml.nvmlDeviceGetGpuInstanceById(gpu, instance.id)
    raise DriverError(f"the GPU instance at slice {start} was removed by something else")


def _add_compute(instance: Handle, step: AddCompute) -> None:
    """Makes it in its planned place. A driver that will not do that chooses a place itself."""
    fills = step.slices == slices_of(step.partition.profile)
    profile_id = _compute_profile(instance, step.slices, fills)
    if step.start is not None:
        place = pynvml.c_nvmlComputeInstancePlacement_t(step.start, slots_taken_by(step.slices))
        create = pynvml.nvmlGpuInstanceCreateComputeInstanceWithPlacement
        try:
            create(instance, profile_id, ctypes.byref(place))
            return
        except pynvml.NVMLError as error:
            if error.value not in _PLACE_REFUSED:
                raise
    pynvml.nvmlGpuInstanceCreateComputeInstance(instance, profile_id)


def _compute_profile(instance: Handle, slices: int, fills: bool) -> int:
    """The id of the compute profile of that size.

    An H100 has two of one slice. The one with more SMs takes two slots, so it is only for a
    compute instance that `fills` its GPU instance.
    """
    query = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
    infos = (optional(query, instance, kind, 0, 1) for kind in range(_COMPUTE_KINDS))
    fitting = [info for info in infos if info and info.sliceCount == slices]
    if not fitting:
        raise DriverError(f"this GPU instance has no compute profile of {slices} slices")
    choose = max if fills else min
    return int(choose(fitting, key=lambda info: info.multiprocessorCount).id)
