"""The plugin's duties that wait on Nomad's API or on other programs, each in its own thread."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from nomad_gpu.ops.bursar import Bursar
from nomad_gpu.ops.evacuator import Evacuator
from nomad_gpu.ops.evictor import Evictor
from nomad_gpu.ops.fleet import MetaFollower
from nomad_gpu.ops.link import Link
from nomad_gpu.ops.monitor import Monitor
from nomad_gpu.ops.notices import Notices
from nomad_gpu.ops.site import Site

log = logging.getLogger(__name__)


Duty = tuple[str, Callable[[], None], float]  # what its failure means, its step, and the pause


def duties(monitor: Monitor) -> list[Duty]:
    config = monitor.config
    site = Site(config, report=lambda progress: log.info("%s", progress))
    link = Link(site, monitor)
    bursar = Bursar(site, monitor, link)
    chosen: list[Duty] = [
        ("cannot follow the node's allocations", link.step, 0.5),
        ("cannot act on a MIG change", Evictor(site, monitor, link).step, 0.5),
        ("cannot follow the holders of shares", bursar.follow_holders, 0.5),
        ("cannot check budgets", bursar.check_budgets, 0.5),
        ("cannot supervise MPS", lambda: monitor.mps.step(monitor.snapshot), 0.5),
    ]
    if config.health.on_fault == "evict":
        chosen.append(("cannot act on a fault", Evacuator(site, monitor, link).step, 0.5))
    if config.mig_from_meta:
        chosen.append(("cannot follow the node's meta", MetaFollower(site, monitor, link).step, 2))
    if config.metrics_address:
        from nomad_gpu.ops.metrics import Exporter

        chosen.append(("cannot serve metrics", Exporter(monitor, link).listen, 5))
    return chosen


def run_duties(chosen: list[Duty], notices: Notices) -> None:
    def repeat(topic: str, step: Callable[[], None], pause: float) -> NoReturn:
        while True:
            with notices.attempt(topic):
                step()
            time.sleep(pause)

    for duty in chosen:
        threading.Thread(target=repeat, args=duty, daemon=True).start()
