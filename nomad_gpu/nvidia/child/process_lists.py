"""The processes that run on a GPU or MIG instance."""

import re
from collections.abc import Iterable, Mapping
from itertools import product
from typing import Any

import pynvml

from nomad_gpu.model import MIB, Process
from nomad_gpu.nvidia.child.calls import ABSENT, Handle, optional

_KINDS = ("Graphics", "Compute", "MPSCompute")


def list_problem(handle: Handle, driver_version: str | None) -> str:
    """Why a device's processes cannot be listed, with the fix. Nothing if they can."""
    if _garbles_lists(driver_version):
        return f"driver {driver_version} garbles process lists; upgrade to 535.98 or newer"
    try:
        _entries("Compute", handle)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            return "listing processes needs driver R450 or newer; upgrade it"
        if error.value != pynvml.NVML_ERROR_INSUFFICIENT_SIZE:  # the list grew while it was read
            return (
                f"the driver does not list its processes ({error}); see if nvidia-smi does, as root"
            )
    return ""


def _garbles_lists(driver_version: str | None) -> bool:
    """Whether the driver writes larger entries than pynvml reads, and so names wrong processes."""
    match = re.match(r"535\.(\d+)", driver_version or "")
    return match is not None and 43 <= int(match[1]) <= 86


def _entries(kind: str, handle: Handle) -> Any:
    """One of the driver's process lists. Drivers before R510 have only version 2 of the call."""
    try:
        return getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v3")(handle)
    except pynvml.NVMLError as error:
        if error.value != pynvml.NVML_ERROR_FUNCTION_NOT_FOUND:
            raise
    return getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_v2")(handle)


def read_processes(handles: Mapping[str, Handle], driver_version: str | None) -> list[Process]:
    """What runs on these devices, by UUID. The driver's three lists can overlap."""
    if _garbles_lists(driver_version):
        return []
    found = {
        (uuid, entry.pid): Process(
            entry.pid, entry.usedGpuMemory and entry.usedGpuMemory // MIB, uuid
        )
        for uuid, handle in handles.items()
        for kind in _KINDS
        for entry in optional(_entries, kind, handle) or ()
    }
    return list(found.values())


def has_process(handles: Iterable[Handle], driver_version: str | None) -> bool | None:
    """Whether any process is listed on these devices. None if a list that may have one fails."""
    if _garbles_lists(driver_version):
        return None
    answer: bool | None = False
    for handle, kind in product(handles, _KINDS):
        try:
            if _entries(kind, handle):
                return True
        except pynvml.NVMLError as error:
            if kind == "Compute" or error.value not in ABSENT:
                answer = None
    return answer


def is_over_half_full(handle: Handle) -> bool:
    memory = optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return bool(memory and memory.used * 2 > memory.total)
