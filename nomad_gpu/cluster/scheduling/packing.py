"""Finds the best place in the whole fleet for one allocation, and pencils it in."""

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.planner.sites import CardDraft, NodeDraft, SetKey
from nomad_gpu.cluster.scheduling.kinds import (
    Demand,
    Fit,
    fit_of,
    groups_by_kind,
    is_pinned,
    size_of,
    suits_card,
    whichever_nomad_picks,
)
from nomad_gpu.cluster.scheduling.matching import free_ids, matching, why_excluded
from nomad_gpu.cluster.scheduling.shapes import Aim, Choice, Cost, Shape, best_choice
from nomad_gpu.core.on_demand.messages import CardModel, DeviceKind

Step = tuple[CardDraft, Choice]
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
        self.barred: Collection[str] = ()  # the makes of card on which no more room is kept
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
        # Room only shrinks in a pass, so a set that lacks GPUs for some requests is tried once.
        self._short: dict[object, set[SetKey]] = defaultdict(set)
        self._excluded: dict[object, dict[NodeDraft, str]] = defaultdict(dict)
        for card in self.cards:
            self._file(card)

    def search(self, demand: Demand, aim: Aim, waited: float) -> Search:
        job, group = demand.job, demand.group
        drivers = frozenset(task.driver for task in group.tasks)
        alike = job.datacenters, job.node_pool, drivers, group.constraints
        return Search(demand, aim, waited, self._excluded[alike])

    def book(self, search: Search) -> list[Step]:
        """Pencils one allocation in, and returns its moves. With no room, there are none."""
        requests = whichever_nomad_picks(search.demand.group.requests, self.models)
        requests.sort(key=self._size, reverse=True)
        # Any one request may be the only one that needs an on-demand card.
        for lead in dict.fromkeys(requests):
            others = list(requests)
            others.remove(lead)
            short = self._short[lead, tuple(others), search.aim]
            for card in self._candidates(lead, search, short):
                trial = _first_that_works(card, lead, others, search.aim)
                if trial is None:
                    short.add(card.set_key)
                elif self._commit(trial, card.node, search):
                    return trial.steps
            if short and not search.refusal:
                search.refusal = "no node has room for all that one allocation needs"
        return []

    def _size(self, request: DeviceRequest) -> tuple[int, ...]:
        """Large requests are placed first, and those that no card here suits last."""
        sizes = (
            size_of(model.kinds[fit.make]) if fit.make is not None else (0,)
            for model in self.models
            if (fit := fit_of(request, model))
        )
        return max(sizes, default=())

    def _candidates(
        self, request: DeviceRequest, search: Search, short: Collection[SetKey]
    ) -> Iterator[CardDraft]:
        """The cards that could give the request a device, the best first, until one is booked."""
        fits = {m: None if m.name in search.barred else fit_of(request, m) for m in self.models}
        refused = search.refused
        for _, _, cards in self._ranked(fits, search.aim):
            for card in cards:
                if card.node in refused or card.set_key in short:
                    continue
                if self._admits(card.node, search) and suits_card(request, card.report, card.model):
                    yield card

    def _ranked(
        self, fits: Mapping[CardModel, Fit | None], aim: Aim
    ) -> list[tuple[Cost, int, dict[CardDraft, None]]]:
        ranking = self._rankings[tuple(fits.values()), aim]
        for number in range(ranking.seen, len(self._shapes)):
            shape = self._shapes[number]
            if (fit := fits[shape.model]) and (choice := best_choice(shape, fit, aim)):
                insort(ranking.entries, (choice.cost, number, self._by_shape[shape]))
        ranking.seen = len(self._shapes)
        return ranking.entries

    def _admits(self, node: NodeDraft, search: Search) -> bool:
        is_too_soon = search.aim is not Aim.SERVE and search.waited < node.report.make_room_after
        if is_too_soon or search.why_excluded(node):
            search.refuse(node)
        elif search.aim is Aim.SERVE and (why := node.why_too_full(search.demand)):
            search.refuse(node, why)
        return node not in search.refused

    def _commit(self, trial: "_Trial", node: NodeDraft, search: Search) -> bool:
        """Pencils a trial in, unless the node would be too full even with the kept room empty."""
        if search.aim is not Aim.SERVE:
            freed = {p.uuid for card, choice in trial.steps for p in card.devices_in(choice.region)}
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


def _first_that_works(
    card: CardDraft, lead: DeviceRequest, others: Sequence[DeviceRequest], aim: Aim
) -> "_Trial | None":
    """Meets all of an allocation's requests on a card's node, starting with that card.

    A larger device that is there may have no others in its group, so it is also tried without.
    """
    has_sets = any(request.device_count > 1 for request in (lead, *others))
    for only_smallest in (False, True) if has_sets and aim is Aim.SERVE else (False,):
        trial = _Trial(card.node, aim, only_smallest)
        if trial.meet(lead, card) and all(map(trial.meet, others)):
            return trial
        if not trial.took_larger:
            break
    return None


class _Trial:
    """An attempt to meet all of one allocation's requests on one node."""

    def __init__(self, node: NodeDraft, aim: Aim, only_smallest: bool) -> None:
        self.steps: list[Step] = []
        self.shapes: dict[CardDraft, Shape] = {}  # of the cards that it has changed
        self.taken = set(node.taken)
        self.took_larger = False  # a set was begun with another device than would be made for it
        self._node, self._aim, self._only_smallest = node, aim, only_smallest

    def meet(self, request: DeviceRequest, first: CardDraft | None = None) -> bool:
        """Finds the request its devices, all in one group. The first is on that card, if given."""
        if first is None and self._take_fixed(request, request.count, request.count):
            return True
        cards = [card for card in self._node.cards if not card.obstacle]
        if is_pinned(request) or self._node.has_sets:
            cards = [card for card in cards if suits_card(request, card.report, card.model)]
        if first or request.device_count == 1:
            return self._meet_from([first] if first else cards, request, cards)
        for set_key in dict.fromkeys(card.set_key for card in cards):
            before = list(self.steps), dict(self.shapes), set(self.taken)
            if self._meet_from([card for card in cards if card.set_key == set_key], request, cards):
                return True
            self.steps, self.shapes, self.taken = before
        return False

    def _meet_from(
        self, firsts: Sequence[CardDraft], request: DeviceRequest, cards: Sequence[CardDraft]
    ) -> bool:
        """Takes a device from the best of `firsts`, and the rest from `cards`, in its group."""
        fits = {model: self._fit(request, model) for model in {card.model for card in cards}}
        if not self._step(firsts, fits):
            return False
        if (more := request.device_count - 1) == 0:
            return True
        card, choice = self.steps[-1]
        chosen, fit = card.model.kinds[choice.kind], fits[card.model]
        self.took_larger |= fit is not None and fit.make != choice.kind
        place = card.report.place_of(chosen)
        group = groups_by_kind(card.model, place)[choice.kind][choice.group]
        more -= self._take_fixed(replace(request, name=group.full_name), 1, more)
        fits = {
            m: each and _in_one_group(each, m, chosen, choice.group) for m, each in fits.items()
        }
        if self._node.has_sets:
            cards = [c for c in cards if c.report.place_of(chosen).set_name == place.set_name]
        return all(self._step(cards, fits) for _ in range(more))

    def _fit(self, request: DeviceRequest, model: CardModel) -> Fit | None:
        fit = fit_of(request, model)
        if fit and fit.make is not None and self._only_smallest:
            groups = tuple(own if at == fit.make else () for at, own in enumerate(fit.groups))
            return fit._replace(groups=groups)
        return fit

    def _step(self, cards: Sequence[CardDraft], fits: Mapping[CardModel, Fit | None]) -> bool:
        """Takes one more device, from the best of those cards."""
        options = [
            (card, choice)
            for card in cards
            if (fit := fits[card.model])
            if (choice := best_choice(self.shapes.get(card, card.shape), fit, self._aim))
        ]
        if options:
            card, choice = min(options, key=lambda option: option[1].cost)
            self.shapes[card] = choice.shape
            self.steps.append((card, choice))
        return bool(options)

    def _take_fixed(self, request: DeviceRequest, least: int, most: int) -> int:
        """Takes free ids of one group from the node's devices that are not on demand. How many."""
        for group in matching(self._node.fixed_groups, request):
            free = free_ids(group, request, self.taken)[:most]
            if len(free) >= least > 0:
                self.taken |= {(group, device_id.id) for device_id in free}
                return len(free)
        return 0


def _in_one_group(fit: Fit, model: CardModel, chosen: DeviceKind, group: int) -> Fit:
    """Narrows a fit to the group that the request's first device is in."""
    same = [
        at
        for at, kind in enumerate(model.kinds)
        if group in fit.groups[at]
        and (kind.name, kind.share_mode) == (chosen.name, chosen.share_mode)
    ]
    groups = tuple((group,) if at in same else () for at in range(len(model.kinds)))
    return Fit(groups, fit.ids, next((at for at in same if model.kinds[at].can_be_made), None))
