"""The process that loads NVML. It answers one request at a time, and never outlives its parent."""

import ctypes
import os
import select
import sys
import threading
from contextlib import suppress
from typing import Any, NoReturn

import pynvml

from nomad_gpu import installation
from nomad_gpu.errors import DriverError, NomadGpuError
from nomad_gpu.model import Event, EventType, Gpu, Process, Profile
from nomad_gpu.nvidia import host, mig_tables, reader
from nomad_gpu.nvidia.calls import Handle
from nomad_gpu.nvidia.channel import Channel, Mark
from nomad_gpu.nvidia.events import Events
from nomad_gpu.nvidia.sampler import Fields, Sampler
from nomad_gpu.nvidia.vitals import Pulse
from nomad_gpu.paths import simulator_folder

_START_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 was not found; "
    "install the NVIDIA driver, or run ldconfig if it is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA kernel module is not loaded; "
    "run `modprobe nvidia`, and look in dmesg if that fails",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the NVIDIA library and kernel module differ in "
    "version, as after an upgrade; reload the module or reboot",
    pynvml.NVML_ERROR_NO_PERMISSION: "this user may not open the NVIDIA driver; run as root",
}


class Requests:
    """What the parent may ask, by name."""

    def __init__(self, event_pipe: Channel, mark: Mark) -> None:
        self._event_pipe, self._mark = event_pipe, mark
        self._events = Events()
        self._handles: dict[int, Handle] = {}
        self._devices: dict[int, dict[str, Handle]] = {}
        self._count = 0
        self._confirmable: dict[int, Gpu | None] = {}
        self._pulses: dict[int, Pulse] = {}
        self._samplers: dict[int, Sampler] = {}

    def greet(self) -> object:
        """Apart from start, so that a slow interpreter is never taken for a hung driver."""
        if folder := simulator_folder():
            from nomad_gpu.sim.library import load

            pynvml.nvmlLib = load(folder)
        return installation.stamp()

    def record(self, index: int) -> None:
        from nomad_gpu.sim.answers import Recorder

        with suppress(OSError):  # start() says that there is no library
            pynvml.nvmlLib = Recorder(pynvml.nvmlLib or ctypes.CDLL("libnvidia-ml.so.1"), index)

    def recorded(self) -> object:
        return pynvml.nvmlLib.answers

    def start(self) -> int:
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            reason = _START_FAILURES.get(error.value, f"NVML did not start: {error}")
            raise DriverError(reason, error.value) from None
        self._count = int(pynvml.nvmlDeviceGetCount())
        return self._count

    def read_gpu(self, index: int) -> Gpu:
        handle = self._handles[index] = pynvml.nvmlDeviceGetHandleByIndex(index)
        heard = self._events.listen(handle)  # first, so that no change falls between the two
        gpu, mig_handles = reader.read_gpu(index, handle)
        self._devices[index] = mig_handles if gpu.mig_enabled else {gpu.uuid: handle}
        self._samplers[index] = Sampler(gpu, handle, mig_handles)
        self._pulses[index] = Pulse(gpu, handle)
        # A session can miss MIG changes made outside it, so it needs some other word of them.
        told = EventType.MIG_CHANGE in heard or any(host.mig_tree([gpu.minor or 0]).values())
        self._confirmable[index] = gpu if told or not gpu.mig_enabled else None
        return gpu

    def is_as_read(self, index: int) -> bool:
        """Reads all of it again. False too if only a new session can tell."""
        if not (gpu := self._confirmable[index]) or pynvml.nvmlDeviceGetCount() != self._count:
            return False
        return reader.read_gpu(index, self._handles[index])[0] == gpu

    def has_changed(self, index: int) -> bool:
        return self._pulses[index].has_changed()

    def sample(self, index: int) -> dict[str, Fields]:
        return self._samplers[index].sample()

    def each(self, request: str, indexes: list[int]) -> dict[int, object]:
        """The mark tells the parent which GPU is being asked, should this hang."""
        answers = {}
        for position, index in enumerate(indexes):
            self._mark.set(position)
            answers[index] = _answer(self, request, (index,))
        return answers

    def processes(self, index: int) -> list[Process]:
        return reader.read_processes(self._devices[index])

    def forward_events(self) -> None:
        def deliver(event: Event) -> None:
            for pulse in self._pulses.values():
                pulse.hurry(event)
            self._event_pipe.send(event)

        threading.Thread(target=self._events.forward, args=[deliver], daemon=True).start()

    def compute_mode(self, index: int) -> int:
        return int(pynvml.nvmlDeviceGetComputeMode(self._handles[index]))

    def set_compute_mode(self, index: int, mode: int) -> None:
        pynvml.nvmlDeviceSetComputeMode(self._handles[index], mode)

    def profiles(self, index: int) -> list[Profile]:
        return mig_tables.read_profiles(self._handles[index])

    def perform(self, index: int, step: Any) -> None:
        from nomad_gpu.nvidia import writer  # few sessions write, and every one pays for an import

        writer.perform(self._handles[index], step)


def _exit_with_parent(descriptor: int) -> NoReturn:
    """Runs in its own thread, because the main one may be stuck in the driver."""
    hangup = select.poll()
    hangup.register(descriptor, select.POLLHUP)
    hangup.poll()
    os._exit(0)


def _answer(requests: Requests, name: str, arguments: tuple[object, ...]) -> object:
    try:
        return getattr(requests, name)(*arguments)
    except pynvml.NVMLError as error:
        return DriverError(f"{error} (NVML error {error.value})", error.value)
    except NomadGpuError as error:
        return error
    except Exception as error:
        import traceback

        place = traceback.extract_tb(error.__traceback__)[-1]
        return DriverError(f"unexpected {error!r} in {place.name}, line {place.lineno}")


def main(descriptor: int, events: int, mark: int) -> NoReturn:
    threading.Thread(target=_exit_with_parent, args=[descriptor], daemon=True).start()
    parent, requests = Channel(descriptor), Requests(Channel(events), Mark(mark))
    while True:
        request: Any = parent.receive()
        parent.send(_answer(requests, *request))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
