"""Decides when the monitor scans, and which GPUs it leaves closed."""

from collections.abc import Collection
from dataclasses import replace

from nomad_gpu import installation
from nomad_gpu.config import Config
from nomad_gpu.core.closing import Closing, to_close, waiting_for_others
from nomad_gpu.core.health.faults import FABRIC
from nomad_gpu.core.offers.warnings import count_problems
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.daemon.schedule import ScanSchedule
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.model import Scan
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.cuda_trial import CudaTrials
from nomad_gpu.nvidia.device_nodes import mend_dev_files
from nomad_gpu.nvidia.watcher import Watcher


class Scanner:
    """Makes the monitor's scans, in the watcher's session."""

    def __init__(self, config: Config, watcher: Watcher, warning_log: WarningLog) -> None:
        self.schedule = ScanSchedule(config.fingerprint_period)
        self._config, self._watcher, self._warning_log = config, watcher, warning_log
        self._cuda = CudaTrials()
        # What the latest scan was made under.
        self._closing = Closing()
        self._could_not_hide = False
        self._under_mps: set[str] = set()
        self._after_failure = False

    def is_due(self, observed: Observed, intent: Intent, now: float) -> bool:
        """Whether there is reason for a scan. A periodic one may be spared by a cheaper check."""
        watcher, closing = self._watcher, self._to_close(observed, intent)
        self._confirm_instead_if_possible()
        waited_enough = {
            card.gpu.uuid
            for card in observed.cards
            if card.withheld_until and card.withheld_until <= now
        }
        watcher.unpark(lambda gpu: gpu.uuid in waited_enough)
        return (
            ((self.schedule.is_due or self._cuda.has_news) and not installation.is_replaced())
            or watcher.stale
            or (watcher.failure is not None and self.schedule.may_retry)
            or closing.all != self._closing.all
            or (self._could_not_hide and closing.may_look and not self._closing.may_look)
            or bool(self._under_mps - observed.mps.keys())  # its compute mode is back
        )

    def scan(self, observed: Observed, intent: Intent, also_close: Collection[str] = ()) -> Scan:
        """Reads every GPU that may be opened. Call `scanned` once that has been taken in."""
        failure, closing = self._watcher.failure, self._to_close(observed, intent)
        if also_close:
            closing = replace(closing, needed=closing.needed | set(also_close), busy=True)
        self._closing, self._under_mps = closing, set(observed.mps)
        scan = self._watcher.rescan(observed.cards, closing)
        if FABRIC not in self._config.health.ignore_signals:
            scan = self._cuda.added_to(scan)
        self._could_not_hide, self._after_failure = bool(scan.hiding_problem), bool(failure)
        self._warning_log.update("call", f"a driver call failed: {failure}" if failure else "")
        self._warning_log.update("hardware", *_troubles(scan))
        self._warning_log.update("hiding", scan.hiding_problem)
        if scan.gpus:
            mend_dev_files(device for gpu in scan.gpus for device in gpu.devices)
        return scan

    def scanned(self, scan: Scan, observed: Observed) -> None:
        """Sets the time of the next scan by what came of this one."""
        self.schedule.scanned(scan, observed.cards, call_failed=self._after_failure)
        if count_problems(observed, self._config):  # only a new session tries that card again
            self.schedule.confirmations_left = 0

    def park_what_others_need(self, observed: Observed, intent: Intent) -> None:
        """Closes the GPUs that wait for a reset or a new MIG mode, lest we block that."""
        watcher, waiting = self._watcher, waiting_for_others(observed, self._config)
        watcher.unpark(lambda gpu: gpu.uuid not in waiting)
        for uuid in waiting.keys() & watcher.opened - self._closing.all:
            if intent.is_changing(uuid):
                continue  # it is parked once its new layout has been read
            if waiting[uuid].withheld_until or watcher.is_idle(uuid):
                watcher.park(waiting[uuid])

    def _to_close(self, observed: Observed, intent: Intent) -> Closing:
        return to_close(observed.cards, intent, self._config, driver_files.epoch().boot)

    def _confirm_instead_if_possible(self) -> None:
        schedule, watcher = self.schedule, self._watcher
        if schedule.is_due and schedule.confirmations_left and not watcher.stale:
            if watcher.confirms_scan():
                schedule.confirmed()
            else:
                schedule.confirmations_left = 0


def _troubles(scan: Scan) -> list[str]:
    if scan.outage:
        return [f"no GPUs can be used until the driver answers: {scan.outage}"]
    return [f"GPU {failure.index} cannot be read: {failure.why}" for failure in scan.failures]
