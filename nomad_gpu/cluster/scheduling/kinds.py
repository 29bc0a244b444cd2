"""Matches `device` blocks to the kinds of device that an on-demand card could have.

Each kind is turned into the device groups that Nomad would see, which are matched like any other.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.job import Constraint, DeviceRequest
from nomad_gpu.cluster.scheduling.constraints import (
    ATTRIBUTE,
    DIFFERS,
    GROUP_NAME,
    IDS,
    PLACES,
    group_meets,
)
from nomad_gpu.cluster.scheduling.matching import allowed_ids, matching
from nomad_gpu.core.offers.groups import group_name, named_group_name, without_set
from nomad_gpu.core.offers.inventory import Attribute, named_attributes
from nomad_gpu.core.on_demand.messages import CardModel, CardReport, DeviceKind, Locality
from nomad_gpu.core.sharing.naming import DeviceName, Naming
from nomad_gpu.model import Device, Gpu

_OF_ONE_DEVICE = (IDS, f"{ATTRIBUTE}uuid}}", f"{ATTRIBUTE}index}}")
_UUID_PREFIX = "GPU-"
_ANYWHERE = Locality()


class Fit(NamedTuple):
    """How the cards of one model can give a request one of the devices that it needs.

    A device is in one device group for each of its replicas, or else in just one.
    """

    groups: tuple[tuple[int, ...], ...]  # for each kind of device, the numbers of those that suit
    ids: int  # that the request takes from one group
    make: int | None  # the kind of device to make for it
    name: str = ""  # the type under which the device is to be offered, if it is made to order
    number: int = 0  # of that name, where it has to be in one group with another device
    liking: tuple[int, ...] = ()  # for each kind, the weights of the affinities that it meets
    scarcity: tuple[float, ...] = ()  # of the model, beside the others that would do
    is_anonymous: bool = False  # it stands for any name of that size which the card does not have


Fits = Mapping[CardModel, Fit | None]


def group_sizes(kind: DeviceKind) -> tuple[int, ...]:
    """How many ids a device of that kind has in each of its groups."""
    return (1,) * kind.share_mode.replicas or (kind.ids,)


def would_be_groups(
    kind: DeviceKind, uuid: str = "", index: int = -1, place: Locality = _ANYWHERE, sized: str = ""
) -> list[DeviceGroup]:
    """The groups that a device of that kind would be in, under its usual type or a `sized` one."""
    device, mode = Device(Gpu(uuid, index, kind.name)), kind.share_mode
    set_name = "" if mode.unit_mib else place.set_name
    if sized:
        if not kind.can_have(Naming((named := DeviceName(sized),))):
            return []
        own = {"healthy_devices": Attribute(1), **dict(place.attributes), **dict(kind.attributes)}
        own |= named_attributes(named, mode, kind.is_whole)
        name = named_group_name(device, mode, named, set_name)
        return [DeviceGroup("", sized, name, own, (DeviceId(mode.named_id(device, named)),))]
    groups = []
    for number, ids in enumerate(group_sizes(kind), 1):
        own = {"healthy_devices": Attribute(ids), **dict(place.attributes)}
        if mode.replicas:
            own["replica"] = Attribute(number)
        if mode.unit_mib:
            own |= {"uuid": Attribute(uuid), "index": Attribute(index)}
        device_ids = tuple(DeviceId(mode.id(device, number + more)) for more in range(ids))
        name = group_name(device, mode, number, set_name)
        groups.append(DeviceGroup("", kind.type, name, dict(kind.attributes) | own, device_ids))
    return groups


@lru_cache(maxsize=1024)
def groups_by_kind(
    model: CardModel, place: Locality = _ANYWHERE, sized: str = ""
) -> list[list[DeviceGroup]]:
    """The would-be groups of each kind, for a device that has no UUID or index."""
    return [would_be_groups(kind, place=place, sized=sized) for kind in model.kinds]


@lru_cache(maxsize=8192)
def fit_of(request: DeviceRequest, model: CardModel) -> Fit | None:
    """How a model suits the request, if any kind does. For one card, also ask `suits_card`."""
    if model.queue_only and not (request.sized and request.sized.label):
        return None
    request = _without_place(request)
    general = _without_pins(request)
    # An instance that is still to be made has no UUID to be named by, but also none to avoid.
    avoided = tuple(rule for rule in request.constraints if rule.operator in DIFFERS)
    names_none = general.name == request.name and set(request.constraints) <= {
        *general.constraints,
        *avoided,
    }
    ids, name = request.count if request.device_count == 1 else 1, str(request.sized or "")
    by_kind, suiting = groups_by_kind(model, sized=name), []
    for kind, groups in zip(model.kinds, by_kind, strict=True):
        matched = matching(groups, general) if kind.is_whole or names_none else []
        suiting.append(tuple(n for n, g in enumerate(groups) if g in matched and len(g.ids) >= ids))
    if name:
        suiting = _worth_naming(request, model, suiting)
    if request.count < 1 or not any(suiting):
        return None
    make = _kind_to_name(model, suiting) if name else _kind_to_make(request, model, suiting)
    liking = tuple(_liking(request, groups) for groups in by_kind) if request.affinities else ()
    return Fit(tuple(suiting), ids, make, name, liking=liking)


def _liking(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> int:
    met = (each for each in request.affinities if any(group_meets(g, each.rule) for g in groups))
    return sum(each.weight for each in met)


def _worth_naming(
    request: DeviceRequest, model: CardModel, suiting: list[tuple[int, ...]]
) -> list[tuple[int, ...]]:
    """The suiting groups for a sized request, with each piece of hardware shared or not, not both.

    A card is shared if the share fits. An instance is shared only if there is room for two.
    """
    if not model.takes_names:
        return []
    kinds, left = model.kinds, list(suiting)
    share_mib = DeviceName(str(request.sized)).share_mib
    for at, kind in enumerate(kinds):
        if kind.share_mode.mps and request.count > 1:  # a task can use only one such device
            left[at] = ()
        if kind.is_shared_on_demand and kind.twin is not None and left[at] and left[kind.twin]:
            is_shared = kind.is_whole or 2 * share_mib <= kind.total_mib
            left[kind.twin if is_shared else at] = ()
    return left


def _kind_to_name(model: CardModel, groups: list[tuple[int, ...]]) -> int | None:
    """The smallest kind that suits. An instance that fills the card comes after the card."""
    kinds = model.kinds
    possible = [at for at, found in enumerate(groups) if found and kinds[at].can_be_made]
    fullest = max((kind.profile.slices for kind in kinds if not kind.is_whole), default=0)

    def order(at: int) -> tuple[bool, tuple[int, int, int]]:
        return kinds[at].profile.slices == fullest, size_of(kinds[at])

    return min(possible, key=order, default=None)


def _kind_to_make(
    request: DeviceRequest, model: CardModel, groups: list[tuple[int, ...]]
) -> int | None:
    """The smallest kind that suits. A job that a whole GPU suits is not cut down to a slice."""
    suiting = [at for at, found in enumerate(groups) if found]
    possible = [at for at in suiting if model.kinds[at].can_be_made]
    if not any(model.kinds[at].is_whole for at in suiting):
        return min(possible, key=lambda at: size_of(model.kinds[at]), default=None)
    # Where the card cannot be whole, its largest instance is the nearest thing, for one device.
    largest = max((size_of(kind) for kind in model.kinds if kind.can_be_made), default=None)
    for at in possible:
        kind = model.kinds[at]
        if kind.is_whole or (size_of(kind) == largest and request.device_count == 1):
            return at
    return None


def whichever_nomad_picks(
    requests: Sequence[DeviceRequest], models: Sequence[CardModel]
) -> list[DeviceRequest]:
    """A group's requests, narrowed so that what is made for them cannot be handed out wrongly.

    Nomad meets them in order, and does not go back. If one could take the larger device meant for
    a later one, the group may never be placed. So it gets a device of that same kind.
    """
    narrowed = list(requests)
    for at in reversed(range(len(narrowed))):
        for later in narrowed[at + 1 :]:
            own = narrowed[at]
            if not is_pinned(later) and any(_could_take(own, later, model) for model in models):
                name = max(own.name, later.name, key=len)
                narrowed[at] = replace(
                    own, name=name, constraints=own.constraints + later.constraints
                )
    return narrowed


def _could_take(request: DeviceRequest, other: DeviceRequest, model: CardModel) -> bool:
    own, theirs = fit_of(request, model), fit_of(other, model)
    if not own or not theirs or own.make is None or theirs.make is None:
        return False
    is_larger = size_of(model.kinds[theirs.make]) > size_of(model.kinds[own.make])
    return is_larger and own.name == theirs.name and bool(own.groups[theirs.make])


def size_of(kind: DeviceKind) -> tuple[int, int, int]:
    """The key that sorts kinds from the smallest. A plain profile precedes one with a suffix."""
    return kind.profile.size, kind.profile.slices, len(kind.profile.name)


def _is_pin(rule: Constraint) -> bool:
    sides = (rule.left, rule.right)
    return any(side in _OF_ONE_DEVICE or _UUID_PREFIX in side for side in sides)


def _without_pins(request: DeviceRequest) -> DeviceRequest:
    vendor, kind, name = request.parts
    rules = tuple(rule for rule in request.constraints if not _is_pin(rule))
    general = f"{vendor}/{kind}" if _UUID_PREFIX in name else request.name
    return replace(request, name=general, constraints=rules)


def _without_place(request: DeviceRequest) -> DeviceRequest:
    rules = tuple(rule for rule in request.constraints if rule.left not in PLACES)
    return replace(request, name=without_set(request.name), constraints=rules)


@lru_cache(maxsize=8192)
def is_pinned(request: DeviceRequest) -> bool:
    """Whether it names devices or places in a node, to have them or to avoid them."""
    return _without_pins(_without_place(request)) != request


def suits_card(request: DeviceRequest, card: CardReport, model: CardModel) -> bool:
    """Whether a request that suits the model would take anything of this very card."""
    if not (is_pinned(request) or (card.whole.set_name and _names_a_group(request))):
        return True
    fit = fit_of(request, model)
    return fit is not None and any(
        len(allowed_ids(group, request)) >= fit.ids
        for kind, groups in zip(model.kinds, fit.groups, strict=True)
        if groups
        for group in matching(
            _groups_of_card(
                kind,
                card.uuid if kind.is_whole else "MIG",
                card.index,
                card.place_of(kind),
                fit.name,
            ),
            request,
        )
    )


def _names_a_group(request: DeviceRequest) -> bool:
    return bool(request.parts[2]) or any(rule.left == GROUP_NAME for rule in request.constraints)


_groups_of_card = lru_cache(maxsize=1024)(would_be_groups)
