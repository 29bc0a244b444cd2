"""Looks at one GPU now and then, from a session of its own, so that no other GPU waits on it."""

import threading
from contextlib import suppress

from nomad_gpu.errors import DriverError, NoAnswerError, NomadGpuError
from nomad_gpu.model import Gpu
from nomad_gpu.nvidia.session import Session

_DEADLINE = 40.0  # long enough for a GPU that is merely slow to wake


class Probe:
    """Finishes when the GPU answers, other than as `unchanged`.

    It then keeps its session until cancelled, so that a slow GPU stays awake for the next scan.
    """

    def __init__(self, index: int, pause: float, unchanged: Gpu | None = None) -> None:
        self.finished = False
        self._index, self._pause, self._unchanged = index, pause, unchanged
        self._cancelled = threading.Event()
        self._session: Session | None = None
        threading.Thread(target=self._run, name=f"probe-{index}", daemon=True).start()

    def cancel(self) -> None:
        self._cancelled.set()
        if session := self._session:
            session.kill()

    def _run(self) -> None:
        pause = self._pause if self._unchanged else 0
        while not self._cancelled.wait(pause):
            pause = self._pause
            if self._session and not self._session.ended:
                continue  # still stuck in the kernel: another would only join it
            with suppress(NomadGpuError), Session() as self._session:
                if not self._cancelled.is_set() and self._has_news(self._session):
                    self.finished = True
                    self._cancelled.wait()

    def _has_news(self, session: Session) -> bool:
        try:
            gpu = session.read_gpu(self._index, _DEADLINE)
            if self._unchanged is None:  # it may have been only these that it failed
                session.sample(self._index)
                session.processes(self._index)
        except DriverError as error:
            if self._unchanged:
                return error.is_silence or not isinstance(error, NoAnswerError)
            return not (error.is_silence or isinstance(error, NoAnswerError))
        return gpu != self._unchanged
