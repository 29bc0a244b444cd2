"""The driver's events for the GPUs of one session. Runs in the child."""

import ctypes
import time

import pynvml

from nomad_gpu.model import Event, EventType
from nomad_gpu.nvidia.calls import Handle, optional
from nomad_gpu.text import printable

_NO_INSTANCE = 0xFFFFFFFF
_MOST_AT_ONCE = 100


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class Events:
    def __init__(self) -> None:
        self._set: Handle = None
        self._uuids: dict[int | None, str] = {}

    def listen(self, handle: Handle) -> None:
        if self._set is None:
            self._set = optional(pynvml.nvmlEventSetCreate)
        if self._set is not None:
            self._uuids[_address(handle)] = printable(pynvml.nvmlDeviceGetUUID(handle))
            for kind in EventType:  # one by one: a single unsupported bit fails the whole call
                optional(pynvml.nvmlDeviceRegisterEvents, handle, int(kind), self._set)

    def wait(self, seconds: float) -> list[Event]:
        """Returns at the first event, with any that are queued behind it."""
        deadline = time.monotonic() + seconds
        events: list[Event] = []
        for _ in range(_MOST_AT_ONCE if self._set is not None else 0):
            try:
                data = pynvml.nvmlEventSetWait(self._set, 0 if events else int(seconds * 1000))
            except pynvml.NVMLError:
                break  # a timeout, or some GPU is lost, which its own queries will show
            if uuid := self._uuids.get(_address(data.device)):
                instance = None if data.gpuInstanceId == _NO_INSTANCE else data.gpuInstanceId
                events.append(Event(uuid, data.eventType, data.eventData, instance))
        if not events:
            time.sleep(max(deadline - time.monotonic(), 0))
        return events
