"""Reads a GPU's signs of faults, and notices when they or its mode change. Runs in the child."""

import ctypes
import time

import pynvml

from nomad_gpu.model import Event, Gpu, Vitals
from nomad_gpu.nvidia.calls import Handle, Queries, optional

_SLOW_PERIOD = 5.0  # most of these come with an event, which has them read at once
_RECOVERY_ACTION, _REMAP_FAILED, _RETIRED_SINGLE, _RETIRED_DOUBLE = 230, 145, 29, 30
_FABRIC_COMPLETED = 3
_WIDE_TYPES = (pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG, pynvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG)


def read_vitals(card: Queries) -> Vitals:
    fields = _fields(card, _RECOVERY_ACTION, _REMAP_FAILED, _RETIRED_SINGLE, _RETIRED_DOUBLE)
    rows = card.get("RemappedRows")  # not supported while there are MIG instances
    remap_failed = rows[3] if rows else fields.get(_REMAP_FAILED)
    retired = [fields[each] for each in (_RETIRED_SINGLE, _RETIRED_DOUBLE) if each in fields]
    uncorrectable = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    return Vitals(
        recovery_action=fields.get(_RECOVERY_ACTION),
        uncorrectable_errors=card.get("TotalEccErrors", *uncorrectable),
        remap_failed=None if remap_failed is None else bool(remap_failed),
        retired_pages=sum(retired) if retired else None,
        fabric_error=_fabric_error(card.handle),
    )


def _fields(card: Queries, *ids: int) -> dict[int, int]:
    return {
        each.fieldId: each.value.ullVal if each.valueType in _WIDE_TYPES else each.value.uiVal
        for each in card.get("FieldValues", ids) or ()
        if each.nvmlReturn == pynvml.NVML_SUCCESS
    }


def _fabric_error(handle: Handle) -> int | None:
    newer, older = pynvml.c_nvmlGpuFabricInfoV_t(), pynvml.c_nvmlGpuFabricInfo_t()
    queries = (pynvml.nvmlDeviceGetGpuFabricInfoV, pynvml.nvmlDeviceGetGpuFabricInfo)
    for query, info in zip(queries, (newer, older), strict=True):
        if optional(query, handle, ctypes.byref(info)) is not None:
            return int(info.status) if info.state == _FABRIC_COMPLETED else None
    return None


class Pulse:
    def __init__(self, gpu: Gpu, handle: Handle) -> None:
        self._gpu, self._card = gpu, Queries(handle)
        self._slow_due = time.monotonic() + _SLOW_PERIOD

    def hurry(self, event: Event) -> None:
        if event.gpu == self._gpu.uuid:
            self._slow_due = 0.0

    def has_changed(self) -> bool:
        gpu, card = self._gpu, self._card
        if (now := time.monotonic()) >= self._slow_due:
            self._slow_due, known = now + _SLOW_PERIOD, vars(gpu.vitals)
            if any(new not in (None, known[name]) for name, new in vars(read_vitals(card)).items()):
                return True
        elif (action := gpu.vitals.recovery_action) is not None:
            if _fields(card, _RECOVERY_ACTION).get(_RECOVERY_ACTION, action) != action:
                return True
        else:  # this reaches the card, and so shows a GPU that is lost or hung
            card.get("PowerUsage")
        if card.failed and card.get("UUID") is None:
            return True  # not only an optional query: a scan would fail too
        mode = card.get("MigMode") if gpu.mig_capable else None
        return bool(mode) and mode != [gpu.mig_enabled, gpu.mig_enabled != gpu.mig_pending]
