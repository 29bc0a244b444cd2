"""Describes one GPU. Runs in the child.

Every query is optional except those that say which devices exist. Guessing there could offer a
MIG parent, or make a live instance look gone.
"""

from typing import Any

import pynvml

from nomad_gpu.model import Gpu, MigDevice
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.calls import ABSENT, MIB, Handle, optional, optional_text
from nomad_gpu.text import printable

# MB/s per lane. From generation 3 these are HashiCorp's figures, which constraints rely on.
_LANE_BANDWIDTH = {1: 256, 2: 512, 3: 1024, 4: 2048, 5: 3072, 6: 4096}
_EMPTY_SLOT = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)
_MOST_PROFILES = 64


def read_gpu(index: int, handle: Handle) -> tuple[Gpu, dict[str, Handle]]:
    """The GPU, and the handles of its MIG devices by UUID."""
    uuid = printable(pynvml.nvmlDeviceGetUUID(handle))
    mode = mig_mode(handle)
    mig_enabled = bool(mode and mode[0])
    slots = _mig_slots(handle) if mig_enabled else {}
    profiles = _profile_names(handle) if slots else {}
    migs = [_read_mig_device(handle, slot, mig, profiles) for slot, mig in slots.items()]
    pci = optional(pynvml.nvmlDeviceGetPciInfo, handle)
    bar1 = optional(pynvml.nvmlDeviceGetBAR1MemoryInfo, handle)
    power_mw = optional(pynvml.nvmlDeviceGetPowerManagementLimit, handle)
    capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    clock = pynvml.nvmlDeviceGetMaxClockInfo
    gpu = Gpu(
        uuid=uuid,
        index=index,
        name=optional_text(pynvml.nvmlDeviceGetName, handle),
        driver_version=optional_text(pynvml.nvmlSystemGetDriverVersion),
        minor=optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        pci_bus_id=pci and printable(pci.busId),
        memory_mib=_memory_mib(handle),
        bar1_mib=bar1 and bar1.bar1Total // MIB,
        power_limit_w=power_mw and power_mw // 1000,
        cores_clock_mhz=optional(clock, handle, pynvml.NVML_CLOCK_GRAPHICS),
        memory_clock_mhz=optional(clock, handle, pynvml.NVML_CLOCK_MEM),
        pci_bandwidth_mb_s=_pci_bandwidth(handle),
        compute_capability=capability and float(f"{capability[0]}.{capability[1]}"),
        display=_flag(optional(pynvml.nvmlDeviceGetDisplayMode, handle)),
        persistence=_flag(optional(pynvml.nvmlDeviceGetPersistenceMode, handle)),
        mig_capable=mode is not None,
        mig_enabled=mig_enabled,
        mig_devices=tuple(migs),
    )
    return gpu, {mig.uuid: slots[mig.slot] for mig in migs}


def mig_mode(handle: Handle) -> tuple[bool, bool] | None:
    """The current and the pending mode, or None for a GPU without MIG."""
    try:
        current, pending = pynvml.nvmlDeviceGetMigMode(handle)
    except pynvml.NVMLError as error:
        if error.value in ABSENT:
            return None
        slots = optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle)
        if slots is None:
            raise
        current = pending = slots
    return bool(current), bool(pending)


def _flag(state: int | None) -> bool | None:
    return None if state is None else bool(state)


def _memory_mib(handle: Handle) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total) // MIB
    except pynvml.NVMLError as error:
        unified = error.value == pynvml.NVML_ERROR_NOT_SUPPORTED
        return host.system_memory_mib()[0] if unified else None


def _pci_bandwidth(handle: Handle) -> int | None:
    lanes = optional(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle)
    generation = optional(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
    if not lanes or not generation:
        return None
    return int(lanes) * _LANE_BANDWIDTH[min(generation, max(_LANE_BANDWIDTH))]


def _mig_slots(handle: Handle) -> dict[int, Handle]:
    slots = {}
    for slot in range(optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 8):
        try:
            slots[slot] = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
        except pynvml.NVMLError as error:
            if error.value not in _EMPTY_SLOT:
                raise
    return slots


def _profile_names(handle: Handle) -> dict[int, str]:
    query = pynvml.nvmlDeviceGetGpuInstanceProfileInfo
    infos = (optional(query, handle, kind) for kind in range(_MOST_PROFILES))
    return {info.id: printable(info.name).removeprefix("MIG ") for info in infos if info}


def _read_mig_device(
    parent: Handle, slot: int, handle: Handle, profiles: dict[int, str]
) -> MigDevice:
    name = optional_text(pynvml.nvmlDeviceGetName, handle)
    gpu_instance_id = optional(pynvml.nvmlDeviceGetGpuInstanceId, handle)
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    profile = name.partition(" MIG ")[2] if name else ""
    # The name may lack a suffix such as +me. The GPU instance's profile has it, for root.
    if full := profiles.get(_profile_id(parent, gpu_instance_id)):
        compute_slices, is_part, _ = profile.partition("c.")
        profile = (
            f"{compute_slices}c.{full}" if is_part else full if profile else _sized(handle, full)
        )
    return MigDevice(
        uuid=printable(pynvml.nvmlDeviceGetUUID(handle)),
        slot=slot,
        name=name,
        profile=profile or None,
        gpu_instance_id=gpu_instance_id,
        compute_instance_id=optional(pynvml.nvmlDeviceGetComputeInstanceId, handle),
        memory_mib=memory and memory.total // MIB,
    )


def _sized(handle: Handle, gpu_instance_profile: str) -> str:
    """The profile of a MIG device that has no name, or nothing if its size is unknown too."""
    sizes = optional(pynvml.nvmlDeviceGetAttributes, handle)
    if sizes is None:
        return ""
    if sizes.computeInstanceSliceCount == sizes.gpuInstanceSliceCount:
        return gpu_instance_profile
    return f"{sizes.computeInstanceSliceCount}c.{gpu_instance_profile}"


def _profile_id(parent: Handle, gpu_instance_id: int | None) -> Any:
    if gpu_instance_id is None:
        return None
    instance = optional(pynvml.nvmlDeviceGetGpuInstanceById, parent, gpu_instance_id)
    info = instance and optional(pynvml.nvmlGpuInstanceGetInfo, instance)
    return info and info.profileId
