"""The plugin's duties that wait on Nomad's API or on other programs, each in its own thread."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from nomad_gpu.daemon.allocation_watch import AllocationWatch
from nomad_gpu.daemon.controllers.budgets import BudgetController
from nomad_gpu.daemon.controllers.fault_drain import FaultDrainController
from nomad_gpu.daemon.controllers.mig_change import MigChangeController
from nomad_gpu.daemon.controllers.node_meta import NodeMetaController
from nomad_gpu.daemon.controllers.repair import RepairController
from nomad_gpu.daemon.monitor import Monitor
from nomad_gpu.workflows.local_node import LocalNode

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Duty:
    failure: str
    step: Callable[[], None]
    is_busy: Callable[[], object] = lambda: True  # when it is not, it waits for a change
    pause: float = 0.5


def duties(monitor: Monitor) -> list[Duty]:
    config, keeper = monitor.config, monitor.keeper
    local = LocalNode(config, report=lambda progress: log.info("%s", progress))
    link = AllocationWatch(local, monitor)
    bursar, evictor = (
        BudgetController(local, monitor, link),
        MigChangeController(local, monitor, link),
    )
    chosen = [
        Duty("cannot follow the node's allocations", link.step),
        Duty("cannot act on a MIG change", evictor.step, evictor.is_busy),
        Duty("cannot follow the holders of shares", bursar.follow_holders, lambda: False),
        Duty("cannot check budgets", bursar.check_budgets, lambda: keeper.observed.shared),
        Duty(
            "cannot supervise MPS",
            lambda: monitor.mps.step(monitor.snapshot),
            lambda: keeper.observed.mps,
        ),
    ]
    if config.health.evicts:
        evacuator = FaultDrainController(local, monitor, link)
        chosen.append(
            Duty("cannot act on a fault", evacuator.step, lambda: keeper.observed.health.faults)
        )
    if config.health.on_fault == "repair":
        repairer = RepairController(local, monitor)
        chosen.append(
            Duty("cannot repair a GPU", repairer.step, lambda: keeper.observed.health.faults, 2)
        )
    if config.mig_from_meta:
        follower = NodeMetaController(local, monitor, link)
        chosen.append(Duty("cannot follow the node's meta", follower.step, pause=2))
    if config.metrics_address:
        from nomad_gpu.daemon.metrics import Exporter

        chosen.append(
            Duty("cannot serve metrics", Exporter(monitor, link).listen, lambda: False, 5)
        )
    return chosen


def run_duties(chosen: list[Duty], monitor: Monitor) -> None:
    def repeat(duty: Duty) -> NoReturn:
        while True:
            seen, rest = monitor.changed.count, False
            with monitor.warning_log.attempt(duty.failure):
                duty.step()
                rest = not duty.is_busy()
            if rest:
                monitor.changed.wait(seen)
            else:
                time.sleep(duty.pause)

    for duty in chosen:
        threading.Thread(target=repeat, args=[duty], daemon=True).start()
