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
from nomad_gpu.ops.site import Site

log = logging.getLogger(__name__)


def run_steward(monitor: Monitor) -> NoReturn:
    site = Site(monitor.config, report=lambda progress: log.info("%s", progress))
    link = Link(site, monitor)

    def repeat(topic: str, step: Callable[[], None], pause: float) -> NoReturn:
        while True:
            with monitor.notices.attempt(topic):
                step()
            time.sleep(pause)

    bursar = Bursar(site, monitor, link)
    duties = [
        ("cannot act on a MIG change", Evictor(site, monitor, link).step, 0.5),
        ("cannot follow the holders of shares", bursar.follow_holders, 0.5),
        ("cannot check budgets", bursar.check_budgets, 0.5),
        ("cannot supervise MPS", lambda: monitor.mps.step(monitor.snapshot), 0.5),
    ]
    if monitor.config.health.on_fault == "evict":
        duties.append(("cannot act on a fault", Evacuator(site, monitor, link).step, 0.5))
    if monitor.config.mig_from_meta:
        duties.append(("cannot follow the node's meta", MetaFollower(site, monitor, link).step, 2))
    for duty in duties:
        threading.Thread(target=repeat, args=duty, daemon=True).start()
    repeat("cannot follow the node's allocations", link.step, 0.5)
