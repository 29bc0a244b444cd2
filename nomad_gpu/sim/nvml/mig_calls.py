"""Simulated NVML: reading MIG mode, devices, profiles and instances."""

from typing import Any

from nomad_gpu.sim.catalog import Profile
from nomad_gpu.sim.nvml.abi import Handle, Kind, Pointer, Target, fill, pointee, put, symbol
from nomad_gpu.sim.nvml.codes import Code, require

_PROFILE_KINDS = 0x12
COMPUTE_SLICES = {0: 1, 1: 2, 2: 3, 3: 4, 4: 7}  # by compute profile, whose kind and id are equal
_COMPUTE_KINDS = 9


@symbol("nvmlDeviceGetMigMode", Kind.GPU)
def _mode(target: Target, current: Pointer, pending: Pointer) -> None:
    require(target.card.model.profiles, Code.NOT_SUPPORTED)
    put(current, target.card.mig)
    put(pending, target.card.mig_pending)


@symbol("nvmlDeviceGetMigDeviceHandleByIndex", Kind.GPU)
def _device_in_slot(target: Target, slot: int, out: Pointer) -> None:
    require(target.card.mig, Code.NOT_SUPPORTED)
    require(slot < target.card.model.slots, Code.INVALID_ARGUMENT)
    slots = target.library.views[target.handle.gpu].slots()
    require(slot < len(slots), Code.NOT_FOUND)
    target.library.put_handle(out, Handle(Kind.MIG, target.handle.gpu, *slots[slot]))


@symbol("nvmlDeviceGetGpuInstanceId", Kind.MIG)
def _gpu_instance_id(target: Target, out: Pointer) -> None:
    put(out, target.handle.gpu_instance)


@symbol("nvmlDeviceGetComputeInstanceId", Kind.MIG)
def _compute_instance_id(target: Target, out: Pointer) -> None:
    put(out, target.handle.compute_instance)


@symbol("nvmlDeviceGetAttributes_v2", Kind.MIG)
def _attributes(target: Target, out: Pointer) -> None:
    profile, slices = target.profile, target.instance.compute[target.handle.compute_instance]
    fill(
        out,
        multiprocessorCount=profile.sms * slices // profile.slices,
        gpuInstanceSliceCount=profile.slices,
        computeInstanceSliceCount=slices,
        memorySizeMB=profile.memory_mib,
    )


@symbol("nvmlDeviceGetGpuInstanceProfileInfo", Kind.GPU)
@symbol("nvmlDeviceGetGpuInstanceProfileInfoV", Kind.GPU)
def _profile(target: Target, kind: int, out: Pointer) -> None:
    require(kind < _PROFILE_KINDS, Code.INVALID_ARGUMENT)
    require(target.card.mig or target.library.node.read().branch > 535, Code.NOT_SUPPORTED)
    matches = [profile for profile in target.card.model.profiles if profile.kind == kind]
    require(matches, Code.NOT_SUPPORTED)
    profile = matches[0]
    fill(out, id=profile.id, sliceCount=profile.slices, instanceCount=profile.most)
    fill(out, multiprocessorCount=profile.sms, memorySizeMB=profile.memory_mib)
    if hasattr(pointee(out), "name"):
        fill(out, name=f"MIG {profile.name}")


@symbol("nvmlDeviceGetGpuInstanceById", Kind.GPU)
def _instance_by_id(target: Target, instance_id: int, out: Pointer) -> None:
    require(target.card.mig, Code.NOT_SUPPORTED)
    target.card.instance(instance_id)
    target.library.put_handle(out, Handle(Kind.GPU_INSTANCE, target.handle.gpu, instance_id))


@symbol("nvmlGpuInstanceGetInfo", Kind.GPU_INSTANCE)
def _instance_info(target: Target, out: Pointer) -> None:
    fill(out, id=target.instance.id, profileId=target.profile.id)
    placement = pointee(out).placement
    placement.start, placement.size = target.instance.start, target.profile.size


def profile_by_id(target: Target, profile_id: int) -> Profile:
    matches = [profile for profile in target.card.model.profiles if profile.id == profile_id]
    require(matches, Code.INVALID_ARGUMENT)
    return matches[0]


@symbol("nvmlDeviceGetGpuInstancePossiblePlacements_v2", Kind.GPU)
def _placements(target: Target, profile_id: int, out: Any, count: Pointer) -> None:
    profile = profile_by_id(target, profile_id)
    put(count, len(profile.starts))
    for placement, start in zip(out, profile.starts, strict=False):
        placement.start, placement.size = start, profile.size


@symbol("nvmlDeviceGetGpuInstances", Kind.GPU)
def _instances(target: Target, profile_id: int, out: Any, count: Pointer) -> None:
    require(target.card.mig, Code.NOT_SUPPORTED)
    name = profile_by_id(target, profile_id).name
    found = [instance for instance in target.card.instances if instance.profile == name]
    put(count, len(found))
    for place, instance in enumerate(found):
        handle = Handle(Kind.GPU_INSTANCE, target.handle.gpu, instance.id)
        out[place] = target.library.address_of(handle, out[place])


@symbol("nvmlGpuInstanceGetComputeInstanceProfileInfo", Kind.GPU_INSTANCE)
def _compute_profile(target: Target, kind: int, engines: int, out: Pointer) -> None:
    require(kind < _COMPUTE_KINDS and engines == 0, Code.INVALID_ARGUMENT)
    whole, slices = target.profile, COMPUTE_SLICES.get(kind, 0)
    require(0 < slices <= whole.slices, Code.NOT_SUPPORTED)
    require((slices, whole.slices) != (3, 4), Code.NOT_SUPPORTED)
    fill(out, id=kind, sliceCount=slices, instanceCount=whole.slices // slices)
    fill(out, multiprocessorCount=whole.sms * slices // whole.slices)


@symbol("nvmlGpuInstanceGetComputeInstanceById", Kind.GPU_INSTANCE)
def _compute_by_id(target: Target, compute_id: int, out: Pointer) -> None:
    require(compute_id in target.instance.compute, Code.NOT_FOUND)
    handle = Handle(Kind.COMPUTE_INSTANCE, target.handle.gpu, target.instance.id, compute_id)
    target.library.put_handle(out, handle)
