"""One NVML session, in a child process, with a deadline on every request.

A thread stuck in the driver cannot be cancelled, but a process can be killed. Closing the
session lets go of every GPU, and a new one sees the current library and MIG layout.
"""

from __future__ import annotations

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, cast

from nomad_gpu import installation
from nomad_gpu.core.steps import Step
from nomad_gpu.errors import DriverError, HungError, NoAnswerError, NomadGpuError
from nomad_gpu.model import Event, Gpu, Process, Profile
from nomad_gpu.nvidia.channel import Channel, Mark

HUNG = "the driver does not answer"
_REPLACED = "nomad-gpu was upgraded or removed under this process, which must be started again"
_DIED = "the process that talks to the driver died"
QUERY_DEADLINE = 4.0
ATTACH_DEADLINE = 8.0  # without persistence mode, the first call has to wake the GPU
START_DEADLINE = 35.0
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
        self, start_deadline: float = START_DEADLINE, recording: int | None = None
    ) -> None:
        """`recording` is the index of a GPU whose answers are to be kept."""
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
                [sys.executable, "-I", "-m", "nomad_gpu.nvidia.child", *map(str, ends)],
                pass_fds=ends,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._mark = Mark(os.dup(mark.fileno()))
            self._child, self._events = (Channel(pair[0].detach()) for pair in pairs)
        try:
            if self._ask(START_DEADLINE, "greet") != installation.LOADED:
                raise DriverError(_REPLACED)
            if recording is not None:
                self._ask(START_DEADLINE, "record", recording)
            self.gpu_count: int = self._ask(start_deadline, "start")
        except BaseException:
            self.close()
            raise
        self._started = True

    @property
    def ended(self) -> bool:
        """A killed child lives on for as long as it is stuck inside the kernel."""
        return self._process.poll() is not None

    def read_gpu(self, index: int, deadline: float = ATTACH_DEADLINE) -> Gpu:
        """Describe a GPU. The session holds it open from here on."""
        return cast(Gpu, self._ask(deadline, "read_gpu", index))

    def find(self, gpu: Gpu) -> Gpu:
        """Open a GPU, wherever its index has gone."""
        for index in sorted(range(self.gpu_count), key=lambda index: index != gpu.index):
            if (found := self.read_gpu(index)).uuid == gpu.uuid:
                return found
        raise DriverError(f"the driver no longer lists {gpu.uuid}")

    def compute_mode(self, index: int) -> int:
        return cast(int, self._ask(QUERY_DEADLINE, "compute_mode", index))

    def set_compute_mode(self, index: int, mode: int) -> None:
        self._ask(QUERY_DEADLINE, "set_compute_mode", index, mode)

    def sample(self, index: int) -> object:
        return self._ask(QUERY_DEADLINE, "sample", index)

    def each(self, request: str, indexes: Sequence[int]) -> dict[int, Any]:
        """One request about many GPUs, in one exchange. A GPU's answer may be its DriverError."""
        try:
            return cast(dict[int, Any], self._ask(QUERY_DEADLINE, "each", request, list(indexes)))
        except HungError as error:
            return {indexes[self._position]: error}

    def processes(self, index: int) -> list[Process]:
        return cast(list[Process], self._ask(QUERY_DEADLINE, "processes", index))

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

    def recorded(self) -> Any:
        return self._ask(QUERY_DEADLINE, "recorded")

    def profiles(self, index: int) -> list[Profile]:
        return cast(list[Profile], self._ask(QUERY_DEADLINE, "profiles", index))

    def perform(self, index: int, step: Step) -> None:
        self._ask(WRITE_DEADLINE, "perform", index, step)

    def _ask(self, deadline: float, request: str, *arguments: object) -> Any:
        if self._child.descriptor < 0:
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
        self._position, waited = 0, 0.0
        while not self._child.has_message(_LOOK_PERIOD):
            before, self._position = self._position, self._mark.get()
            waited = waited + _LOOK_PERIOD if self._position == before else 0.0
            if waited >= deadline:
                return False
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
        if self._child.descriptor >= 0:
            self._child.close()
            self._events.close()
            os.close(self._mark.descriptor)
            self.kill()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
