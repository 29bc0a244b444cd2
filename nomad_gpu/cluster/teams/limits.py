"""Holds each team to its gpu_limit.

Nomad gives a job any free device with the name that it asks for, and asks nobody. So a team's limit
has to cover all that its jobs could take: what they hold, the idle devices that have one of their
names, and those that were lately ordered and may yet appear.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.packing import Step
from nomad_gpu.cluster.scheduling.shapes import Use
from nomad_gpu.cluster.scheduling.sized_shares import without_name
from nomad_gpu.cluster.teams.cards import HAIR, planned_part
from nomad_gpu.core.on_demand.messages import Standing
from nomad_gpu.core.sharing.modes import name_in
from nomad_gpu.core.sharing.naming import DeviceName


class Named(NamedTuple):
    """A sort of device on one card: its kind, and the type under which it is offered."""

    card: str  # its UUID
    kind: int
    type: str


class Promise(NamedTuple):
    """How many devices of a sort a card was ordered to have."""

    devices: int
    part: float  # of the card, that each is
    until: float  # after which the node would have reported them


@dataclass(frozen=True)
class LimitsMemory:
    """What one pass leaves for the next."""

    users: Mapping[str, frozenset[str]] = field(default_factory=dict)  # the namespaces, by type
    promised: Mapping[Named, Promise] = field(default_factory=dict)


class Limits:
    """The limits in one pass. Where no team has one, it does no work."""

    def __init__(
        self,
        draft: Draft,
        asks: Sequence[Ask],
        standings: Mapping[str, Standing],
        memory: LimitsMemory,
        now: float,
    ) -> None:
        self._draft = draft
        self._limits = {n: each.limit for n, each in standings.items() if each.limit is not None}
        self._held = {name: standings[name].held for name in self._limits}
        self._promised = {key: each for key, each in memory.promised.items() if now < each.until}
        self._users: dict[str, frozenset[str]] = {}
        self._present: Counter[Named] = Counter()
        self._parts: dict[Named, float] = {key: each.part for key, each in self._promised.items()}
        # By team, the devices that its jobs could take and that this pass has not given to one.
        self._spare: dict[str, Counter[Named]] = defaultdict(Counter)
        self._crowded: set[str] = set()  # the teams that their spare devices have held back
        if self._limits:
            self._count_spare(asks, memory.users)
        self._spare_cards = {team: self._cards_in(self._spare[team]) for team in self._limits}

    def applies_to(self, team: str) -> bool:
        return team in self._limits

    def has_room(self, team: str, cards: float) -> bool:
        """Whether a team may hold that many more cards than it has, or has been given."""
        return team not in self._limits or self.room_of(team) >= cards

    def room_of(self, team: str) -> float:
        """How many more cards a team with a limit may hold."""
        return self._limits[team] + HAIR - self._held[team]

    def charge(self, team: str, cards: float) -> None:
        """Counts cards against a team that it is to get once room has been cleared."""
        if team in self._limits:
            self._held[team] += cards

    def admit(self, team: str, steps: Sequence[Step], cards: float) -> bool:
        """Gives a team that many more cards, in those devices, unless it could then have more."""
        if team not in self._limits:
            return True
        named = Counter(Named(c.gpu.uuid, p.kind, p.name.type) for c, p in steps if p.name)
        reused = named & self._spare[team]
        if reused and team in self._crowded:
            return False  # those are to lose their names, for a job that comes before this one
        spare_cards = self._spare_cards[team] - self._cards_in(reused)
        is_new = reused != named or not named
        if not self.has_room(team, cards + (spare_cards if is_new else 0.0)):
            if self.has_room(team, cards):
                self._crowded.add(team)
            return False
        self._spare[team].subtract(reused)
        self._spare_cards[team] = spare_cards
        self._held[team] += cards
        return True

    @property
    def exceeded(self) -> set[str]:
        """The teams that hold more than their limit, as when it has been lowered."""
        return {team for team in self._limits if not self.has_room(team, 0.0)}

    def finish(self, until: float) -> LimitsMemory:
        """Takes the names from idle devices that are in a team's way, and notes the orders."""
        at_risk = {t for t in self._limits if not self.has_room(t, self._spare_cards[t])}
        unwanted = {key for team in self._crowded | at_risk for key in self._spare[team].elements()}
        promised = dict(self._promised)
        for card in self._draft.shapes if self._limits else ():
            planned = Counter(self._take_names(card, unwanted))
            for key, count in planned.items():
                if count > self._present[key]:
                    part = planned_part(card.model, key.kind, DeviceName(key.type))
                    promised[key] = Promise(count, part, until)
        return LimitsMemory(self._users, promised)

    def _cards_in(self, devices: Counter[Named]) -> float:
        return sum(self._parts[key] * count for key, count in devices.items())

    def _take_names(self, card: Card, unwanted: set[Named]) -> Iterator[Named]:
        """Takes the unwanted idle names from a card's shape, and yields those that are left."""
        shape, devices = self._draft.shapes[card], []
        for device in shape.devices:
            left = device
            for name in device.names:
                key = Named(card.gpu.uuid, device.kind, name.name.type)
                if name.use is Use.IDLE and key in unwanted:
                    left = without_name(card.model.kinds[device.kind], left, name)
                else:
                    yield key
            devices.append(left)
        if tuple(devices) != shape.devices:
            self._draft.reshape(card, shape._replace(devices=tuple(devices)))

    def _count_spare(self, asks: Sequence[Ask], earlier: Mapping[str, frozenset[str]]) -> None:
        users: dict[str, set[str]] = defaultdict(set)
        for ask in asks:
            for request in ask.group.requests:
                users[str(request.sized or "")].add(ask.job.namespace)
        idle: Counter[Named] = Counter()
        for node in (node for node in self._draft.nodes if node.report):
            held = set()
            for each in node.allocations:
                for grant in each.grants:
                    users[grant.type].add(each.namespace)
                    held.add((grant.uuid, name_in(grant.id)))
            for card in node.described_cards:
                for device in card.report.devices:
                    for name in device.naming.names:
                        key = Named(card.gpu.uuid, device.kind, name.type)
                        self._present[key] += 1
                        if (device.uuid, name) not in held:
                            idle[key] += 1
                            self._parts[key] = planned_part(card.model, device.kind, name)
        idle += Counter({key: each.devices for key, each in self._promised.items()}) - self._present
        for text in {*users, *(key.type for key in idle)}:
            self._users[text] = frozenset(users.get(text, ())) | earlier.get(text, frozenset())
        for key, count in idle.items():
            # A new planner does not know whose an idle name is, so it could be any team's.
            for team in self._users[key.type] or self._limits:
                self._spare[team][key] = count
