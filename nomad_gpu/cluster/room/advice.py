"""Finds the cheapest holders in a waiting job's way, and what can be done about each.

Unlike the planner, it also counts the holders that nobody may move, and GPUs that are not on
demand, since a person can act on those.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Job, Phase
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.room import rules
from nomad_gpu.cluster.room.clearing import (
    MOST_ALLOCATIONS,
    Move,
    keep_and_move,
    once_cleared,
    ways_in_rounds,
)
from nomad_gpu.cluster.room.search import FREE, Price, Way, cheapest_ways
from nomad_gpu.cluster.room.verdicts import Holders
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.matching import matching, why_excluded
from nomad_gpu.core.allocations import Allocation

_MOST_NODES = 50
_A_LITTLE = 0.001  # of work, which only breaks a tie


class Fate(Enum):
    """How a holder can come to leave. The values are JSON output."""

    ENDING = "ending"  # it has been stopped already
    MOVES = "moves"  # `make-room` can move it
    FINISHES = "finishes"  # it is batch work
    NEEDS_DRAIN = "needs_drain"  # it is a service, on a GPU that is not on demand
    STAYS = "stays"
    HIDDEN = "hidden"  # it is a service that the token cannot see


class Blocker(NamedTuple):
    """A holder that is in the way."""

    allocation: Allocation
    node: Node
    fate: Fate
    why_it_stays: str = ""  # as the end of a sentence about it
    move: Move | None = None


@dataclass
class Advice:
    """Who is in the way of a job's waiting allocations."""

    asks: Sequence[Ask]
    holders: Holders
    with_room: int = 0  # the allocations in whose way nobody is
    ways: list[tuple[Ask, Way]] = field(default_factory=list)  # one for each of the next ones
    blockers: list[Blocker] = field(default_factory=list)
    is_doable: bool = False  # `make-room` can make all the moves that those need

    @property
    def job(self) -> Job:
        return self.asks[0].job

    @property
    def left_out(self) -> int:
        """How many allocations would still wait."""
        return sum(ask.count for ask in self.asks) - self.with_room - len(self.ways)

    def with_fate(self, fate: Fate) -> list[Blocker]:
        return [each for each in self.blockers if each.fate is fate]


def worth_searching(nodes: Sequence[Node], asks: Sequence[Ask], most_services: int) -> list[Node]:
    """The least busy nodes that could suit a job, with about that many services on them at most."""

    def suits(node: Node, ask: Ask) -> bool:
        if node.lacks_report or why_excluded(node, ask.job, ask.group):
            return False
        models = node.report.models if node.report else ()
        return all(
            matching(node.device_groups, request) or any(fit_of(request, m) for m in models)
            for request in ask.group.requests
        )

    def busyness(node: Node) -> float:
        return sum(bool(each.grants) for each in node.allocations) / max(len(node.cards), 1)

    found: list[Node] = []
    services: set[object] = set()
    for node in sorted((n for n in nodes if any(suits(n, ask) for ask in asks)), key=busyness):
        if len(found) >= _MOST_NODES or len(services) >= most_services:
            break
        found.append(node)
        services |= {a.group_key for a in node.allocations if a.grants and a.kind == "service"}
    return found


def advise(
    draft: Draft, asks: Sequence[Ask], searched: Sequence[Node], holders: Holders, most: int
) -> Advice:
    """The advice for the asks of one job, with holders from the `searched` nodes.

    It covers up to `most` allocations, for as long as moves make room for them. If they do not for
    the first, it has what is in that one's way. A job that is all or nothing is covered whole.
    """
    advice, draft, lacking = Advice(asks, holders), draft.fork(), []
    for ask in asks:
        found = draft.place(replace(ask, phase=Phase.PROPOSED)).found
        advice.with_room += len(found)
        numbers = range(len(found), ask.count)[:MOST_ALLOCATIONS]
        lacking += [replace(ask, count=1, replaces=ask.replaces[n : n + 1]) for n in numbers]
    needs_all = any(ask.is_all_or_nothing for ask in asks)
    search, all_clear = _Search(draft, searched, advice), True
    for ask in lacking[: MOST_ALLOCATIONS if needs_all else most]:
        if (cheapest := search.cheapest(ask)) is None:
            break
        way, blockers = cheapest
        is_clear = _is_cleared_by_moves(blockers)
        if not (is_clear or needs_all) and advice.ways:
            break
        advice.ways.append((ask, way))
        advice.blockers += blockers
        all_clear &= is_clear
        if not (is_clear or needs_all):
            break
    if needs_all and advice.left_out:  # no holder's end would help it
        return Advice(asks, holders, advice.with_room)
    advice.is_doable = all_clear and bool(advice.with_fate(Fate.MOVES))
    return advice


def first_to_take(draft: Draft, advice: Advice, ahead: Sequence[Ask]) -> Job | None:
    """The job that would take the room first, if one of those ahead in the queue would."""
    draft = draft.fork()
    regions = [way.regions for _, way in advice.ways]
    for card, region in (each for own in regions for each in own.items()):
        draft.reshape(card, draft.shapes[card]._replace(kept=draft.shapes[card].kept | region))
    for each in advice.blockers:
        if each.move:
            draft.place(replace(each.move.replacement, replaces=(), phase=Phase.BLOCKED))
    for own_regions in regions:
        draft.release(own_regions)
    for each in advice.blockers:
        draft.remove(each.allocation)
    own = advice.ways[0][0]
    for ask in ahead if draft.fork().place(own).found else ():
        if draft.place(ask).found and not draft.fork().place(own).found:
            return ask.job
    return None


def _is_cleared_by_moves(blockers: Sequence[Blocker]) -> bool:
    """Whether the planner would clear that room on request. It moves nothing for a mere wait."""
    fates = {each.fate for each in blockers} - {Fate.ENDING}
    return fates in (set(), {Fate.MOVES}, {Fate.MOVES, Fate.FINISHES})


class _Search:
    """The search for one job's room. Its draft keeps what has been found."""

    def __init__(self, draft: Draft, nodes: Sequence[Node], advice: Advice) -> None:
        self._draft, self._advice, self._holders = draft, advice, advice.holders
        self._nodes = {node.id: node for node in nodes}
        self._on_demand = {u for node in nodes if node.report for u in node.report.uuids}

    def cheapest(self, ask: Ask) -> tuple[Way, list[Blocker]] | None:
        """The cheapest way whose services have somewhere to go, or failing that the cheapest."""
        placeless: set[str] = set()
        first: tuple[Way, list[Blocker]] | None = None
        for way in ways_in_rounds(partial(self._ways, ask, placeless), placeless):
            blockers = [self._judged(each, placeless) for each in way.holders]
            if first and way.price.unmovable:
                continue
            if way.price.unmovable or not way.steps:
                return self._kept(ask, way, blockers)
            moving = [each.allocation for each in blockers if each.fate is Fate.MOVES]
            moves = keep_and_move(self._draft, ask, way, moving, self._holders.running)
            if isinstance(moves, list):
                by_id = {move.allocation.id: move for move in moves}
                return way, [b._replace(move=by_id.get(b.allocation.id)) for b in blockers]
            placeless.add(moves.id)
            first = first or (way, [self._judged(each, {moves.id}) for each in way.holders])
        return self._kept(ask, *first) if first else None

    def _kept(self, ask: Ask, way: Way, blockers: list[Blocker]) -> tuple[Way, list[Blocker]]:
        self._draft.keep(ask, way.node, way.regions)
        return way, blockers

    def _ways(self, ask: Ask, placeless: Collection[str]) -> list[Way]:
        """The ways on GPUs that are on demand and on the others, the cheapest first."""
        earlier = [(replace(a, phase=Phase.PROPOSED), way) for a, way in self._advice.ways]
        leaving = [each for _, way in earlier for each in way.holders]
        drafts = [once_cleared(self._draft, n, earlier, leaving) for n in self._nodes.values()]
        ways = []
        # A blocked ask is placed on on-demand cards alone, and so its ways have their regions.
        for phase, on_demand in ((Phase.BLOCKED, True), (Phase.PROPOSED, False)):
            pricing = partial(self._price, placeless, on_demand)
            found = cheapest_ways(drafts, replace(ask, phase=phase), pricing)
            ways += [way for way in found if way.steps or not on_demand]
        return sorted(ways, key=lambda way: way.price)

    def _price(
        self, placeless: Collection[str], on_demand: bool, holder: Allocation
    ) -> Price | None:
        is_own = holder.group_key[:2] == self._advice.asks[0].key[:2]
        if (is_own and holder.stoppable) or holder.uses(self._on_demand) != on_demand:
            return None
        fate, move = self._judged(holder, placeless).fate, self._holders.price_of_move(holder)
        in_use = 0.0 if self._holders.is_idle(holder) else _A_LITTLE
        return {
            Fate.ENDING: FREE,
            Fate.MOVES: move,
            Fate.HIDDEN: move._replace(down=0),
            Fate.FINISHES: Price(to_outlast=1, work=in_use, holders=1),
            Fate.NEEDS_DRAIN: move._replace(to_outlast=1),
            Fate.STAYS: Price(unmovable=1, work=in_use, holders=1),
        }[fate]

    def _judged(self, holder: Allocation, placeless: Collection[str]) -> Blocker:
        job, blocker = self._advice.job, partial(Blocker, holder, self._nodes[holder.node])
        if not holder.stoppable:
            return blocker(Fate.ENDING)
        if holder.is_batch:
            return blocker(Fate.FINISHES)
        if not holder.namespace:
            return blocker(Fate.HIDDEN if holder.kind == "service" else Fate.STAYS)
        if holder.id in placeless:
            return blocker(Fate.STAYS, "has nowhere to go (no other GPU that it may use has room)")
        if holder.uses(self._on_demand):
            why = self._holders.why_not_moved(holder, job, is_asked=True)
            return blocker(Fate.STAYS, why) if why else blocker(Fate.MOVES)
        why = rules.why_never_stopped(holder, self._holders.running.terms_of(holder), job)
        return blocker(Fate.STAYS, why) if why else blocker(Fate.NEEDS_DRAIN)
