"""The teams' accounts during one pass of the planner."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.scheduling.draft import Draft, Placement
from nomad_gpu.cluster.teams.cards import CardCounter, planned_part
from nomad_gpu.cluster.teams.limits import Limits, LimitsMemory
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.cluster.teams.shares import load_of, standings_of, with_recent_use
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.on_demand.messages import Standing
from nomad_gpu.core.sharing.modes import MEMORY


@dataclass(frozen=True)
class TeamsMemory:
    """What one pass leaves for the next."""

    standings: Mapping[str, Standing] = field(default_factory=dict)
    at: float | None = None  # the time of those
    limits: LimitsMemory = field(default_factory=LimitsMemory)


class Ledger:
    """What each team holds, and what this pass has given it."""

    def __init__(
        self,
        draft: Draft,
        asks: Sequence[Ask],
        teams: Mapping[str, Team],
        memory: TeamsMemory,
        now: float,
    ) -> None:
        self.counter, self.teams, self._now = CardCounter(draft.nodes), teams, now
        self.standings = with_recent_use(
            standings_of(draft.nodes, asks, teams, self.counter),
            memory.standings,
            None if memory.at is None else now - memory.at,
        )
        self.limits = Limits(draft, asks, self.standings, memory.limits, now)
        self.given: dict[str, float] = defaultdict(float)  # in cards
        self._waited_for = {
            (ask.job.namespace, request.parts[1])
            for ask in asks
            if self.limits.applies_to(ask.job.namespace)
            for request in ask.group.requests
        }

    def load(self, team: str, more: float = 0.0) -> float:
        """The team with the least is served first."""
        return load_of(self.standings[team], self.given[team] + more)

    def gain(self, ask: Ask, number: int, placement: Placement | None = None) -> float:
        """The cards that a team gains by the ask's allocation of that number, in that place."""
        cards = self.counter.wanted(ask.group)
        if placement and placement.steps and all(r.parts[1] != MEMORY for r in ask.group.requests):
            parts = (planned_part(card.model, c.kind, c.name) for card, c in placement.steps)
            cards = max(cards, sum(parts))
        if number < len(ask.replaces):
            cards -= self.counter.held(ask.replaces[number])
        return max(cards, 0.0)

    def would_lose_its_place(self, service: Allocation) -> bool:
        """Whether a job that a limit holds back could take the device made for its replacement."""
        return any((service.namespace, grant.type) in self._waited_for for grant in service.grants)

    def finish(self, reported_within: float) -> TeamsMemory:
        return TeamsMemory(
            self.standings, self._now, self.limits.finish(self._now + reported_within)
        )
