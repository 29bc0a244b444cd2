"""What the planner remembers between passes. A new one starts without it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.eviction_memory import EvictionsMemory
from nomad_gpu.cluster.planner.keeping import Patience
from nomad_gpu.cluster.planner.lending import Loans
from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.teams.ledger import TeamsMemory
from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.core.on_demand.messages import CardDevice, NodeReport, Orders

_CHANCES = 5  # that a job gets to take its room; Nomad's schedulers race, so it may lose some


@dataclass(frozen=True)
class WaitRecord:
    """How one task group has fared since it began to wait."""

    since: float
    version: int
    queued: int
    served_at: float | None = None  # from when devices have been planned for it
    offered_at: float | None = None  # from when the servers have offered them
    refusals: int = 0  # how often it has not taken them
    ignored_until: float = 0.0
    had_room_kept: bool = False
    chances_lost: int = 0  # how often another job has been given its devices first

    def after_pass(
        self, is_served: bool, is_offered: bool, now: float, timers: PlannerTimers
    ) -> "WaitRecord":
        served_at = _start(self.served_at, is_served, now)
        offered_at = _start(self.offered_at, is_offered, now)
        is_late = served_at is not None and now >= served_at + timers.served_within
        has_refused = offered_at is not None and now >= offered_at + timers.takes_within
        lost = self.chances_lost
        if self.had_room_kept and self.served_at is not None and not is_served:
            lost += 1
        if not (is_late or has_refused or lost >= _CHANCES):
            return replace(self, served_at=served_at, offered_at=offered_at, chances_lost=lost)
        pause = min(timers.first_back_off * (1 << min(self.refusals, 10)), timers.longest_back_off)
        return WaitRecord(
            self.since, self.version, self.queued, None, None, self.refusals + 1, now + pause
        )


def _start(earlier: float | None, holds: bool, now: float) -> float | None:
    if not holds:
        return None
    return now if earlier is None else earlier


@dataclass(frozen=True)
class PlannerMemory:
    """What one pass leaves for the next. Cards are keyed by UUID."""

    waits: Mapping[GroupKey, WaitRecord] = field(default_factory=dict)
    idle_since: Mapping[CardDevice, float] = field(default_factory=dict)
    kept: Mapping[str, int] = field(default_factory=dict)  # the regions in which room is kept
    patience: Mapping[str, Patience] = field(default_factory=dict)  # with that room's holders
    loans: Loans = field(default_factory=dict)  # of that room
    # The change that each card was last ordered to make, and from when.
    changes: Mapping[str, tuple[object, float]] = field(default_factory=dict)
    # By node: the report at which it stopped following its orders, and until when that counts.
    unresponsive: Mapping[str, tuple[NodeReport, float]] = field(default_factory=dict)
    teams: TeamsMemory = field(default_factory=TeamsMemory)
    evictions: EvictionsMemory = field(default_factory=EvictionsMemory)

    def wait_of(self, ask: Ask) -> WaitRecord:
        """The group's record, which keeps only its age once it is placed in part or changed."""
        known = self.waits.get(ask.key)
        if known is None:
            return WaitRecord(ask.since, ask.job.version, ask.count)
        # Nomad replaces the evaluation by which a job waits, so its own date can move on.
        if known.version != ask.job.version or ask.count < known.queued:
            return WaitRecord(known.since, ask.job.version, ask.count)
        return replace(known, queued=ask.count)

    def is_unresponsive(self, node: Node, now: float) -> bool:
        report, until = self.unresponsive.get(node.id, (None, now))
        return now < until and report == node.report

    def after_orders(
        self, nodes: Sequence[Node], orders: Mapping[str, Orders], now: float, timers: PlannerTimers
    ) -> "PlannerMemory":
        """Notes the nodes on which a change has been ordered for too long, as with a dead token.

        The jobs that were waiting for those are not to blame, so every job's time starts again.
        """
        changes, waits = {}, self.waits
        known = (node.id for node in nodes if self.is_unresponsive(node, now))
        unresponsive = {node_id: self.unresponsive[node_id] for node_id in known}
        reports = {node.id: node.report for node in nodes if node.report}
        for node_id, own in orders.items():
            for uuid, order in own.cards.items():
                if order.remove or order.make:
                    change = own.edition, order.remove, order.make
                    earlier, since = self.changes.get(uuid, (None, now))
                    changes[uuid] = (change, since if earlier == change else now)
                    if now >= changes[uuid][1] + timers.follows_within:
                        unresponsive[node_id] = reports[node_id], now + timers.left_alone
        if unresponsive.keys() - self.unresponsive.keys():
            waits = {key: replace(each, served_at=None) for key, each in waits.items()}
        return replace(self, waits=waits, changes=changes, unresponsive=unresponsive)
