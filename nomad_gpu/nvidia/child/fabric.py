"""Reads how a GPU stands with its NVLink fabric, and whether CUDA starts without that."""

import ctypes
import os
from dataclasses import replace
from typing import Any

import pynvml

from nomad_gpu.model import CUDA_UNTOLD, Vitals
from nomad_gpu.nvidia.child.calls import Handle, device_get, optional
from nomad_gpu.nvidia.driver_files import has_nvswitches
from nomad_gpu.paths import simulator_folder
from nomad_gpu.processes import all_pids, read_proc

_NO_FABRIC, _PENDING, _COMPLETED = 0, (1, 2), 3  # states
_UNHEALTHY, _LIMITED = 2, 3  # summaries
# The parts of the health mask, each as its lowest bit and its width.
_DEGRADED, _ROUTE_UNHEALTHY, _CONFIGURATION = (0, 2), (4, 2), (8, 4)
_TRUE, _CORRECT = 1, 1  # their values. 0 is unknown, and a configuration above 1 is a wrong one

# Older releases of the binding lack version 3, and give version 1 the wrong layout.
_V1: list[Any] = [
    ("clusterUuid", ctypes.c_uint8 * 16),
    ("status", ctypes.c_uint),
    ("cliqueId", ctypes.c_uint),
    ("state", ctypes.c_uint8),
]
_V2 = [("version", ctypes.c_uint), *_V1, ("healthMask", ctypes.c_uint)]
_V3 = [*_V2, ("healthSummary", ctypes.c_uint8)]
_STRUCTURES = {
    version: type("FabricInfo", (ctypes.Structure,), {"_fields_": fields})
    for version, fields in ((3, _V3), (2, _V2), (1, _V1))
}


class _FabricManager:
    """Fabric Manager's process. Its pid is remembered, so that /proc is rarely searched."""

    def __init__(self) -> None:
        self._pid = 0

    def runs(self) -> bool:
        if not self._is_it(self._pid):
            self._pid = next(filter(self._is_it, all_pids()), 0)
        return bool(self._pid)

    @staticmethod
    def _is_it(pid: int) -> bool:
        return read_proc(pid, "cmdline").partition("\0")[0].endswith("nv-fabricmanager")


_fabric_manager = _FabricManager()


def _fabric_info(handle: Handle) -> Any:
    """The newest of the structures that the driver fills in, or None."""
    for version, structure in _STRUCTURES.items():
        info, query = structure(), "GpuFabricInfo"
        if version > 1:
            info.version = version << 24 | ctypes.sizeof(info)
            query = "GpuFabricInfoV"
        if optional(device_get, query, handle, ctypes.byref(info)) is not None:
            return info
    return None


def with_fabric(vitals: Vitals, handle: Handle, mig_enabled: bool) -> Vitals:
    """Adds the fabric's state. Its status and health mean something only once it is completed."""
    info = _fabric_info(handle)
    if (info is None or info.state == _NO_FABRIC) and has_nvswitches():
        # Before the H100, nothing but Fabric Manager's process shows that the fabric is set up.
        return replace(vitals, fabric_pending=not _fabric_manager.runs())
    if info is None:
        return vitals
    if info.state != _COMPLETED:
        return replace(vitals, fabric_pending=info.state in _PENDING)
    vitals = replace(vitals, fabric_pending=False, fabric_error=info.status)
    if mig_enabled:  # which shuts the links on purpose, and uses no fabric
        return vitals
    summary = getattr(info, "healthSummary", 0)
    return replace(
        vitals,
        fabric_unhealthy=_health(info, *_ROUTE_UNHEALTHY) == _TRUE or summary == _UNHEALTHY,
        fabric_misconfigured=_health(info, *_CONFIGURATION) > _CORRECT,
        fabric_degraded=_health(info, *_DEGRADED) == _TRUE or summary == _LIMITED,
    )


def _health(info: Any, lowest_bit: int, width: int) -> int:
    mask: int = getattr(info, "healthMask", 0)
    return (mask >> lowest_bit) % (1 << width)


def read_clique(handle: Handle) -> str | None:
    """The GPU's clique, as in NVIDIA's label: the cluster's UUID, a dot, and a number."""
    if (info := _fabric_info(handle)) is None:
        return None
    if info.state != _COMPLETED or info.status or not any(info.clusterUuid):
        return ""
    import uuid  # late, since few nodes are in such a fabric

    return f"{uuid.UUID(bytes=bytes(info.clusterUuid))}.{info.cliqueId}"


def start_cuda() -> int:
    """What cuInit answers for the GPUs that this process can open. It makes no context."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ["CUDA_MPS_PIPE_DIRECTORY"] = os.devnull  # so that it joins no MPS daemon
    try:
        library = pynvml.nvmlLib if simulator_folder() else ctypes.CDLL("libcuda.so.1")
        return int(library.cuInit(0))
    except (OSError, AttributeError):
        return CUDA_UNTOLD
