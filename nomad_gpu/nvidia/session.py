"""One NVML session, in a child process, with a deadline on every request.

A thread stuck in the driver cannot be cancelled, but a process can be killed. Closing the
session lets go of every GPU, and a new one sees the current library and MIG layout.

A session opens every GPU as it starts, except those hidden from it. It numbers the rest from 0, so
a position in a session is not the index that nvidia-smi and Docker use.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from nomad_gpu import installation
from nomad_gpu.core.mig.steps import Step
from nomad_gpu.errors import (
    CannotHideError,
    DriverError,
    HungError,
    NoAnswerError,
    NomadGpuError,
    NotListedError,
)
from nomad_gpu.model import Event, Gpu, Process, Profile
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.channel import Channel, Mark

HUNG = "the driver does not answer"
_REPLACED = "nomad-gpu was upgraded or removed under this process, which must be started again"
_DIED = "the process that talks to the driver died"
QUERY_DEADLINE = 8.0  # a working GPU can stall for the 6 s that the driver gives its firmware
START_DEADLINE = 150.0  # without persistence mode it wakes each GPU in turn, in up to 8 s
_GREETING_DEADLINE = 35.0
WRITE_DEADLINE = 120.0  # a mode change can include a reset
_LOOK_PERIOD = 0.25
_MOST_EVENTS_AT_ONCE = 100
_MOST_STUCK_STARTS = 2
_MOST_STUCK = 20  # enough for a session and a probe on each GPU

# Children that were killed, but that the kernel has not let go.
_stuck: set[Session] = set()


class Session:
    _started = _listening = _hung = False

    def __init__(
        self,
        hide: Collection[int] = (),
        start_deadline: float = START_DEADLINE,
        meanwhile: Callable[[], None] = lambda: None,
        recording: int | None = None,
    ) -> None:
        """`hide` has the minor numbers of the GPUs that must stay closed.

        `meanwhile` is called four times a second while an answer is awaited. `recording` is the
        position of a GPU whose answers are to be kept.
        """
        if hide and not driver_files.has_nodes():
            raise CannotHideError(driver_files.NO_NODES)
        nodes = [str(node) for node in map(driver_files.gpu_node, hide) if node.exists()]
        self._meanwhile = meanwhile
        _stuck.difference_update([session for session in list(_stuck) if session.ended])
        stuck_starts = sum(not session._started for session in list(_stuck))
        if stuck_starts >= _MOST_STUCK_STARTS or len(_stuck) >= _MOST_STUCK:
            raise HungError("processes that use NVML get stuck in the kernel; reboot")
        if installation.is_replaced():
            raise DriverError(_REPLACED)
        with ExitStack() as theirs:
            pairs = [[theirs.enter_context(end) for end in socket.socketpair()] for _ in range(2)]
            mark = theirs.enter_context(Path(__file__).open("rb"))  # any file will do
            ends = [*(pair[1].fileno() for pair in pairs), mark.fileno()]
            # Nomad notices a plugin's exit only when its stdout and stderr close everywhere.
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-m", "nomad_gpu.nvidia.child", *map(str, ends), *nodes],
                pass_fds=ends,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._mark = Mark(os.dup(mark.fileno()))
            self._child, self._events = (Channel(pair[0].detach()) for pair in pairs)
        try:
            if self._ask(_GREETING_DEADLINE, "greet") != installation.LOADED:
                raise DriverError(_REPLACED)
            if recording is not None:
                self._ask(_GREETING_DEADLINE, "record", recording)
            began = time.monotonic()
            self.gpu_count: int = self._ask(start_deadline, "start")
            self.start_seconds = time.monotonic() - began
        except BaseException:
            self.close()
            raise
        self._started = True

    @property
    def ended(self) -> bool:
        """A killed child lives on for as long as it is stuck inside the kernel."""
        return self._process.poll() is not None

    @property
    def is_closed(self) -> bool:
        return self._child.descriptor < 0

    def identify(self, position: int) -> tuple[str, int | None]:
        """The UUID and the minor number of a GPU."""
        return cast(tuple[str, int | None], self._ask(QUERY_DEADLINE, "identify", position))

    def read_gpu(self, position: int, deadline: float = QUERY_DEADLINE, listen: bool = True) -> Gpu:
        """Describe a GPU, with its position as its index. Other requests then take its UUID."""
        return cast(Gpu, self._ask(deadline, "read_gpu", position, listen))

    def position_of(self, gpu: Gpu) -> int:
        """Where a GPU is in this session. The place that its index suggests is tried first."""
        failure = None
        for position in sorted(range(self.gpu_count), key=lambda position: position != gpu.index):
            try:
                if self.identify(position)[0] == gpu.uuid:
                    return position
            except NoAnswerError:
                raise
            except DriverError as error:
                failure = failure or error
        raise failure or NotListedError(f"the driver no longer lists {gpu.uuid}")

    def find(self, gpu: Gpu) -> Gpu:
        """Read a GPU again, by its UUID. It keeps the host's index that it came with."""
        return replace(self.read_gpu(self.position_of(gpu), listen=False), index=gpu.index)

    def compute_mode(self, uuid: str) -> int:
        return cast(int, self._ask(QUERY_DEADLINE, "compute_mode", uuid))

    def set_compute_mode(self, uuid: str, mode: int) -> None:
        self._ask(QUERY_DEADLINE, "set_compute_mode", uuid, mode)

    def sample(self, uuid: str) -> object:
        return self._ask(QUERY_DEADLINE, "sample", uuid)

    def each(self, request: str, uuids: Sequence[str]) -> dict[str, Any]:
        """One request about many GPUs, in one exchange. A GPU's answer may be its DriverError."""
        try:
            return cast(dict[str, Any], self._ask(QUERY_DEADLINE, "each", request, list(uuids)))
        except HungError as error:
            return {uuids[self._progress]: error}

    def processes(self, uuid: str) -> list[Process]:
        return cast(list[Process], self._ask(QUERY_DEADLINE, "processes", uuid))

    def large_processes(self, uuid: str) -> list[Process]:
        return cast(list[Process], self._ask(QUERY_DEADLINE, "large_processes", uuid))

    def listen(self) -> None:
        """Have the events of the GPUs read so far sent here. Only close() then ends the child."""
        self._ask(QUERY_DEADLINE, "forward_events")
        self._listening = True

    def wait_for_events(self, seconds: float) -> list[Event]:
        """Returns at the first event, with any that are queued behind it."""
        events: list[Event] = []
        try:
            while len(events) < _MOST_EVENTS_AT_ONCE and self._events.has_message(
                0 if events else seconds
            ):
                events.append(cast(Event, self._events.receive()))
        except (OSError, EOFError):
            if not events:
                raise NoAnswerError(_DIED) from None
        return events

    def events_are_failing(self) -> bool:
        return cast(bool, self._ask(QUERY_DEADLINE, "events_are_failing"))

    def recorded(self) -> Any:
        return self._ask(QUERY_DEADLINE, "recorded")

    def profiles(self, uuid: str) -> list[Profile]:
        return cast(list[Profile], self._ask(QUERY_DEADLINE, "profiles", uuid))

    def perform(self, uuid: str, step: Step) -> None:
        self._ask(WRITE_DEADLINE, "perform", uuid, step)

    def _ask(self, deadline: float, request: str, *arguments: object) -> Any:
        if self.is_closed:
            raise NoAnswerError(_DIED)
        if self._hung:
            raise NoAnswerError("an earlier call hangs")
        try:
            self._mark.set(0)
            self._child.send((request, arguments))
            if not self._answers_within(deadline):
                self._hung = True
                if not self._listening:  # or else it still hears of the other GPUs' faults
                    self.close()
                raise HungError(HUNG)
            answer = self._child.receive()
        except (OSError, EOFError):
            self.kill()
            raise NoAnswerError(_DIED) from None
        if isinstance(answer, NomadGpuError):
            raise answer
        return answer

    def _answers_within(self, deadline: float) -> bool:
        """The time starts again with each GPU."""
        self._progress, waited = 0, 0.0
        while not self._child.has_message(_LOOK_PERIOD):
            before, self._progress = self._progress, self._mark.get()
            waited = waited + _LOOK_PERIOD if self._progress == before else 0.0
            if waited >= deadline:
                return False
            self._meanwhile()
        return True

    def kill(self) -> None:
        """Unlike the rest, safe from another thread. A request under way then fails."""
        if not self.ended:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
            if not self.ended:
                _stuck.add(self)

    def close(self) -> None:
        if not self.is_closed:
            self._child.close()
            self._events.close()
            os.close(self._mark.descriptor)
            self.kill()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
