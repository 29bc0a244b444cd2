"""The plumbing of the simulated libnvidia-ml: symbols, handles and out-parameters.

pynvml calls these objects just as it calls the C library, with ctypes arguments.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, BinaryIO

from nomad_gpu.sim.catalog import CatalogProfile
from nomad_gpu.sim.hardware import Compute, SimulatedCard, SimulatedInstance
from nomad_gpu.sim.node import SimulatedNode
from nomad_gpu.sim.nvml.codes import CallRefused, Code, require

Pointer = Any
Call = Callable[..., None]

# NVIDIA's library still answers these for a GPU whose every kernel call fails.
_FROM_MEMORY = {
    f"nvmlDeviceGet{query}"
    for query in (
        "HandleByIndex_v2",
        "UUID",
        "MinorNumber",
        "MigMode",
        "MaxMigDeviceCount",
        "PersistenceMode",
        "CudaComputeCapability",
    )
}
# And it calls these unsupported there, which hides the error.
_SEEMINGLY_UNSUPPORTED = {
    "nvmlDeviceGetPowerUsage",
    "nvmlDeviceGetTotalEccErrors",
    "nvmlDeviceGetUtilizationRates",
    "nvmlDeviceGetComputeRunningProcesses_v3",
    "nvmlDeviceRegisterEvents",
}
# And these for a MIG device that has been removed, until the next look-up of a slot.
_AFTER_REMOVAL = {
    f"nvmlDeviceGet{query}" for query in ("UUID", "GpuInstanceId", "ComputeInstanceId")
}
# The driver branches that first had these.
_SINCE = {
    "nvmlDeviceCreateGpuInstanceWithPlacement": 470,
    "nvmlDeviceGetGpuInstancePossiblePlacements_v2": 470,
    "nvmlDeviceGetComputeRunningProcesses_v3": 510,
    "nvmlDeviceGetGraphicsRunningProcesses_v3": 510,
    "nvmlDeviceGetMPSComputeRunningProcesses_v3": 510,
    "nvmlGpmQueryDeviceSupport": 520,
    "nvmlDeviceGetGpuFabricInfo": 525,
    "nvmlGpuInstanceCreateComputeInstanceWithPlacement": 525,
    "nvmlDeviceGetCurrentClocksEventReasons": 535,
    "nvmlDeviceGetGpuFabricInfoV": 550,
    "nvmlDeviceGetProcessesUtilizationInfo": 550,
    "nvmlDeviceGetTemperatureV": 565,
}


class Kind(Enum):
    """The kind of thing that a handle refers to."""

    GPU = auto()
    MIG = auto()
    GPU_INSTANCE = auto()
    COMPUTE_INSTANCE = auto()
    EVENT_SET = auto()


@dataclass(frozen=True)
class Handle:
    """What one of the library's opaque pointers stands for."""

    kind: Kind
    gpu: str  # its UUID
    gpu_instance: int = 0
    compute_instance: int = 0
    slot: int = 0  # a MIG handle stands for this, and so for whichever device is in it


@dataclass(frozen=True)
class Target:
    """What a call's first argument refers to."""

    library: Library
    handle: Handle
    card: SimulatedCard

    @property
    def is_mig(self) -> bool:
        return self.handle.kind is Kind.MIG

    @property
    def instance(self) -> SimulatedInstance:
        return self.card.instance(self.handle.gpu_instance)

    @property
    def compute(self) -> Compute:
        require(self.handle.compute_instance in self.instance.compute, Code.NOT_FOUND)
        return self.instance.compute[self.handle.compute_instance]

    @property
    def profile(self) -> CatalogProfile:
        return self.card.model.profile(self.instance.profile)

    def hold(self, instance_id: int, kernel_calls: int = 1) -> None:
        """Takes the time of that many calls, in which nobody can remove the GPU instance."""
        node = self.library.node
        if latency := node.read().latency:
            with node.open_handle(self.card.name_of_hold(instance_id)):
                time.sleep(latency * kernel_calls)


_SYMBOLS: dict[str, tuple[Call, tuple[Kind, ...]]] = {}


def symbol(name: str, *kinds: Kind) -> Callable[[Call], Call]:
    """Define a C function. It gets a Target if it takes one of these handles, else the Library."""

    def define(call: Call) -> Call:
        _SYMBOLS[name] = call, kinds
        return call

    return define


def pointee(pointer: Pointer) -> Any:
    return pointer._obj  # what ctypes.byref() was given


def put(pointer: Pointer, value: int) -> None:
    pointee(pointer).value = value


def fill(pointer: Pointer, **fields: object) -> None:
    for name, value in fields.items():
        setattr(pointee(pointer), name, value)


def put_text(buffer: Any, text: str) -> None:
    require(len(text.encode()) < len(buffer), Code.INSUFFICIENT_SIZE)
    buffer.value = text.encode()


class Library:
    """The simulated libnvidia-ml of one process. Its attributes are the C functions."""

    def __init__(self, node: SimulatedNode) -> None:
        self.node = node
        self.handles_open: dict[str, BinaryIO] = {}  # by UUID, and "driver"
        self.gpus: list[str] = []  # the UUIDs of those that this process opened, in its own order
        # By UUID and slot, as of the latest look-up: the ids of a GPU and a compute instance.
        self.slots: dict[str, dict[int, tuple[int, int]]] = {}
        self.profile_ids: dict[Handle, int] = {}  # of the GPU instances, as first seen
        self.compute_profiles_asked: set[tuple[str, int]] = set()  # by UUID and id
        self.gpm_prepared: set[object] = set()  # what has had its slow first sample
        self.wanted_events: dict[str, int] = {}  # by UUID; a process has one event set
        self.last_event = 0
        # By address: when each GPM sample was taken, and its metrics. None until it is.
        self.gpm_samples: dict[int, tuple[float, dict[int, float]] | None] = {}
        self._handles: list[Handle] = []
        self._tally = node.tally.open("ab", 0) if node.tally.exists() else None

    def __getattr__(self, name: str) -> Callable[..., int]:
        machine = self.node.read()
        too_new = machine.branch < _SINCE.get(name, 0)
        if name not in _SYMBOLS or name in machine.missing_symbols or too_new:
            raise AttributeError(name)

        def function(*arguments: Any) -> int:
            plain = [each.value if _is_number(each) else each for each in arguments]
            try:
                self._call(name, plain)
            except CallRefused as refusal:
                return int(refusal.code)
            return 0

        return function

    def _call(self, name: str, arguments: list[Any]) -> None:
        call, kinds = _SYMBOLS[name]
        if self._tally:
            self._tally.write(b".")
        require(self.handles_open or name == "nvmlInitWithFlags", Code.UNINITIALIZED)
        require(name not in self.node.read().retired_symbols, Code.DEPRECATED)
        if not kinds:
            call(self, *arguments)
            return
        number = ctypes.c_void_p.from_buffer(arguments[0]).value or 0
        require(0 < number <= len(self._handles), Code.INVALID_ARGUMENT)
        handle = self._handles[number - 1]
        is_mig = handle.kind is Kind.MIG
        card = self.reach(handle.gpu, name, waits=not is_mig)
        require(handle.kind in kinds, Code.INVALID_ARGUMENT)
        target = Target(self, self._in_slot(handle, card, name) if is_mig else handle, card)
        if is_mig:
            target.hold(target.handle.gpu_instance)
        call(target, *arguments[1:])

    def _in_slot(self, handle: Handle, card: SimulatedCard, name: str) -> Handle:
        """A MIG handle with the ids of the device in its slot, if that answers this call."""
        slots = self.slots[handle.gpu]
        require(handle.slot in slots, Code.INVALID_ARGUMENT)
        ids = slots[handle.slot]
        require(ids in card.slots() or name in _AFTER_REMOVAL, Code.NO_PERMISSION)
        return replace(handle, gpu_instance=ids[0], compute_instance=ids[1])

    def reach(self, uuid: str, name: str, waits: bool = True) -> SimulatedCard:
        """The GPU, if it answers this call. `waits` has that take the machine's latency."""
        if waits and (latency := self.node.read().latency):
            time.sleep(latency)
        while (card := self.node.read().card(uuid)).hung or name in card.hanging_calls:
            time.sleep(0.05)
        require(not card.off_the_bus, Code.GPU_IS_LOST)
        if code := card.errors.get("*") or card.errors.get(name) or card.model.errors.get(name):
            raise CallRefused(code)
        if card.kernel_error and name not in _FROM_MEMORY:
            require(name not in _SEEMINGLY_UNSUPPORTED, Code.NOT_SUPPORTED)
            raise CallRefused(card.kernel_error)
        return card

    def address_of(self, handle: Handle, like: Any) -> Any:
        """A handle as a C pointer of the same type as `like`."""
        if handle not in self._handles:
            self._handles.append(handle)
        return ctypes.cast(self._handles.index(handle) + 1, type(like))

    def put_handle(self, pointer: Pointer, handle: Handle) -> None:
        out = pointee(pointer)
        ctypes.pointer(out)[0] = self.address_of(handle, out)


def _is_number(argument: object) -> bool:
    return isinstance(argument, ctypes.c_uint | ctypes.c_int | ctypes.c_ulonglong)
