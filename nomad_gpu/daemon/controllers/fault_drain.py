"""`on_fault = "evict"` and `"repair"`: moves the allocations off faulty devices."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.health.assess import to_evacuate
from nomad_gpu.core.health.faults import Fault
from nomad_gpu.daemon.controller import SOON, Tools
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows.migrate import STEP_PERIOD, DrainOptions, Migration

_RETRY = 5.0


@dataclass
class _Drain:
    """The move off the devices of one fault."""

    gpu: str
    devices: set[str]
    migration: Migration | None  # None once it is over
    next_at: float = 0.0  # of its next step, or once it is over, of another try


class FaultDrainController:
    """Keeps a migration going for each fault that has work on it, one step at a time."""

    name = "fault-drain"
    failure = "cannot act on a fault"

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._drains: list[_Drain] = []

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        observed, now = snapshot.observed, self._tools.monotonic()
        due = to_evacuate(observed, self._tools.local.config.health, observed.time_at(now))
        self._drains = [each for each in self._drains if each.migration or now < each.next_at]
        if nomad.node is not None and nomad.allocations is not None:
            self._begin(nomad.node, nomad.allocations, due)
        for drain in self._drains:
            if drain.migration and not drain.devices <= due.keys():  # the fault has cleared
                self._end(drain, drain.migration)
        # Only one takes a step, since the snapshot is old by the time that Nomad has answered.
        for drain in sorted(self._drains, key=lambda each: each.next_at):
            if drain.migration and now >= drain.next_at:
                self._advance(drain, drain.migration)
                return 0
        return SOON if self._drains or observed.health.faults else None

    def _begin(
        self, node: NomadNode, allocations: Sequence[Allocation], due: Mapping[str, Fault]
    ) -> None:
        local, by_fault = self._tools.local, defaultdict(set)
        under_way = {uuid for drain in self._drains for uuid in drain.devices}
        for uuid, fault in due.items():
            if uuid not in under_way:
                by_fault[fault].add(uuid)
        for fault, uuids in by_fault.items():
            if any(each.stoppable and each.uses(uuids) for each in allocations):
                reason = f"fault: {fault.reason}"
                options = DrainOptions(Cause.FAULT, reason, local.config.drain_deadline)
                migration = Migration(local, node, uuids, options, self._tools.monotonic)
                self._drains.append(_Drain(fault.gpu, uuids, migration))

    def _advance(self, drain: _Drain, migration: Migration) -> None:
        is_over = True  # unless the step says otherwise
        with self._tools.warning_log.attempt(f"cannot move the allocations off {drain.gpu}"):
            is_over = migration.step()
        drain.next_at = self._tools.monotonic() + STEP_PERIOD
        if is_over:
            self._end(drain, migration)

    def _end(self, drain: _Drain, migration: Migration) -> None:
        migration.close()
        drain.migration, drain.next_at = None, self._tools.monotonic() + _RETRY
