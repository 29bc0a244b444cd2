"""Chooses the work that is moved or preempted for a waiting job, and keeps its room meanwhile.

Every pass chooses afresh. What an earlier one has ordered costs nothing more, and nor does work
that is ending anyway, so the choice stays the same for as long as it can.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain, islice
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.room.moves import Move, keep_and_move
from nomad_gpu.cluster.room.rules import is_outranked
from nomad_gpu.cluster.room.search import FREE, Price, Way, cheapest_ways
from nomad_gpu.cluster.room.verdicts import FINISHING, LEAVING, Holders, Verdict
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.matching import node_needs
from nomad_gpu.cluster.teams.ledger import Ledger
from nomad_gpu.cluster.teams.shares import can_spare, is_within_share
from nomad_gpu.core.allocations import Allocation, GroupKey
from nomad_gpu.core.on_demand.messages import Eviction, Grounds, RoomRequest

MOST_MOVES = 8  # that the planner makes by itself for one waiting task group
_NODES_FOR_ONE, _NODES_IN_A_PASS = 64, 256  # that are searched
_MOST_IN_A_PASS = 64  # allocations for which room is cleared at once
_MOVED = (Grounds.MOVE, Grounds.REQUEST)

_Judge = Callable[[Allocation], Verdict | None]


@dataclass(frozen=True)
class Cleared:
    """What has been done for one task group since it began to wait."""

    since: float
    cards: frozenset[str] = frozenset()  # the UUIDs of those on which its room is or was
    ordered: Mapping[str, float] = field(default_factory=dict)  # from when, by allocation id
    moved: frozenset[str] = frozenset()  # the ids of all that were ordered to move for it


@dataclass(frozen=True)
class EvictionsMemory:
    """What one pass leaves for the next."""

    cleared: Mapping[GroupKey, Cleared] = field(default_factory=dict)
    # By a service allocation's namespace and name, which its replacement has too: which
    # allocation was last ordered to move, and when.
    moved: Mapping[tuple[str, str], tuple[str, float]] = field(default_factory=dict)
    # The orders for parts of jobs that are all or nothing, likewise by allocation id.
    parts: Mapping[str, tuple[Eviction, tuple[str, str]]] = field(default_factory=dict)

    # The searches that found nothing, if that pass had no time for the rest. The next has.
    in_vain: frozenset[object] = frozenset()


class Clearing(NamedTuple):
    """The room for one allocation, and who is stopped or moved for it."""

    ask: Ask
    way: Way
    victims: Sequence[tuple[Allocation, Grounds]]
    moves: Sequence[Move]

    @property
    def is_ready(self) -> bool:
        """Whether every replacement's devices are on offer."""
        return all(move.placement.is_on_offer for move in self.moves)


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
        self._asked: dict[tuple[str, str], set[str]] = defaultdict(set)
        for request in requests:
            self._asked[request.namespace, request.job].update(request.allocations)
        self._modes = {node.report.make_room for node in draft.nodes if node.report}
        self._lowest = min(holders.running.terms.values(), key=lambda t: t.priority, default=None)
        self._searches_left = _NODES_IN_A_PASS
        self._in_vain = set(memory.in_vain)

    def has_cleared_for(self, ask: Ask) -> bool:
        """Whether an earlier pass has begun to clear room for it."""
        return ask.key in self._memory.cleared

    def is_stopping_parts_of(self, ask: Ask) -> bool:
        """Whether its job has lost a part to an eviction, and has others that are yet to follow."""
        return any(each.group_key[:2] == ask.key[:2] for each in self._parts_left_behind)

    def clear(self, asks: Sequence[Ask], may_outlast: bool = False) -> list[Clearing]:
        """Clears room for as many of their allocations as it may, or for all if they need all.

        With `may_outlast`, services are moved even though batch work has to finish as well.
        """
        if not (self._asked or self._modes - {"", "wait"}):
            return []
        mark, before = self._draft.mark(), len(self.clearings)
        for ask in asks:
            for number in range(ask.count):
                one = replace(ask, count=1, replaces=ask.replaces[number:])
                if clearing := self._clear_one(one, may_outlast):
                    self.clearings.append(clearing)
                elif ask.is_all_or_nothing:
                    return self._undo(mark, before)
                else:
                    break
        found = self.clearings[before:]
        if any(each.way.price.to_outlast for each in found) and not any(c.victims for c in found):
            return self._undo(mark, before)
        return found

    def _undo(self, mark: int, clearings: int) -> list[Clearing]:
        self._draft.undo(mark)
        del self.clearings[clearings:]
        return []

    def orders(self) -> dict[str, list[Eviction]]:
        """The evictions by node id. A job's wait until each of its moves has somewhere to go."""
        unready = {each.ask.key[:2] for each in self.clearings if not each.is_ready}
        found: dict[str, dict[str, Eviction]] = defaultdict(dict)
        for clearing in self.clearings:
            for victim, grounds in clearing.victims if clearing.ask.key[:2] not in unready else ():
                found[victim.node][victim.id] = Eviction(victim.id, grounds, clearing.ask.key)
        for part in self._parts_left_behind:
            found[part.node].setdefault(part.id, self._memory.parts[part.id][0])
        return {node: list(own.values()) for node, own in found.items()}

    def memory(self, waiting: Sequence[Ask]) -> EvictionsMemory:
        now, earlier = self._now, self._memory
        keys = {ask.key for ask in waiting}
        cleared = {key: each for key, each in earlier.cleared.items() if key in keys}
        moved = {k: m for k, m in earlier.moved.items() if now < m[1] + self._timers.moved_again}
        parts = {each.id: earlier.parts[each.id] for each in self._parts_left_behind}
        for ask, way, victims, moves in self.clearings:
            own = cleared.get(ask.key, Cleared(now))
            cleared[ask.key] = Cleared(
                own.since,
                own.cards | {card.gpu.uuid for card in way.regions},
                {victim.id: now for victim, _ in victims} | dict(own.ordered),
                own.moved | {move.allocation.id for move in moves},
            )
            moved |= {(old.namespace, old.name): (old.id, now) for old, _, _ in moves}
            for victim, grounds in victims:
                if len(self._holders.parts_of(victim)) > 1:
                    parts[victim.id] = Eviction(victim.id, grounds, ask.key), victim.group_key[:2]
        parts |= {k: p for k, p in earlier.parts.items() if p[1] in {j for _, j in parts.values()}}
        in_vain = frozenset(self._in_vain if self._searches_left <= 0 else ())
        return EvictionsMemory(cleared, moved, parts, in_vain)

    @cached_property
    def _parts_left_behind(self) -> list[Allocation]:
        """The parts that still run, of jobs that are all or nothing and have lost another part."""
        parts = self._memory.parts
        nodes = self._draft.nodes if parts else ()
        live = {a.id: a for node in nodes for a in node.allocations if a.stoppable}
        broken = {job for name, (_, job) in parts.items() if name not in live}
        return [live[name] for name, (_, job) in parts.items() if job in broken and name in live]

    def _clear_one(self, ask: Ask, may_outlast: bool) -> Clearing | None:
        if len(self.clearings) >= _MOST_IN_A_PASS or ask.group.unchecked:
            return None
        for name, judge in self._judges(ask, may_outlast):
            # Jobs that differ only in their labels fare alike, unless one has begun.
            needs = tuple(replace(r, name=r.name.partition("@")[0]) for r in ask.group.requests)
            sort = name, ask.job.namespace, ask.job.priority, needs, ask.group.amounts
            key = sort, node_needs(ask.job, ask.group), self.has_cleared_for(ask) and ask.key
            verdict_on = cache(partial(self._verdict, ask, judge))
            # Room that an earlier choice frees costs nothing more, so no other can be better.
            if begun := self._begun_for(ask):
                mark, clearing = self._draft.mark(), self._cheapest(ask, begun, verdict_on)
                if clearing and clearing.way.price == FREE:
                    return clearing
                self._draft.undo(mark)
            if key not in self._in_vain and self._searches_left > 0:
                nodes = self._nodes_for(ask, begun)
                self._searches_left -= len(nodes)
                if clearing := self._cheapest(ask, nodes, verdict_on):
                    return clearing
                self._in_vain.add(key)
        return None

    def _judges(self, ask: Ask, may_outlast: bool) -> Iterator[tuple[object, _Judge]]:
        """The sorts of eviction that may be tried for an ask, the first choice first."""
        job, holders = ask.job, self._holders
        if asked := self._asked.get(ask.key[:2]):
            yield ask.key, partial(self._if_asked, ask, asked)
        if "preempt" in self._modes and self._lowest and not may_outlast:
            teams = self._teams_to_take_from(ask)
            if teams or is_outranked(self._lowest, job):
                yield Grounds.PRIORITY, partial(holders.if_preempted, waiting=job, teams=teams)
        waited = self._now - ask.since
        if self._delays and waited >= min(self._delays.values()):
            yield (Grounds.MOVE, may_outlast), partial(self._if_moved, ask, waited, may_outlast)

    def _if_asked(self, ask: Ask, asked: set[str], holder: Allocation) -> Verdict | None:
        if holder.is_batch:
            return FINISHING
        if holder.id not in asked or self._holders.why_not_moved(holder, ask.job, is_asked=True):
            return None
        return Verdict(self._holders.price_of_move(holder), Grounds.REQUEST)

    def _if_moved(
        self, ask: Ask, waited: float, may_outlast: bool, holder: Allocation
    ) -> Verdict | None:
        if holder.is_batch:
            return FINISHING if may_outlast else None
        if waited < self._delays.get(holder.node, waited + 1):
            return None
        last, _ = self._memory.moved.get((holder.namespace, holder.name), (holder.id, 0.0))
        if last != holder.id or self._holders.why_not_moved(holder, ask.job, is_asked=False):
            return None
        return Verdict(self._holders.price_of_move(holder), Grounds.MOVE)

    def _verdict(self, ask: Ask, judge: _Judge, holder_id: str) -> Verdict | None:
        """A judge's verdict, in view of what has been ordered and what is ending."""
        holder, earlier = self._by_id[holder_id], self._memory.cleared.get(ask.key)
        if not holder.stoppable or (earlier and self._is_being_turned_away(holder, ask, earlier)):
            return LEAVING
        verdict = judge(holder)
        if verdict and verdict.grounds in _MOVED and self._ledger.would_lose_its_place(holder):
            return None
        if verdict and earlier and holder.id in earlier.ordered:
            is_move = verdict.grounds in _MOVED
            within = self._timers.moves_within if is_move else self._timers.stops_within
            is_stuck = self._now >= earlier.ordered[holder.id] + within
            is_asked = verdict.grounds is Grounds.REQUEST
            return None if is_stuck and not is_asked else verdict._replace(price=FREE)
        return verdict

    def _is_being_turned_away(self, holder: Allocation, ask: Ask, earlier: Cleared) -> bool:
        """Whether Nomad has just placed it in the room, which its node will not let it have."""
        began = max(earlier.since, self._now - self._timers.turned_away_within)
        if holder.created_at < began or self._is_a_fellow(holder, ask):
            return False
        cards = self._nodes[holder.node].described_cards
        own = (d for c in cards if c.gpu.uuid in earlier.cards for d in c.report.devices)
        return holder.uses({device.uuid for device in own})

    def _is_a_fellow(self, holder: Allocation, ask: Ask) -> bool:
        """Whether it is of the ask's own job or sweep, and so is welcome to the room."""
        terms, types = self._holders.running.terms_of(holder), {g.type for g in holder.grants}
        if holder.namespace != ask.job.namespace or (terms and terms.priority < ask.job.priority):
            return False
        return any(request.parts[1] in types for request in ask.group.requests)

    def _cheapest(
        self, ask: Ask, nodes: Sequence[Node], verdict_on: Callable[[str], Verdict | None]
    ) -> Clearing | None:
        """Clears the cheapest room whose holders may all go, and have somewhere to go."""
        placeless: set[str] = set()

        def pricing(holder: Allocation) -> Price | None:
            self._by_id[holder.id] = holder
            verdict = None if holder.id in placeless else verdict_on(holder.id)
            return verdict.price if verdict else None

        for _ in range(3):  # each time without the services that had nowhere to go
            known = len(placeless)
            for way in cheapest_ways(map(self._once_cleared, nodes), ask, pricing):
                verdicts = [(each, verdict_on(each.id) or LEAVING) for each in way.holders]
                victims = {
                    part.id: (part, verdict.grounds)
                    for holder, verdict in verdicts
                    if verdict.grounds
                    for part in self._holders.parts_of(holder)
                }
                going = list(victims.values())
                if not way.steps or placeless & victims.keys() or not self._allows(ask, way, going):
                    continue
                moving = [each for each, grounds in going if grounds in _MOVED]
                moves = keep_and_move(self._draft, ask, way, moving, self._holders.running)
                if isinstance(moves, list):
                    return Clearing(ask, way, going, moves)
                placeless.add(moves.id)
            if len(placeless) == known:
                break
        return None

    def _allows(self, ask: Ask, way: Way, victims: Sequence[tuple[Allocation, Grounds]]) -> bool:
        """Whether these together keep to the bound on moves, and leave each team its share."""
        if way.price.to_outlast and not (victims or ask.is_all_or_nothing):
            return False  # that is only to keep room, which has rules of its own
        moved = {each.id for each, grounds in victims if grounds is Grounds.MOVE}
        if moved:
            moved |= self._memory.cleared.get(ask.key, Cleared(0.0)).moved
            moved |= {
                m.allocation.id for c in self.clearings if c.ask.key == ask.key for m in c.moves
            }
        teams = {each.namespace for each, grounds in victims if grounds is Grounds.SHARE}
        lost = self._lost(victims) if teams else {}
        standings = self._ledger.standings
        return len(moved) <= MOST_MOVES and all(can_spare(standings[t], lost[t]) for t in teams)

    def _teams_to_take_from(self, ask: Ask) -> set[str]:
        """The teams that are over their shares, if the ask's own would still be within its own."""
        ledger, team = self._ledger, ask.job.namespace
        asks = [ask, *(each.ask for each in self.clearings if each.ask.job.namespace == team)]
        gained = ledger.given[team] + sum(ledger.counter.wanted(each.group) for each in asks)
        if len(ledger.standings) < 2 or not is_within_share(ledger.standings[team], gained):
            return set()
        lost = self._lost(())
        return {
            name for name, each in ledger.standings.items() if each.held - lost[name] > each.share
        }

    def _lost(self, more: Sequence[tuple[Allocation, Grounds]]) -> dict[str, float]:
        """By team, the cards that are being given up, and that would be with `more` victims."""
        victims = (*more, *(victim for each in self.clearings for victim in each.victims))
        going = {each.id: each for each, grounds in victims if grounds not in _MOVED}
        lost: dict[str, float] = defaultdict(float)
        for each in (*going.values(), *self._ending):
            lost[each.namespace] += self._ledger.counter.held(each)
        return lost

    def _begun_for(self, ask: Ask) -> list[Node]:
        """The nodes on which room is being cleared for an ask, or an operator has asked for it."""
        earlier, asked = self._memory.cleared.get(ask.key), self._asked.get(ask.key[:2], ())
        nodes = [self._node_of_card.get(uuid) for uuid in sorted(earlier.cards if earlier else ())]
        nodes += [each.way.node for each in self.clearings if each.ask.key == ask.key]
        for node in self._draft.nodes if asked else ():
            if any(each.id in asked for each in node.allocations):
                nodes.append(node)
        excluded = self._draft.exclusions(ask)
        return list(dict.fromkeys(node for node in nodes if node and not excluded[node]))

    def _nodes_for(self, ask: Ask, begun: Sequence[Node]) -> list[Node]:
        """The nodes to search: those where any room is being cleared, and the most promising."""
        excluded = self._draft.exclusions(ask)
        nodes = chain((each.way.node for each in self.clearings), self._promising)
        usable = islice((node for node in nodes if not excluded[node]), _NODES_FOR_ONE)
        return list(dict.fromkeys([*begun, *usable]))

    def _once_cleared(self, node: Node) -> Draft:
        """A node once this pass's evictions are done. What they free beyond need is used first."""
        draft = self._draft.fork(node)
        own = [each for each in self.clearings if each.way.node is node]
        for clearing in own:
            draft.release(clearing.way.regions)
        for clearing in self.clearings:
            for each in (*clearing.way.holders, *(victim for victim, _ in clearing.victims)):
                if each.node == node.id:
                    draft.remove(each)
        for ask in (each.ask for each in own):
            # The draft already counts it for distinct_hosts.
            draft.place(replace(ask, group=replace(ask.group, apart_from=frozenset())))
        return draft

    @cached_property
    def _by_id(self) -> dict[str, Allocation]:
        return {}

    @cached_property
    def _nodes(self) -> dict[str, Node]:
        return {node.id: node for node in self._draft.nodes}

    @cached_property
    def _node_of_card(self) -> dict[str, Node]:
        return {card.gpu.uuid: card.node for card in self._draft.shapes}

    @cached_property
    def _delays(self) -> dict[str, float]:
        """The `make_room_after` of each node whose config allows moves."""
        reports = {node.id: node.report for node in self._draft.nodes if node.report}
        return {n: r.make_room_after for n, r in reports.items() if r.make_room not in ("", "wait")}

    @cached_property
    def _ending(self) -> list[Allocation]:
        return [a for n in self._draft.nodes for a in n.allocations if a.grants and not a.stoppable]

    @cached_property
    def _promising(self) -> list[Node]:
        """The on-demand nodes, by the lowest priority on each, and then the emptiest first."""

        def promise(node: Node) -> tuple[int, int]:
            terms = map(self._holders.running.terms_of, node.allocations)
            return min((t.priority for t in terms if t), default=0), len(node.allocations)

        return sorted((node for node in self._draft.nodes if node.report), key=promise)
