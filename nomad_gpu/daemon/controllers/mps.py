"""`share.mps`: keeps the wanted MPS daemons running, and no others.

A client that finds no daemon runs without limits, so a share is in service only while one answers.
"""

from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial

from nomad_gpu.core.health.faults import COMPUTE_MODE
from nomad_gpu.core.records import MpsStatus
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.core.sharing.mps import may_restore_mode, wanted_daemons
from nomad_gpu.daemon.controller import SOON, Tools
from nomad_gpu.daemon.facts import MpsChanged
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import NomadGpuError, RefusedError
from nomad_gpu.model import PROHIBITED, Device
from nomad_gpu.nvidia.mps_control import Daemon
from nomad_gpu.workflows import mps

_PROBE_PERIOD = 10.0
_RETRY = 5.0
_AFTER_DEATH = 1.0  # so that the monitor has taken the shares out before a new daemon starts


class MpsController:
    """The owner of the daemons' statuses, which it posts whenever one changes. Keyed by device."""

    name = "mps"
    failure = "cannot supervise MPS"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._config = tools, tools.local.config
        self._history = tools.local.store.history
        self._statuses = dict(tools.stored.mps)
        self._records: dict[str, mps.Record] = {}
        self._due: dict[str, float] = {}
        self._start_failed: set[str] = set()
        self._stop_failed: set[str] = set()
        self._unrestored: dict[str, mps.Record] = {}  # stopped while the GPU could take no mode

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if self._statuses and not self._records:  # those of daemons that an earlier plugin left
            self._records = mps.records(self._config.state_dir)
        wanted = wanted_daemons(snapshot.observed, snapshot.intent, self._config)
        for uuid, status in list(self._statuses.items()):
            if uuid in wanted and wanted[uuid][1] == status.scheme:
                self._stop_failed.discard(uuid)
                continue
            if uuid not in self._stop_failed or self._is_due(uuid):
                self._attempt(uuid, status, "MPS cannot stop", partial(self._stop, uuid))
            wanted.pop(uuid, None)
        readable = {card.gpu.uuid for card in snapshot.observed.cards if not card.problem}
        for device, share_mode in wanted.values():
            self._tend(device, share_mode, may_start=device.gpu.uuid in readable)
        self._restore_modes(snapshot, wanted)
        if self._statuses:
            return SOON
        return _RETRY if self._unrestored else None

    def _restore_modes(self, snapshot: Snapshot, wanted: Container[str]) -> None:
        """Finishes the stops that could not put the compute mode back, once their GPUs are well."""
        for uuid, record in list(self._unrestored.items()):
            is_well = may_restore_mode(record.gpu.uuid, uuid, snapshot.observed, snapshot.intent)
            if uuid in wanted:
                del self._unrestored[uuid]  # the new daemon takes over the record
            elif is_well and self._is_due(uuid):
                self._due[uuid] = self._tools.monotonic() + _RETRY
                self._stop_and_restore(record)

    def _stop_and_restore(self, record: mps.Record) -> None:
        if left := mps.stop(self._config.state_dir, record):
            self._unrestored[record.device] = left
        else:
            self._unrestored.pop(record.device, None)

    def _daemon(self, uuid: str) -> Daemon:
        return Daemon(self._config.state_dir, uuid)

    def _is_due(self, uuid: str) -> bool:
        return self._tools.monotonic() >= self._due.get(uuid, 0)

    def _tend(self, device: Device, share_mode: ShareMode, may_start: bool) -> None:
        uuid, status = device.uuid, self._statuses.get(device.uuid)
        healthy = MpsStatus(device.gpu.uuid, share_mode)
        running = self._daemon(uuid).is_running()
        if status and not status.problem and not running:
            self._post(uuid, replace(healthy, problem="its MPS daemon died"))
            self._due[uuid] = self._tools.monotonic() + _AFTER_DEATH
        elif self._is_due(uuid) and running and self._is_set_up(device):
            self._attempt(uuid, healthy, "MPS failed", partial(self._probe, device, healthy))
        elif self._is_due(uuid) and may_start:
            if status is None:  # so that a drain which begins now waits for it
                self._post(uuid, replace(healthy, problem="MPS is starting"), warn=False)
            self._attempt(uuid, healthy, "MPS cannot start", partial(self._start, device, healthy))

    def _is_set_up(self, device: Device) -> bool:
        """Whether a start got as far as the compute mode, which is its last step."""
        record = self._records.get(device.uuid)
        if record is None or device.uuid in self._start_failed:
            return False
        return device.mig is not None or record.earlier_mode is not None

    def _start(self, device: Device, healthy: MpsStatus) -> MpsStatus:
        self._start_failed.add(device.uuid)
        try:
            mps.start(self._config.state_dir, device, healthy.scheme)
            self._start_failed.remove(device.uuid)
        finally:
            self._records = mps.records(self._config.state_dir)
        self._history.record("mps-start", f"GPU {device.selector}", str(healthy.scheme))
        return healthy

    def _probe(self, device: Device, healthy: MpsStatus) -> MpsStatus:
        prohibited = device.gpu.vitals.compute_mode == PROHIBITED and not device.mig
        if prohibited and COMPUTE_MODE not in self._config.health.ignore_signals:
            raise RefusedError(
                "its compute mode is PROHIBITED, so no CUDA process can start",
                fix=f"run `nvidia-smi -i {device.gpu.index} -c EXCLUSIVE_PROCESS`",
            )
        mps.keep_up(self._daemon(device.uuid), device, healthy.scheme)
        return healthy

    def _stop(self, uuid: str) -> None:
        self._stop_failed.add(uuid)
        if record := self._records.get(uuid):
            self._stop_and_restore(record)
            del self._records[uuid]
            self._history.record("mps-stop", f"GPU {record.gpu.index}", uuid)
        self._stop_failed.remove(uuid)

    def _attempt(
        self, uuid: str, status: MpsStatus, failure: str, act: Callable[[], MpsStatus | None]
    ) -> None:
        """Posts the status that `act` returns, or `status` with its failure."""
        try:
            outcome = act()
            pause = _PROBE_PERIOD if outcome else 0
        except NomadGpuError as error:
            running, pause = self._daemon(uuid).is_running(), _RETRY
            problem = f"{failure}: {error.cause}"
            outcome = replace(status, problem=problem, fix=error.fix, holds_gpu=running)
        self._due[uuid] = self._tools.monotonic() + pause
        self._post(uuid, outcome)

    def _post(self, uuid: str, status: MpsStatus | None, warn: bool = True) -> None:
        if status and status.problem and warn:
            self._tools.warning_log.update(uuid, status.explained.within(uuid))
        else:
            self._tools.warning_log.update(uuid)
        if status == self._statuses.get(uuid):
            return
        if status:
            self._statuses[uuid] = status
        else:
            del self._statuses[uuid]
        self._tools.post(MpsChanged(dict(self._statuses)))
