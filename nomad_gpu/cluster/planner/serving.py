"""Gives each waiting task group its turn in a pass: its devices, or else the room for them."""

import math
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
from nomad_gpu.cluster.planner.placing import Obstacle, Placer
from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.room.clearing import Clearing
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.node_draft import Refusal
from nomad_gpu.cluster.scheduling.packing import Step
from nomad_gpu.cluster.teams.ledger import Ledger
from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.core.on_demand.messages import CardModel, Note, State
from nomad_gpu.errors import Problem

_MOST_SIZES = 64  # different ones in a pass, since each has every shape of card judged again


class Serving:
    """Serves the waiting task groups, one after another. It brings `waits` up to date."""

    def __init__(
        self,
        draft: Draft,
        plans: Mapping[Card, CardPlan],
        ledger: Ledger,
        placer: Placer,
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
        self.incomplete: list[Ask] = []  # those that are all or nothing, and get nothing
        self.overdue: list[Turn] = []  # of the groups that have long found none
        # For each kind of device of a model, the job that is furthest back of those getting one.
        self.last_served: dict[tuple[CardModel, int], Job] = {}
        self._draft, self._ledger, self._evictor = draft, ledger, evictor
        self._waits, self._now, self._timers = waits, now, timers
        self._keeper, self._lender, self._reasons = keeper, lender, wording.Reasons(draft)
        self._placer, self._found = placer, placer.found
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
            obstacle = self._placer.place(first, only_one)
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

    def _place_all(self, asks: Sequence[Ask]) -> Obstacle:
        """Places all of a job's parts or none. If any device is new, all are offered later."""
        if self._evictor.is_stopping_parts_of(asks[0]):
            return Problem(
                "it was preempted, and starts again once all its parts have been stopped"
            )
        obstacle = self._placer.place_all(asks)
        parts = [placement for ask in asks for placement in self._found[ask.key]]
        steps = [step for placement in parts for step in placement.steps]
        # Nomad would place each part as its devices appear, though another's might never be made.
        if len(parts) > 1 and any(choice.is_new for _, choice in steps):
            for card, choice in steps:
                self.plans[card].offered_later |= choice.region
        return obstacle

    def _conclude(self, asks: Sequence[Ask], obstacle: Obstacle) -> None:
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
        rest = [self._within_limit(self._placer.rest(turn.ask)) for turn in turns]
        # A job that has not taken what was made for it might not take this either.
        may_evict = first.phase is Phase.BLOCKED and not self._waits[first.key].refusals
        cleared = self._clear(rest) if may_evict else []
        if len(cleared) >= sum(ask.count for ask in rest):
            return _doing(cleared, [])
        self.roomless += rest
        waited = math.inf if self._evictor.has_cleared_for(first) else self._now - first.since
        if waited < self._soonest_room:
            return _doing(cleared, [])
        self.overdue += turns
        rooms = self._keep_room(rest, len(cleared), waited)
        kept = [room for room in rooms if not room.is_handed_on]
        for room in kept:
            self._lender.offer(room, may_evict)
        is_stuck = may_evict and self._evictor.may_evict and not (cleared or rooms)
        if is_stuck and self._keeper.needs_moves(rest[0]):
            cleared = self._clear(rest, may_outlast=True)
        return _doing(cleared, kept)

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

    def _clear(self, asks: Sequence[Ask], may_outlast: bool = False) -> Sequence[Clearing]:
        """Has work stopped or moved for the asks, and notes that on its cards."""
        clearings = self._evictor.clear(asks, may_outlast)
        for ask, way, _, moves in clearings:
            self._clearing_for.add(ask.key[:2])
            self._keeper.note(ask.job, way.steps)
            for card in way.regions:
                self.plans[card].is_cleared = True
            for move in moves:
                self._note_served(move.replacement, move.placement.steps, had_room_kept=False)
        return clearings

    def _note_all(self, asks: Sequence[Ask], state: State, text: str) -> None:
        for ask in asks:
            self._note(ask, state, text)

    def _note(self, ask: Ask, state: State, text: str, fix: str = "") -> None:
        served = len(self._found[ask.key]) if state is State.MAKING else 0
        is_clearing = ask.key[:2] in self._clearing_for
        self.notes[ask.key] = Note(
            *ask.key, ask.count, ask.since, state, text, served, fix, is_clearing=is_clearing
        )


def _doing(cleared: Sequence[Clearing], kept: Sequence[Room]) -> str:
    """What is being done to make room, in words."""
    if cleared:
        return wording.clearing(cleared)
    steps = [step for room in kept for step in room.steps]
    return wording.keeping_room(steps) if steps else ""
