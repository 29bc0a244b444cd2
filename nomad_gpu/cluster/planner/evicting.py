"""Chooses the work that is moved or preempted for a waiting job, and keeps its room meanwhile.

Every pass chooses afresh. What an earlier one has ordered costs nothing more, and nor does work
that is ending anyway, so the choice stays the same for as long as it can. `victims.py` says who may
go, `eviction_search.py` where to look, and `eviction_memory.py` what the next pass is told.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.eviction_memory import (
    EvictionsMemory,
    cleared_after,
    moved_after,
    parts_after,
)
from nomad_gpu.cluster.planner.eviction_search import Attempt, Searches, search_for
from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.planner.victims import Judge
from nomad_gpu.cluster.room.clearing import (
    MOST_ALLOCATIONS,
    MOVED,
    Clearing,
    Victims,
    keep_and_move,
    once_cleared,
    ways_in_rounds,
)
from nomad_gpu.cluster.room.search import FREE, Price, Way, cheapest_ways
from nomad_gpu.cluster.room.verdicts import Holders, Verdict
from nomad_gpu.cluster.scheduling.draft import Draft, Placement
from nomad_gpu.cluster.teams.ledger import Ledger
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.on_demand.messages import Eviction, Grounds, RoomRequest

_Verdicts = Callable[[Allocation], Verdict | None]


class Evictor:
    """The evictions of one pass."""

    def __init__(
        self,
        draft: Draft,
        holders: Holders,
        ledger: Ledger,
        requests: Sequence[RoomRequest],
        memory: EvictionsMemory,
        now: float,
        timers: PlannerTimers,
    ) -> None:
        self.clearings: list[Clearing] = []
        self._draft, self._holders, self._ledger = draft, holders, ledger
        self._memory, self._now, self._timers = memory, now, timers
        self._judge = Judge(
            draft.nodes, holders, ledger, requests, self.clearings, memory, now, timers
        )
        self._searches = Searches(draft, holders, memory.searches)
        self._left_behind = memory.parts_left_behind(draft.nodes, now)

    @property
    def may_evict(self) -> bool:
        """Whether any node's config, or any operator, allows an eviction."""
        return self._judge.may_evict

    def has_cleared_for(self, ask: Ask) -> bool:
        """Whether an earlier pass has begun to clear room for it."""
        return ask.key in self._memory.cleared

    def is_stopping_parts_of(self, ask: Ask) -> bool:
        """Whether its job has lost a part to an eviction, and has others that are yet to follow."""
        return any(each.group_key[:2] == ask.key[:2] for each in self._left_behind)

    def clear(self, asks: Sequence[Ask], may_outlast: bool = False) -> list[Clearing]:
        """Clears room for as many of their allocations as it may, or for all if they need all.

        With `may_outlast`, services are moved even though batch work has to finish as well.
        """
        if not self.may_evict:
            return []
        mark, before = self._draft.mark(), len(self.clearings)
        with_room = self._nodes_with_room(asks) if asks[0].is_all_or_nothing else []
        for ask in asks:
            for number in range(ask.count):
                one = replace(ask, count=1, replaces=ask.replaces[number:])
                must_finish = ask.is_all_or_nothing and len(self.clearings) > before
                if clearing := self._clear_one(one, with_room, may_outlast, must_finish):
                    self.clearings.append(clearing)
                    self._ledger.limits.charge(ask.job.namespace, self._gain(one, clearing.way))
                elif ask.is_all_or_nothing:
                    return self._undo(mark, before)
                else:
                    break
        found = self.clearings[before:]
        if any(each.way.price.to_outlast for each in found) and not any(c.victims for c in found):
            return self._undo(mark, before)
        return found

    def orders(self) -> dict[str, list[Eviction]]:
        """The evictions by node id. A job's wait until each of its moves has somewhere to go."""
        unready = {each.ask.key[:2] for each in self.clearings if not each.is_ready}
        found: dict[str, dict[str, Eviction]] = defaultdict(dict)
        for clearing in (each for each in self.clearings if each.ask.key[:2] not in unready):
            for victim, grounds in clearing.victims:
                found[victim.node][victim.id] = Eviction(victim.id, grounds, clearing.ask.key)
        for part in self._left_behind:
            found[part.node].setdefault(part.id, self._memory.parts[part.id].eviction)
        return {node: list(own.values()) for node, own in found.items()}

    def memory(self, waiting: Sequence[Ask]) -> EvictionsMemory:
        earlier, clearings, now, timers = self._memory, self.clearings, self._now, self._timers
        until = now + timers.stops_within
        return EvictionsMemory(
            cleared_after(earlier.cleared, clearings, {ask.key for ask in waiting}, now, timers),
            moved_after(earlier.moved, clearings, now, timers),
            parts_after(earlier.parts, clearings, self._left_behind, self._holders, until),
            self._searches.memory,
        )

    def _undo(self, mark: int, clearings: int) -> list[Clearing]:
        self._draft.undo(mark)
        for ask, way, _, _ in self.clearings[clearings:]:
            self._ledger.limits.charge(ask.job.namespace, -self._gain(ask, way))
        del self.clearings[clearings:]
        return []

    def _gain(self, ask: Ask, way: Way) -> float:
        """The cards that the ask's team gains by that room."""
        return self._ledger.gain(ask, 0, Placement(way.node, way.steps))

    def _nodes_with_room(self, asks: Sequence[Ask]) -> list[Node]:
        """Where some of a job's parts have room already, so that nothing is stopped for those."""
        mark = self._draft.mark()
        nodes = [each.node for ask in asks for each in self._draft.place(ask).found]
        self._draft.undo(mark)
        return nodes

    def _clear_one(
        self, ask: Ask, with_room: Sequence[Node], may_outlast: bool, must_finish: bool
    ) -> Clearing | None:
        if len(self.clearings) >= MOST_ALLOCATIONS or ask.group.unchecked:
            return None
        for attempt in self._judge.attempts(ask, may_outlast):
            verdict_on = self._verdicts(ask, attempt)
            begun = list(dict.fromkeys([*self._begun_for(ask), *with_room]))
            # Room that an earlier choice frees costs nothing more, so no other can be better.
            if begun:
                mark, clearing = self._draft.mark(), self._cheapest(ask, begun, verdict_on)
                if clearing and clearing.way.price == FREE:
                    return clearing
                self._draft.undo(mark)
            search = search_for(ask, attempt, self.has_cleared_for(ask))
            begun += [each.way.node for each in self.clearings]
            nodes = self._searches.nodes_for(search, ask, begun, must_finish)
            if nodes is not None:
                if clearing := self._cheapest(ask, nodes, verdict_on):
                    return clearing
                self._searches.note_in_vain(search, ask)
        return None

    def _verdicts(self, ask: Ask, attempt: Attempt) -> _Verdicts:
        """The judge's verdicts for one attempt, each of which is reached only once."""
        teams = self._judge.teams_to_take_from(ask) if attempt is Attempt.PREEMPTION else ()
        known: dict[str, Verdict | None] = {}

        def verdict_on(holder: Allocation) -> Verdict | None:
            if holder.id not in known:
                known[holder.id] = self._judge.verdict(holder, ask, attempt, teams)
            return known[holder.id]

        return verdict_on

    def _cheapest(self, ask: Ask, nodes: Sequence[Node], verdict_on: _Verdicts) -> Clearing | None:
        """Clears the cheapest room whose holders may all go, and have somewhere to go."""
        placeless: set[str] = set()
        ways = [(each.ask, each.way) for each in self.clearings]
        leaving: dict[str, list[Allocation]] = defaultdict(list)  # by node id
        for clearing in self.clearings:
            for each in (*clearing.way.holders, *(victim for victim, _ in clearing.victims)):
                leaving[each.node].append(each)

        def pricing(holder: Allocation) -> Price | None:
            verdict = None if holder.id in placeless else verdict_on(holder)
            return verdict.price if verdict else None

        def going_with(holder: Allocation) -> Sequence[Allocation]:
            verdict = verdict_on(holder)
            return self._holders.parts_of(holder) if verdict and verdict.grounds else [holder]

        def search() -> list[Way]:
            drafts = (once_cleared(self._draft, node, ways, leaving[node.id]) for node in nodes)
            return cheapest_ways(drafts, ask, pricing, going_with)

        for way in ways_in_rounds(search, placeless):
            victims = self._victims_of(way, verdict_on)
            if not self._allows(ask, way, victims):
                continue
            moving = [each for each, grounds in victims if grounds in MOVED]
            moves = keep_and_move(self._draft, ask, way, moving, self._holders.running)
            if isinstance(moves, list):
                return Clearing(ask, way, victims, moves)
            placeless.add(moves.id)
        return None

    def _victims_of(self, way: Way, verdict_on: _Verdicts) -> Victims:
        """The way's holders that have to be stopped, with the other parts of their jobs."""
        found: dict[str, tuple[Allocation, Grounds]] = {}
        for holder in way.holders:
            if (verdict := verdict_on(holder)) and verdict.grounds:
                found |= {p.id: (p, verdict.grounds) for p in self._holders.parts_of(holder)}
        return list(found.values())

    def _allows(self, ask: Ask, way: Way, victims: Victims) -> bool:
        if not way.steps:
            return False
        if way.price.to_outlast and not (victims or ask.is_all_or_nothing):
            return False  # that is only to keep room, which has rules of its own
        cards = self._gain(ask, way)
        if cards and not self._ledger.limits.has_room(ask.job.namespace, cards):
            return False
        return self._judge.allows(ask, victims)

    def _begun_for(self, ask: Ask) -> list[Node]:
        """The nodes on which room is being cleared for an ask, or an operator has asked for it."""
        nodes = []
        if earlier := self._memory.cleared.get(ask.key):
            cards = sorted(earlier.regions.keys() & self._node_of_card.keys())
            nodes += [self._node_of_card[uuid] for uuid in cards]
        nodes += [each.way.node for each in self.clearings if each.ask.key == ask.key]
        if asked := self._judge.asked_for(ask):
            nodes += [n for n in self._draft.nodes if any(a.id in asked for a in n.allocations)]
        excluded = self._draft.exclusions(ask)
        return [node for node in nodes if not excluded[node]]

    @cached_property
    def _node_of_card(self) -> dict[str, Node]:
        return {card.gpu.uuid: card.node for card in self._draft.shapes}
