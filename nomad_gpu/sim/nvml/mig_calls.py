"""Simulated NVML: reading MIG mode, devices, profiles and instances."""

from typing import Any

from nomad_gpu.sim import files
from nomad_gpu.sim.catalog import CatalogProfile
from nomad_gpu.sim.nvml.abi import Handle, Kind, Pointer, Target, fill, pointee, put, symbol
from nomad_gpu.sim.nvml.codes import Code, require

# Up to R555: how many kinds of GPU and compute instance profile there are, and the valid ids.
_OLD_KINDS, _OLD_COMPUTE_KINDS, _OLD_IDS = 10, 8, (0, 5, 6, 9, 14, 15, 19, 20, 21)
_KINDS, _COMPUTE_KINDS = 0x12, 9


@symbol("nvmlDeviceGetMigMode", Kind.GPU)
def _mode(target: Target, current: Pointer, pending: Pointer) -> None:
    require(target.card.model.profiles, Code.NOT_SUPPORTED)
    put(current, target.card.mig)
    put(pending, target.card.mig_pending)


@symbol("nvmlDeviceGetMigDeviceHandleByIndex", Kind.GPU)
def _device_in_slot(target: Target, slot: int, out: Pointer) -> None:
    """Each look-up sees the present devices. One that the session knows keeps its slot."""
    library, card = target.library, target.card
    present = card.slots()
    known = library.slots.get(card.uuid, {})
    slots = library.slots[card.uuid] = {at: ids for at, ids in known.items() if ids in present}
    for ids in present:
        if ids not in slots.values():  # it takes a slot that was free before, if there is one
            free = set(range(card.model.slots)) - slots.keys()
            slots[min(free - known.keys() or free)] = ids
    if slot == 0 and library.node.read().makes_caps_nodes:
        files.make_capability_nodes(library.node.root, card)
    require(slot in slots, Code.NOT_FOUND)
    library.put_handle(out, Handle(Kind.MIG, card.uuid, slot=slot))


@symbol("nvmlDeviceGetGpuInstanceId", Kind.MIG)
def _gpu_instance_id(target: Target, out: Pointer) -> None:
    put(out, target.handle.gpu_instance)


@symbol("nvmlDeviceGetComputeInstanceId", Kind.MIG)
def _compute_instance_id(target: Target, out: Pointer) -> None:
    put(out, target.handle.compute_instance)


@symbol("nvmlDeviceGetAttributes_v2", Kind.MIG)
def _attributes(target: Target, out: Pointer) -> None:
    profile, compute = target.profile, target.compute.profile
    fill(
        out,
        multiprocessorCount=compute.sms,
        gpuInstanceSliceCount=profile.slices,
        computeInstanceSliceCount=compute.slices,
        memorySizeMB=profile.memory_mib,
    )


@symbol("nvmlDeviceGetGpuInstanceProfileInfo", Kind.GPU)
@symbol("nvmlDeviceGetGpuInstanceProfileInfoV", Kind.GPU)
def _profile(target: Target, kind: int, out: Pointer) -> None:
    branch = target.library.node.read().branch
    require(kind < (_OLD_KINDS if branch <= 555 else _KINDS), Code.INVALID_ARGUMENT)
    require(target.card.mig or branch > 535, Code.NOT_SUPPORTED)
    matches = [profile for profile in target.card.model.profiles if profile.kind == kind]
    require(matches, Code.NOT_SUPPORTED)
    profile = matches[0]
    fill(out, id=profile.id, sliceCount=profile.slices, instanceCount=profile.most)
    fill(out, multiprocessorCount=profile.sms, memorySizeMB=profile.memory_mib)
    if hasattr(pointee(out), "name"):
        fill(out, name=f"MIG {profile.name}")


@symbol("nvmlDeviceGetGpuInstanceById", Kind.GPU)
def _instance_by_id(target: Target, instance_id: int, out: Pointer) -> None:
    target.card.instance(instance_id)
    target.library.put_handle(out, Handle(Kind.GPU_INSTANCE, target.handle.gpu, instance_id))


@symbol("nvmlGpuInstanceGetInfo", Kind.GPU_INSTANCE)
def _instance_info(target: Target, out: Pointer) -> None:
    profile_id = target.library.profile_ids.setdefault(target.handle, target.profile.id)
    fill(out, id=target.instance.id, profileId=profile_id)
    placement = pointee(out).placement
    placement.start, placement.size = target.instance.start, target.profile.size


def profile_by_id(target: Target, profile_id: int) -> CatalogProfile:
    matches = [profile for profile in target.card.model.profiles if profile.id == profile_id]
    require(matches, Code.INVALID_ARGUMENT)
    return matches[0]


@symbol("nvmlDeviceGetGpuInstancePossiblePlacements_v2", Kind.GPU)
def _placements(target: Target, profile_id: int, out: Any, count: Pointer) -> None:
    if profile_id in _OLD_IDS and all(p.id != profile_id for p in target.card.model.profiles):
        put(count, 0)  # it is another model's
        return
    profile = profile_by_id(target, profile_id)
    put(count, len(profile.starts))
    for placement, start in zip(out, profile.starts, strict=False):
        placement.start, placement.size = start, profile.size


@symbol("nvmlDeviceGetGpuInstances", Kind.GPU)
def _instances(target: Target, profile_id: int, out: Any, count: Pointer) -> None:
    name = profile_by_id(target, profile_id).name
    found = sorted(instance.id for instance in target.card.instances if instance.profile == name)
    put(count, len(found))
    for place, instance_id in enumerate(found):
        handle = Handle(Kind.GPU_INSTANCE, target.handle.gpu, instance_id)
        out[place] = target.library.address_of(handle, out[place])


@symbol("nvmlGpuInstanceGetComputeInstanceProfileInfo", Kind.GPU_INSTANCE)
def _compute_profile(target: Target, kind: int, engines: int, out: Pointer) -> None:
    kinds = _OLD_COMPUTE_KINDS if target.library.node.read().branch <= 555 else _COMPUTE_KINDS
    require(kind < kinds and engines == 0, Code.INVALID_ARGUMENT)
    offered = target.card.model.compute_profiles(target.instance.profile)
    require(kind in offered, Code.NOT_SUPPORTED)
    profile = offered[kind]
    fill(out, id=kind, sliceCount=profile.slices, instanceCount=len(profile.starts))
    fill(out, multiprocessorCount=profile.sms)
    target.library.compute_profiles_asked.add((target.card.uuid, kind))


@symbol("nvmlGpuInstanceGetComputeInstanceById", Kind.GPU_INSTANCE)
def _compute_by_id(target: Target, compute_id: int, out: Pointer) -> None:
    require(compute_id in target.instance.compute, Code.NOT_FOUND)
    handle = Handle(Kind.COMPUTE_INSTANCE, target.handle.gpu, target.instance.id, compute_id)
    target.library.put_handle(out, handle)


@symbol("nvmlComputeInstanceGetInfo_v2", Kind.COMPUTE_INSTANCE)
def _compute_info(target: Target, out: Pointer) -> None:
    compute, placement = target.compute, pointee(out).placement
    fill(out, id=target.handle.compute_instance, profileId=compute.profile.id)
    placement.start, placement.size = compute.start, compute.profile.size
