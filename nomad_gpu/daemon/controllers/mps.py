"""Keeps the wanted MPS daemons running, and no others.

A client that finds no daemon runs without limits, so a share is in service only while one answers.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from nomad_gpu.config import Config
from nomad_gpu.core.health.conditions import PROHIBITED
from nomad_gpu.core.health.faults import COMPUTE_MODE
from nomad_gpu.core.records import MpsStatus
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.core.sharing.mps import wanted_daemons
from nomad_gpu.daemon.persistence import StateCache
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.errors import NomadGpuError, RefusedError
from nomad_gpu.model import Device
from nomad_gpu.nvidia.mps_control import Daemon
from nomad_gpu.workflows import mps

_PROBE_PERIOD = 10.0
_RETRY = 5.0


class MpsController:
    def __init__(self, config: Config, keeper: StateCache, warning_log: WarningLog) -> None:
        self._config, self._keeper, self._warning_log = config, keeper, warning_log
        self._records: dict[str, mps.Record] = {}
        self._due: dict[str, float] = {}
        self._unfinished: set[str] = set()  # devices whose latest start failed

    def _daemon(self, uuid: str) -> Daemon:
        return Daemon(self._config.state_dir, uuid)

    def adopt(self) -> None:
        """Quick, so that the first fingerprint can tell."""
        self._records = mps.records(self._config.state_dir)
        found = {
            uuid: MpsStatus(
                record.gpu.uuid,
                record.scheme,
                "MPS is not running" * (not self._daemon(uuid).is_running()),
            )
            for uuid, record in self._records.items()
        }
        self._keeper.remember(lambda observed: replace(observed, mps=found))

    def step(self, snapshot: Snapshot) -> None:
        """A snapshot's devices were read after its state, so none is from an older layout."""
        observed = snapshot.observed
        wanted = wanted_daemons(observed, snapshot.intent, self._config)
        for uuid, status in self._keeper.observed.mps.items():
            if uuid not in wanted or wanted[uuid][1] != status.scheme:
                if not status.problem.startswith("MPS cannot stop") or self._is_due(uuid):
                    self._attempt(uuid, status, "MPS cannot stop", partial(self._stop, uuid))
                wanted.pop(uuid, None)
        readable = {card.gpu.uuid for card in observed.cards if not card.problem}
        for device, share_mode in wanted.values():
            self._tend(device, share_mode, may_start=device.gpu.uuid in readable)

    def _is_due(self, uuid: str) -> bool:
        return time.monotonic() >= self._due.get(uuid, 0)

    def _tend(self, device: Device, share_mode: ShareMode, may_start: bool) -> None:
        uuid, daemon = device.uuid, self._daemon(device.uuid)
        status = self._keeper.observed.mps.get(uuid)
        healthy = MpsStatus(device.gpu.uuid, share_mode)
        running = daemon.is_running()
        if status and not status.problem and not running:
            self._publish(uuid, replace(healthy, problem="its MPS daemon died"))
            self._due[uuid] = time.monotonic() + 1
        elif self._is_due(uuid) and running and self._is_set_up(device):
            self._attempt(uuid, healthy, "MPS failed", partial(self._probe, device, healthy))
        elif self._is_due(uuid) and may_start:
            if status is None:  # so that a drain which begins now waits for it
                self._publish(uuid, replace(healthy, problem="MPS is starting"), warn=False)
            self._attempt(uuid, healthy, "MPS cannot start", partial(self._start, device, healthy))

    def _is_set_up(self, device: Device) -> bool:
        """Whether a start got as far as the compute mode, which is its last step."""
        record = self._records.get(device.uuid)
        if record is None or device.uuid in self._unfinished:
            return False
        return device.mig is not None or record.earlier_mode is not None

    def _start(self, device: Device, healthy: MpsStatus) -> MpsStatus:
        self._unfinished.add(device.uuid)
        try:
            mps.start(self._config.state_dir, device, healthy.scheme)
            self._unfinished.remove(device.uuid)
        finally:
            self._records = mps.records(self._config.state_dir)
        self._keeper.store.history.record(
            "mps-start", f"GPU {device.selector}", str(healthy.scheme)
        )
        return healthy

    def _probe(self, device: Device, healthy: MpsStatus) -> MpsStatus:
        prohibited = device.gpu.vitals.compute_mode == PROHIBITED and not device.mig
        if prohibited and COMPUTE_MODE not in self._config.health.ignore_signals:
            raise RefusedError(
                "its compute mode is PROHIBITED, so no CUDA process can start; "
                f"run `nvidia-smi -i {device.gpu.index} -c EXCLUSIVE_PROCESS`"
            )
        mps.keep_up(self._daemon(device.uuid), device, healthy.scheme)
        return healthy

    def _stop(self, uuid: str) -> None:
        if record := self._records.get(uuid):
            mps.stop(self._config.state_dir, record)
            del self._records[uuid]
            self._keeper.store.history.record("mps-stop", f"GPU {record.gpu.index}", uuid)

    def _attempt(
        self, uuid: str, status: MpsStatus, failure: str, act: Callable[[], MpsStatus | None]
    ) -> None:
        try:
            outcome = act()
            pause = _PROBE_PERIOD if outcome else 0
        except NomadGpuError as error:
            running, pause = self._daemon(uuid).is_running(), _RETRY
            outcome = replace(status, problem=f"{failure}: {error}", holds_gpu=running)
        self._due[uuid] = time.monotonic() + pause
        self._publish(uuid, outcome)

    def _publish(self, uuid: str, status: MpsStatus | None, warn: bool = True) -> None:
        problems = [f"{uuid}: {status.problem}"] if status and status.problem and warn else []
        self._warning_log.update(f"mps {uuid}", *problems)
        entry = {uuid: status} if status else {}
        self._keeper.remember(
            lambda now: replace(now, mps={k: v for k, v in now.mps.items() if k != uuid} | entry)
        )
