"""Keeps room for the jobs that have waited long, where batch work is left to run out."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nomad_gpu.cluster.job import Ask, Job
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.planner.card_plans import CardPlan
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.packing import Step

_CARDS_FOR_EACH_KEPT = 4  # of one make; small jobs go on in the other three


class RoomKeeper:
    """The room that one pass keeps."""

    def __init__(self, draft: Draft, plans: Mapping[Card, CardPlan]) -> None:
        self._draft, self._plans = draft, plans
        makes = Counter(card.model.name for card in draft.shapes)
        self._to_keep = {name: max(1, n // _CARDS_FOR_EACH_KEPT) for name, n in makes.items()}

    @property
    def may_keep_more(self) -> bool:
        return any(left > 0 for left in self._to_keep.values())

    def keep(self, ask: Ask, waited: float) -> list[Step]:
        """Keeps room for as many of the ask's allocations as it may. Returns where."""
        kept: list[Step] = []
        for number in range(ask.count):
            if not (steps := self._keep_one(ask, number, waited)):
                break
            self.note(ask.job, steps)
            kept += steps
        return kept

    def keep_for_all(self, asks: Sequence[Ask], waited: float) -> list[Step]:
        """Keeps room for every allocation of a job that needs them all, or else for none."""
        mark, kept = self._draft.mark(), list[Step]()
        for ask in asks:
            for number in range(ask.count):
                if not (steps := self._keep_one(ask, number, waited)):
                    self._draft.undo(mark)
                    return []
                kept += steps
        self.note(asks[0].job, kept)
        return kept

    def note(self, job: Job, steps: Sequence[Step]) -> None:
        """Notes on their cards that those places are kept for a job."""
        for card, choice in steps:
            if not self._plans[card].kept:
                self._to_keep[card.model.name] -= 1
            self._plans[card].kept.append((job, choice))

    def _keep_one(self, ask: Ask, number: int, waited: float) -> Sequence[Step]:
        if not self.may_keep_more:
            return ()
        barred = {name for name, left in self._to_keep.items() if left <= 0}
        one = replace(ask, replaces=ask.replaces[number:])
        placement = self._draft.keep_room(one, waited, barred)
        return placement.steps if placement else ()
