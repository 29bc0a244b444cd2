"""One NVML session, in a child process, with a deadline on every request.

A thread stuck in the driver cannot be cancelled, but a process can be killed. Closing the
session closes every GPU, and a new one sees the current library and MIG layout.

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
from dataclasses import dataclass, replace
from typing import Any, Concatenate, ParamSpec, TypeVar

from nomad_gpu import installation
from nomad_gpu.core.mig.steps import Step
from nomad_gpu.errors import (
    CannotHideError,
    ChildDiedError,
    DriverError,
    HungError,
    NoAnswerError,
    NomadGpuError,
    NotListedError,
)
from nomad_gpu.model import Event, Gpu, Process, Profile
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.channel import Channel, Progress
from nomad_gpu.nvidia.requests import PlainReadings, Requests
from nomad_gpu.timers import on_this_machine

_Arguments = ParamSpec("_Arguments")
_Answer = TypeVar("_Answer")

HUNG = "the driver does not answer"
_REPLACED = "nomad-gpu was upgraded or removed under this process, which must be started again"
_DIED = "the process that talks to the driver died"


@dataclass(frozen=True)
class DriverTimers:
    """How long the driver may take, and when it is asked again, in seconds."""

    query: float = 8.0  # a working GPU can stall for the 6 s that the driver gives its firmware
    cuda_again: float = 120.0  # after error 802, as nothing else may show that the fabric is up


QUERY_DEADLINE = on_this_machine(DriverTimers()).query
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
    """The parent's side of one child process. What it can ask is declared in requests.py."""

    def __init__(
        self,
        hide: Collection[int] = (),
        start_deadline: float = START_DEADLINE,
        meanwhile: Callable[[], None] = lambda: None,
        recording: int | None = None,
    ) -> None:
        """Starts NVML in a child. `hide` has the minor numbers of the GPUs that must stay closed.

        `meanwhile` is called four times a second while an answer is awaited. `recording` is the
        position of a GPU whose answers are to be kept.
        """
        if hide and not driver_files.has_nodes():
            raise CannotHideError(driver_files.NO_NODES)
        nodes = [str(node) for node in map(driver_files.gpu_node, hide) if node.exists()]
        self._meanwhile = meanwhile
        self._started = self._listening = self._hung = False
        self._gpus_done = 0  # how far the child has come in the present `ask_each`
        _stuck.difference_update([session for session in list(_stuck) if session.ended])
        stuck_starts = [session for session in list(_stuck) if not session._started]
        if len(stuck_starts) >= _MOST_STUCK_STARTS or len(_stuck) >= _MOST_STUCK:
            raise HungError("processes that use NVML get stuck in the kernel", fix="reboot")
        if installation.is_replaced():
            raise DriverError(_REPLACED)
        self._launch(nodes)
        try:
            if self.ask(_GREETING_DEADLINE, Requests.greet) != installation.LOADED:
                raise DriverError(_REPLACED)
            if recording is not None:
                self.ask(_GREETING_DEADLINE, Requests.record, recording)
            began = time.monotonic()
            self.gpu_count = self.ask(start_deadline, Requests.start)
            self.start_seconds = time.monotonic() - began
        except BaseException:
            self.close()
            raise
        self._started = True

    def _launch(self, nodes_to_hide: Sequence[str]) -> None:
        with ExitStack() as to_close:
            requests, their_requests = map(to_close.enter_context, socket.socketpair())
            events, their_events = map(to_close.enter_context, socket.socketpair())
            progress, their_progress = os.pipe()
            to_close.callback(os.close, progress)
            to_close.callback(os.close, their_progress)
            theirs = [their_requests.fileno(), their_events.fileno(), their_progress]
            command = [sys.executable, "-I", "-m", "nomad_gpu.nvidia.child"]
            # Nomad notices a plugin's exit only when its stdout and stderr close everywhere.
            self._process = subprocess.Popen(
                [*command, *map(str, theirs), *nodes_to_hide],
                pass_fds=theirs,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            self._child = Channel(requests.detach())
            self._events = Channel(events.detach())
            self._progress = Progress(os.dup(progress))

    @property
    def ended(self) -> bool:
        """Whether the child is gone. A killed one lives on while it is stuck in the kernel."""
        return self._process.poll() is not None

    @property
    def is_closed(self) -> bool:
        return self._child.descriptor < 0

    def identify(self, position: int) -> tuple[str, int | None]:
        return self.ask(QUERY_DEADLINE, Requests.identify, position)

    def read_gpu(self, position: int, deadline: float = QUERY_DEADLINE, listen: bool = True) -> Gpu:
        return self.ask(deadline, Requests.read_gpu, position, listen)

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
        return self.ask(QUERY_DEADLINE, Requests.compute_mode, uuid)

    def set_compute_mode(self, uuid: str, mode: int) -> None:
        self.ask(QUERY_DEADLINE, Requests.set_compute_mode, uuid, mode)

    def sample(self, uuid: str) -> dict[str, PlainReadings]:
        return self.ask(QUERY_DEADLINE, Requests.sample, uuid)

    def processes(self, uuid: str) -> list[Process]:
        return self.ask(QUERY_DEADLINE, Requests.processes, uuid)

    def large_processes(self, uuid: str) -> list[Process]:
        return self.ask(QUERY_DEADLINE, Requests.large_processes, uuid)

    def events_are_failing(self) -> bool:
        return self.ask(QUERY_DEADLINE, Requests.events_are_failing)

    def recorded(self) -> list[Any]:
        return self.ask(QUERY_DEADLINE, Requests.recorded)

    def profiles(self, uuid: str) -> list[Profile]:
        return self.ask(QUERY_DEADLINE, Requests.profiles, uuid)

    def perform(self, uuid: str, step: Step) -> None:
        self.ask(WRITE_DEADLINE, Requests.perform, uuid, step)

    def listen(self) -> None:
        """Have the events of the GPUs read so far sent here. Only close() then ends the child."""
        self.ask(QUERY_DEADLINE, Requests.forward_events)
        self._listening = True

    def wait_for_events(self, seconds: float) -> list[Event]:
        """Returns at the first event, with any that are queued behind it."""
        events: list[Event] = []
        try:
            while len(events) < _MOST_EVENTS_AT_ONCE and self._events.has_message(seconds):
                events.append(self._events.receive())
                seconds = 0
        except (OSError, EOFError):
            if not events:
                raise ChildDiedError(_DIED) from None
        return events

    def ask(
        self,
        deadline: float,
        request: Callable[Concatenate[Requests, _Arguments], _Answer],
        /,
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Answer:
        """Has the child run a method of `Requests`, and returns its answer or raises its error."""
        if self.is_closed:
            raise ChildDiedError(_DIED)
        if self._hung:
            raise NoAnswerError("an earlier call hangs")
        try:
            self._child.send((request.__name__, arguments, keywords))
            if not self._answers_within(deadline):
                self._hung = True
                if not self._listening:  # or else it still hears of the other GPUs' faults
                    self.close()
                raise HungError(HUNG)
            answer: _Answer | NomadGpuError = self._child.receive()
        except (OSError, EOFError):
            self.kill()
            raise ChildDiedError(_DIED) from None
        if isinstance(answer, NomadGpuError):
            raise answer
        return answer

    def ask_each(
        self, request: Callable[[Requests, str], _Answer], uuids: Sequence[str]
    ) -> dict[str, _Answer | DriverError]:
        """Each GPU's answer or error, in one exchange. After a hang, only the hung GPU's error."""
        self._gpus_done = 0
        try:
            answers = self.ask(QUERY_DEADLINE, Requests.each, request.__name__, list(uuids))
        except HungError as error:
            hung = uuids[min(self._gpus_done, len(uuids) - 1)]
            return {hung: error}
        self._progress.take()  # so that the next request starts with an empty pipe
        return answers

    def _answers_within(self, deadline: float) -> bool:
        """Waits for an answer. The time starts again whenever the child moves to another GPU."""
        waited = 0.0
        while not self._child.has_message(_LOOK_PERIOD):
            if newly_done := self._progress.take():
                self._gpus_done += newly_done
                waited = 0.0
            else:
                waited += _LOOK_PERIOD
            if waited >= deadline:
                return False
            self._meanwhile()
        return True

    def kill(self) -> None:
        """Ends the child, which fails a request under way. Any thread may call this one."""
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
            self._progress.close()
            self.kill()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
