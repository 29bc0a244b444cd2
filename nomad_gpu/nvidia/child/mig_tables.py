"""A GPU's MIG profiles and GPU instances, as the driver lists them."""

import math
from collections.abc import Iterator
from typing import Any

import pynvml

from nomad_gpu.model import MIB, Partition, Profile
from nomad_gpu.nvidia.child.calls import ABSENT, Handle, listed
from nomad_gpu.nvidia.child.unlisted_profiles import (
    IDS,
    Places,
    estimated_profiles,
    gigabytes_in_name,
)
from nomad_gpu.text import printable

_MOST_KINDS = 64
_SUFFIXES = {7: "+me", 8: "+me", 13: "-me", 14: "-me", 15: "+me.all", 16: "+me.all"}
_SUFFIXES |= dict.fromkeys((10, 11, 12, 17), "+gfx")


def read_profiles(handle: Handle) -> list[Profile]:
    """The GPU's MIG profiles, smallest first. They are estimated if the driver lists none."""
    profiles = _listed_profiles(handle) or _unlisted_profiles(handle)
    return sorted(profiles, key=lambda profile: (profile.slices, profile.size, profile.name))


def count_slices(handle: Handle) -> int | None:
    """The GPU's compute slices, which is how many instances of one slice it can have."""
    if smallest := _info(handle, pynvml.NVML_GPU_INSTANCE_PROFILE_1_SLICE, version=1):
        return int(smallest.instanceCount)
    return max((profile.slices for profile in _unlisted_profiles(handle)), default=None)


def _listed_profiles(handle: Handle) -> list[Profile]:
    return [
        Profile(name, info.id, info.sliceCount, info.instanceCount, *places, info.memorySizeMB)
        for name, info in _profile_infos(handle)
        if (places := _places(handle, info.id))
    ]


def _unlisted_profiles(handle: Handle) -> list[Profile]:
    places = {each: found for each in IDS if (found := _places(handle, each))}
    return estimated_profiles(places, _card_mib(handle))


def _places(handle: Handle, profile_id: int) -> Places | None:
    """Where a profile's instances can be. None if the GPU has no such profile."""
    query = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
    try:
        found = listed(query, pynvml.c_nvmlGpuInstancePlacement_t, handle, profile_id)
    except pynvml.NVMLError as error:
        if error.value in (*ABSENT, pynvml.NVML_ERROR_INVALID_ARGUMENT):
            return None
        raise
    return Places(tuple(sorted(place.start for place in found)), found[0].size) if found else None


def read_instances(handle: Handle) -> list[Partition]:
    """The GPU instances, even those with no compute instance, which take room but fill no slot."""
    found = []
    for name, profile in _profile_infos(handle):
        query = pynvml.nvmlDeviceGetGpuInstances
        for instance in listed(query, pynvml.c_nvmlGpuInstance_t, handle, profile.id):
            info = pynvml.nvmlGpuInstanceGetInfo(instance)
            place = info.placement
            found.append(Partition(place.start, place.size, profile.id, (), name, info.id))
    return found


def read_compute_slots(handle: Handle, instance_id: int, compute_id: int) -> tuple[int, ...]:
    """The slots that a compute instance takes in its GPU instance."""
    instance = pynvml.nvmlDeviceGetGpuInstanceById(handle, instance_id)
    compute = pynvml.nvmlGpuInstanceGetComputeInstanceById(instance, compute_id)
    place = pynvml.nvmlComputeInstanceGetInfo(compute).placement
    return tuple(range(place.start, place.start + place.size))


def _profile_infos(handle: Handle) -> Iterator[tuple[str, Any]]:
    for kind in range(_MOST_KINDS):
        try:
            info = _info(handle, kind, version=2) or _info(handle, kind, version=1)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_INVALID_ARGUMENT:
                return
            raise
        if info:
            name = printable(getattr(info, "name", "")).removeprefix("MIG ")
            yield name or _derived_name(handle, kind, info), info


def _info(handle: Handle, kind: int, version: int) -> Any:
    try:
        return pynvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, kind, version)
    except pynvml.NVMLError as error:
        if error.value in ABSENT:
            return None
        raise


def _derived_name(handle: Handle, kind: int, info: Any) -> str:
    """A profile's name, where the driver has only the older query, which gives none."""
    card_mib = _card_mib(handle)
    gigabytes = gigabytes_in_name(card_mib, math.ceil(info.memorySizeMB / card_mib * 8))
    return f"{info.sliceCount}g.{gigabytes}gb{_SUFFIXES.get(kind, '')}"


def _card_mib(handle: Handle) -> int:
    return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total) // MIB
