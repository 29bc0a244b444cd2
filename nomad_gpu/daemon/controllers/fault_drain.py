"""`on_fault = "evict"` and `"repair"`: moves the allocations off faulty devices."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from nomad_gpu.cluster.deadline import Deadline
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.health.assess import to_evacuate
from nomad_gpu.core.health.faults import Fault
from nomad_gpu.daemon.controller import SOON, Tools
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import CalledOffError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows.cluster.forecaster import Forecaster
from nomad_gpu.workflows.migrate import Migration
from nomad_gpu.workflows.service_moves import Policy
from nomad_gpu.workflows.stops import Order

_RETRY = 5.0


@dataclass
class _FaultDrain:
    """The move off the devices of one fault."""

    gpu: str
    devices: set[str]
    users: set[str]  # the ids of the allocations that were on them at the start
    migration: Migration | None  # None once it is over
    next_at: float = 0.0  # of its next step, or once it is over, of another try


class FaultDrainController:
    """Keeps a migration going for each fault that has work on it, one step at a time."""

    name = "fault-drain"
    failure = "cannot act on a fault"

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._drains: list[_FaultDrain] = []
        self._gone: set[str] = set()  # allocations that have ended, before the watch shows it

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        due, now = self._due(snapshot), self._tools.monotonic()
        self._drains = [each for each in self._drains if each.migration or now < each.next_at]
        if nomad.node is not None and nomad.allocations is not None:
            self._begin(nomad.node, nomad.allocations, due)
        for drain in self._drains:
            if drain.migration and not drain.devices <= due.keys():  # the fault has cleared
                self._end(drain)
        # Only one takes a step, since the snapshot is old by the time that Nomad has answered.
        for drain in sorted(self._drains, key=lambda each: each.next_at):
            if drain.migration and now >= drain.next_at:
                self._advance(drain, drain.migration)
                return 0
        return SOON if self._drains or snapshot.observed.health.faults else None

    def _due(self, snapshot: Snapshot) -> Mapping[str, Fault]:
        """The fault on each device that is to be emptied."""
        now = snapshot.observed.time_at(self._tools.monotonic())
        return to_evacuate(snapshot.observed, self._tools.local.config.health, now)

    def _are_still_faulty(self, uuids: set[str]) -> bool:
        """Whether the devices are still faulty, and no `health clear` has been stored since."""
        due, intent = self._due(self._tools.latest()), self._tools.local.store.read_intent()
        return all(u in due and not intent.is_cleared(due[u].key, due[u].since) for u in uuids)

    def _begin(
        self, node: NomadNode, allocations: Sequence[Allocation], due: Mapping[str, Fault]
    ) -> None:
        local, by_fault = self._tools.local, defaultdict(set)
        under_way = {uuid for drain in self._drains for uuid in drain.devices}
        self._gone &= {each.id for each in allocations}
        for uuid, fault in due.items():
            if uuid not in under_way:
                by_fault[fault].add(uuid)
        for fault, uuids in by_fault.items():
            if users := {a.id for a in allocations if a.stoppable and a.uses(uuids)} - self._gone:
                reason = f"fault: {fault.reason}"
                order = Order(Cause.FAULT, reason, partial(self._are_still_faulty, uuids))
                deadline = Deadline(local.config.drain_seconds, broken=frozenset(uuids))
                policy = Policy(Forecaster(node, uuids), deadline)
                migration = Migration(local, node, uuids, order, policy, self._tools.monotonic)
                self._drains.append(_FaultDrain(fault.gpu, uuids, users, migration))

    def _advance(self, drain: _FaultDrain, migration: Migration) -> None:
        is_over = True  # unless the step says otherwise
        failure = f"cannot move the allocations off {drain.gpu}"
        with self._tools.warning_log.attempt(failure), suppress(CalledOffError):
            if is_over := migration.step():
                self._gone |= drain.users
        drain.next_at = self._tools.monotonic() + migration.pause
        if is_over:
            self._end(drain)

    def _end(self, drain: _FaultDrain) -> None:
        drain.migration, drain.next_at = None, self._tools.monotonic() + _RETRY
