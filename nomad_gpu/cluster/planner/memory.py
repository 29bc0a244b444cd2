"""What the planner remembers between passes. A new one starts without it, and loses only time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.cluster.planner.sites import Site
from nomad_gpu.cluster.scheduling.kinds import Demand, Key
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

    def after_pass(self, is_served: bool, is_offered: bool, now: float) -> "WaitRecord":
        served_at = _start(self.served_at, is_served, now)
        offered_at = _start(self.offered_at, is_offered, now)
        is_late = served_at is not None and now >= served_at + timers.served_within
        has_refused = offered_at is not None and now >= offered_at + timers.takes_within
        lost = self.chances_lost
        if self.had_room_kept and self.served_at is not None and not is_served:
            lost += 1
        if not (is_late or has_refused or lost >= _CHANCES):
            return replace(self, served_at=served_at, offered_at=offered_at, chances_lost=lost)
        pause = min(_FIRST_BACK_OFF * (1 << min(self.refusals, 10)), _LONGEST_BACK_OFF)
        return WaitRecord(
            self.since, self.version, self.queued, None, None, self.refusals + 1, now + pause
        )


def _start(earlier: float | None, holds: bool, now: float) -> float | None:
    if not holds:
        return None
    return now if earlier is None else earlier


@dataclass(frozen=True)
class Memory:
    """The timers of a plan, for the next one. Cards are keyed by UUID."""

    waits: Mapping[Key, WaitRecord] = field(default_factory=dict)
    idle_since: Mapping[CardDevice, float] = field(default_factory=dict)
    kept: Mapping[str, int] = field(default_factory=dict)  # the places in which room is kept
    # The change that each card was last ordered to make, and from when.
    changes: Mapping[str, tuple[object, float]] = field(default_factory=dict)
    # By node: the report at which it stopped following its orders, and until when that counts.
    unresponsive: Mapping[str, tuple[NodeReport, float]] = field(default_factory=dict)

    def wait_of(self, demand: Demand) -> WaitRecord:
        """A group that is placed in part, or whose job is changed, starts again but for its age."""
        known = self.waits.get(demand.key)
        if known is None:
            return WaitRecord(demand.since, demand.version, demand.queued)
        # Nomad replaces the evaluation by which a job waits, so its own date can move on.
        if known.version != demand.version or demand.queued < known.queued:
            return WaitRecord(known.since, demand.version, demand.queued)
        return replace(known, queued=demand.queued)

    def is_unresponsive(self, site: Site, now: float) -> bool:
        report, until = self.unresponsive.get(site.host.id, (None, now))
        return now < until and report == site.report

    def after_orders(
        self, sites: Sequence[Site], orders: Mapping[str, Orders], now: float, timers: PlannerTimers
    ) -> "Memory":
        """Notes the nodes on which a change has been ordered for too long, as with a dead token.

        The jobs that were waiting for those are not to blame, so every job's time starts again.
        """
        changes, waits = {}, self.waits
        known = (site.host.id for site in sites if self.is_unresponsive(site, now))
        unresponsive = {node: self.unresponsive[node] for node in known}
        for site in (each for each in sites if each.host.id in orders):
            for uuid, order in orders[site.host.id].cards.items():
                if order.remove or order.make:
                    change = site.report.edition, order.remove, order.make
                    earlier, since = self.changes.get(uuid, (None, now))
                    changes[uuid] = (change, since if earlier == change else now)
                    if now >= changes[uuid][1] + timers.follows_within:
                        unresponsive[site.host.id] = site.report, now + timers.left_alone
        if unresponsive.keys() - self.unresponsive.keys():
            waits = {key: replace(each, served_at=None) for key, each in waits.items()}
        return replace(self, waits=waits, changes=changes, unresponsive=unresponsive)
