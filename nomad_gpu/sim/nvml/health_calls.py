"""Simulated NVML: signs of faults."""

import ctypes
import uuid

from nomad_gpu.sim.nvml.abi import Kind, Pointer, Target, fill, pointee, put, symbol
from nomad_gpu.sim.nvml.codes import Code, require
from nomad_gpu.sim.nvml.link_calls import link_field

_UNSIGNED_INT = 1
_POWER_BRAKE = 0x80
_PASSTHROUGH, _VGPU_GUEST = 1, 2
# The ids of fields, which nvmlDeviceGetFieldValues takes.
_RETIRED_SINGLE_BIT, _RETIRED_DOUBLE_BIT, _REMAP_PENDING, _RECOVERY_ACTION = 29, 30, 144, 230


def _remaps_rows(target: Target) -> bool:
    """Whether the GPU remaps bad rows of memory. Older GPUs retire pages instead."""
    return target.card.model.has_ecc and target.card.model.capability >= (8, 0)


@symbol("nvmlDeviceGetFieldValues", Kind.GPU)
def _fields(target: Target, count: int, out: Pointer) -> None:
    card = target.card
    values = {}
    if target.library.node.read().branch >= 570:
        values[_RECOVERY_ACTION] = card.recovery_action
    if _remaps_rows(target):
        values[_REMAP_PENDING] = card.remap_pending
    if card.model.has_ecc and not _remaps_rows(target):
        values |= {_RETIRED_SINGLE_BIT: card.retired_pages, _RETIRED_DOUBLE_BIT: 0}
    for field in pointee(out):
        value = values.get(field.fieldId, link_field(target, field.fieldId, field.scopeId))
        field.nvmlReturn = Code.NOT_SUPPORTED if value is None else 0
        field.valueType, field.value.uiVal = _UNSIGNED_INT, 0xBAD if value is None else value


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
    fill(out, state=card.fabric_state, status=card.fabric_error, cliqueId=card.clique)
    if card.cluster_uuid:
        place = ctypes.addressof(info) + type(info).clusterUuid.offset
        ctypes.memmove(place, uuid.UUID(card.cluster_uuid).bytes, 16)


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
