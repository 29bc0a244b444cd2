"""A periodic look at one GPU, from a session of its own, so that no other GPU waits on it."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from nomad_gpu.errors import CannotHideError, DriverError, NoAnswerError, NomadGpuError
from nomad_gpu.model import Gpu
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.session import Session

_DEADLINE = 40.0
_PAUSE = 10.0
_PAUSE_PER_SECOND_OPEN = 10  # a look blocks a reset, and can take seconds without persistence mode


@dataclass(frozen=True)
class ProbeRoute:
    """How a session reaches one GPU."""

    hide: frozenset[int]  # the minor numbers of the others
    position: int  # in a session with those hidden
    index: int  # in a session with none hidden


@dataclass(frozen=True)
class Known:
    """What the GPU is known to answer: this description, or else this error."""

    gpu: Gpu | None
    error: int | None = None


class _Cancelled(NomadGpuError):
    """The error that ends a probe's wait for the driver once the probe is cancelled."""


class Probe:
    """A thread that looks at one GPU until it has news.

    News is that a silent GPU answers, or that one that is `known` answers otherwise. The probe then
    keeps its session until cancelled, so that a slow GPU stays awake for the next scan.
    """

    def __init__(
        self, route: ProbeRoute, may_open_all: Callable[[], bool], known: Known | None = None
    ) -> None:
        self.finished = False
        self.known = known
        self._route, self._may_open_all = route, may_open_all
        self._cancelled = threading.Event()
        self._session: Session | None = None
        self._thread = threading.Thread(target=self._run, name=f"probe-{route.index}", daemon=True)
        self._thread.start()

    def cancel(self) -> None:
        """Ends the probe, and waits until it has closed the GPU, unless it is stuck."""
        self._cancelled.set()
        if session := self._session:
            session.kill()
        self._thread.join(2)

    def _run(self) -> None:
        pause = _PAUSE if self.known else 0.0
        while not self._cancelled.wait(pause):
            pause, began = _PAUSE, time.monotonic()
            if self._session and not self._session.ended:
                continue  # still stuck in the kernel: another would only join it
            with suppress(NomadGpuError):
                self._look()
            if self.known:
                pause = max(pause, (time.monotonic() - began) * _PAUSE_PER_SECOND_OPEN)

    def _look(self) -> None:
        self._session, position = self._open()
        with self._session as session:
            if not self._cancelled.is_set() and self._has_news(session, position):
                self.finished = True
                self._cancelled.wait()

    def _open(self) -> tuple[Session, int]:
        route = self._route
        if driver_files.has_nodes():
            with suppress(CannotHideError):
                session = Session(route.hide, meanwhile=self._stop_if_cancelled)
                return session, route.position if route.hide else route.index
        if not self._may_open_all():
            raise CannotHideError("a look would open a GPU that must stay closed")
        return Session(meanwhile=self._stop_if_cancelled), route.index

    def _stop_if_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise _Cancelled("the probe was cancelled")

    def _has_news(self, session: Session, position: int) -> bool:
        if position >= session.gpu_count:
            return True  # it has gone
        try:
            gpu = session.read_gpu(position, _DEADLINE, listen=False)
            if self.known is None:  # a GPU can be read and still hang on these two queries
                session.sample(gpu.uuid)
                session.processes(gpu.uuid)
        except DriverError as error:
            if self.known is None:
                return not (error.is_silence or isinstance(error, NoAnswerError))
            return error.is_silence or error.code not in (None, self.known.error)
        if self.known is None or self.known.gpu is None:
            return True
        return _changeable_parts(gpu) != _changeable_parts(self.known.gpu)


def _changeable_parts(gpu: Gpu) -> object:
    """What a reset or another tool can change."""
    return gpu.uuid, gpu.layout, gpu.mig_pending, gpu.mig_devices, gpu.vitals
