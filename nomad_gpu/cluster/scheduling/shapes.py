"""The shape of an on-demand card, and the best way for it to give a request one more device.

A shape says nothing of which card it is. A large fleet has few different ones, so each choice is
worked out once and remembered.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.scheduling.kinds import Fit, group_sizes, size_of
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.mig.layout import can_coexist
from nomad_gpu.core.on_demand.messages import CardModel, places
from nomad_gpu.core.sharing.modes import number_in, share_mode_in

_JOBS_ON_A_FULL_CARD = 7  # of memory units; a guess, by which it compares with one in slices


class Use(IntEnum):
    """Who has a device. Only one that is idle can be removed."""

    IDLE = 0
    BATCH = 1  # only work that ends by itself
    CLAIMED = 2  # a job that waits, and so it must stay on offer
    LASTING = 3


class Readiness(IntEnum):
    """How far a device is from being on offer."""

    OFFERED = 0
    WITHDRAWN = 1
    PLANNED = 2


class Aim(IntEnum):
    """What a choice is for. To keep room is to let batch work run out, and to make nothing yet."""

    SERVE = 0
    KEEP_ONE = 1  # for an allocation that needs a single id
    KEEP_MANY = 2  # for one that needs several to be free at once


class PlannedDevice(NamedTuple):
    """A device, present or planned."""

    start: int
    kind: int
    free: tuple[int, ...]  # the ids in each of its groups
    use: Use
    readiness: Readiness
    region: int  # a bit for each of its slices


class Shape(NamedTuple):
    """The devices that a card would have. `kept` and `was_kept` have a bit for each slice."""

    model: CardModel
    devices: tuple[PlannedDevice, ...]
    was_kept: int = 0  # where the previous plan kept room for a job
    kept: int = 0  # where this one does


class Cost(NamedTuple):
    """How much a choice is to be avoided. Each field counts for more than all that follow it."""

    jobs_to_outlast: int = 0
    intrudes: bool = False  # on room that was kept; or, when keeping room, leaves it for another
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


def shape_of(card: Card, holdings: Mapping[str, Mapping[Grant, Use]], was_kept: int) -> Shape:
    """The shape of a card as its node has reported it. `holdings` are by a device's UUID."""
    devices = []
    for each in card.report.devices:
        kind, held = card.model.kinds[each.kind], holdings.get(each.uuid, {})
        free = list(group_sizes(kind))
        for grant in held:
            has_replicas = len(free) > 1
            is_same_mode = not has_replicas or share_mode_in(grant.id) == kind.share_mode
            if grant.type == kind.type and is_same_mode:
                group = (number_in(grant.id) - 1) % len(free) if has_replicas else 0
                free[group] = max(free[group] - 1, 0)
            else:
                free = [0] * len(free)  # it has the hardware from before a change of config
        readiness = Readiness.WITHDRAWN if each.uuid in card.report.withdrawn else Readiness.OFFERED
        use = max(held.values(), default=Use.IDLE)
        region = places(each.start, kind.profile.size)
        devices.append(PlannedDevice(each.start, each.kind, tuple(free), use, readiness, region))
    return Shape(card.model, tuple(devices), was_kept)


def with_change(planned: Shape, before: Shape, after: Shape) -> Shape:
    """A planned shape, once its holders have changed from those `before` to those `after`."""
    if planned == before:
        return after
    pairs = zip(before.devices, after.devices, strict=True)
    changed = {(old.start, old.kind): (old, new) for old, new in pairs if old != new}
    devices = []
    for device in planned.devices:
        old, new = changed.get((device.start, device.kind), (device, device))
        free = tuple(n + b - a for n, a, b in zip(device.free, old.free, new.free, strict=True))
        use = new.use if device == old else max(new.use, Use.CLAIMED)
        devices.append(device._replace(free=free, use=use))
    return planned._replace(devices=tuple(devices))


def new_device(model: CardModel, kind: int, start: int) -> PlannedDevice:
    sizes, region = group_sizes(model.kinds[kind]), places(start, model.kinds[kind].profile.size)
    return PlannedDevice(start, kind, sizes, Use.IDLE, Readiness.PLANNED, region)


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
        choices += _making(shape, fit)
    return min(choices, key=lambda choice: choice.cost, default=None)


def _free_group(device: PlannedDevice, fit: Fit) -> int | None:
    return next((group for group in fit.groups[device.kind] if device.free[group] >= fit.ids), None)


def _claimed(
    shape: Shape, others: Iterable[PlannedDevice], device: PlannedDevice, fit: Fit, cost: Cost
) -> Choice:
    group, free = _free_group(device, fit) or 0, list(device.free)
    free[group] -= fit.ids
    start, kind, _, use, readiness, region = device
    taken = PlannedDevice(start, kind, tuple(free), max(use, Use.CLAIMED), readiness, region)
    after = Shape(shape.model, tuple(sorted([*others, taken])), shape.was_kept, shape.kept)
    return Choice(cost, after, kind, group, region)


def _claims(shape: Shape, fit: Fit) -> Iterator[tuple[Cost, PlannedDevice]]:
    """The suiting devices that are there, or that another job is getting a share of."""
    for device in shape.devices:
        if not fit.groups[device.kind] or _free_group(device, fit) is None:
            continue
        region, kind = device.region, shape.model.kinds[device.kind]
        if region & shape.kept:
            continue
        # Nomad gives a job whatever suits it, so what is on offer is counted on, however large.
        is_offered = device.readiness is Readiness.OFFERED
        if is_offered or fit.make in (device.kind, None) or device.use is not Use.IDLE:
            cost = Cost(
                intrudes=not is_offered and bool(region & shape.was_kept),
                step=0 if is_offered else 1,
                size=(*size_of(kind), sum(device.free)),
            )
            yield cost, device


def _candidates(shape: Shape, fit: Fit) -> Sequence[PlannedDevice]:
    """Each device that could be made for the request if nothing were in its way."""
    model = shape.model
    if fit.make is not None:
        return _every_start(model, fit.make)
    return [  # the layout is fixed, but the sharing is not
        new_device(model, twin, device.start)
        for device in shape.devices
        if (twin := model.kinds[device.kind].twin) is not None
        if fit.groups[twin] and not model.kinds[twin].can_be_made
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


def _making(shape: Shape, fit: Fit) -> Iterator[Choice]:
    """The best place for a new device, if there is one. Idle devices count as free room."""
    model, busy, offered, opens = shape.model, shape.kept, 0, 0
    for device in shape.devices:
        if device.use is not Use.IDLE:
            busy |= device.region
        elif device.readiness is Readiness.OFFERED:
            offered |= device.region
    if not (candidates := [each for each in _candidates(shape, fit) if not each.region & busy]):
        return
    if not busy:
        opens = 2 if any(model.kinds[device.kind].is_whole for device in shape.devices) else 1
    options, room = [], _room(model, busy)
    for device in candidates:
        lost, size = room - _room(model, busy | device.region), size_of(model.kinds[device.kind])
        intrudes, withdraws = bool(device.region & shape.was_kept), bool(device.region & offered)
        options.append((Cost(0, intrudes, 2, opens, lost, withdraws, size), device))
    for cost, device in sorted(options):
        going = _in_the_way(shape, device)
        if not any(each.use for each in going) and _fits_without(shape, device, going):
            staying = (other for other in shape.devices if other not in going)
            yield _claimed(shape, staying, device, fit, cost)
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


def _keeping(shape: Shape, fit: Fit, aim: Aim) -> Iterator[Choice]:
    # Where the layout is fixed, a device that suits the request is all that can be kept for it.
    present = [device for device in shape.devices if fit.make is None and fit.groups[device.kind]]
    for device in (*_candidates(shape, fit), *present):
        going, region = _in_the_way(shape, device), device.region
        for each in going:
            region |= each.region
        if region & shape.kept or any(each.use > Use.BATCH for each in going):
            continue
        if not _fits_without(shape, device, going):
            continue
        # Nomad itself hands on a device that suits the job, so that one need not be kept.
        if aim is Aim.KEEP_ONE and any(each.use and fit.groups[each.kind] for each in going):
            continue
        cost = Cost(
            jobs_to_outlast=sum(_jobs_on(shape, each) for each in going),
            intrudes=bool(region & ~shape.was_kept),
            size=size_of(shape.model.kinds[device.kind]),
        )
        after = shape._replace(kept=shape.kept | region)
        yield Choice(cost, after, device.kind, fit.groups[device.kind][0], region)


def _jobs_on(shape: Shape, device: PlannedDevice) -> int:
    """About how many jobs have a device. Each of its memory units counts for a part of one."""
    if device.use is Use.IDLE:
        return 0
    kind = shape.model.kinds[device.kind]
    held = kind.ids - sum(device.free)
    return 1 + held * _JOBS_ON_A_FULL_CARD // kind.ids if kind.share_mode.unit_mib else held
