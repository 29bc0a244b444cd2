"""Gives each waiting task group its turn in a pass: its devices, or else the room for them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nomad_gpu.cluster.job import Ask, Job, Phase
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.planner import wording
from nomad_gpu.cluster.planner.card_plans import CardPlan, Turn
from nomad_gpu.cluster.planner.evicting import Evictor
from nomad_gpu.cluster.planner.keeping import Room, RoomKeeper
from nomad_gpu.cluster.planner.lending import Lender
from nomad_gpu.cluster.planner.memory import WaitRecord
from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.room.clearing import Clearing
from nomad_gpu.cluster.scheduling.draft import Draft, Placement, Placements
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.node_draft import Refusal
from nomad_gpu.cluster.scheduling.packing import Step
from nomad_gpu.cluster.teams.ledger import Ledger
from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.core.on_demand.messages import CardModel, Note, State
from nomad_gpu.errors import Problem

_MOST_SIZES = 64  # different ones in a pass, since each has every shape of card judged again

_Obstacle = Refusal | Problem | None  # no room, the team's limit, or nothing


class Serving:
    """Serves the waiting task groups, one after another. It brings `waits` up to date."""

    def __init__(
        self,
        draft: Draft,
        plans: Mapping[Card, CardPlan],
        ledger: Ledger,
        evictor: Evictor,
        keeper: RoomKeeper,
        lender: Lender,
        waits: dict[GroupKey, WaitRecord],
        now: float,
        timers: PlannerTimers,
    ) -> None:
        self.plans = plans
        self.notes: dict[GroupKey, Note] = {}
        self.served: list[Turn] = []
        self.roomless: list[Ask] = []  # the blocked groups that have found too little room
        self.held_back: list[Ask] = []  # those that their team's limit holds back
        self.incomplete: list[Ask] = []  # those that are all or nothing, and get nothing
        self.overdue: list[Turn] = []  # of the groups that have long found none
        # For each kind of device of a model, the job that is furthest back of those getting one.
        self.last_served: dict[tuple[CardModel, int], Job] = {}
        self._draft, self._ledger, self._evictor = draft, ledger, evictor
        self._waits, self._now, self._timers = waits, now, timers
        self._keeper, self._lender, self._reasons = keeper, lender, wording.Reasons(draft)
        self._found: dict[GroupKey, list[Placement]] = defaultdict(list)
        self._sizes: set[str] = set()  # those that have had a turn
        self._clearing_for: set[tuple[str, str]] = set()  # jobs, by namespace and id
        self._models = {card.model for card in draft.shapes}
        delays = (node.report.make_room_after for node in draft.nodes if node.report)
        self._soonest_room = min(delays, default=0.0)

    def serve(self, asks: Sequence[Ask], only_one: bool) -> bool:
        """Gives a turn to one ask, or to all of a job's that are all or nothing.

        Returns whether their turns are over, which with `only_one` allocation they may not be.
        """
        first = asks[0]
        if wait := self._back_off(asks):
            self._note_all(asks, State.BACKED_OFF, wording.backed_off(wait))
        elif not all(map(self._admits, asks)):
            self._note_all(asks, State.NO_ROOM, wording.too_many_sizes(_MOST_SIZES))
        elif first.is_all_or_nothing:
            self._conclude(asks, self._place_all(asks))
        else:
            obstacle = self._place(first, only_one)
            if not obstacle and len(self._found[first.key]) < first.count:
                return False
            self._conclude(asks, obstacle)
        if first.is_all_or_nothing and not self._found[first.key]:
            self.incomplete += asks
        return True

    def _back_off(self, asks: Sequence[Ask]) -> WaitRecord | None:
        """The record of the ask that is ignored for longest, if any is ignored now."""
        wait = max((self._waits[ask.key] for ask in asks), key=lambda wait: wait.ignored_until)
        return wait if self._now < wait.ignored_until else None

    def _admits(self, ask: Ask) -> bool:
        """Whether the ask's sizes are within the limit. One that no card suits is not counted."""
        requests = (r for r in ask.group.requests if any(fit_of(r, m) for m in self._models))
        sizes = self._sizes | {each.sized.size for each in requests if each.sized}
        if len(sizes) <= _MOST_SIZES:
            self._sizes = sizes
        return len(sizes) <= _MOST_SIZES

    def _rest(self, ask: Ask, most: float = math.inf) -> Ask:
        """The ask for those of its allocations that have no place yet, or for the next `most`."""
        done = len(self._found[ask.key])
        count = int(min(ask.count - done, most))
        return (
            ask if count == ask.count else replace(ask, count=count, replaces=ask.replaces[done:])
        )

    def _place(self, ask: Ask, only_one: bool) -> _Obstacle:
        """Places the ask's allocations, or only its next. Returns what stopped it."""
        ledger, team, found = self._ledger, ask.job.namespace, self._found[ask.key]
        if not ledger.limits.applies_to(team):
            placements, refusal = self._place_or_borrow(
                self._rest(ask, 1 if only_one else math.inf)
            )
            for placement in placements:
                ledger.given[team] += ledger.gain(ask, len(found), placement)
                found.append(placement)
            return refusal
        least, mark = ledger.gain(ask, len(found)), self._draft.mark()
        if least and not ledger.limits.has_room(team, least):
            return self._over_limit(ask, least)
        placements, refusal = self._place_or_borrow(self._rest(ask, 1))
        if refusal:
            return refusal
        cards = ledger.gain(ask, len(found), placements[0])
        if cards and not ledger.limits.admit(team, placements[0].steps, cards):
            self._draft.undo(mark)
            return self._over_limit(ask, cards)
        ledger.given[team] += cards
        found += placements
        return None

    def _place_or_borrow(self, ask: Ask) -> Placements:
        found, refusal = self._draft.place(ask)
        while len(found) < ask.count and (borrowed := self._lender.lend(ask)):
            found.append(borrowed)
        return Placements(found, refusal if len(found) < ask.count else None)

    def _place_all(self, asks: Sequence[Ask]) -> _Obstacle:
        """Places every allocation of those asks, or else none."""
        ledger, team, mark = self._ledger, asks[0].job.namespace, self._draft.mark()
        if self._evictor.is_stopping_parts_of(asks[0]):
            return Problem(
                "it was preempted, and starts again once all its parts have been stopped"
            )
        least = sum(ask.count * ledger.gain(ask, 0) for ask in asks)
        if not ledger.limits.has_room(team, least):
            return self._over_limit(asks[0], least)
        found = {}
        for ask in asks:
            found[ask.key], refusal = self._draft.place(ask)
            if refusal:
                self._draft.undo(mark)
                return refusal
        cards = sum(ledger.gain(ask, 0, each) for ask in asks for each in found[ask.key])
        steps = [step for own in found.values() for each in own for step in each.steps]
        if not ledger.limits.admit(team, steps, cards):
            self._draft.undo(mark)
            return self._over_limit(asks[0], cards)
        ledger.given[team] += cards
        self._found.update(found)
        # Nomad would place each part as its devices appear, though another's might never be made.
        if sum(ask.count for ask in asks) > 1 and any(choice.is_new for _, choice in steps):
            for card, choice in steps:
                self.plans[card].offered_later |= choice.region
        return None

    def _over_limit(self, ask: Ask, cards: float) -> Problem:
        team, ledger = ask.job.namespace, self._ledger
        if ledger.limits.has_room(team, cards):
            return wording.idle_devices_count(ledger.standings[team])
        if ask.phase is Phase.BLOCKED:
            self.held_back.append(ask)
        return wording.over_limit(ledger.standings[team], ledger.teams[team], cards)

    def _conclude(self, asks: Sequence[Ask], obstacle: _Obstacle) -> None:
        """Records how the asks have fared, makes room for what is left, and writes their notes."""
        turns = [self._record(ask) for ask in asks]
        self.served += [turn for turn in turns if self._found[turn.ask.key]]
        if not self._found[asks[0].key] and (paused := self._back_off(asks)):
            self._note_all(asks, State.BACKED_OFF, wording.backed_off(paused))
            return
        refusal = obstacle if isinstance(obstacle, Refusal) else None
        doing = self._make_room(turns) if refusal else ""
        for ask in asks:
            wait, served = self._waits[ask.key], self._found[ask.key]
            if doing and self._now >= wait.ignored_until:
                self._waits[ask.key] = replace(wait, had_room_kept=True)
            if served:
                held_back = obstacle.cause if isinstance(obstacle, Problem) else ""
                self._note(ask, State.MAKING, wording.served(ask, served, held_back))
            elif doing:
                self._note(ask, State.KEEPING_ROOM, doing)
            elif isinstance(obstacle, Problem):
                self._note(ask, State.NO_ROOM, obstacle.cause, obstacle.fix)
            else:
                state, problem = self._reasons.why_not(ask, refusal)
                self._note(ask, state, wording.with_parts(asks, state, problem.cause), problem.fix)

    def _record(self, ask: Ask) -> Turn:
        """Notes an ask's devices on their cards, and in its record."""
        wait, served = self._waits[ask.key], self._found[ask.key]
        steps = [step for placement in served for step in placement.steps]
        self._note_served(ask, steps, wait.had_room_kept)
        if wait.had_room_kept:  # the next job chooses its room once this one is a holder
            self._keeper.count(steps)
        could_start = bool(served) and ask.phase is Phase.BLOCKED
        is_offered = could_start and any(placement.is_on_offer for placement in served)
        is_offered &= not ask.has_lost_a_race  # it has not refused, and is yet to be asked again
        wait = wait.after_pass(could_start, is_offered, self._now, self._timers)
        self._waits[ask.key] = wait
        began = ask.since if ask.phase is Phase.MOVING else wait.served_at
        seconds = 0.0 if began is None else self._now - began
        return Turn(ask, self._draft.exclusions(ask), steps, seconds)

    def _note_served(self, ask: Ask, steps: Sequence[Step], had_room_kept: bool) -> None:
        job = ask.job
        for card, choice in steps:
            if choice.cost.step:
                self.plans[card].made_for[job.name] = None
            if had_room_kept:
                self.plans[card].ready.append((job, choice))
                self.plans[card].is_cleared |= self._evictor.has_cleared_for(ask)
            kind = card.model, choice.kind
            both = self.last_served.get(kind, job), job
            self.last_served[kind] = max(both, key=lambda each: (-each.priority, each.index))

    def _make_room(self, turns: Sequence[Turn]) -> str:
        """Clears or keeps room for the allocations that have no place. Returns what it is doing."""
        first = turns[0].ask
        if first.phase not in (Phase.BLOCKED, Phase.RETRYING):
            return ""
        rest = [self._within_limit(self._rest(turn.ask)) for turn in turns]
        # A job that has not taken what was made for it might not take this either.
        may_evict = first.phase is Phase.BLOCKED and not self._waits[first.key].refusals
        cleared = self._evictor.clear(rest) if may_evict else []
        self._note_cleared(cleared)
        waited = math.inf if self._evictor.has_cleared_for(first) else self._now - first.since
        kept: list[Step] = []
        if len(cleared) < sum(ask.count for ask in rest):
            self.roomless += rest
            if waited >= self._soonest_room:
                self.overdue += turns
                rooms = self._keep_room(rest, len(cleared), waited)
                for room in (room for room in rooms if not room.is_handed_on):
                    self._lender.offer(room, may_evict)
                    kept += room.steps
                is_stuck = may_evict and self._evictor.may_evict and not (cleared or rooms)
                if is_stuck and self._keeper.needs_moves(rest[0]):
                    cleared = self._evictor.clear(rest, may_outlast=True)
                    self._note_cleared(cleared)
        if cleared:
            return wording.clearing(cleared)
        return wording.keeping_room(kept) if kept else ""

    def _within_limit(self, ask: Ask) -> Ask:
        """The ask for as many of its allocations as its team may have."""
        team, each, count = ask.job.namespace, self._ledger.gain(ask, 0), ask.count
        limits = self._ledger.limits
        if not limits.applies_to(team) or not each:
            return ask
        count = min(count, max(int(limits.room_of(team) / each), 0))
        return replace(ask, count=0 if ask.is_all_or_nothing and count < ask.count else count)

    def _keep_room(self, asks: Sequence[Ask], cleared: int, waited: float) -> list[Room]:
        first = asks[0]
        if first.is_all_or_nothing:
            return self._keeper.keep_for_all(asks, waited)
        rest = replace(first, count=first.count - cleared, replaces=first.replaces[cleared:])
        return self._keeper.keep(rest, waited)

    def _note_cleared(self, clearings: Sequence[Clearing]) -> None:
        for ask, way, _, moves in clearings:
            self._clearing_for.add(ask.key[:2])
            self._keeper.note(ask.job, way.steps)
            for card in way.regions:
                self.plans[card].is_cleared = True
            for move in moves:
                self._note_served(move.replacement, move.placement.steps, had_room_kept=False)

    def _note_all(self, asks: Sequence[Ask], state: State, text: str) -> None:
        for ask in asks:
            self._note(ask, state, text)

    def _note(self, ask: Ask, state: State, text: str, fix: str = "") -> None:
        served = len(self._found[ask.key]) if state is State.MAKING else 0
        is_clearing = ask.key[:2] in self._clearing_for
        self.notes[ask.key] = Note(
            *ask.key, ask.count, ask.since, state, text, served, fix, is_clearing=is_clearing
        )
