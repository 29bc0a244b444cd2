"""A GPU's signs of faults."""

from dataclasses import replace
from typing import Any

import pynvml

from nomad_gpu.model import RESET_REQUIRED, UNKNOWN_ERROR, Vitals
from nomad_gpu.nvidia.child.calls import Queries
from nomad_gpu.nvidia.child.fabric import with_fabric

RECOVERY_ACTION, _REMAP_PENDING, _REMAP_FAILED = 230, 144, 145
_RETIRED = (29, 30)  # pages, after single-bit and double-bit errors
_VGPU = pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU
_PASSTHROUGH = pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH
_POWER_BRAKE = 0x80
_WIDE_TYPES = (pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG, pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)
# Queries that reach the GPU, with their arguments, the most telling first. The library answers
# many others from memory, and calls some unsupported when the GPU is in trouble.
WITNESSES: dict[str, tuple[int, ...]] = {
    "MemoryInfo": (),
    "Temperature": (pynvml.NVML_TEMPERATURE_GPU,),
    "PowerUsage": (),
}


def read_vitals(card: Queries, mig_enabled: bool) -> Vitals:
    fields = read_fields(card, RECOVERY_ACTION, _REMAP_FAILED, *_RETIRED)
    rows = card.get("RemappedRows")  # not supported while there are MIG instances
    pending = rows[2] if rows else read_fields(card, _REMAP_PENDING).get(_REMAP_PENDING)
    failed = rows[3] if rows else fields.get(_REMAP_FAILED)
    retired = [fields[each] for each in _RETIRED if each in fields]
    uncorrectable = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    slowdowns = card.get("CurrentClocksThrottleReasons")
    virtualization = card.get("VirtualizationMode")
    vitals = Vitals(
        recovery_action=fields.get(RECOVERY_ACTION),
        uncorrectable_errors=card.get("TotalEccErrors", *uncorrectable),
        remap_failed=None if failed is None else bool(failed),
        remap_pending=None if pending is None else bool(pending),
        retired_pages=sum(retired) if retired else None,
        compute_mode=None if mig_enabled else card.get("ComputeMode"),
        power_brake=None if slowdowns is None else bool(slowdowns & _POWER_BRAKE),
        unlicensed=_is_unlicensed(card) if virtualization == _VGPU else None,
        passed_through=virtualization == _PASSTHROUGH,
    )
    return _with_witnesses(with_fabric(vitals, card.handle, mig_enabled), card)


def _with_witnesses(vitals: Vitals, card: Queries) -> Vitals:
    """Adds which of the queries that reach the GPU work, and which fail."""
    answering, errors = [], {}
    for name, arguments in WITNESSES.items():
        if card.get(name, *arguments) is not None:
            answering.append(name)
        errors[name] = card.error
    return replace(
        vitals,
        reset_required=RESET_REQUIRED in errors.values(),
        answering=tuple(answering),
        erring=tuple(name for name, code in errors.items() if code == UNKNOWN_ERROR),
    )


def read_fields(card: Queries, *ids: int) -> dict[int, int]:
    """The value of each field that the GPU has, by its id."""
    return {
        each.fieldId: number_in(each)
        for each in card.get("FieldValues", ids) or ()
        if each.nvmlReturn == pynvml.NVML_SUCCESS
    }


def number_in(field: Any) -> int:
    return int(field.value.ullVal if field.valueType in _WIDE_TYPES else field.value.uiVal)


def _is_unlicensed(card: Queries) -> bool | None:
    licences = card.get("GridLicensableFeatures")
    if not (licences and licences.isGridLicenseSupported):
        return None
    features = licences.gridLicensableFeatures[: licences.licensableFeaturesCount]
    return not any(feature.featureState for feature in features)
