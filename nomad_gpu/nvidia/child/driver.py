"""The child's answer to each request in nvidia/requests.py."""

import ctypes
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pynvml

from nomad_gpu import installation
from nomad_gpu.core.mig.steps import Step
from nomad_gpu.errors import CannotHideError, DriverError, NomadGpuError, Problem
from nomad_gpu.model import Event, EventType, Gpu, Process, ProcessWork, Profile
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.channel import Channel, Progress
from nomad_gpu.nvidia.child import fabric, mig_tables, mig_writer, process_lists, reader
from nomad_gpu.nvidia.child.calls import Handle, optional
from nomad_gpu.nvidia.child.changes import ChangeDetector
from nomad_gpu.nvidia.child.events import Events
from nomad_gpu.nvidia.child.process_work import ProcessMeter
from nomad_gpu.nvidia.child.sampler import Sampler
from nomad_gpu.nvidia.requests import PlainReadings, Requests
from nomad_gpu.paths import simulator_folder
from nomad_gpu.text import printable

_START_FAILURES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: Problem(
        "libnvidia-ml.so.1 was not found",
        fix="install the NVIDIA driver, or run ldconfig if it is installed",
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: Problem(
        "the NVIDIA kernel module is not loaded",
        fix="run `modprobe nvidia`, and look in dmesg if that fails",
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: Problem(
        "the NVIDIA library and kernel module differ in version, as after an upgrade",
        fix="reload the module or reboot",
    ),
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: Problem(
        "the NVIDIA driver is too old", fix="install R450 or newer"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: Problem(
        "this user may not open the NVIDIA driver", fix="run as root"
    ),
}


@dataclass(frozen=True)
class _Opened:
    """A GPU that this session has read."""

    gpu: Gpu
    handle: Handle
    devices: dict[str, Handle]  # by UUID
    sampler: Sampler
    process_meter: ProcessMeter
    changes: ChangeDetector
    confirmable: bool  # whether this session would learn of a MIG change made outside it


class Driver(Requests):
    """The NVML session of this process, and the GPUs that it has read."""

    def __init__(self, event_channel: Channel, progress: Progress, hiding_error: str) -> None:
        self._event_channel = event_channel
        self._progress = progress
        self._hiding_error = hiding_error
        self._events = Events()
        self._opened: dict[str, _Opened] = {}

    def answer(self, name: str, *arguments: object, **keywords: object) -> object:
        """The answer to the request of that name, or the error for the parent to raise."""
        try:
            return getattr(self, name)(*arguments, **keywords)
        except pynvml.NVMLError as error:
            return DriverError(f"{error} (NVML error {error.value})", error.value)
        except NomadGpuError as error:
            return error
        except Exception as error:
            import traceback

            place = traceback.extract_tb(error.__traceback__)[-1]
            return DriverError(f"unexpected {error!r} in {place.name}, line {place.lineno}")

    def each(self, name: str, uuids: list[str]) -> dict[str, Any]:
        answers = {}
        for uuid in uuids:
            answers[uuid] = self.answer(name, uuid)
            self._progress.report_one()
        return answers

    def greet(self) -> tuple[int, int] | None:
        if folder := simulator_folder():
            from nomad_gpu.sim.nvml.library import load

            pynvml.nvmlLib = load(folder)
        return installation.stamp()

    def record(self, position: int) -> None:
        from nomad_gpu.sim.nvml.recording import Recorder

        with suppress(OSError):  # start() says that there is no library
            pynvml.nvmlLib = Recorder(pynvml.nvmlLib or ctypes.CDLL("libnvidia-ml.so.1"), position)

    def recorded(self) -> list[Any]:
        return list(pynvml.nvmlLib.answers)

    def start(self) -> int:
        if self._hiding_error:
            raise CannotHideError(self._hiding_error)
        try:
            pynvml.nvmlInit()
        except pynvml.NVMLError as error:
            problem = _START_FAILURES.get(error.value, Problem(f"NVML did not start: {error}"))
            raise DriverError(problem.cause, error.value, fix=problem.fix) from None
        return int(pynvml.nvmlDeviceGetCount())

    def identify(self, position: int) -> tuple[str, int | None]:
        handle = pynvml.nvmlDeviceGetHandleByIndex(position)
        uuid = printable(pynvml.nvmlDeviceGetUUID(handle))
        return uuid, optional(pynvml.nvmlDeviceGetMinorNumber, handle)

    def read_gpu(self, position: int, listen: bool) -> Gpu:
        handle = pynvml.nvmlDeviceGetHandleByIndex(position)
        # Listening comes before reading, so that no change falls between the two.
        event_types = self._events.listen(handle) if listen else set()
        gpu, mig_handles = reader.read_gpu(position, handle)
        if (first := self._opened.get(gpu.uuid)) and first.gpu.index < position:
            return gpu  # a second card with that UUID, which is not offered
        sees_mig_changes = EventType.MIG_CHANGE in event_types or any(
            driver_files.mig_tree([gpu.minor or 0]).values()
        )
        self._opened[gpu.uuid] = _Opened(
            gpu,
            handle,
            mig_handles if gpu.mig_enabled else {gpu.uuid: handle},
            Sampler(gpu, handle, mig_handles),
            ProcessMeter(handle),
            ChangeDetector(gpu, handle),
            confirmable=sees_mig_changes or not gpu.mig_enabled,
        )
        return replace(gpu, sends_xids=EventType.XID in event_types) if listen else gpu

    def is_as_read(self, uuid: str) -> bool:
        opened = self._opened[uuid]
        if not opened.confirmable:
            return False
        return reader.read_gpu(opened.gpu.index, opened.handle)[0] == opened.gpu

    def has_changed(self, uuid: str) -> bool:
        return self._opened[uuid].changes.has_changed()

    def sample(self, uuid: str) -> dict[str, PlainReadings]:
        return self._opened[uuid].sampler.sample()

    def prepare_gpm(self, uuid: str) -> bool:
        return self._opened[uuid].sampler.prepare_gpm()

    def sample_with_extras(self, uuid: str) -> dict[str, PlainReadings]:
        self._opened[uuid].sampler.read_extras()
        return self.sample(uuid)

    def process_work(self, uuid: str) -> tuple[str, list[ProcessWork] | None]:
        return uuid, self._opened[uuid].process_meter.read()

    def refusals(self, uuid: str) -> dict[str, int]:
        opened = self._opened[uuid]
        found = opened.sampler.refusals()
        if opened.process_meter.refusal is not None:
            found["ProcessUtilization"] = opened.process_meter.refusal
        return found

    def processes(self, uuid: str) -> list[Process]:
        opened = self._opened[uuid]
        return process_lists.read_processes(opened.devices, opened.gpu.driver_version)

    def large_processes(self, uuid: str) -> list[Process]:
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
                opened.changes.hurry(event)
            self._event_channel.send(event)

        threading.Thread(target=self._events.forward, args=[deliver], daemon=True).start()

    def events_are_failing(self) -> bool:
        return self._events.are_failing

    def start_cuda(self) -> int:
        return fabric.start_cuda()

    def compute_mode(self, uuid: str) -> int:
        return int(pynvml.nvmlDeviceGetComputeMode(self._opened[uuid].handle))

    def set_compute_mode(self, uuid: str, mode: int) -> None:
        pynvml.nvmlDeviceSetComputeMode(self._opened[uuid].handle, mode)

    def profiles(self, uuid: str) -> list[Profile]:
        if profiles := mig_tables.read_profiles(self._opened[uuid].handle):
            return profiles
        raise DriverError("the driver lists none")

    def perform(self, uuid: str, step: Step) -> None:
        mig_writer.perform(self._opened[uuid].handle, step)
