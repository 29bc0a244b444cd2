"""The driver's events for the GPUs of one session."""

import ctypes
import time
from collections.abc import Callable

import pynvml

from nomad_gpu.model import Event, EventType
from nomad_gpu.nvidia.child.calls import Handle, optional
from nomad_gpu.text import printable

_NO_INSTANCE = 0xFFFFFFFF
_WAIT_MS = 5000
_FAILURES_THAT_LAST = 50  # waits in a row, which take 5 s


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class Events:
    """One NVML event set, and the GPUs that are registered with it."""

    def __init__(self) -> None:
        self._set: Handle = None
        self._failures = 0
        self._uuids: dict[int | None, str] = {}

    @property
    def are_failing(self) -> bool:
        """Whether the driver took the registrations, but fails every wait for an event."""
        return self._failures >= _FAILURES_THAT_LAST

    def listen(self, handle: Handle) -> set[EventType]:
        """Registers for a GPU's events, and returns the kinds that the driver will report."""
        if self._set is None:
            self._set = optional(pynvml.nvmlEventSetCreate)
        if self._set is None:
            return set()
        self._uuids[_address(handle)] = printable(pynvml.nvmlDeviceGetUUID(handle))

        def register(kind: EventType) -> bool:
            pynvml.nvmlDeviceRegisterEvents(handle, int(kind), self._set)
            return True

        # One by one: a single unsupported bit fails the whole call.
        return {kind for kind in EventType if optional(register, kind)}

    def forward(self, deliver: Callable[[Event], None]) -> None:
        """Delivers each event, for ever. It has its own thread, so a hung query loses none."""
        while self._set is not None:
            try:
                data = pynvml.nvmlEventSetWait(self._set, _WAIT_MS)
            except pynvml.NVMLError as error:
                if error.value == pynvml.NVML_ERROR_TIMEOUT:  # which can come at once
                    self._failures = 0
                    time.sleep(0.01)
                else:  # any lost GPU fails the wait
                    self._failures += 1
                    time.sleep(0.1)
                continue
            self._failures = 0
            if uuid := self._uuids.get(_address(data.device)):
                instance = None if data.gpuInstanceId == _NO_INSTANCE else data.gpuInstanceId
                deliver(Event(uuid, data.eventType, data.eventData, instance))
