"""With on_fault = "evict" or "repair", drains faulty devices: each fault in its own thread."""

import threading
import time
from collections import defaultdict

from nomad_gpu.core.allocations import Cause
from nomad_gpu.core.health.assess import to_evacuate
from nomad_gpu.core.health.faults import Fault
from nomad_gpu.daemon.allocation_watch import AllocationWatch
from nomad_gpu.daemon.monitor import Monitor
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows import clock
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.migrate import Migration

_RETRY = 5.0


class FaultDrainController:
    def __init__(self, local: LocalNode, monitor: Monitor, link: AllocationWatch) -> None:
        self._local, self._monitor, self._link = local, monitor, link
        self._under_way: set[str] = set()

    def _due(self) -> dict[str, Fault]:
        observed = self._monitor.snapshot.observed
        return to_evacuate(observed, self._local.config.health, clock.now(observed))

    def step(self) -> None:
        node, allocations = self._link.node, self._link.current
        if node is None or allocations is None:
            return
        by_fault = defaultdict(set)
        for uuid, fault in self._due().items():
            if uuid not in self._under_way:
                by_fault[fault].add(uuid)
        for fault, uuids in by_fault.items():
            if any(each.stoppable and each.uses(uuids) for each in allocations):
                self._under_way.update(uuids)
                threading.Thread(target=self._move, args=[node, fault, uuids], daemon=True).start()

    def _move(self, node: NomadNode, fault: Fault, uuids: set[str]) -> None:
        with self._monitor.warning_log.attempt(f"cannot move the allocations off {fault.gpu}"):
            reason, seconds = f"fault: {fault.reason}", self._local.config.drain_deadline
            migration = Migration(self._local, node, uuids, Cause.FAULT, reason, seconds)
            migration.run(still_wanted=lambda: uuids <= self._due().keys())
        time.sleep(_RETRY)
        self._under_way.difference_update(uuids)
