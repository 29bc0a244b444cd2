"""Finds the cheapest holders without which one allocation would have a place.

Each place that a card could give is priced by who is in it. The cheapest are then tried on a draft:
holders are removed until the allocation fits, and the dearest are put back while it still does.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, DeviceRequest
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.kinds import fit_of, suits_card
from nomad_gpu.cluster.scheduling.matching import allowed_ids, matching
from nomad_gpu.cluster.scheduling.packing import Step
from nomad_gpu.cluster.scheduling.shapes import Shape, Use
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.on_demand.messages import PLACES, places

_MOST_FOUND, _MOST_TRIED = 4, 16
_WHOLE_CARD = places(0, PLACES)


class Price(NamedTuple):
    """What it costs to be rid of some holders. Each field counts for more than all that follow."""

    unmovable: int = 0  # those that only their owners can end
    to_outlast: int = 0  # batch allocations that are left to finish
    down: int = 0  # services that are down while they move
    busy_priority: int = 0  # the highest of those that are preempted, and are not idle
    priority: int = 0  # likewise, idle or not
    work: float = 0.0  # card-seconds that are lost
    holders: int = 0


FREE = Price()
Pricing = Callable[[Allocation], Price | None]  # None for a holder that stays
# The allocations that leave if a holder does, itself included. Its price is that of them all.
GoingWith = Callable[[Allocation], Sequence[Allocation]]


def total(prices: Iterable[Price]) -> Price:
    unmovable, to_outlast, down, busy, priority, work, count = zip(FREE, *prices, strict=True)
    sums = sum(unmovable), sum(to_outlast), sum(down)
    return Price(*sums, max(busy), max(priority), sum(work), sum(count))


class Way(NamedTuple):
    """A place for an allocation, and who has to leave it first."""

    price: Price
    node: Node
    holders: Sequence[Allocation]
    steps: Sequence[Step]  # its devices on on-demand cards; each region is all that must be kept

    @property
    def regions(self) -> dict[Card, int]:
        return regions_of(self.steps)


def regions_of(steps: Iterable[Step]) -> dict[Card, int]:
    """The region that some devices take up on each card."""
    found: dict[Card, int] = defaultdict(int)
    for card, choice in steps:
        found[card] |= choice.region
    return found


class _Place(NamedTuple):
    """Where one device could be had."""

    price: Price
    where: object  # its card, or its UUID if that is not on demand
    holders: Sequence[Allocation]


def cheapest_ways(
    drafts: Iterable[Draft], ask: Ask, pricing: Pricing, going_with: GoingWith = lambda h: [h]
) -> list[Way]:
    """A few ways to place one allocation, the cheapest first. Each draft has one node."""
    needed, options = sum(each.device_count for each in ask.group.requests), []
    for draft in drafts:
        found = sorted(_places(draft, ask.group.requests, pricing), key=lambda place: place.price)
        if needed == 1:  # the other places follow, since their holders have CPU and ports too
            options += [(first.price, draft, [first, *found]) for first in found[:_MOST_FOUND]]
        elif found:
            best = {place.where: place for place in reversed(found)}
            found = sorted(best.values(), key=lambda place: place.price) + found
            options.append((total(place.price for place in found[:needed]), draft, found))
    options.sort(key=lambda option: option[0])
    tried = (_tried(d, ask, found, pricing, going_with) for _, d, found in options[:_MOST_TRIED])
    return sorted(islice(filter(None, tried), _MOST_FOUND), key=lambda way: way.price)


def _places(draft: Draft, requests: Sequence[DeviceRequest], pricing: Pricing) -> Iterator[_Place]:
    (node,) = draft.nodes
    holders: dict[str, list[Allocation]] = defaultdict(list)
    prices = {}
    for each in draft.holders_on(node):
        prices[each.id] = pricing(each)
        for uuid in each.grants_by_device:
            holders[uuid].append(each)
    for where, uuids, is_shared in _devices_in_the_way(draft, requests):
        there = {each.id: each for uuid in uuids for each in holders[uuid]}
        priced = {name: price for name in there if (price := prices[name]) is not None}
        if len(priced) == len(there) or (is_shared and priced):
            yield _Place(total(priced.values()), where, [there[name] for name in priced])


def _devices_in_the_way(
    draft: Draft, requests: Sequence[DeviceRequest]
) -> list[tuple[object, tuple[str, ...], bool]]:
    """For each place: where it is, the UUIDs of what is there, and whether a share of it does."""
    (node,) = draft.nodes
    found: list[tuple[object, tuple[str, ...], bool]] = []
    on_demand = node.report.uuids if node.report else set()
    for request in requests:
        for card, shape in draft.shapes.items():
            for region, is_shared in _regions(card, shape, request):
                found.append((card, tuple(d.uuid for d in card.reported_in(region)), is_shared))
        for group in matching(node.device_groups, request):
            ids = (i for i in allowed_ids(group, request) if not i.unavailable)
            found += [(i.uuid, (i.uuid,), group.is_shared) for i in ids if i.uuid not in on_demand]
    return list(dict.fromkeys(found))


def _regions(card: Card, shape: Shape, request: DeviceRequest) -> Iterator[tuple[int, bool]]:
    """The regions of a card that could serve a request, and whether each is a shared device."""
    fit, kinds = fit_of(request, card.model), card.model.kinds
    if fit is None or not suits_card(request, card.report, card.model):
        return
    claimed = sum(each.region for each in shape.devices if each.use is Use.CLAIMED)
    for device in shape.devices:
        kind = kinds[device.kind]
        suits = fit.groups[device.kind] or (kind.twin is not None and fit.groups[kind.twin])
        is_shared = kind.ids > 1 and bool(fit.groups[device.kind])
        if suits and not device.region & (shape.kept | (0 if is_shared else claimed)):
            yield device.region, is_shared
    if fit.make is not None:
        for start in kinds[fit.make].profile.starts:
            region = places(start, kinds[fit.make].profile.size)
            if not region & (shape.kept | claimed):
                yield _WHOLE_CARD if card.model.renumbers else region, False


def _tried(
    draft: Draft, ask: Ask, found: Sequence[_Place], pricing: Pricing, going_with: GoingWith
) -> Way | None:
    """The way that these places give, taken in their order until the allocation fits."""
    going: list[Allocation] = []  # one for each set of holders that leave together
    gone: set[str] = set()
    for number, place in enumerate(found):
        if number and all(each.id in gone for each in place.holders):
            continue
        for holder in place.holders:
            if holder.id not in gone:
                going.append(holder)
                gone.update(each.id for each in going_with(holder))
        if (steps := _steps_without(draft, ask, gone)) is not None:
            break
    else:
        return None
    for holder in sorted(going, key=lambda each: pricing(each) or FREE, reverse=True):
        fewer = gone - {each.id for each in going_with(holder)}
        if (still := _steps_without(draft, ask, fewer)) is not None:
            gone, steps = fewer, still
    (node,) = draft.nodes
    price = total(pricing(each) or FREE for each in going if each.id in gone)
    holders = [each for each in draft.holders_on(node) if each.id in gone]
    return Way(price, node, holders, list(map(_widened, steps)))


def _steps_without(draft: Draft, ask: Ask, gone: Collection[str]) -> Sequence[Step] | None:
    """The devices that the allocation would get without those holders. None if it has no place."""
    trial = draft.fork()
    trial.remove(*(each for each in draft.holders_on(draft.nodes[0]) if each.id in gone))
    found = trial.place(ask).found
    return found[0].steps if found else None


def _widened(step: Step) -> Step:
    """A step whose region takes in all of each device that has to go for it."""
    card, choice = step
    region = _WHOLE_CARD if card.model.renumbers else choice.region
    for each in card.reported_in(region):
        region |= places(each.start, card.model.kinds[each.kind].profile.size)
    return card, choice._replace(region=region)
