"""Says who may be evicted for a waiting job, in view of what the planner has done already."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.eviction_memory import Cleared, EvictionsMemory
from nomad_gpu.cluster.planner.eviction_search import Attempt
from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.room.clearing import MOVED, Clearing, Victims
from nomad_gpu.cluster.room.rules import is_outranked
from nomad_gpu.cluster.room.search import FREE
from nomad_gpu.cluster.room.verdicts import FINISHING, LEAVING, Holders, Verdict
from nomad_gpu.cluster.teams.ledger import Ledger
from nomad_gpu.cluster.teams.shares import can_spare, is_within_share
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.on_demand.messages import Grounds, RoomRequest

MOST_MOVES = 8  # that the planner makes by itself for one waiting task group
_BATCH_IS_AWAITED = 4  # times `make_room_after`


class Judge:
    """The judge of one pass. `clearings` is the list to which that pass adds its own."""

    def __init__(
        self,
        nodes: Sequence[Node],
        holders: Holders,
        ledger: Ledger,
        requests: Sequence[RoomRequest],
        clearings: Sequence[Clearing],
        memory: EvictionsMemory,
        now: float,
        timers: PlannerTimers,
    ) -> None:
        self._nodes = {node.id: node for node in nodes}
        self._holders, self._ledger, self._clearings = holders, ledger, clearings
        self._memory, self._now, self._timers = memory, now, timers
        self._asked: dict[tuple[str, str], set[str]] = defaultdict(set)
        for request in requests:
            self._asked[request.namespace, request.job].update(request.allocations)
        reports = {node.id: node.report for node in nodes if node.report}
        self._any_preempts = any(each.make_room == "preempt" for each in reports.values())
        # The `make_room_after` of each node whose config allows moves.
        self._delays = {
            node: report.make_room_after for node, report in reports.items() if report.allows_moves
        }
        self._soonest_move = min(self._delays.values(), default=math.inf)
        self._lowest = min(holders.running.terms.values(), key=lambda t: t.priority, default=None)

    @property
    def may_evict(self) -> bool:
        """Whether any node's config, or any operator, allows an eviction."""
        return bool(self._asked or self._delays)

    def asked_for(self, ask: Ask) -> Collection[str]:
        """The ids of the allocations that an operator has asked to have moved for it."""
        return self._asked.get(ask.key[:2], ())

    def attempts(self, ask: Ask, may_outlast: bool) -> Iterator[Attempt]:
        """The sorts of eviction that may be tried for an ask, the first choice first."""
        if self.asked_for(ask):
            yield Attempt.REQUEST
        if not may_outlast and self._could_preempt(ask):
            yield Attempt.PREEMPTION
        # A move restarts a service, so batch work that could make the room is first given time.
        is_first_choice = not (may_outlast or ask.key in self._memory.cleared)
        delay = self._soonest_move * (_BATCH_IS_AWAITED if is_first_choice else 1)
        if self._now - ask.since >= delay:
            yield Attempt.MOVE_BESIDE_BATCH if may_outlast else Attempt.MOVE

    def teams_to_take_from(self, ask: Ask) -> set[str]:
        """The teams that are over their shares, if the ask's own would still be within its own."""
        ledger, team = self._ledger, ask.job.namespace
        asks = [ask, *(each.ask for each in self._clearings if each.ask.job.namespace == team)]
        gained = ledger.given[team] + sum(ledger.counter.wanted(each.group) for each in asks)
        if len(ledger.standings) < 2 or not is_within_share(ledger.standings[team], gained):
            return set()
        lost = self._lost(())
        return {
            name for name, each in ledger.standings.items() if each.held - lost[name] > each.share
        }

    def verdict(
        self, holder: Allocation, ask: Ask, attempt: Attempt, teams: Collection[str]
    ) -> Verdict | None:
        """How a holder leaves, or None if it stays. `teams` are those to take from."""
        earlier = self._memory.cleared.get(ask.key)
        if not holder.stoppable or (earlier and self._is_being_turned_away(holder, ask, earlier)):
            return LEAVING
        if attempt is Attempt.PREEMPTION:
            verdict = self._holders.if_preempted(holder, ask.job, teams)
        elif holder.is_batch:
            verdict = None if attempt is Attempt.MOVE else FINISHING
        else:
            verdict = self._if_moved(holder, ask, is_asked=attempt is Attempt.REQUEST)
        if not (verdict and verdict.grounds and earlier and holder.id in earlier.deadlines):
            return verdict
        if attempt is not Attempt.REQUEST and self._now >= earlier.deadlines[holder.id]:
            return None
        return verdict._replace(price=FREE)  # since it has been ordered already

    def allows(self, ask: Ask, victims: Victims) -> bool:
        """Whether these together keep to the bound on moves, and leave each team its share."""
        if moved := {each.id for each, grounds in victims if grounds is Grounds.MOVE}:
            if earlier := self._memory.cleared.get(ask.key):
                moved |= earlier.moved
            for clearing in (each for each in self._clearings if each.ask.key == ask.key):
                moved |= {move.allocation.id for move in clearing.moves}
        teams = {each.namespace for each, grounds in victims if grounds is Grounds.SHARE}
        lost, standings = self._lost(victims) if teams else {}, self._ledger.standings
        return len(moved) <= MOST_MOVES and all(can_spare(standings[t], lost[t]) for t in teams)

    def _could_preempt(self, ask: Ask) -> bool:
        """A quick test, which spares most asks a search."""
        if not (self._any_preempts and self._lowest):
            return False
        return is_outranked(self._lowest, ask.job) or bool(self.teams_to_take_from(ask))

    def _if_moved(self, service: Allocation, ask: Ask, is_asked: bool) -> Verdict | None:
        may_move = service.id in self.asked_for(ask) if is_asked else self._is_due(service, ask)
        if not may_move or self._holders.why_not_moved(service, ask.job, is_asked):
            return None
        if self._ledger.would_lose_its_place(service):
            return None
        grounds = Grounds.REQUEST if is_asked else Grounds.MOVE
        return Verdict(self._holders.price_of_move(service), grounds)

    def _is_due(self, service: Allocation, ask: Ask) -> bool:
        """Whether the ask has waited long enough for its node, and it has not just been moved."""
        delay = self._delays.get(service.node)
        last = self._memory.moved.get((service.namespace, service.name))
        if last and last.allocation != service.id:
            return False
        return delay is not None and self._now - ask.since >= delay

    def _is_being_turned_away(self, holder: Allocation, ask: Ask, earlier: Cleared) -> bool:
        """Whether Nomad has just placed it in the room, which its node will not let it have."""
        began = max(earlier.since, self._now - self._timers.turned_away_within)
        if holder.created_at < began or self._is_welcome(holder, ask):
            return False
        for card in self._nodes[holder.node].described_cards:
            region = earlier.regions.get(card.gpu.uuid)
            if region and holder.uses({device.uuid for device in card.reported_in(region)}):
                return True
        return False

    def _is_welcome(self, holder: Allocation, ask: Ask) -> bool:
        """Whether it has a higher priority than the ask, or is of the same job or sweep."""
        terms, types = self._holders.running.terms_of(holder), {g.type for g in holder.grants}
        if terms and terms.priority != ask.job.priority:
            return terms.priority > ask.job.priority
        is_same_team = holder.namespace == ask.job.namespace
        return is_same_team and any(request.parts[1] in types for request in ask.group.requests)

    def _lost(self, more: Victims) -> dict[str, float]:
        """By team, the cards that are being given up, and that would be with `more` victims."""
        victims = (*more, *(victim for each in self._clearings for victim in each.victims))
        going = {each.id: each for each, grounds in victims if grounds not in MOVED}
        lost: dict[str, float] = defaultdict(float)
        for each in (*going.values(), *self._ending):
            lost[each.namespace] += self._ledger.counter.held(each)
        return lost

    @cached_property
    def _ending(self) -> list[Allocation]:
        holders = (each for node in self._nodes.values() for each in node.allocations)
        return [each for each in holders if each.grants and not each.stoppable]
