"""The draft: the cluster as it would be after some allocations were removed and others placed.

It is the one way to ask whether a job fits. `explain` places a job, a forecast removes allocations
and places them again, and the planner places each waiting job in turn. To try something, do it on a
fork, or undo it back to a mark, which costs less in a large fleet.

An allocation gets devices that are on offer if there are any, since Nomad would give it those.
Otherwise it gets what an on-demand card can make at the least cost.
"""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import NamedTuple

from nomad_gpu.cluster.job import Affinity, Ask, DeviceRequest, Phase
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.cluster.scheduling.choices import Aim
from nomad_gpu.cluster.scheduling.constraints import node_meets
from nomad_gpu.cluster.scheduling.draft_state import DraftState
from nomad_gpu.cluster.scheduling.kinds import fit_of, size_of, suits_card, whichever_nomad_picks
from nomad_gpu.cluster.scheduling.matching import Exclusions, node_needs
from nomad_gpu.cluster.scheduling.mps_limits import requests_to_make
from nomad_gpu.cluster.scheduling.node_draft import Lack, Refusal
from nomad_gpu.cluster.scheduling.packing import Packing, Step, uuids_in
from nomad_gpu.cluster.scheduling.scarcity import Scarcity
from nomad_gpu.cluster.scheduling.shapes import Use
from nomad_gpu.core.allocations import Allocation

_NO_DEVICE = Refusal(Lack.DEVICE)
_NODES_COMPARED = 2  # for room on several cards


class Placement(NamedTuple):
    """The place of one allocation."""

    node: Node
    steps: Sequence[Step] = ()  # the devices that it needs on-demand cards to make or to keep

    @property
    def is_on_offer(self) -> bool:
        """Whether the servers have all of its devices, so that Nomad could place it now."""
        return all(
            not choice.cost.step and all(map(self.node.offers, card.reported_in(choice.region)))
            for card, choice in self.steps
        )


class Placements(NamedTuple):
    """The places of an ask's first allocations, and why the rest have none, if any are left."""

    found: list[Placement]
    refusal: Refusal | None


@dataclass
class _Search:
    """The search for one ask's places. It notes what stood in the way."""

    ask: Ask
    excluded: Exclusions
    old: Allocation | None = None  # the allocation that the next one replaces
    aim: Aim = Aim.SERVE
    barred: Collection[str] = ()  # the makes of card that it may not use
    avoided: frozenset[Card] = frozenset()  # likewise
    refused: set[Node] = field(default_factory=set)  # room only shrinks, so none is tried twice
    refusal: Refusal = _NO_DEVICE

    def note(self, refusal: Refusal) -> None:
        """Keeps the first refusal of those that came nearest to a place."""
        if refusal.lack > self.refusal.lack:
            self.refusal = refusal


class Draft(DraftState):
    """A draft, with the search for an allocation's place.

    A model of card is spared for those of the `waiting` requests that have less choice.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        kept: Mapping[str, int] = {},
        obstacles: Mapping[str, str] = {},
        waiting: Iterable[DeviceRequest] = (),
    ) -> None:
        super().__init__(nodes, kept, obstacles)
        self._models = list(dict.fromkeys(card.model for card in self.shapes))
        self._fits_for = Scarcity(self._models, waiting).fits_for
        self._passed_over: dict[tuple[Affinity, ...], list[frozenset[Node]]] = {}
        self._exclusions: dict[object, Exclusions] = {}

    def fork(self, only: Node | None = None) -> "Draft":
        """A copy, whose changes leave this draft as it is. It may have `only` one of the nodes."""
        other = copy.copy(self)
        if only:
            other.nodes, other._drafts = [only], {only.id: self._drafts[only.id]}
            other.shapes = {card: self.shapes[card] for card in self._cards[only.id]}
        else:
            other.shapes, other._drafts = dict(self.shapes), dict(self._drafts)
        other._short, other._replaced, other._passed_over = defaultdict(set), [], {}
        for cached in ("_index", "_by_delay"):
            vars(other).pop(cached, None)
        return other

    def place(self, ask: Ask, only_on: Node | None = None) -> Placements:
        """Places as many of the ask's allocations as fit.

        Each may have what the allocation that it replaces has. But that one keeps its devices
        until then, so they cannot be made into others. With `only_on`, just the devices which that
        node offers are used. It may be another version of one of the draft's nodes.
        """
        search = _Search(ask, self.exclusions(ask))
        found: list[Placement] = []
        offering = iter(self.nodes)
        for number in range(ask.count):
            old = ask.replaces[number] if number < len(ask.replaces) else None
            if old or search.old:
                search, offering = _Search(ask, search.excluded, old), iter(self.nodes)
            placement = None
            if only_on:
                placement = self._on_offer(search, [only_on])
            elif ask.phase is not Phase.BLOCKED:  # or Nomad has found that none of those will do
                last = [found[-1].node] if found and not old else []
                placement = self._on_offer(search, last) or self._on_offer(search, offering)
            if not (placement or only_on or ask.job.runs_everywhere):
                placement = self._on_demand(search)
            if placement is None:
                return Placements(found, search.refusal)
            found.append(placement)
        return Placements(found, None)

    def keep_room(
        self,
        ask: Ask,
        waited: float,
        barred: Collection[str],
        avoided: frozenset[Card] = frozenset(),
        as_it_is: bool = False,
    ) -> Placement | None:
        """Sets room aside for one allocation, where only batch work has to end for it to fit.

        A node takes part once the ask has `waited` for its `make_room_after`. The makes of card in
        `barred` take no part, nor do the `avoided` cards. With `as_it_is`, the room is one device
        that already suits the ask.
        """
        requests = ask.group.requests
        if len(requests) == 1 and requests[0].count == 1:
            aim = Aim.AWAIT if as_it_is else Aim.KEEP_ONE
        elif as_it_is:
            return None
        else:
            aim = Aim.KEEP_MANY
        too_soon = {n for after, nodes in self._by_delay.items() if waited < after for n in nodes}
        old = ask.replaces[0] if ask.replaces else None
        search = _Search(ask, self.exclusions(ask), old, aim, barred, avoided, too_soon)
        return self._on_demand(search)

    def lend(self, ask: Ask, node: Node, regions: Mapping[Card, int]) -> Placement | None:
        """Places one allocation, of one request, in what is idle of some kept regions."""
        search, (request,) = _Search(ask, self.exclusions(ask)), requests_to_make(ask.group)
        if self._refuses(node, search):
            return None
        opened = {}
        for card, region in regions.items():
            shape = self.shapes[card]
            held = sum(d.region for d in shape.devices if d.use in (Use.BATCH, Use.LASTING))
            opened[card] = shape._replace(kept=shape.kept & ~region | held)
        cards = [card for card in regions if suits_card(request, card.report, card.model)]
        packing = Packing(self._drafts[node.id], cards, (), opened, None, Aim.SERVE, self._fits_for)
        if not packing.meet_all(None, request, ()):
            return None
        packing.steps = [
            (card, choice._replace(shape=choice.shape._replace(kept=self.shapes[card].kept)))
            for card, choice in packing.steps
        ]
        self._commit(packing, search)
        return Placement(node, packing.steps)

    def exclusions(self, ask: Ask) -> Exclusions:
        """For each node, why the ask cannot run there, whatever is free."""
        job, group = ask.job, ask.group
        return self._exclusions.setdefault(node_needs(job, group), Exclusions(job, group))

    @cached_property
    def _by_delay(self) -> dict[float, list[Node]]:
        """The on-demand nodes, by their `make_room_after`."""
        found = defaultdict(list)
        for node in self.nodes:
            if node.report:
                found[node.report.make_room_after].append(node)
        return found

    def _on_offer(self, search: _Search, nodes: Iterable[Node]) -> Placement | None:
        """Places one allocation on the first of the nodes that has all that it needs free."""
        ask, old = search.ask, search.old
        short = self._short[ask.group.requests]
        for node in nodes:
            if node in short and not (old and old.node == node.id):
                continue
            draft = self._drafts[node.id]
            # Under queue_only, what has no label is closed as it comes free.
            is_closed = node.report and node.report.queue_only and not ask.group.is_labelled
            groups = self._fixed_on(node) if is_closed and not old else node.device_groups
            grants = draft.devices_for(ask.group.requests, groups, old)
            if grants is None:
                short.add(node)
            elif why := search.excluded[node]:
                search.note(Refusal(Lack.ADMISSION, node, why))
            elif refusal := draft.refusal(ask, old):
                search.note(refusal)
            else:
                self._change_holders(draft.with_arrival(ask, old, grants))
                return Placement(node)
        return None

    def _on_demand(self, search: _Search) -> Placement | None:
        """Places one allocation where its devices cost least, on the nodes that it likes best."""
        tries = self._by_affinity(search.ask.group.affinities)
        return next(filter(None, (self._on_demand_but(nodes, search) for nodes in tries)), None)

    def _by_affinity(self, affinities: tuple[Affinity, ...]) -> list[frozenset[Node]]:
        """For each score that nodes have, from the best, the nodes that have another."""
        if affinities not in self._passed_over:
            scores = {
                node: sum(each.weight for each in affinities if node_meets(node, each.rule))
                for node in self.nodes
            }
            self._passed_over[affinities] = [
                frozenset(node for node in scores if scores[node] != score)
                for score in sorted(set(scores.values()), reverse=True)
            ]
        return self._passed_over[affinities]

    def _on_demand_but(self, passed_over: frozenset[Node], search: _Search) -> Placement | None:
        requests = whichever_nomad_picks(requests_to_make(search.ask.group), self._models)
        if len(requests) > 1:
            requests.sort(key=self._size, reverse=True)
        # Any one request may be the only one that needs an on-demand card.
        for lead in dict.fromkeys(requests):
            others = list(requests)
            others.remove(lead)
            packings = self._packings(lead, others, search, passed_over)
            if search.aim is Aim.KEEP_MANY:  # the best card may be among the busiest others
                best = sorted(islice(packings, _NODES_COMPARED), key=lambda p: p.cost_to_keep)
                packings = chain(best, packings)
            for packing in packings:
                if self._commit(packing, search):
                    return Placement(packing.draft.node, packing.steps)
        return None

    def _packings(
        self,
        lead: DeviceRequest,
        others: Sequence[DeviceRequest],
        search: _Search,
        passed_over: frozenset[Node],
    ) -> Iterator[Packing]:
        """A way to meet the requests on each node that has one, by its best card for `lead`."""
        old, found = search.old, set[Node]()
        short = self._short[lead, tuple(others), search.aim, search.avoided, old and old.id]
        for card in self._candidates(lead, search, short, passed_over):
            node = card.node
            if node in found or card in search.avoided:
                continue
            draft, fixed = self._drafts[node.id], self._fixed_on(node)
            cards = [each for each in self._cards[node.id] if each not in search.avoided]
            packing = Packing(draft, cards, fixed, self.shapes, old, search.aim, self._fits_for)
            if packing.meet_all(card, lead, others):
                found.add(node)
                yield packing
            else:
                short.update(each for each in cards if self._are_alike(each, card, lead))
        if short:
            search.note(Refusal(Lack.ALL_DEVICES))

    def _are_alike(self, one: Card, other: Card, lead: DeviceRequest) -> bool:
        """Whether it is all the same which of two cards of a node a packing begins with.

        A card that is to be made whole is like any other, whatever is on it now.
        """
        if (one.model, one.report.whole.set_name) != (other.model, other.report.whole.set_name):
            return False
        fit = fit_of(lead, one.model)
        is_whole = fit and fit.make is not None and one.model.kinds[fit.make].is_whole
        return bool(is_whole) or self.shapes[one] == self.shapes[other]

    def _size(self, request: DeviceRequest) -> tuple[int, ...]:
        """The key by which large requests are placed first, and those that no card suits last."""
        sizes = (
            size_of(model.kinds[fit.make]) if fit.make is not None else (0,)
            for model in self._models
            if (fit := fit_of(request, model))
        )
        return max(sizes, default=())

    def _candidates(
        self,
        request: DeviceRequest,
        search: _Search,
        short: Collection[object],
        passed_over: Collection[Node],
    ) -> Iterator[Card]:
        """The cards that could give the request a device, the best first, until one is used."""
        fits = {
            m: None if m.name in search.barred else f for m, f in self._fits_for(request).items()
        }
        refused = search.refused
        for cards in self._index.ranked(fits, search.aim):
            for card in cards:
                if card.node in refused or card.node in passed_over or card in short:
                    continue
                if search.excluded[card.node]:
                    refused.add(card.node)
                elif search.aim is Aim.SERVE and self._refuses(card.node, search):
                    continue
                elif suits_card(request, card.report, card.model):
                    yield card

    def _refuses(self, node: Node, search: _Search, emptied: Collection[str] = ()) -> bool:
        if refusal := self._drafts[node.id].refusal(search.ask, search.old, emptied):
            search.refused.add(node)
            if refusal.lack > search.refusal.lack:
                search.refusal = replace(refusal, is_on_demand=True)
        return refusal is not None

    def _commit(self, packing: Packing, search: _Search) -> bool:
        """Adopts a packing, unless the node would be too full even with the kept room empty."""
        draft, steps = packing.draft, packing.steps
        if search.aim is Aim.SERVE:
            draft = draft.with_arrival(search.ask, search.old, packing.grants)
        else:
            emptied = uuids_in(steps)
            if self._refuses(draft.node, search, emptied):
                return False
            draft = draft.with_expected(search.ask)
        self._adopt(draft.with_planned(card for card, _ in steps))
        for card, choice in steps:
            self.reshape(card, choice.shape)
        return True
