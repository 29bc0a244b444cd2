"""Keeps room for the jobs that have waited long, where batch work is left to run out.

Room that is being emptied stands idle, so it stays where it is, and none is emptied for a line of
jobs that Nomad will hand held devices to. A holder that keeps it idle for too long is given up on.
Neither saving is made at the cost of a job that is ahead by its priority or its team's share.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Job
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.cluster.planner.card_plans import CardPlan
from nomad_gpu.cluster.room.search import regions_of
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.packing import Step, uuids_in
from nomad_gpu.core.allocations import Allocation

_CARDS_FOR_EACH_KEPT = 4  # of one make; small jobs go on in the other three


class Room(NamedTuple):
    """The room that is kept for one allocation."""

    ask: Ask
    node: Node
    steps: Sequence[Step]
    is_handed_on: bool  # it is a device that suits the job, so the node has nothing to do for it

    @property
    def regions(self) -> dict[Card, int]:
        return regions_of(self.steps)

    @property
    def holders(self) -> list[Allocation]:
        """The batch allocations that have yet to leave it."""
        uuids = uuids_in(self.steps)
        return [each for each in self.node.allocations if each.is_batch and each.uses(uuids)]


class Patience(NamedTuple):
    """How long room waits for one of its holders, and for which job it does."""

    until: float
    job: Job
    has_run_out: bool = False


class RoomKeeper:
    """The room that one pass keeps.

    `load` gives a team's place in the queue. `patience` is the last pass's, by allocation id.
    """

    def __init__(
        self,
        draft: Draft,
        plans: Mapping[Card, CardPlan],
        asks: Sequence[Ask],
        load: Callable[[str], float],
        patience: Mapping[str, Patience],
    ) -> None:
        self.rooms: list[Room] = []
        self._draft, self._plans, self._patience = draft, plans, patience
        makes = Counter(card.model.name for card in draft.shapes)
        self._to_keep = {name: max(1, n // _CARDS_FOR_EACH_KEPT) for name, n in makes.items()}
        self._counted: set[Card] = set()
        self._loads = {team: load(team) for team in {ask.job.namespace for ask in asks}}
        self._last_rank = max((self._rank(ask.job) for ask in asks), default=None)
        self._in_line: Counter[object] = Counter()
        for ask in asks:
            self._in_line[ask.group.requests] += ask.count
        self._avoided: dict[tuple[int, str], frozenset[Card]] = {}
        self._given_up = [
            (each, patience[each.id].job, node)
            for node in (draft.nodes if patience else ())
            for each in node.allocations
            if each.id in patience and patience[each.id].has_run_out
        ]

    @property
    def may_keep_more(self) -> bool:
        return any(left > 0 for left in self._to_keep.values())

    def needs_moves(self, ask: Ask) -> bool:
        """Whether an ask for which no room was found has none that batch work alone would give."""
        if not self.may_keep_more:
            return False
        mark = self._draft.mark()
        handed_on = self._find(ask, 0, math.inf, is_handed_on=True)
        self._draft.undo(mark)
        return handed_on is None

    def keep(self, ask: Ask, waited: float) -> list[Room]:
        """Keeps room for as many of the ask's allocations as it may."""
        is_in_line = self._in_line[ask.group.requests] > 1
        may_await = is_in_line and self._rank(ask.job) == self._last_rank
        rooms: list[Room] = []
        for number in range(ask.count):
            room = self._find(ask, number, waited, is_handed_on=True) if may_await else None
            if not (room := room or self._find(ask, number, waited)):
                break
            self._adopt(room)
            rooms.append(room)
        return rooms

    def keep_for_all(self, asks: Sequence[Ask], waited: float) -> list[Room]:
        """Keeps room for every allocation of a job that needs them all, or else for none."""
        mark, rooms = self._draft.mark(), list[Room]()
        for ask in asks:
            for number in range(ask.count):
                if not (room := self._find(ask, number, waited)):
                    self._draft.undo(mark)
                    return []
                rooms.append(room)
        for room in rooms:
            self._adopt(room)
        return rooms

    def count(self, steps: Sequence[Step]) -> None:
        """Counts the cards of those places among the few on which room may be kept."""
        for card in {card for card, _ in steps} - self._counted:
            self._to_keep[card.model.name] -= 1
            self._counted.add(card)

    def note(self, job: Job, steps: Sequence[Step]) -> None:
        """Notes on their cards that those places are kept for a job."""
        self.count(steps)
        for card, choice in steps:
            self._plans[card].kept.append((job, choice))

    def release_handed_on(self) -> None:
        """Lets the devices that were only waited for change hands, once every turn is over."""
        for room in (room for room in self.rooms if room.is_handed_on):
            self._draft.release(room.regions)

    def patience(self, roomless: Sequence[Ask], now: float, least: float) -> dict[str, Patience]:
        """The patience with each holder after this pass, in which some asks have found no room.

        It is for the `least` seconds, or as long as the job had waited when it began. So it grows
        from one room to the next, until the holders of one end in time.
        """
        found = {each.id: self._patience[each.id] for each, _, _ in self._given_up}
        ranks = {ask.key[:2]: self._rank(ask.job) for ask in roomless}
        first_two = sorted(ranks, key=ranks.__getitem__)[:2]
        for room in self.rooms:
            ask = room.ask
            others = (ranks[job] for job in first_two if job != ask.key[:2])
            may_give_up = room.is_handed_on or any(r <= self._rank(ask.job) for r in others)
            new = Patience(now + max(least, now - ask.since), ask.job)
            for holder in room.holders:
                until = self._patience.get(holder.id, new).until
                found.setdefault(holder.id, Patience(until, ask.job, may_give_up and now >= until))
        return found

    def _rank(self, job: Job) -> tuple[int, float]:
        """The key that sorts jobs as the queue does, leaving their age aside."""
        return -job.priority, self._loads[job.namespace]

    def _find(
        self, ask: Ask, number: int, waited: float, is_handed_on: bool = False
    ) -> Room | None:
        if not self.may_keep_more:
            return None
        barred = {name for name, left in self._to_keep.items() if left <= 0}
        one, avoided = replace(ask, replaces=ask.replaces[number:]), self._avoided_by(ask.job)
        place = self._draft.keep_room(one, waited, barred, avoided, is_handed_on)
        return Room(ask, place.node, place.steps, is_handed_on) if place else None

    def _avoided_by(self, job: Job) -> frozenset[Card]:
        """The cards with a holder that was given up on for a job like this one, or a higher one."""
        if (key := (job.priority, job.namespace)) not in self._avoided:
            self._avoided[key] = frozenset(
                card
                for holder, other, node in self._given_up
                if other.priority > job.priority or (other.priority, other.namespace) == key
                for card in node.described_cards
                if holder.uses({device.uuid for device in card.report.devices})
            )
        return self._avoided[key]

    def _adopt(self, room: Room) -> None:
        self.rooms.append(room)
        if room.is_handed_on:
            self.count(room.steps)
        else:
            self.note(room.ask.job, room.steps)
