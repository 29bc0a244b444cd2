"""Finds the best place in the whole fleet for one allocation, and pencils it in."""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nomad_gpu.core.on_demand.demand import (
    Demand,
    Fit,
    devices_in,
    fit_of,
    is_pinned,
    size_of,
    suits_card,
    whichever_nomad_picks,
)
from nomad_gpu.core.on_demand.messages import Form, Model
from nomad_gpu.core.on_demand.shapes import Aim, Cost, Move, Shape, best_move
from nomad_gpu.core.on_demand.sites import CardDraft, NodeDraft
from nomad_gpu.core.scheduling.job import DeviceRequest
from nomad_gpu.core.scheduling.placement import free_slots, matching, why_excluded

Step = tuple[CardDraft, Move]
_Fits = tuple[Fit | None, ...]  # for each model in the fleet


@dataclass
class _Ranking:
    """The shapes that can serve one kind of request, the cheapest first."""

    seen: int = 0  # how many of the fleet's shapes have been looked at
    entries: list[tuple[Cost, int, dict[CardDraft, None]]] = field(default_factory=list)


class Search:
    """The search for one task group's places. It notes what stood in the way."""

    def __init__(self, demand: Demand, aim: Aim, waited: float, excluded: dict[NodeDraft, str]):
        self.demand, self.aim, self.waited = demand, aim, waited
        self.refused: set[NodeDraft] = set()  # room only shrinks, so none is tried twice
        self.refusal = ""  # of the first node that had a GPU for it
        self._excluded = excluded

    def why_excluded(self, node: NodeDraft) -> str:
        if (why := self._excluded.get(node)) is None:
            why = self._excluded[node] = why_excluded(node.host, self.demand.job, self.demand.group)
        return why

    def refuse(self, node: NodeDraft, why: str = "") -> None:
        self.refused.add(node)
        if why and not self.refusal:
            self.refusal = f"{node.host.name} could make room on a GPU, but {why}"


class Packer:
    """The fleet's usable cards, filed by their shapes."""

    def __init__(self, nodes: Sequence[NodeDraft]) -> None:
        self.cards = [card for node in nodes for card in node.cards if not card.obstacle]
        self.models = list(dict.fromkeys(card.model for card in self.cards))
        self._by_shape: dict[Shape, dict[CardDraft, None]] = {}
        self._shapes: list[Shape] = []  # in the order of their first appearance
        self._rankings: dict[tuple[_Fits, Aim], _Ranking] = defaultdict(_Ranking)
        # Room only shrinks in a pass, so a node that lacks GPUs for some requests is tried once.
        self._short: dict[object, set[NodeDraft]] = defaultdict(set)
        self._excluded: dict[object, dict[NodeDraft, str]] = defaultdict(dict)
        for card in self.cards:
            self._file(card)

    def search(self, demand: Demand, aim: Aim, waited: float) -> Search:
        job, group = demand.job, demand.group
        drivers = frozenset(task.driver for task in group.tasks)
        alike = job.datacenters, job.node_pool, drivers, group.constraints
        return Search(demand, aim, waited, self._excluded[alike])

    def book(self, search: Search) -> list[Step]:
        """Pencils one allocation in, and returns the moves for that. None if there is no room."""
        requests = whichever_nomad_picks(search.demand.group.requests, self.models)
        requests.sort(key=self._size, reverse=True)
        short = self._short[tuple(requests), search.aim]
        for card in self._candidates(requests[0], search, short):
            trial = _Trial(card.node, search.aim)
            if not (trial.meet(requests[0], card) and all(map(trial.meet, requests[1:]))):
                short.add(card.node)
            elif self._commit(trial, card.node, search):
                return trial.steps
        if short and not search.refusal:
            search.refusal = "no node has room for all that one allocation needs"
        return []

    def _size(self, request: DeviceRequest) -> tuple[int, ...]:
        """Large requests are placed first, and those that no card here suits last."""
        sizes = (
            size_of(model.forms[fit.make]) if fit.make is not None else (0,)
            for model in self.models
            if (fit := fit_of(request, model))
        )
        return max(sizes, default=())

    def _candidates(
        self, request: DeviceRequest, search: Search, short: Collection[NodeDraft]
    ) -> Iterator[CardDraft]:
        """The cards that could give the request a device, the best first, until one is booked."""
        fits = {model: fit_of(request, model) for model in self.models}
        pinned, refused = is_pinned(request), search.refused
        for _, _, cards in self._ranked(fits, search.aim):
            for card in cards:
                if card.node in short or card.node in refused:
                    continue
                is_named = not pinned or suits_card(request, card.report, card.model)
                if is_named and self._admits(card.node, search):
                    yield card

    def _ranked(
        self, fits: Mapping[Model, Fit | None], aim: Aim
    ) -> list[tuple[Cost, int, dict[CardDraft, None]]]:
        ranking = self._rankings[tuple(fits.values()), aim]
        for number in range(ranking.seen, len(self._shapes)):
            shape = self._shapes[number]
            if (fit := fits[shape.model]) and (move := best_move(shape, fit, aim)):
                insort(ranking.entries, (move.cost, number, self._by_shape[shape]))
        ranking.seen = len(self._shapes)
        return ranking.entries

    def _admits(self, node: NodeDraft, search: Search) -> bool:
        if search.aim is not Aim.SERVE and search.waited < node.report.make_room_after:
            search.refuse(node)
        elif (why := search.why_excluded(node)) or (
            search.aim is Aim.SERVE and (why := node.why_too_full(search.demand))
        ):
            search.refuse(node, why)
        return node not in search.refused

    def _commit(self, trial: "_Trial", node: NodeDraft, search: Search) -> bool:
        """Pencils a trial in, unless the node would be too full even with the kept room empty."""
        if search.aim is not Aim.SERVE:
            freed = {p.uuid for card, move in trial.steps for p in card.pieces_in(move.region)}
            if why := node.why_too_full(search.demand, leaving=freed):
                search.refuse(node, why)
                return False
        for card, shape in trial.shapes.items():
            del self._by_shape[card.shape][card]
            card.shape = shape
            self._file(card)
        if search.aim is Aim.SERVE:
            node.taken = trial.taken
            node.book(search.demand)
        return True

    def _file(self, card: CardDraft) -> None:
        if card.shape not in self._by_shape:
            self._by_shape[card.shape] = {}
            self._shapes.append(card.shape)
        self._by_shape[card.shape][card] = None


class _Trial:
    """An attempt to meet all of one allocation's requests on one node."""

    def __init__(self, node: NodeDraft, aim: Aim) -> None:
        self.steps: list[Step] = []
        self.shapes: dict[CardDraft, Shape] = {}  # of the cards that it has changed
        self.taken = set(node.taken)
        self._node, self._aim = node, aim

    def meet(self, request: DeviceRequest, first: CardDraft | None = None) -> bool:
        """Finds the request its devices, all in one group. The first is on that card, if given."""
        if first is None and self._meet_without_change(request):
            return True
        cards = [card for card in self._node.cards if not card.obstacle]
        if is_pinned(request):
            cards = [card for card in cards if suits_card(request, card.report, card.model)]
        fits = {model: fit_of(request, model) for model in {card.model for card in cards}}
        for number in range(devices_in(request)):
            options = [
                (card, move)
                for card in ([first] if first and number == 0 else cards)
                if (fit := fits[card.model])
                if (move := best_move(self.shapes.get(card, card.shape), fit, self._aim))
            ]
            if not options:
                return False
            card, move = min(options, key=lambda option: option[1].cost)
            self.shapes[card] = move.shape
            self.steps.append((card, move))
            if number == 0 and devices_in(request) > 1:
                chosen = card.model.forms[move.form]
                fits = {
                    m: fit and _in_one_group(fit, m, chosen, move.lane) for m, fit in fits.items()
                }
        return True

    def _meet_without_change(self, request: DeviceRequest) -> bool:
        """Whether the node's other devices, which are not on demand, can meet the request."""
        cards = self._node.report.cards
        on_demand = {piece.uuid for card in cards for piece in card.pieces}
        on_demand |= {card.uuid for card in cards}
        for pool in matching(self._node.host.pools, request):
            free = [s for s in free_slots(pool, request, self.taken) if s.uuid not in on_demand]
            if len(free) >= request.count > 0:
                self.taken |= {(pool, slot.id) for slot in free[: request.count]}
                return True
        return False


def _in_one_group(fit: Fit, model: Model, chosen: Form, lane: int) -> Fit:
    """Narrows a fit to the group that the request's first device is in."""
    same = [
        at
        for at, form in enumerate(model.forms)
        if lane in fit.lanes[at]
        and (form.name, form.share_mode) == (chosen.name, chosen.share_mode)
    ]
    lanes = tuple((lane,) if at in same else () for at in range(len(model.forms)))
    return Fit(lanes, fit.ids, next((at for at in same if model.forms[at].can_be_made), None))
