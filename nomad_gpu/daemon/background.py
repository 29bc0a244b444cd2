"""The plugin's duties that wait on Nomad's API or on other programs, each in its own thread."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from nomad_gpu.daemon.allocation_watch import Link
from nomad_gpu.daemon.controllers.budgets import Bursar
from nomad_gpu.daemon.controllers.fault_drain import Evacuator
from nomad_gpu.daemon.controllers.mig_change import Evictor
from nomad_gpu.daemon.controllers.node_meta import MetaFollower
from nomad_gpu.daemon.controllers.repair import Repairer
from nomad_gpu.daemon.monitor import Monitor
from nomad_gpu.workflows.local_node import Site

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Duty:
    failure: str
    step: Callable[[], None]
    is_busy: Callable[[], object] = lambda: True  # when it is not, it waits for a change
    pause: float = 0.5


def duties(monitor: Monitor) -> list[Duty]:
    config, keeper = monitor.config, monitor.keeper
    site = Site(config, report=lambda progress: log.info("%s", progress))
    link = Link(site, monitor)
    bursar, evictor = Bursar(site, monitor, link), Evictor(site, monitor, link)
    chosen = [
        Duty("cannot follow the node's allocations", link.step),
        Duty("cannot act on a MIG change", evictor.step, evictor.is_busy),
        Duty("cannot follow the holders of shares", bursar.follow_holders, lambda: False),
        Duty("cannot check budgets", bursar.check_budgets, lambda: keeper.memory.shared),
        Duty(
            "cannot supervise MPS",
            lambda: monitor.mps.step(monitor.snapshot),
            lambda: keeper.memory.mps,
        ),
    ]
    if config.health.evicts:
        evacuator = Evacuator(site, monitor, link)
        chosen.append(
            Duty("cannot act on a fault", evacuator.step, lambda: keeper.memory.health.faults)
        )
    if config.health.on_fault == "repair":
        repairer = Repairer(site, monitor)
        chosen.append(
            Duty("cannot repair a GPU", repairer.step, lambda: keeper.memory.health.faults, 2)
        )
    if config.mig_from_meta:
        follower = MetaFollower(site, monitor, link)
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
            with monitor.notices.attempt(duty.failure):
                duty.step()
                rest = not duty.is_busy()
            if rest:
                monitor.changed.wait(seen)
            else:
                time.sleep(duty.pause)

    for duty in chosen:
        threading.Thread(target=repeat, args=[duty], daemon=True).start()
