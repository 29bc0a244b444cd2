"""The best way for an on-demand card to give a request one more device.

A large fleet has few different shapes, so each choice is worked out once and remembered.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import count
from typing import NamedTuple

from nomad_gpu.cluster.scheduling.kinds import Fit, size_of
from nomad_gpu.cluster.scheduling.shapes import (
    PlannedDevice,
    PlannedName,
    Readiness,
    Shape,
    Use,
    new_device,
)
from nomad_gpu.cluster.scheduling.sized_shares import spare_mib, with_room, with_units
from nomad_gpu.core.mig.layout import can_coexist
from nomad_gpu.core.on_demand.messages import CardModel, DeviceKind, places
from nomad_gpu.core.sharing.naming import MOST_NAMES, DeviceName

_JOBS_ON_A_FULL_CARD = 7  # of memory units; a guess, by which it compares with one in slices


class Aim(IntEnum):
    """What a choice is for. To keep room is to let batch work run out, and to make nothing yet."""

    SERVE = 0
    KEEP_ONE = 1  # for an allocation that needs a single id
    KEEP_MANY = 2  # for one that needs several to be free at once
    AWAIT = 3  # like KEEP_ONE, but only a held device that suits, which Nomad itself will hand on


class Cost(NamedTuple):
    """How much a choice is to be avoided. Each field counts for more than all that follow it."""

    intrudes: bool = False  # on room that was kept; or, when keeping room, leaves it for another
    jobs_to_outlast: int = 0
    rank: tuple[float, ...] = ()  # of the hardware; none for a device that is on offer
    step: int = 0  # 0 is on offer, 1 is withdrawn or planned, and 2 is still to be planned
    opens: int = 0  # 1 is a card whose instances are all idle, and 2 one that is whole
    room_lost: int = 0
    withdraws: bool = False
    size: tuple[int, ...] = ()


class Choice(NamedTuple):
    """One device for a request, and the card after that."""

    cost: Cost
    shape: Shape
    kind: int
    group: int
    region: int  # a bit for each of the device's slices
    name: DeviceName | None = None  # if it is made to order

    @property
    def is_new(self) -> bool:
        """Whether its card has yet to make it."""
        return self.cost.step == 2


@lru_cache(maxsize=1 << 14)
def best_choice(shape: Shape, fit: Fit, aim: Aim) -> Choice | None:
    """The cheapest way to reach that aim on the card, if there is one."""
    if aim is not Aim.SERVE:
        return min(_keeping(shape, fit, aim), key=lambda choice: choice.cost, default=None)
    choices = []
    if claims := list(_claims(shape, fit)):
        cost, device = min(claims, key=lambda claim: claim[0])
        choices = [_claimed(shape, (d for d in shape.devices if d != device), device, fit, cost)]
    if not choices or choices[0].cost.intrudes:  # or nothing new could cost less
        choices += [*_cutting(shape, fit), *_making(shape, fit)]
    return min(choices, key=lambda choice: choice.cost, default=None)


def _rank(model: CardModel, at: int, fit: Fit) -> tuple[float, ...]:
    """The key that sorts hardware: by affinity, then by the memory wasted, and then by scarcity.

    Waste is counted in doublings, so that a scarce card is not used for the sake of a few MiB.
    """
    kind, asked = model.kinds[at], DeviceName(fit.name).least_mib if fit.name else 0
    doublings = 0 if not asked or kind.share_mode.unit_mib else kind.memory_mib // asked
    return -fit.liking[at] if fit.liking else 0, max(doublings.bit_length(), 1), *fit.scarcity


def _size(kind: DeviceKind, device: PlannedDevice) -> tuple[int, ...]:
    """The key that sorts devices from the smallest, and then from the fullest."""
    return *size_of(kind), kind.memory_mib, spare_mib(kind, device)


def _free_group(device: PlannedDevice, fit: Fit) -> int | None:
    return next((group for group in fit.groups[device.kind] if device.free[group] >= fit.ids), None)


def _free_name(device: PlannedDevice, kind: DeviceKind, fit: Fit) -> DeviceName | None:
    """A name of the device that nobody has, and that the request asks for."""
    number = fit.number if _is_numbered(kind) else 0
    idle = (each.name for each in device.names if each.use is Use.IDLE)
    return next((n for n in idle if n.type == fit.name and number in (0, n.number)), None)


def _is_numbered(kind: DeviceKind) -> bool:
    """Whether a card can have several such devices under one type, each in a group of its own."""
    return not kind.is_whole or bool(kind.share_mode.unit_mib)


def _claimed(
    shape: Shape, others: Iterable[PlannedDevice], device: PlannedDevice, fit: Fit, cost: Cost
) -> Choice:
    """The choice of a device that has what the request takes, beside those others."""
    free, names, group, name = device.free, device.names, 0, None
    if fit.name:
        name = _free_name(device, shape.model.kinds[device.kind], fit)
        names = tuple(n._replace(use=Use.CLAIMED) if n.name == name else n for n in names)
    else:
        group = _free_group(device, fit) or 0
        free = (*free[:group], free[group] - fit.ids, *free[group + 1 :])
    taken = device._replace(free=free, use=Use.CLAIMED, names=names)
    after = Shape(shape.model, tuple(sorted([*others, taken])), shape.was_kept, shape.kept)
    return Choice(cost, after, device.kind, group, device.region, name)


def _has_free(device: PlannedDevice, kind: DeviceKind, fit: Fit) -> bool:
    if fit.name:
        return not fit.is_anonymous and _free_name(device, kind, fit) is not None
    return _free_group(device, fit) is not None


def _claims(shape: Shape, fit: Fit) -> Iterator[tuple[Cost, PlannedDevice]]:
    """The suiting devices that are there, or that another job is getting a share of."""
    for device in shape.devices:
        region, kind = device.region, shape.model.kinds[device.kind]
        if not fit.groups[device.kind] or region & shape.kept or not _has_free(device, kind, fit):
            continue
        # Nomad gives a job whatever suits it, so what is on offer is counted on, however large.
        is_offered = device.readiness is Readiness.OFFERED
        if is_offered or fit.make in (device.kind, None) or device.use is not Use.IDLE:
            cost = Cost(
                intrudes=not is_offered and bool(region & shape.was_kept),
                rank=() if is_offered else _rank(shape.model, device.kind, fit),
                step=0 if is_offered else 1,
                size=(*_size(kind, device), sum(device.free)),
            )
            yield cost, device


def _named(
    device: PlannedDevice, kind: DeviceKind, others: Sequence[PlannedDevice], fit: Fit
) -> PlannedDevice | None:
    """A device that has room, with a new name for the request. None if the card cannot have it."""
    taken = [each.name for other in (*others, device) for each in other.names]
    used = {name.number for name in taken if name.type == fit.name}
    number = (_is_numbered(kind) and fit.number) or next(n for n in count(1) if n not in used)
    if number in used or len(taken) >= MOST_NAMES:
        return None
    names = sorted([*device.names, PlannedName(DeviceName(fit.name, number), Use.IDLE)])
    if not device.names:  # its free ids of the usual type are no longer offered
        device = device._replace(free=(0,), units=kind.ids - device.free[0])
    return device._replace(names=tuple(names))


def _cutting(shape: Shape, fit: Fit) -> Iterator[Choice]:
    """The ways to get a share, or more memory units, from a device that is shared already."""
    for device in shape.devices:
        kind = shape.model.kinds[device.kind]
        if not (
            fit.groups[device.kind] and kind.share_mode.unit_mib and (fit.name or device.names)
        ):
            continue
        if device.region & shape.kept or not (device.use or fit.make in (device.kind, None)):
            continue
        others = [each for each in shape.devices if each != device]
        if fit.name:
            is_crowded = len(shape.names) >= MOST_NAMES
            roomy = with_room(kind, device, DeviceName(fit.name).share_mib, is_crowded)
            cut = roomy and _named(roomy, kind, others, fit)
        else:
            cut = with_units(kind, device, fit.ids)
        if cut:
            loses = cut.free < device.free or not set(device.names) <= set(cut.names)
            busy = _busy(shape)
            cost = Cost(
                intrudes=bool(device.region & shape.was_kept),
                rank=_rank(shape.model, device.kind, fit),
                step=2,
                opens=0 if busy else 1,
                room_lost=_room(shape.model, busy) - _room(shape.model, busy | device.region),
                withdraws=loses and device.readiness is Readiness.OFFERED,
                size=_size(kind, cut),
            )
            yield _claimed(shape, others, cut, fit, cost)


def _candidates(shape: Shape, fit: Fit) -> Sequence[PlannedDevice]:
    """Each device that could be made for the request if nothing were in its way."""
    model = shape.model
    if fit.make is not None:
        return _every_start(model, fit.make)
    return [  # the layout is fixed, but the sharing and the names are not
        new_device(model, kind, device.start)
        for device in shape.devices
        for kind in (model.kinds[device.kind].twin, device.kind)
        if kind is not None and fit.groups[kind] and not model.kinds[kind].can_be_made
        if kind != device.kind or fit.name or device.names
    ]


@lru_cache(maxsize=1 << 10)
def _every_start(model: CardModel, kind: int) -> Sequence[PlannedDevice]:
    return [new_device(model, kind, start) for start in model.kinds[kind].profile.starts]


def _in_the_way(shape: Shape, new: PlannedDevice) -> list[PlannedDevice]:
    """What has to go for that device to be made."""
    return [
        each
        for each in shape.devices
        if each.region & new.region
        or (shape.model.renumbers and each.readiness is not Readiness.PLANNED)
    ]


def _fits_without(shape: Shape, device: PlannedDevice, going: Sequence[PlannedDevice]) -> bool:
    """Whether the driver allows the device beside the rest, as it does not a second `+me`."""
    kinds = shape.model.kinds
    staying = [kinds[other.kind].profile for other in shape.devices if other not in going]
    return not kinds[device.kind].can_be_made or can_coexist([*staying, kinds[device.kind].profile])


def _busy(shape: Shape) -> int:
    """The slices that are kept, or in a device that is in use."""
    busy = shape.kept
    for device in shape.devices:
        if device.use is not Use.IDLE:
            busy |= device.region
    return busy


def _making(shape: Shape, fit: Fit) -> Iterator[Choice]:
    """The best place for a new device, if there is one. Idle devices count as free room."""
    model, busy, opens = shape.model, _busy(shape), 0
    if not (candidates := [each for each in _candidates(shape, fit) if not each.region & busy]):
        return
    offered = sum(each.region for each in shape.devices if each.readiness is Readiness.OFFERED)
    if not busy:
        opens = 2 if any(model.kinds[device.kind].is_whole for device in shape.devices) else 1
    options, room = [], _room(model, busy)
    ranks = {kind: _rank(model, kind, fit) for kind in {each.kind for each in candidates}}
    for device in candidates:
        lost, rank = room - _room(model, busy | device.region), ranks[device.kind]
        intrudes, withdraws = bool(device.region & shape.was_kept), bool(device.region & offered)
        size = _size(model.kinds[device.kind], device)
        options.append((Cost(intrudes, 0, rank, 2, opens, lost, withdraws, size), device))
    for cost, device in sorted(options):
        going = _in_the_way(shape, device)
        if any(each.use for each in going) or not _fits_without(shape, device, going):
            continue
        staying = [other for other in shape.devices if other not in going]
        if made := _named(device, model.kinds[device.kind], staying, fit) if fit.name else device:
            yield _claimed(shape, staying, made, fit, cost)
            return


@lru_cache(maxsize=1 << 12)
def _room(model: CardModel, busy: int) -> int:
    """How much could still be asked of a card: each free placement, weighed by its slices."""
    profiles = {kind.profile for kind in model.kinds if kind.can_be_made and not kind.is_whole}
    return sum(
        profile.slices
        for profile in profiles
        for start in profile.starts
        if not places(start, profile.size) & busy
    )


def has_idle_part(shape: Shape, region: int) -> bool:
    """Whether a device could be had in that region, if it were not kept."""
    busy = _busy(shape._replace(kept=0))
    return not busy & region or _room(shape.model, busy | ~region) > 0


def _spaces(shape: Shape, fit: Fit) -> Iterator[tuple[PlannedDevice, list[PlannedDevice]]]:
    """Each device that could serve once batch work has ended, with those that the work is on."""
    suiting = [device for device in shape.devices if fit.groups[device.kind]]
    # Where the layout is fixed, a device that suits the request is all that can be kept for it.
    for device in (*_candidates(shape, fit), *(suiting if fit.make is None else ())):
        going = _in_the_way(shape, device)
        if all(each.use <= Use.BATCH for each in going) and _fits_without(shape, device, going):
            yield device, going
    for device in (each for each in suiting if each.use is Use.LASTING):
        kind = shape.model.kinds[device.kind]
        unit = kind.share_mode.unit_mib
        needed = DeviceName(fit.name).share_mib if fit.name else fit.ids * unit
        if unit and device.lasting_mib + needed <= kind.total_mib:
            yield device, [device]


def _keeping(shape: Shape, fit: Fit, aim: Aim) -> Iterator[Choice]:
    for device, going in _spaces(shape, fit):
        region = device.region
        for each in going:
            region |= each.region
        if region & shape.kept:
            continue
        is_handed_on = any(each.use and _suits_as_it_is(each, fit) for each in going)
        if aim is (Aim.KEEP_ONE if is_handed_on else Aim.AWAIT):
            continue
        cost = Cost(
            jobs_to_outlast=sum(_jobs_on(shape, each) for each in going),
            intrudes=bool(region & ~shape.was_kept),
            rank=_rank(shape.model, device.kind, fit),
            room_lost=_room(shape.model, _busy(shape) | ~region),
            size=size_of(shape.model.kinds[device.kind]),
        )
        after = shape._replace(kept=shape.kept | region)
        yield Choice(cost, after, device.kind, fit.groups[device.kind][0], region)


def _suits_as_it_is(device: PlannedDevice, fit: Fit) -> bool:
    if fit.name:
        passing = (each.name.type for each in device.names if each.use is not Use.LASTING)
        is_offered_so = not fit.is_anonymous and fit.name in passing
    else:
        is_offered_so = not device.names
    return is_offered_so and bool(fit.groups[device.kind])


def _jobs_on(shape: Shape, device: PlannedDevice) -> int:
    """About how many jobs have a device. Each of its memory units counts for a part of one."""
    if device.use is Use.IDLE:
        return 0
    kind = shape.model.kinds[device.kind]
    named = sum(each.use is not Use.IDLE for each in device.names)
    held = (device.units if device.names else kind.ids) - sum(device.free)
    if kind.share_mode.unit_mib and held:
        return named + 1 + held * _JOBS_ON_A_FULL_CARD // kind.ids
    return named + held
