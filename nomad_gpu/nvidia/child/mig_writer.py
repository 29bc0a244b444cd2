"""The driver calls for each step of a MIG change."""

import ctypes

import pynvml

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
from nomad_gpu.nvidia.child.calls import Handle, optional

_COMPUTE_KINDS = 16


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
        case AddCompute(partition, slices):
            instance = _instance_at(gpu, partition.start)
            pynvml.nvmlGpuInstanceCreateComputeInstance(
                instance, _compute_profile(instance, slices)
            )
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


def _compute_profile(instance: Handle, slices: int) -> int:
    """The id of the compute profile of that size. Of two, the one with more SMs wastes none."""
    query = pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo
    infos = (optional(query, instance, kind, 0, 1) for kind in range(_COMPUTE_KINDS))
    fitting = [info for info in infos if info and info.sliceCount == slices]
    if not fitting:
        raise DriverError(f"this GPU instance has no compute profile of {slices} slices")
    return int(max(fitting, key=lambda info: info.multiprocessorCount).id)
