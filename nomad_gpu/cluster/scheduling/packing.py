"""Finds the on-demand cards that can give one allocation its devices, the cheapest first."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.scheduling.choices import Aim, Choice, best_choice
from nomad_gpu.cluster.scheduling.kinds import Fit, Fits, groups_by_kind, is_pinned, suits_card
from nomad_gpu.cluster.scheduling.matching import matching
from nomad_gpu.cluster.scheduling.node_draft import NodeDraft
from nomad_gpu.cluster.scheduling.shapes import Shape, Use
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.on_demand.messages import CardModel, DeviceKind

Step = tuple[Card, Choice]  # one device for an allocation


def uuids_in(steps: Sequence[Step]) -> set[str]:
    """The devices that are now where those steps go."""
    return {d.uuid for card, choice in steps for d in card.reported_in(choice.region)}


@dataclass
class Packing:
    """An attempt to meet all of one allocation's requests on one node. It changes no draft."""

    draft: NodeDraft
    cards: Sequence[Card]  # the node's on-demand cards that can be used
    fixed: Sequence[DeviceGroup]  # its groups, with only the ids of its other devices
    shapes: Mapping[Card, Shape]
    old: Allocation | None
    aim: Aim
    fits_for: Callable[[DeviceRequest], Fits]
    steps: list[Step] = field(default_factory=list)
    grants: set[Grant] = field(default_factory=set)  # of the devices that are not on demand
    only_smallest: bool = False
    took_larger: bool = False  # a set was begun with another device than would be made for it

    def meet_all(
        self, first: Card | None, lead: DeviceRequest, others: Sequence[DeviceRequest]
    ) -> bool:
        """Finds each request its devices, beginning with one for `lead` on any `first` card.

        A larger device that is there may have no others in its group, so it is also tried without.
        """
        if self._meet(lead, first) and all(map(self._meet, others)):
            return True
        if self.only_smallest or not self.took_larger or self.aim is not Aim.SERVE:
            return False
        self.steps, self.grants, self.only_smallest = [], set(), True
        return self.meet_all(first, lead, others)

    @property
    def cost_to_keep(self) -> tuple[int, int]:
        """How many of its places were not kept before, and how many jobs have yet to leave them."""
        uuids = uuids_in(self.steps)
        jobs = sum(each.uses(uuids) for each in self.draft.node.allocations)
        return sum(choice.cost.intrudes for _, choice in self.steps), jobs

    @property
    def _has_sets(self) -> bool:
        return any(card.report.whole.set_name for card in self.cards)

    def _meet(self, request: DeviceRequest, first: Card | None = None) -> bool:
        """Finds the request its devices, all in one group. The first is on that card, if given."""
        if first is None and self._take_fixed(request, request.count, request.count):
            return True
        cards = [first] if first and request.device_count == 1 else self.cards
        if is_pinned(request) or self._has_sets:
            cards = [card for card in cards if suits_card(request, card.report, card.model)]
        fits = {model: self._fit(request, model) for model in {card.model for card in cards}}
        if request.device_count == 1:
            return self._step(cards, fits)
        # The best card may be of a model, or in a set, that has too few others.
        firsts = [first] if first else [card for card, _ in self._options(cards, fits)]
        return any(
            self._meet_from(each, request, cards, narrowed)
            for each in firsts
            for narrowed in (fits, *_for_each_fixed_kind(fits, each.model))
        )

    def _meet_from(
        self, first: Card, request: DeviceRequest, cards: Sequence[Card], fits: Fits
    ) -> bool:
        """Takes a device from the `first` card, and the rest from `cards`, in its group."""
        for number in self._numbers(request, cards):
            before = list(self.steps), set(self.grants)
            numbered = {model: fit and fit._replace(number=number) for model, fit in fits.items()}
            if self._step([first], numbered) and self._complete_group(request, cards, numbered):
                return True
            self.steps, self.grants = before
        return False

    def _numbers(self, request: DeviceRequest, cards: Sequence[Card]) -> list[int]:
        """The numbers that a sized request's group could have: each that is free, and a new one."""
        if not (sized := request.sized):
            return [0]
        devices = (device for card in cards for device in self._shape(card).devices)
        names = [
            each for device in devices for each in device.names if each.name.type == str(sized)
        ]
        free = {each.name.number for each in names if each.use is Use.IDLE}
        return [*sorted(free), min({*range(1, len(names) + 2)} - {n.name.number for n in names})]

    def _complete_group(self, request: DeviceRequest, cards: Sequence[Card], fits: Fits) -> bool:
        """Takes the request's other devices, in the group of the one that was taken last."""
        card, choice = self.steps[-1]
        chosen, fit, more = card.model.kinds[choice.kind], fits[card.model], request.count - 1
        self.took_larger |= fit is not None and fit.make != choice.kind
        place = card.report.place_of(chosen)
        if not request.sized:
            group = groups_by_kind(card.model, place)[choice.kind][choice.group]
            more -= self._take_fixed(replace(request, name=group.full_name), 1, more)
        fits = {m: fit and _in_one_group(fit, m, chosen, choice.group) for m, fit in fits.items()}
        if self._has_sets:
            cards = [c for c in cards if c.report.place_of(chosen).set_name == place.set_name]
        for _ in range(more):
            if request.sized:  # each of its devices is on another card
                cards = [each for each in cards if each is not self.steps[-1][0]]
            if not self._step(cards, fits):
                return False
        return True

    def _fit(self, request: DeviceRequest, model: CardModel) -> Fit | None:
        fit = self.fits_for(request)[model]
        if fit and fit.make is not None and self.only_smallest:
            groups = tuple(own if at == fit.make else () for at, own in enumerate(fit.groups))
            return fit._replace(groups=groups)
        return fit

    def _shape(self, card: Card) -> Shape:
        """A card's shape after the steps so far."""
        changed = (choice.shape for each, choice in reversed(self.steps) if each is card)
        return next(changed, self.shapes[card])

    def _step(self, cards: Sequence[Card], fits: Fits) -> bool:
        """Takes one more device, from the best of those cards."""
        best = self._options(cards, fits)[:1]
        self.steps += best
        return bool(best)

    def _options(self, cards: Sequence[Card], fits: Fits) -> list[Step]:
        """What each of those cards could give, the cheapest first."""
        options = [
            (card, choice)
            for card in cards
            if (fit := fits[card.model])
            if (choice := best_choice(self._shape(card), fit, self.aim))
        ]
        return sorted(options, key=lambda option: option[1].cost)

    def _take_fixed(self, request: DeviceRequest, least: int, most: int) -> int:
        """Takes free ids of one group from the devices that are not on demand. Returns how many."""
        for group in matching(self.fixed, request):
            free = [g for g in self.draft.free(group, request, self.old) if g not in self.grants]
            if len(free) >= least > 0:
                self.grants.update(free[:most])
                return len(free[:most])
        return 0


def _for_each_fixed_kind(fits: Fits, model: CardModel) -> Iterator[Fits]:
    """Sized fits, narrowed to each kind that suits in a model's fixed layout, from the smallest."""
    own = fits[model]
    if own and own.name and own.make is None:
        suiting = (kind for kind, groups in zip(model.kinds, own.groups, strict=True) if groups)
        for kind in sorted(suiting, key=lambda kind: kind.total_mib):
            yield {m: fit and _in_one_group(fit, m, kind, 0) for m, fit in fits.items()}


def _in_one_group(fit: Fit, model: CardModel, chosen: DeviceKind, group: int) -> Fit:
    """Narrows a fit to the group that the request's first device is in."""
    same = [
        at
        for at, kind in enumerate(model.kinds)
        if group in fit.groups[at]
        and (kind.name, kind.share_mode) == (chosen.name, chosen.share_mode)
    ]
    groups = tuple((group,) if at in same else () for at in range(len(model.kinds)))
    make = next((at for at in same if model.kinds[at].can_be_made), None)
    return fit._replace(groups=groups, make=make)
