"""Simulated NVML: MIG mode, devices and GPU instances."""

from nomad_gpu.sim.abi import Handle, Kind, Pointer, Target, fill, pointee, put, symbol
from nomad_gpu.sim.codes import Code, require

_PROFILE_KINDS = 0x12


@symbol("nvmlDeviceGetMigMode", Kind.GPU)
def _mode(target: Target, current: Pointer, pending: Pointer) -> None:
    require(target.card.model.profiles, Code.NOT_SUPPORTED)
    put(current, target.card.mig)
    put(pending, target.card.mig_pending)


@symbol("nvmlDeviceGetMigDeviceHandleByIndex", Kind.GPU)
def _device_in_slot(target: Target, slot: int, out: Pointer) -> None:
    require(target.card.mig, Code.NOT_SUPPORTED)
    require(slot < target.card.model.slots, Code.INVALID_ARGUMENT)
    slots = target.library.views[target.handle.index].slots()
    require(slot < len(slots), Code.NOT_FOUND)
    target.library.put_handle(out, Handle(Kind.MIG, target.handle.index, *slots[slot]))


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
def _profile(target: Target, kind: int, out: Pointer) -> None:
    require(kind < _PROFILE_KINDS, Code.INVALID_ARGUMENT)
    matches = [profile for profile in target.card.model.profiles if profile.kind == kind]
    require(matches, Code.NOT_SUPPORTED)
    profile = matches[0]
    fill(out, id=profile.id, sliceCount=profile.slices, instanceCount=profile.most)
    fill(out, multiprocessorCount=profile.sms, memorySizeMB=profile.memory_mib)
    if hasattr(pointee(out), "name"):
        fill(out, name=f"MIG {profile.name}")


@symbol("nvmlDeviceGetGpuInstanceProfileInfoV", Kind.GPU)
def _named_profile(target: Target, kind: int, out: Pointer) -> None:
    require(target.card.mig, Code.NOT_SUPPORTED)
    _profile(target, kind, out)


@symbol("nvmlDeviceGetGpuInstanceById", Kind.GPU)
def _instance_by_id(target: Target, instance_id: int, out: Pointer) -> None:
    require(target.card.mig, Code.NOT_SUPPORTED)
    target.card.instance(instance_id)
    target.library.put_handle(out, Handle(Kind.GPU_INSTANCE, target.handle.index, instance_id))


@symbol("nvmlGpuInstanceGetInfo", Kind.GPU_INSTANCE)
def _instance_info(target: Target, out: Pointer) -> None:
    fill(out, id=target.instance.id, profileId=target.profile.id)
    placement = pointee(out).placement
    placement.start, placement.size = target.instance.start, target.profile.size
