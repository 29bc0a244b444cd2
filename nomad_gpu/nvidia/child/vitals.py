"""A GPU's signs of faults, and the check for a change in them or in its MIG mode."""

import ctypes
import time
from dataclasses import replace
from typing import Any

import pynvml

from nomad_gpu.model import RESET_REQUIRED, UNKNOWN_ERROR, Event, Gpu, Vitals
from nomad_gpu.nvidia.child.calls import Handle, Queries, optional

_SLOW_PERIOD = 5.0  # most of these come with an event, which has them read at once
_RECOVERY_ACTION, _REMAP_PENDING, _REMAP_FAILED = 230, 144, 145
_RETIRED = (29, 30)  # pages, after single-bit and double-bit errors
_VGPU = pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU
_PASSTHROUGH = pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH
_FABRIC_PENDING, FABRIC_COMPLETED = (1, 2), 3
_POWER_BRAKE = 0x80
_WIDE_TYPES = (pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG, pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)
# Queries that reach the GPU, with their arguments, the most telling first. The library answers
# many others from memory, and calls some unsupported when the GPU is in trouble.
_WITNESSES: dict[str, tuple[int, ...]] = {
    "MemoryInfo": (),
    "Temperature": (pynvml.NVML_TEMPERATURE_GPU,),
    "PowerUsage": (),
}


def read_vitals(card: Queries, mig_enabled: bool) -> Vitals:
    fields = read_fields(card, _RECOVERY_ACTION, _REMAP_FAILED, *_RETIRED)
    rows = card.get("RemappedRows")  # not supported while there are MIG instances
    pending = rows[2] if rows else read_fields(card, _REMAP_PENDING).get(_REMAP_PENDING)
    failed = rows[3] if rows else fields.get(_REMAP_FAILED)
    retired = [fields[each] for each in _RETIRED if each in fields]
    uncorrectable = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    slowdowns = card.get("CurrentClocksThrottleReasons")
    fabric = fabric_info(card.handle)
    virtualization = card.get("VirtualizationMode")
    vitals = Vitals(
        recovery_action=fields.get(_RECOVERY_ACTION),
        uncorrectable_errors=card.get("TotalEccErrors", *uncorrectable),
        remap_failed=None if failed is None else bool(failed),
        remap_pending=None if pending is None else bool(pending),
        retired_pages=sum(retired) if retired else None,
        fabric_error=fabric.status if fabric and fabric.state == FABRIC_COMPLETED else None,
        fabric_pending=None if fabric is None else fabric.state in _FABRIC_PENDING,
        compute_mode=None if mig_enabled else card.get("ComputeMode"),
        power_brake=None if slowdowns is None else bool(slowdowns & _POWER_BRAKE),
        unlicensed=_is_unlicensed(card) if virtualization == _VGPU else None,
        passed_through=virtualization == _PASSTHROUGH,
    )
    return _with_witnesses(vitals, card)


def _with_witnesses(vitals: Vitals, card: Queries) -> Vitals:
    """Adds which of the queries that reach the GPU work, and which fail."""
    answering, errors = [], {}
    for name, arguments in _WITNESSES.items():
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


def fabric_info(handle: Handle) -> Any:
    """The driver's structure, or None. Its status means something only once it is completed."""
    newer, older = pynvml.c_nvmlGpuFabricInfoV_t(), pynvml.c_nvmlGpuFabricInfo_t()
    queries = (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.nvmlDeviceGetGpuFabricInfo)
    for query, info in zip(queries, (newer, older), strict=True):
        if optional(query, handle, ctypes.byref(info)) is not None:
            return info
    return None


def _is_unlicensed(card: Queries) -> bool | None:
    licences = card.get("GridLicensableFeatures")
    if not (licences and licences.isGridLicenseSupported):
        return None
    features = licences.gridLicensableFeatures[: licences.licensableFeaturesCount]
    return not any(feature.featureState for feature in features)


class ChangeDetector:
    """A check of one GPU against its last reading, cheap enough to make twice a second."""

    def __init__(self, gpu: Gpu, handle: Handle) -> None:
        self._gpu, self._card = gpu, Queries(handle)
        self._slow_due = time.monotonic() + _SLOW_PERIOD

    def hurry(self, event: Event) -> None:
        """Has the next check read all the vitals, if the event is this GPU's."""
        if event.gpu == self._gpu.uuid:
            self._slow_due = 0.0

    def has_changed(self) -> bool:
        """Whether the GPU has changed. Raises NVMLError if a query that worked now fails."""
        gpu, card = self._gpu, self._card
        if card.get("UUID") not in (None, gpu.uuid) or self._have_vitals_changed():
            return True
        mode = card.get("MigMode") if gpu.mig_capable else None
        if not mode:
            return False
        pending_mode = not gpu.mig_enabled if gpu.mig_pending else gpu.mig_enabled
        return bool(mode != [gpu.mig_enabled, pending_mode])

    def _have_vitals_changed(self) -> bool:
        card, known = self._card, self._gpu.vitals
        if (now := time.monotonic()) >= self._slow_due:
            self._slow_due = now + _SLOW_PERIOD
            fresh = vars(read_vitals(card, self._gpu.mig_enabled))
            return any(fresh[name] not in (None, value) for name, value in vars(known).items())
        if known.recovery_action is not None:
            action = read_fields(card, _RECOVERY_ACTION).get(_RECOVERY_ACTION)
            if action is not None:
                return action != known.recovery_action
        witness = next(iter(known.answering or _WITNESSES))
        card.get(witness, *_WITNESSES[witness])
        if card.error and known.answering:
            raise pynvml.NVMLError(card.error)
        return False
