"""Simulated NVML: signs of faults, and the fields, which include a card's counters."""

import time
import uuid

from nomad_gpu.sim.hardware import SimulatedCard
from nomad_gpu.sim.nvml.abi import Kind, Library, Pointer, Target, fill, pointee, put, symbol
from nomad_gpu.sim.nvml.codes import Code, require
from nomad_gpu.sim.nvml.link_calls import link_field

_UNSIGNED_INT, _UNSIGNED_LONG_LONG = 1, 3
_POWER_BRAKE = 0x80
_PASSTHROUGH, _VGPU_GUEST = 1, 2
# The ids of fields, which nvmlDeviceGetFieldValues takes.
_RETIRED_SINGLE_BIT, _RETIRED_DOUBLE_BIT, _REMAP_PENDING, _RECOVERY_ACTION = 29, 30, 144, 230
_POWER_CAP_NS, _THERMAL_POLICY_NS, _MEMORY_TEMPERATURE, _PCIE_REPLAYS = 74, 75, 82, 94
# Software thermal, hardware thermal and power brake, and as R575 and the first R580 number them.
_SLOWDOWN_NS, _EARLY_SLOWDOWN_NS = (269, 270, 271), (251, 252, 253)
_LAST_OLD_FIELD = 200  # up to R550, the library calls a later id invalid


def _remaps_rows(target: Target) -> bool:
    """Whether the GPU remaps bad rows of memory. Older GPUs retire pages instead."""
    return target.card.model.has_ecc and target.card.model.capability >= (8, 0)


@symbol("nvmlDeviceGetFieldValues", Kind.GPU)
def _fields(target: Target, count: int, out: Pointer) -> None:
    card = target.card
    branch = target.library.node.read().branch
    values = _counters(card, target.library.node.read().driver_version)
    if branch >= 570:
        values[_RECOVERY_ACTION] = card.recovery_action
    if _remaps_rows(target):
        values[_REMAP_PENDING] = card.remap_pending
    if card.model.has_ecc and not _remaps_rows(target):
        values |= {_RETIRED_SINGLE_BIT: card.retired_pages, _RETIRED_DOUBLE_BIT: 0}
    for field in pointee(out):
        value = values.get(field.fieldId, link_field(target, field.fieldId, field.scopeId))
        field.nvmlReturn = Code.NOT_SUPPORTED if value is None else 0
        if branch <= 550 and field.fieldId > _LAST_OLD_FIELD:
            field.nvmlReturn = Code.INVALID_ARGUMENT
        if value is not None and value >> 32:
            field.valueType, field.value.ullVal = _UNSIGNED_LONG_LONG, value
        else:
            field.valueType, field.value.uiVal = _UNSIGNED_INT, 0xBAD if value is None else value


def _counters(card: SimulatedCard, driver_version: str) -> dict[int, int]:
    """The fields that are readings, by their ids."""

    def nanoseconds(cause: str) -> int:
        return round(card.throttled_seconds.get(cause, 0) * 10**9)

    values = {
        _POWER_CAP_NS: nanoseconds("power"),
        _THERMAL_POLICY_NS: nanoseconds("heat"),
        _MEMORY_TEMPERATURE: 41 if card.model.profiles else 0,
        _PCIE_REPLAYS: card.pcie_replays,
    }
    version = tuple(map(int, driver_version.split(".")))
    if version >= (570,) and card.model.capability >= (10, 0):  # settings of power smoothing
        values |= dict.fromkeys(_EARLY_SLOWDOWN_NS + (_SLOWDOWN_NS if version >= (575,) else ()), 0)
    if version >= (575,):
        ids = _SLOWDOWN_NS if version >= (580, 82) else _EARLY_SLOWDOWN_NS
        values |= zip(ids, (nanoseconds("heat"), 0, nanoseconds("brake")), strict=True)
    return values


@symbol("nvmlDeviceGetRemappedRows", Kind.GPU)
def _remapped_rows(target: Target, *outs: Pointer) -> None:
    require(_remaps_rows(target) and not target.card.instances, Code.NOT_SUPPORTED)
    put(outs[2], target.card.remap_pending)
    put(outs[3], target.card.remap_failed)


@symbol("nvmlDeviceGetTotalEccErrors", Kind.GPU)
def _total_errors(target: Target, uncorrected: int, counter: int, out: Pointer) -> None:
    require(target.card.model.has_ecc, Code.NOT_SUPPORTED)
    put(out, target.card.uncorrectable_errors if uncorrected else 0)


@symbol("nvmlDeviceGetGpuFabricInfo", Kind.GPU)
@symbol("nvmlDeviceGetGpuFabricInfoV", Kind.GPU)
def _fabric(target: Target, out: Pointer) -> None:
    require((9, 0) <= target.card.model.capability < (11, 0), Code.NOT_SUPPORTED)
    card, info = target.card, pointee(out)
    version = getattr(info, "version", 1 << 24) >> 24
    require(version < 3 or target.library.node.read().branch >= 580, Code.VERSION_MISMATCH)
    fill(out, state=card.fabric_state, status=card.fabric_error, cliqueId=card.clique)
    if version >= 2:
        fill(out, healthMask=card.fabric_health)
    if version >= 3:
        fill(out, healthSummary=card.fabric_summary)
    if card.cluster_uuid:
        info.clusterUuid[:] = uuid.UUID(card.cluster_uuid).bytes


@symbol("cuInit")
def _start_cuda(library: Library, flags: int) -> None:
    """Fails if any GPU that the process has open is unregistered. NVIDIA's first waits 30 s."""
    library.handles_open["cuda"] = library.node.open_handle("cuda")
    while (machine := library.node.read()).hanging_cuda:
        time.sleep(0.05)
    pending = [each for each in library.gpus if machine.card(each).fabric_state in (1, 2)]
    require(not (pending and machine.cuda_needs_fabric), Code.CUDA_NOT_READY)


@symbol("nvmlDeviceGetCurrentClocksEventReasons", Kind.GPU)
@symbol("nvmlDeviceGetCurrentClocksThrottleReasons", Kind.GPU)
def _slowdowns(target: Target, out: Pointer) -> None:
    put(out, _POWER_BRAKE if target.card.power_brake else 0)


@symbol("nvmlDeviceGetVirtualizationMode", Kind.GPU)
def _virtualization(target: Target, out: Pointer) -> None:
    if target.card.vgpu_licensed is not None:
        put(out, _VGPU_GUEST)
    else:
        put(out, _PASSTHROUGH if target.card.passthrough else 0)


@symbol("nvmlDeviceGetGridLicensableFeatures_v4", Kind.GPU)
def _licences(target: Target, out: Pointer) -> None:
    if target.card.vgpu_licensed is not None:
        fill(out, isGridLicenseSupported=1, licensableFeaturesCount=1)
        pointee(out).gridLicensableFeatures[0].featureState = target.card.vgpu_licensed
