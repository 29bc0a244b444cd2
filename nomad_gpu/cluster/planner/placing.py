"""Places waiting allocations on the draft, as far as their teams' limits allow."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.planner import wording
from nomad_gpu.cluster.planner.lending import Lender
from nomad_gpu.cluster.scheduling.draft import Draft, Placement, Placements
from nomad_gpu.cluster.scheduling.node_draft import Refusal
from nomad_gpu.cluster.teams.ledger import Ledger
from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.errors import Problem

Obstacle = Refusal | Problem | None  # no room, the team's limit, or nothing


class Placer:
    """The placements of one pass. Each is charged to its team in the ledger."""

    def __init__(self, draft: Draft, ledger: Ledger, lender: Lender) -> None:
        self.found: dict[GroupKey, list[Placement]] = defaultdict(list)
        self.held_back: list[Ask] = []  # the blocked groups that their team's limit holds back
        self._draft, self._ledger, self._lender = draft, ledger, lender

    def rest(self, ask: Ask, only_one: bool = False) -> Ask:
        """The ask for those of its allocations that have no place yet, or for only the next."""
        done = len(self.found[ask.key])
        count = min(ask.count - done, 1) if only_one else ask.count - done
        if count == ask.count:
            return ask
        return replace(ask, count=count, replaces=ask.replaces[done:])

    def place(self, ask: Ask, only_one: bool) -> Obstacle:
        """Places the ask's allocations, or only its next. Returns what stopped it.

        Under a limit it always places just one, since each has to be admitted.
        """
        ledger, team, found = self._ledger, ask.job.namespace, self.found[ask.key]
        if ledger.limits.applies_to(team):
            return self._all_or_none([self.rest(ask, only_one=True)], self._place_or_borrow)
        placements, refusal = self._place_or_borrow(self.rest(ask, only_one))
        for placement in placements:
            ledger.given[team] += ledger.gain(ask, len(found), placement)
            found.append(placement)
        return refusal

    def place_all(self, asks: Sequence[Ask]) -> Obstacle:
        """Places every allocation of those asks, or else none."""
        return self._all_or_none(asks, self._draft.place)

    def _all_or_none(self, asks: Sequence[Ask], place: Callable[[Ask], Placements]) -> Obstacle:
        ledger, team, mark = self._ledger, asks[0].job.namespace, self._draft.mark()
        least = sum(ledger.gain(ask, number) for ask in asks for number in range(ask.count))
        if least and not ledger.limits.has_room(team, least):
            return self._over_limit(asks[0], least)
        placed, cards = list[tuple[Ask, Placement]](), 0.0
        for ask in asks:
            placements, refusal = place(ask)
            if refusal:
                self._draft.undo(mark)
                return refusal
            placed += [(ask, each) for each in placements]
            cards += sum(ledger.gain(ask, number, each) for number, each in enumerate(placements))
        steps = [step for _, placement in placed for step in placement.steps]
        if cards and not ledger.limits.admit(team, steps, cards):
            self._draft.undo(mark)
            return self._over_limit(asks[0], cards)
        ledger.given[team] += cards
        for ask, placement in placed:
            self.found[ask.key].append(placement)
        return None

    def _place_or_borrow(self, ask: Ask) -> Placements:
        found, refusal = self._draft.place(ask)
        while len(found) < ask.count and (borrowed := self._lender.lend(ask)):
            found.append(borrowed)
        return Placements(found, refusal if len(found) < ask.count else None)

    def _over_limit(self, ask: Ask, cards: float) -> Problem:
        team, ledger = ask.job.namespace, self._ledger
        if ledger.limits.has_room(team, cards):
            return wording.idle_devices_count(ledger.standings[team])
        if ask.phase is Phase.BLOCKED:
            self.held_back.append(ask)
        return wording.over_limit(ledger.standings[team], ledger.teams[team], cards)
