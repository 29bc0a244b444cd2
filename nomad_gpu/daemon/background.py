"""Starts the plugin's threads, and is the only place where they meet.

driver, state_dir -> Monitor ---------> Snapshot  -+-> gRPC, metrics, controllers
Nomad's API -------> AllocationWatch -> NomadView -+        |
                     the monitor's inbox <------ facts -----+
"""

import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from nomad_gpu import installation
from nomad_gpu.config import Config
from nomad_gpu.core.records import Intent
from nomad_gpu.daemon.allocation_watch import AllocationWatch
from nomad_gpu.daemon.controller import Controller, Tools
from nomad_gpu.daemon.controllers.activity import ActivityController
from nomad_gpu.daemon.controllers.budgets import BudgetController
from nomad_gpu.daemon.controllers.dropped_paths import DroppedPathsController
from nomad_gpu.daemon.controllers.dropped_retries import DroppedRetriesController
from nomad_gpu.daemon.controllers.held_report import HeldReportController
from nomad_gpu.daemon.controllers.mig_change import MigChangeController
from nomad_gpu.daemon.controllers.mps import MpsController
from nomad_gpu.daemon.controllers.open_stops import OpenStopsController
from nomad_gpu.daemon.controllers.run_limits import RunLimitsController
from nomad_gpu.daemon.facts import Inbox
from nomad_gpu.daemon.monitor import Monitor
from nomad_gpu.daemon.signal import Signal
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.nvidia.device_nodes import remove_cdi_spec
from nomad_gpu.workflows.booked_twice import DoubleBookings
from nomad_gpu.workflows.local_node import LocalNode

log = logging.getLogger(__name__)

_RETRY = 1.0  # after a controller's step has raised
_METRICS_RETRY = 5.0


def controllers_for(config: Config, intent: Intent) -> list[Callable[[Tools], Controller]]:
    """The controllers that a config needs. Those for shares always run, for old holders.

    The optional ones are imported here, so that a node pays in memory only for what it uses.
    """
    chosen: list[Callable[[Tools], Controller]] = [
        OpenStopsController,
        DroppedRetriesController,
        DroppedPathsController,
        MigChangeController,
        BudgetController,
        ActivityController,
        RunLimitsController,
        MpsController,
        HeldReportController,
    ]
    if installation.is_replaced():  # the others' modules would be another version's
        log.warning("the optional features wait for the newly installed version to start")
        return chosen
    if config.health.evicts:
        from nomad_gpu.daemon.controllers.fault_drain import FaultDrainController

        chosen.append(FaultDrainController)
    if config.health.on_fault == "repair":
        from nomad_gpu.daemon.controllers.repair import RepairController

        chosen.append(RepairController)
    if config.mig_from_meta:
        from nomad_gpu.daemon.controllers.node_meta import NodeMetaController

        chosen.append(NodeMetaController)
    if config.remote_control:
        from nomad_gpu.daemon.controllers.remote_control import RemoteControlController

        chosen.append(RemoteControlController)
    if config.remote_control or config.has_on_demand:
        from nomad_gpu.daemon.controllers.history_report import HistoryReportController

        chosen.append(HistoryReportController)
    # A change that was cut short is tidied up even if on-demand GPUs have been turned off since.
    if config.has_on_demand or any(change.is_on_demand for change in intent.changes.values()):
        from nomad_gpu.daemon.controllers.on_demand import OnDemandController
        from nomad_gpu.daemon.controllers.planner import PlannerController

        chosen.append(OnDemandController)
        if config.has_on_demand:
            chosen.append(PlannerController)
    return chosen


class Background:
    """The running plugin, as its gRPC handlers see it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._inbox = Inbox()
        self.post = self._inbox.append
        self.changed = Signal()  # by either publisher, for anything but readings and processes
        self.sampled = Signal()  # for whatever belongs in the stats
        self._watch = AllocationWatch(self._local_node(), self.changed)
        self.double_bookings = DoubleBookings(self._local_node().store.history)
        self.cdi_spec = None
        if config.cdi and config.enabled:
            # Imported late, so that other nodes do not pay for a YAML parser.
            from nomad_gpu.daemon.cdi_spec import CdiSpec

            self.cdi_spec = CdiSpec(self._local_node().store)
        self._monitor = Monitor(
            self._local_node(),
            self._inbox,
            self.nomad_view,
            self.changed,
            self.sampled,
            prepare=self.cdi_spec.follow if self.cdi_spec else lambda observed: None,
        )
        self.ready = self._monitor.ready

    def snapshot(self) -> Snapshot:
        return self._monitor.snapshot

    def nomad_view(self) -> NomadView:
        return self._watch.view

    def start(self) -> None:
        if self.cdi_spec is None:
            remove_cdi_spec()
        if not self._config.enabled:
            log.info("offering no devices, because enabled = false")
            self.ready.set()
            return
        _start_thread("monitor", self._monitor.run)
        _start_thread("start", self._start_the_rest)

    def _start_the_rest(self) -> None:
        self.ready.wait()  # the agent's API is down until it has had the first fingerprint
        _start_thread("allocation-watch", lambda: self._watch.run(self.snapshot))
        for make in controllers_for(self._config, self.snapshot().intent):
            stored, wake = self.snapshot().observed, self.changed.fire
            tools = Tools(self._local_node(), self.post, self.snapshot, stored, wake=wake)
            controller = make(tools)
            _start_thread(controller.name, partial(self._run_controller, controller))
        if self._config.metrics_address:
            self._serve_metrics()

    def _run_controller(self, controller: Controller) -> NoReturn:
        warning_log = WarningLog()
        while True:
            seen = self.changed.count
            with warning_log.attempt(controller.failure):
                seconds = controller.step(self.snapshot(), self.nomad_view())
                self.changed.wait(seen, seconds)
                continue
            time.sleep(_RETRY)

    def _serve_metrics(self) -> None:
        warning_log = WarningLog()
        while not installation.is_replaced():  # or the module would be another version's
            with warning_log.attempt("cannot serve metrics"):
                # Imported late, so that a node without metrics does not pay for the library.
                from nomad_gpu.daemon.metrics import Exporter

                history = self._local_node().store.history
                exporter = Exporter(self.snapshot, self.nomad_view, history, self._config)
                exporter.listen(self._config.metrics_address)
                return
            time.sleep(_METRICS_RETRY)

    def _local_node(self) -> LocalNode:
        return LocalNode(self._config, report=lambda progress: log.info("%s", progress))


def _start_thread(name: str, target: Callable[[], None]) -> None:
    threading.Thread(target=target, name=name, daemon=True).start()
