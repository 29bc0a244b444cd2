"""Finds out whether CUDA starts on the GPUs that are not registered with their fabric."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from nomad_gpu.errors import NomadGpuError
from nomad_gpu.model import CUDA_NOT_READY, CUDA_UNTOLD, Epoch, Gpu, Scan
from nomad_gpu.nvidia.requests import Requests
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.nvidia.session import DriverTimers, Session
from nomad_gpu.timers import on_this_machine

_DEADLINE = 90.0  # CUDA itself waits 30 s for the fabric
_AGAIN_AFTER = on_this_machine(DriverTimers()).cuda_again


class _Trial:
    """A thread that tries CUDA once, in a session that has only these GPUs open."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self.uuids = {gpu.uuid for gpu in gpus}
        self.answer: int | None = None
        self._cancelled = False
        self._session: Session | None = None
        self._thread = threading.Thread(target=self._run, args=[gpus], name="cuda", daemon=True)
        self._thread.start()

    def _run(self, gpus: Sequence[Gpu]) -> None:
        answer = CUDA_UNTOLD
        with suppress(NomadGpuError, OSError), open_only(gpus) as self._session:
            if not self._cancelled:
                answer = self._session.ask(_DEADLINE, Requests.start_cuda)
        self.answer = answer

    def cancel(self) -> None:
        """Ends the trial, and waits until it has closed the GPUs, unless it is stuck."""
        self._cancelled = True
        if session := self._session:
            session.kill()
        self._thread.join(2)


class CudaTrials:
    """Tries CUDA on each GPU that is found unregistered, and keeps the answers.

    A trial has a GPU open only while the standing session has, so it blocks no reset.
    """

    def __init__(self) -> None:
        self._trial: _Trial | None = None
        self._answers: dict[str, int] = {}  # by UUID
        self._epoch = Epoch()
        self._again_at = 0.0

    @property
    def has_news(self) -> bool:
        """Whether a trial has ended, or the next one is due. A scan then takes that in."""
        if self._trial:
            return self._trial.answer is not None
        return CUDA_NOT_READY in self._answers.values() and time.monotonic() >= self._again_at

    def added_to(self, scan: Scan) -> Scan:
        """The scan, with the answers so far. This also starts and ends the trials."""
        pending = [gpu for gpu in scan.gpus if gpu.vitals.fabric_pending]
        uuids = {gpu.uuid for gpu in pending}
        if trial := self._trial:
            answer, is_wanted = trial.answer, scan.kept_open and trial.uuids <= uuids
            if answer is not None and is_wanted:
                for uuid in trial.uuids:
                    if answer != CUDA_UNTOLD or uuid not in self._answers:  # it clears no fault
                        self._answers[uuid] = answer
                self._again_at = time.monotonic() + _AGAIN_AFTER
            if answer is not None or not is_wanted:
                trial.cancel()
                self._trial = None
        still_true = uuids if scan.epoch == self._epoch else set()
        self._answers = {uuid: code for uuid, code in self._answers.items() if uuid in still_true}
        self._epoch = scan.epoch
        unsettled: list[int | None] = [None]
        if time.monotonic() >= self._again_at:
            unsettled.append(CUDA_NOT_READY)
            self._again_at = time.monotonic() + _AGAIN_AFTER  # also if no trial can start now
        untried = [gpu for gpu in pending if self._answers.get(gpu.uuid) in unsettled]
        if untried and scan.kept_open and not self._trial:
            self._trial = _Trial(untried)
        gpus = (
            replace(gpu, vitals=replace(gpu.vitals, cuda_start=self._answers.get(gpu.uuid)))
            for gpu in scan.gpus
        )
        return replace(scan, gpus=tuple(gpus))
