"""Simulated NVML: identity and readings."""

from collections.abc import Callable
from typing import Any

from nomad_gpu.model import MIB
from nomad_gpu.sim.hardware import SimulatedCard, SimulatedProcess
from nomad_gpu.sim.nvml.abi import Kind, Pointer, Target, fill, pointee, put, put_text, symbol
from nomad_gpu.sim.nvml.codes import Code, require

_MEMORY_CLOCK = 2
_RESTING_MHZ = 345
_DEVICE_MEMORY = 2  # the place of an ECC error


@symbol("nvmlDeviceGetUUID", Kind.GPU, Kind.MIG)
def _uuid(target: Target, buffer: Any, size: int) -> None:
    card, handle = target.card, target.handle
    mig = card.mig_uuid(handle.gpu_instance, handle.compute_instance)
    put_text(buffer, mig if target.is_mig else card.told_uuid or card.uuid)


@symbol("nvmlDeviceGetName", Kind.GPU, Kind.MIG)
def _name(target: Target, buffer: Any, size: int) -> None:
    name = target.card.name or target.card.model.name
    if target.is_mig:
        ids = target.handle.gpu_instance, target.handle.compute_instance
        name += f" MIG {target.card.device_profile(*ids)}"
    put_text(buffer, name)


def processes_on(target: Target) -> list[SimulatedProcess]:
    instance = target.handle.gpu_instance
    return [p for p in target.card.running() if not target.is_mig or p.gpu_instance == instance]


def _memory(target: Target) -> tuple[int, int, int]:
    """Total, reserved and used bytes."""
    used = sum(process.memory_mib for process in processes_on(target)) * MIB
    if target.is_mig:
        return target.profile.memory_mib * MIB, 0, used
    return target.card.model.memory_mib * MIB, target.card.model.reserved_mib * MIB, used


@symbol("nvmlDeviceGetMemoryInfo", Kind.GPU, Kind.MIG)
def _memory_v1(target: Target, out: Pointer) -> None:
    total, reserved, used = _memory(target)
    fill(out, total=total, used=used + reserved, free=total - used - reserved)


@symbol("nvmlDeviceGetMemoryInfo_v2", Kind.GPU, Kind.MIG)
def _memory_v2(target: Target, out: Pointer) -> None:
    total, reserved, used = _memory(target)
    fill(out, total=total, reserved=reserved, used=used, free=total - used - reserved)


@symbol("nvmlDeviceGetBAR1MemoryInfo", Kind.GPU, Kind.MIG)
def _bar1(target: Target, out: Pointer) -> None:
    model = target.card.model
    total = model.bar1_mib * target.profile.size // model.units if target.is_mig else model.bar1_mib
    fill(out, bar1Total=total * MIB, bar1Used=MIB, bar1Free=(total - 1) * MIB)


@symbol("nvmlDeviceGetPciInfo_v3", Kind.GPU)
def _pci(target: Target, out: Pointer) -> None:
    bus = target.card.bus
    device_id = target.card.model.pci_device << 16 | 0x10DE
    fill(
        out,
        bus=bus,
        busId=f"00000000:{bus:02X}:00.0",
        pciDeviceId=device_id,
        pciSubSystemId=0x134F10DE,
    )


@symbol("nvmlDeviceGetCudaComputeCapability", Kind.GPU)
def _capability(target: Target, major: Pointer, minor: Pointer) -> None:
    put(major, target.card.model.capability[0])
    put(minor, target.card.model.capability[1])


@symbol("nvmlDeviceGetMaxClockInfo", Kind.GPU)
def _max_clock(target: Target, clock: int, out: Pointer) -> None:
    core_mhz, memory_mhz = target.card.model.clocks_mhz
    mhz = memory_mhz if clock == _MEMORY_CLOCK else core_mhz
    require(mhz, Code.NOT_SUPPORTED)
    put(out, mhz)


@symbol("nvmlDeviceGetClockInfo", Kind.GPU)
def _clock(target: Target, clock: int, out: Pointer) -> None:
    _max_clock(target, clock, out)
    if clock != _MEMORY_CLOCK and not target.card.running():
        put(out, _RESTING_MHZ)


def _temperature_of(card: SimulatedCard) -> int:
    return 61 if card.running() else 34


@symbol("nvmlDeviceGetTemperature", Kind.GPU)
def _temperature(target: Target, sensor: int, out: Pointer) -> None:
    put(out, _temperature_of(target.card))


@symbol("nvmlDeviceGetTemperatureV", Kind.GPU)
def _temperature_v(target: Target, out: Pointer) -> None:
    fill(out, temperature=_temperature_of(target.card))


@symbol("nvmlDeviceGetMemoryErrorCounter", Kind.GPU, Kind.MIG)
def _corrected_errors(target: Target, kind: int, counter: int, place: int, out: Pointer) -> None:
    """Only a whole GPU's DRAM has a count, even in MIG mode. From Turing on, caches have none."""
    require(place == _DEVICE_MEMORY and not target.is_mig, Code.NOT_SUPPORTED)
    put(out, target.card.corrected_errors)


def _list_processes(target: Target, count: Pointer, out: Any, mps_clients: bool) -> None:
    compute = target.handle.compute_instance
    here = [p for p in processes_on(target) if not target.is_mig or p.compute_instance == compute]
    found = [process for process in here if process.mps_client == mps_clients]
    if target.library.node.read().hides_processes:
        found = []
    room = pointee(count).value
    put(count, len(found))
    require(len(found) <= room, Code.INSUFFICIENT_SIZE)
    for entry, process in zip(out or (), found, strict=False):
        entry.pid, entry.usedGpuMemory = process.pid, process.memory_mib * MIB


@symbol("nvmlDeviceGetComputeRunningProcesses_v2", Kind.GPU, Kind.MIG)
@symbol("nvmlDeviceGetComputeRunningProcesses_v3", Kind.GPU, Kind.MIG)
def _compute_processes(target: Target, count: Pointer, out: Any) -> None:
    _list_processes(target, count, out, mps_clients=False)


@symbol("nvmlDeviceGetMPSComputeRunningProcesses_v2", Kind.GPU, Kind.MIG)
@symbol("nvmlDeviceGetMPSComputeRunningProcesses_v3", Kind.GPU, Kind.MIG)
def _mps_processes(target: Target, count: Pointer, out: Any) -> None:
    _list_processes(target, count, out, mps_clients=True)


@symbol("nvmlDeviceGetGraphicsRunningProcesses_v2", Kind.GPU, Kind.MIG)
@symbol("nvmlDeviceGetGraphicsRunningProcesses_v3", Kind.GPU, Kind.MIG)
def _no_processes(target: Target, count: Pointer, out: Any) -> None:
    put(count, 0)


@symbol("nvmlDeviceSetComputeMode", Kind.GPU)
def _set_compute_mode(target: Target, mode: int) -> None:
    require(not target.card.mig, Code.NOT_SUPPORTED)
    with target.library.node.edit() as machine:
        machine.card(target.handle.gpu).compute_mode = mode


def define_number(query: str, read: Callable[[SimulatedCard], int]) -> None:
    symbol(f"nvmlDeviceGet{query}", Kind.GPU)(lambda target, out: put(out, read(target.card)))


define_number("MinorNumber", lambda card: card.minor)
define_number("PowerManagementLimit", lambda card: card.model.power_w * 1000)
define_number(
    "PowerUsage", lambda card: (card.model.power_w or 80) * (800 if card.running() else 150)
)
define_number("TotalEnergyConsumption", lambda card: card.energy_j * 1000)
define_number("MaxPcieLinkWidth", lambda card: 16)
define_number("MaxPcieLinkGeneration", lambda card: card.model.pcie_generation)
define_number("ComputeMode", lambda card: card.compute_mode)
define_number("DisplayMode", lambda card: 0)
define_number("PersistenceMode", lambda card: card.persistence)
define_number("MaxMigDeviceCount", lambda card: card.model.slots if card.mig else 0)
