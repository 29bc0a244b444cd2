"""The full description of one GPU, as read from the driver.

Every query is optional except those that say which devices exist. Guessing there could offer a
MIG parent, or make a live instance look gone.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import pynvml

from nomad_gpu.core.mig.profiles import device_profile
from nomad_gpu.model import MIB, Gpu, MigDevice, Partition
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.child import fabric, links, mig_tables
from nomad_gpu.nvidia.child.calls import ABSENT, Handle, Queries, optional, optional_text
from nomad_gpu.nvidia.child.process_lists import list_problem
from nomad_gpu.nvidia.child.vitals import read_vitals
from nomad_gpu.text import printable

# MB/s per lane. From generation 3 these are HashiCorp's figures, which constraints rely on.
_LANE_BANDWIDTH = {1: 256, 2: 512, 3: 1024, 4: 2048, 5: 3072, 6: 4096}
_EMPTY_SLOT = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)


def read_gpu(index: int, handle: Handle) -> tuple[Gpu, dict[str, Handle]]:
    """The GPU, and the handles of its MIG devices by UUID."""
    uuid = printable(pynvml.nvmlDeviceGetUUID(handle))
    mode, mode_guessed = _mig_mode(handle)
    mig_enabled = bool(mode and mode[0])
    slots = _mig_slots(handle) if mig_enabled else {}
    instances = optional(mig_tables.read_instances, handle) if mig_enabled else []
    migs = [_read_mig_device(handle, slot, mig, instances or ()) for slot, mig in slots.items()]
    pci = optional(pynvml.nvmlDeviceGetPciInfo, handle)
    bar1 = optional(pynvml.nvmlDeviceGetBAR1MemoryInfo, handle)
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    power_mw = optional(pynvml.nvmlDeviceGetPowerManagementLimit, handle)
    capability = optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    clock = pynvml.nvmlDeviceGetMaxClockInfo
    driver_version = optional_text(pynvml.nvmlSystemGetDriverVersion)
    bus_id = pci and printable(pci.busId)
    gpu = Gpu(
        uuid=uuid,
        index=index,
        name=optional_text(pynvml.nvmlDeviceGetName, handle),
        driver_version=driver_version,
        minor=optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        pci_bus_id=bus_id,
        pci_device_id=pci and pci.pciDeviceId,
        pci_subsystem_id=pci and pci.pciSubSystemId,
        memory_mib=_memory_mib(handle),
        reserved_mib=memory and math.ceil(memory.reserved / MIB),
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
        mig_pending=bool(mode and mode[0] != mode[1]),
        mig_devices=tuple(migs),
        partitions=tuple(sorted(_with_compute(instance, migs) for instance in instances or ())),
        partitions_known=instances is not None and all(mig.compute_slices for mig in migs),
        vitals=read_vitals(Queries(handle), mig_enabled),
        mode_guessed=mode_guessed,
        process_problem=list_problem(next(iter(slots.values()), handle), driver_version),
        links=None if mig_enabled else links.read_links(handle),  # MIG mode shuts them
        numa_node=links.read_numa_node(handle, bus_id),
        clique=fabric.read_clique(handle),
        slices=optional(mig_tables.count_slices, handle) if mode else None,
    )
    return gpu, {mig.uuid: slots[mig.slot] for mig in migs}


def _mig_mode(handle: Handle) -> tuple[tuple[bool, bool] | None, bool]:
    """The current and the pending mode (None without MIG), and whether that is a guess."""
    try:
        current, pending = pynvml.nvmlDeviceGetMigMode(handle)
    except pynvml.NVMLError as error:
        if error.value in ABSENT:
            return None, False
        slots = optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle)
        if slots is None:
            raise
        return (bool(slots), bool(slots)), True
    return (bool(current), bool(pending)), False


def _flag(state: int | None) -> bool | None:
    return None if state is None else bool(state)


def _memory_mib(handle: Handle) -> int | None:
    try:
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).total) // MIB
    except pynvml.NVMLError as error:
        unified = error.value == pynvml.NVML_ERROR_NOT_SUPPORTED
        return driver_files.system_memory_mib()[0] if unified else None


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


def _read_mig_device(
    gpu: Handle, slot: int, handle: Handle, instances: Sequence[Partition]
) -> MigDevice:
    name = optional_text(pynvml.nvmlDeviceGetName, handle)
    gpu_instance_id = optional(pynvml.nvmlDeviceGetGpuInstanceId, handle)
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    sizes = optional(pynvml.nvmlDeviceGetAttributes, handle)
    compute_instance_id = optional(pynvml.nvmlDeviceGetComputeInstanceId, handle)
    ids, compute_slots = (gpu_instance_id, compute_instance_id), None
    if sizes and sizes.computeInstanceSliceCount < sizes.gpuInstanceSliceCount and None not in ids:
        compute_slots = optional(mig_tables.read_compute_slots, gpu, *ids)
    profile = name.partition(" MIG ")[2] if name else None
    # The name never has a suffix such as +me. Only the GPU instance's profile does.
    for instance in instances:
        if sizes and instance.id == gpu_instance_id:
            profile = device_profile(instance.profile, sizes.computeInstanceSliceCount)
    return MigDevice(
        uuid=printable(pynvml.nvmlDeviceGetUUID(handle)),
        slot=slot,
        name=name,
        profile=profile or None,
        gpu_instance_id=gpu_instance_id,
        compute_instance_id=compute_instance_id,
        compute_slices=sizes and sizes.computeInstanceSliceCount,
        memory_mib=memory and memory.total // MIB,
        compute_slots=compute_slots,
    )


def _with_compute(instance: Partition, migs: Sequence[MigDevice]) -> Partition:
    slices = (mig.compute_slices or 0 for mig in migs if mig.gpu_instance_id == instance.id)
    return replace(instance, compute=tuple(sorted(slices, reverse=True)))
