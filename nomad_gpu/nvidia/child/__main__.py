"""The process that loads NVML. It answers one request at a time, and never outlives its parent."""

import ctypes
import os
import select
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import pynvml

from nomad_gpu import installation
from nomad_gpu.errors import CannotHideError, DriverError, NomadGpuError
from nomad_gpu.model import Event, EventType, Gpu, Process, Profile
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.channel import Channel, Mark
from nomad_gpu.nvidia.child import hiding, mig_tables, process_lists, reader
from nomad_gpu.nvidia.child.calls import Handle, optional
from nomad_gpu.nvidia.child.events import Events
from nomad_gpu.nvidia.child.sampler import Fields, Sampler
from nomad_gpu.nvidia.child.vitals import ChangeDetector
from nomad_gpu.paths import simulator_folder
from nomad_gpu.text import printable

_START_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 was not found; "
    "install the NVIDIA driver, or run ldconfig if it is installed",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA kernel module is not loaded; "
    "run `modprobe nvidia`, and look in dmesg if that fails",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the NVIDIA library and kernel module differ in "
    "version, as after an upgrade; reload the module or reboot",
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: "the NVIDIA driver is too old; install R450 or newer",
    pynvml.NVML_ERROR_NO_PERMISSION: "this user may not open the NVIDIA driver; run as root",
}


@dataclass(frozen=True)
class _Opened:
    """A GPU that this session has read."""

    gpu: Gpu
    handle: Handle
    devices: dict[str, Handle]  # by UUID
    sampler: Sampler
    pulse: ChangeDetector
    confirmable: bool  # whether this session would learn of a MIG change made outside it


class Requests:
    """What the parent may ask, by name.

    A position is this session's own index of a GPU. Once a GPU is read, it goes by its UUID.
    """

    def __init__(self, event_pipe: Channel, mark: Mark, hiding_error: str) -> None:
        self._event_pipe, self._mark, self._hiding_error = event_pipe, mark, hiding_error
        self._events = Events()
        self._opened: dict[str, _Opened] = {}

    def greet(self) -> object:
        """Apart from start, so that a slow interpreter is never taken for a hung driver."""
        if folder := simulator_folder():
            from nomad_gpu.sim.nvml.library import load

            pynvml.nvmlLib = load(folder)
        return installation.stamp()

    def record(self, index: int) -> None:
        from nomad_gpu.sim.nvml.recording import Recorder

        with suppress(OSError):  # start() says that there is no library
            pynvml.nvmlLib = Recorder(pynvml.nvmlLib or ctypes.CDLL("libnvidia-ml.so.1"), index)

    def recorded(self) -> object:
        return pynvml.nvmlLib.answers

    def start(self) -> int:
        """Opens every GPU that is not hidden, and returns how many."""
        if self._hiding_error:
            raise CannotHideError(self._hiding_error)
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            reason = _START_FAILURES.get(error.value, f"NVML did not start: {error}")
            raise DriverError(reason, error.value) from None
        return int(pynvml.nvmlDeviceGetCount())

    def identify(self, position: int) -> tuple[str, int | None]:
        """The UUID and the minor number, which even a lost GPU may still give."""
        handle = pynvml.nvmlDeviceGetHandleByIndex(position)
        uuid = printable(pynvml.nvmlDeviceGetUUID(handle))
        return uuid, optional(pynvml.nvmlDeviceGetMinorNumber, handle)

    def read_gpu(self, position: int, listen: bool) -> Gpu:
        handle = pynvml.nvmlDeviceGetHandleByIndex(position)
        # First, so that no change falls between the two.
        heard = self._events.listen(handle) if listen else set()
        gpu, mig_handles = reader.read_gpu(position, handle)
        told = EventType.MIG_CHANGE in heard or any(
            driver_files.mig_tree([gpu.minor or 0]).values()
        )
        self._opened[gpu.uuid] = _Opened(
            gpu,
            handle,
            mig_handles if gpu.mig_enabled else {gpu.uuid: handle},
            Sampler(gpu, handle, mig_handles),
            ChangeDetector(gpu, handle),
            confirmable=told or not gpu.mig_enabled,
        )
        return replace(gpu, sends_xids=EventType.XID in heard) if listen else gpu

    def is_as_read(self, uuid: str) -> bool:
        """Reads all of it again. False too if only a new session can tell."""
        opened = self._opened[uuid]
        if not opened.confirmable:
            return False
        return reader.read_gpu(opened.gpu.index, opened.handle)[0] == opened.gpu

    def has_changed(self, uuid: str) -> bool:
        return self._opened[uuid].pulse.has_changed()

    def sample(self, uuid: str) -> dict[str, Fields]:
        return self._opened[uuid].sampler.sample()

    def each(self, request: str, uuids: list[str]) -> dict[str, object]:
        """The mark tells the parent which GPU is being asked, should this hang."""
        answers = {}
        for number, uuid in enumerate(uuids):
            self._mark.set(number)
            answers[uuid] = _answer(self, request, (uuid,))
        return answers

    def processes(self, uuid: str) -> list[Process]:
        opened = self._opened[uuid]
        return process_lists.read_processes(opened.devices, opened.gpu.driver_version)

    def large_processes(self, uuid: str) -> list[Process]:
        """Those on the devices that are over half full. The lists are slow, so only those."""
        opened = self._opened[uuid]
        full = {
            device: handle
            for device, handle in opened.devices.items()
            if process_lists.is_over_half_full(handle)
        }
        return process_lists.read_processes(full, opened.gpu.driver_version)

    def forward_events(self) -> None:
        def deliver(event: Event) -> None:
            for opened in self._opened.values():
                opened.pulse.hurry(event)
            self._event_pipe.send(event)

        threading.Thread(target=self._events.forward, args=[deliver], daemon=True).start()

    def events_are_failing(self) -> bool:
        return self._events.are_failing

    def compute_mode(self, uuid: str) -> int:
        return int(pynvml.nvmlDeviceGetComputeMode(self._opened[uuid].handle))

    def set_compute_mode(self, uuid: str, mode: int) -> None:
        pynvml.nvmlDeviceSetComputeMode(self._opened[uuid].handle, mode)

    def profiles(self, uuid: str) -> list[Profile]:
        return mig_tables.read_profiles(self._opened[uuid].handle)

    def perform(self, uuid: str, step: Any) -> None:
        from nomad_gpu.nvidia.child import (
            mig_writer,  # few sessions write, and every one pays for an import
        )

        mig_writer.perform(self._opened[uuid].handle, step)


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


def main(descriptor: int, events: int, mark: int, nodes_to_hide: list[str]) -> NoReturn:
    hiding_error = ""
    if nodes_to_hide:
        try:
            hiding.hide(nodes_to_hide)
        except OSError as error:
            hiding_error = f"this process may not make a mount namespace ({error.strerror})"
    threading.Thread(target=_exit_with_parent, args=[descriptor], daemon=True).start()
    parent, requests = Channel(descriptor), Requests(Channel(events), Mark(mark), hiding_error)
    while True:
        request: Any = parent.receive()
        parent.send(_answer(requests, *request))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4:])
