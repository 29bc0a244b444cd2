"""What the planner remembers of its evictions, so that it keeps to its choices."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.eviction_search import SearchMemory
from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.room.clearing import MOVED, Clearing
from nomad_gpu.cluster.room.verdicts import Holders
from nomad_gpu.core.allocations import Allocation, GroupKey
from nomad_gpu.core.on_demand.messages import Eviction


@dataclass(frozen=True)
class Cleared:
    """What has been done for one task group since it began to wait."""

    since: float
    regions: Mapping[str, int] = field(default_factory=dict)  # of its room, by the card's UUID
    # By a victim's id, the time after which another is chosen if it still runs.
    deadlines: Mapping[str, float] = field(default_factory=dict)
    moved: frozenset[str] = frozenset()  # the ids of all that were ordered to move for it
    # Where holders leave more devices than it needs, as for their CPU, a replacement on one of
    # those could take that back. So these are withheld, each until some time, by its UUID.
    vacated: Mapping[str, float] = field(default_factory=dict)

    def at(self, now: float, timers: PlannerTimers) -> "Cleared":
        """What still counts. A victim that was given up on may be tried again after a while."""
        deadlines = {k: at for k, at in self.deadlines.items() if now < at + timers.stops_within}
        vacated = {uuid: until for uuid, until in self.vacated.items() if now < until}
        return Cleared(self.since, self.regions, deadlines, self.moved, vacated)

    def plus(self, clearing: Clearing, now: float, timers: PlannerTimers) -> "Cleared":
        regions, deadlines, vacated = dict(self.regions), dict(self.deadlines), dict(self.vacated)
        in_the_room: set[str] = set()
        for card, region in clearing.way.regions.items():
            regions[card.gpu.uuid] = regions.get(card.gpu.uuid, 0) | region
            in_the_room.update(device.uuid for device in card.reported_in(region))
        held = {grant.uuid for holder in clearing.way.holders for grant in holder.grants}
        if not held <= in_the_room:
            vacated |= dict.fromkeys(held, now + timers.served_within)
        for victim, grounds in clearing.victims:
            within = timers.moves_within if grounds in MOVED else timers.stops_within
            deadlines.setdefault(victim.id, now + within)
        moved = self.moved | {move.allocation.id for move in clearing.moves}
        return Cleared(self.since, regions, deadlines, moved, vacated)


class LastMove(NamedTuple):
    """Which allocation of some name was last ordered to move, and when."""

    allocation: str
    at: float


class Part(NamedTuple):
    """The order for one part of a job that is all or nothing."""

    eviction: Eviction
    job: tuple[str, str]
    until: float  # after which it is given up on, so that its job may have the other parts back


@dataclass(frozen=True)
class EvictionsMemory:
    """What one pass leaves for the next."""

    cleared: Mapping[GroupKey, Cleared] = field(default_factory=dict)
    # By a service allocation's namespace and name, which its replacement has too.
    moved: Mapping[tuple[str, str], LastMove] = field(default_factory=dict)
    parts: Mapping[str, Part] = field(default_factory=dict)  # by allocation id
    searches: SearchMemory = field(default_factory=SearchMemory)

    @property
    def vacated(self) -> set[str]:
        return {uuid for each in self.cleared.values() for uuid in each.vacated}

    def parts_left_behind(self, nodes: Iterable[Node], now: float) -> list[Allocation]:
        """The parts that are still to be stopped, of the jobs that have lost another part."""
        if not self.parts:
            return []
        live = {a.id: a for node in nodes for a in node.allocations if a.stoppable}
        broken = {part.job for name, part in self.parts.items() if name not in live}
        return [
            live[name]
            for name, part in self.parts.items()
            if part.job in broken and name in live and now < part.until
        ]


def cleared_after(
    earlier: Mapping[GroupKey, Cleared],
    clearings: Sequence[Clearing],
    waiting: Collection[GroupKey],
    now: float,
    timers: PlannerTimers,
) -> dict[GroupKey, Cleared]:
    """What has been done for each group that still waits, once a pass has made those clearings."""
    found = {key: each.at(now, timers) for key, each in earlier.items() if key in waiting}
    for clearing in clearings:
        key = clearing.ask.key
        found[key] = found.get(key, Cleared(now)).plus(clearing, now, timers)
    return found


def moved_after(
    earlier: Mapping[tuple[str, str], LastMove],
    clearings: Sequence[Clearing],
    now: float,
    timers: PlannerTimers,
) -> dict[tuple[str, str], LastMove]:
    """The moves that are recent enough to rule out another."""
    found = {name: last for name, last in earlier.items() if now < last.at + timers.moved_again}
    for old in (move.allocation for clearing in clearings for move in clearing.moves):
        found[old.namespace, old.name] = LastMove(old.id, now)
    return found


def parts_after(
    earlier: Mapping[str, Part],
    clearings: Sequence[Clearing],
    left_behind: Sequence[Allocation],
    holders: Holders,
    until: float,
) -> dict[str, Part]:
    """The orders for all the parts of each job of which any part is still to be stopped."""
    ordered = {
        victim.id: Part(Eviction(victim.id, grounds, clearing.ask.key), victim.group_key[:2], until)
        for clearing in clearings
        for victim, grounds in clearing.victims
        if len(holders.parts_of(victim)) > 1
    }
    jobs = {part.job for part in ordered.values()} | {each.group_key[:2] for each in left_behind}
    return {name: part for name, part in earlier.items() if part.job in jobs} | ordered
