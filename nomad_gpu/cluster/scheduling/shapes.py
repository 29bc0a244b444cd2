"""A card as the planner sees it, and the best way for it to give a request one more device.

A shape says nothing of which card it is. A large fleet has few different ones, so each move is
worked out once and remembered.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from nomad_gpu.cluster.scheduling.forms import Fit, lanes_of, size_of
from nomad_gpu.core.mig.layout import can_coexist
from nomad_gpu.core.on_demand.messages import Model, places

_JOBS_ON_A_FULL_CARD = 7  # of memory units; a guess, by which it compares with one in slices


class Use(IntEnum):
    """Who has a device. Only one that is idle can be removed."""

    IDLE = 0
    BATCH = 1  # only work that ends by itself
    CLAIMED = 2  # a job that waits, and so it must stay on offer
    LASTING = 3


class Stage(IntEnum):
    """How far a device is from being on offer."""

    OFFERED = 0
    WITHDRAWN = 1
    PLANNED = 2


class Aim(IntEnum):
    """What a move is for. To keep room is to let batch work run out, and to make nothing yet."""

    SERVE = 0
    KEEP_ONE = 1  # for an allocation that needs a single id
    KEEP_MANY = 2  # for one that needs several to be free at once


class Part(NamedTuple):
    """A device, present or planned."""

    start: int
    form: int
    free: tuple[int, ...]  # the ids in each lane
    use: Use
    stage: Stage


class Shape(NamedTuple):
    """A card. `kept` and `was_kept` have a bit for each place on it."""

    model: Model
    parts: tuple[Part, ...]
    was_kept: int = 0  # where the previous plan kept room for a job
    kept: int = 0  # where this one does

    def places_of(self, part: Part) -> int:
        return places(part.start, self.model.forms[part.form].profile.size)

    def overlapping(self, region: int) -> list[Part]:
        return [part for part in self.parts if self.places_of(part) & region]


class Cost(NamedTuple):
    """How much a move is to be avoided. Each field counts for more than all that follow it."""

    jobs_to_outlast: int = 0
    intrudes: bool = False  # on room that was kept; or, when keeping room, leaves it for another
    step: int = 0  # 0 is on offer, 1 is withdrawn or planned, and 2 is still to be planned
    opens: int = 0  # 1 is a card whose instances are all idle, and 2 one that is whole
    room_lost: int = 0
    withdraws: bool = False
    size: tuple[int, ...] = ()


class Move(NamedTuple):
    """One device for a request, and the card after that."""

    cost: Cost
    shape: Shape
    form: int
    lane: int
    region: int  # the device's places


def new_part(model: Model, form: int, start: int) -> Part:
    return Part(start, form, lanes_of(model.forms[form]), Use.IDLE, Stage.PLANNED)


@lru_cache(maxsize=1 << 14)
def best_move(shape: Shape, fit: Fit, aim: Aim) -> Move | None:
    """The cheapest way to reach that aim on the card, if there is one."""
    if aim is Aim.SERVE:
        moves = list(_claiming(shape, fit))
        if all(move.cost.intrudes for move in moves):  # or nothing new could cost less
            moves += _making(shape, fit)
    else:
        moves = list(_keeping(shape, fit, aim))
    return min(moves, key=lambda move: move.cost, default=None)


def _free_lane(part: Part, fit: Fit) -> int | None:
    return next((lane for lane in fit.lanes[part.form] if part.free[lane] >= fit.ids), None)


def _claimed(shape: Shape, others: Iterable[Part], part: Part, fit: Fit, cost: Cost) -> Move:
    lane, free = _free_lane(part, fit) or 0, list(part.free)
    free[lane] -= fit.ids
    taken = part._replace(free=tuple(free), use=max(part.use, Use.CLAIMED))
    after = shape._replace(parts=tuple(sorted([*others, taken])))
    return Move(cost, after, part.form, lane, shape.places_of(part))


def _claiming(shape: Shape, fit: Fit) -> Iterator[Move]:
    """The uses of a device that is there, or that another job is getting a share of."""
    for part in shape.parts:
        if not fit.lanes[part.form] or _free_lane(part, fit) is None:
            continue
        region, form = shape.places_of(part), shape.model.forms[part.form]
        if region & shape.kept:
            continue
        # Nomad gives a job whatever suits it, so what is on offer is counted on, however large.
        is_offered = part.stage is Stage.OFFERED
        if is_offered or fit.make in (part.form, None) or part.use is not Use.IDLE:
            cost = Cost(
                intrudes=not is_offered and bool(region & shape.was_kept),
                step=0 if is_offered else 1,
                size=(*size_of(form), sum(part.free)),
            )
            yield _claimed(
                shape, (other for other in shape.parts if other != part), part, fit, cost
            )


def _sites(shape: Shape, fit: Fit) -> Sequence[tuple[Part, int]]:
    """Each device that could be made for the request if nothing were in its places, with those."""
    model = shape.model
    if fit.make is not None:
        return _placements(model, fit.make)
    return [  # the layout is fixed, but the sharing is not
        (new_part(model, twin, part.start), shape.places_of(part))
        for part in shape.parts
        if (twin := model.forms[part.form].twin) is not None
        if fit.lanes[twin] and not model.forms[twin].can_be_made
    ]


@lru_cache(maxsize=1 << 10)
def _placements(model: Model, form: int) -> Sequence[tuple[Part, int]]:
    profile = model.forms[form].profile
    return [(new_part(model, form, at), places(at, profile.size)) for at in profile.starts]


def _in_the_way(shape: Shape, part: Part) -> list[Part]:
    """What has to go for that device to be made."""
    if shape.model.renumbers:
        region = shape.places_of(part)
        return [
            p for p in shape.parts if p.stage is not Stage.PLANNED or shape.places_of(p) & region
        ]
    return shape.overlapping(shape.places_of(part))


def _fits_without(shape: Shape, part: Part, going: Sequence[Part]) -> bool:
    """Whether the driver allows the device beside the rest, as it does not a second `+me`."""
    forms = shape.model.forms
    staying = [forms[other.form].profile for other in shape.parts if other not in going]
    return not forms[part.form].can_be_made or can_coexist([*staying, forms[part.form].profile])


def _making(shape: Shape, fit: Fit) -> Iterator[Move]:
    """The best place for a new device, if there is one. Idle devices count as free room."""
    model, busy, offered, opens = shape.model, shape.kept, 0, 0
    for part in shape.parts:
        if part.use is not Use.IDLE:
            busy |= shape.places_of(part)
        elif part.stage is Stage.OFFERED:
            offered |= shape.places_of(part)
    if not busy:
        opens = 2 if any(model.forms[part.form].is_whole for part in shape.parts) else 1
    options = []
    for part, region in _sites(shape, fit):
        if not region & busy:
            lost = _room(model, busy) - _room(model, busy | region)
            intrudes, withdraws = bool(region & shape.was_kept), bool(region & offered)
            size = size_of(model.forms[part.form])
            options.append((Cost(0, intrudes, 2, opens, lost, withdraws, size), part))
    for cost, part in sorted(options):
        going = _in_the_way(shape, part)
        if not any(each.use for each in going) and _fits_without(shape, part, going):
            staying = (other for other in shape.parts if other not in going)
            yield _claimed(shape, staying, part, fit, cost)
            return


@lru_cache(maxsize=1 << 12)
def _room(model: Model, busy: int) -> int:
    """How much could still be asked of a card: each free placement, weighed by its slices."""
    profiles = {form.profile for form in model.forms if form.can_be_made and not form.is_whole}
    return sum(
        profile.slices
        for profile in profiles
        for start in profile.starts
        if not places(start, profile.size) & busy
    )


def _keeping(shape: Shape, fit: Fit, aim: Aim) -> Iterator[Move]:
    # Where the layout is fixed, a device that suits the request is all that can be kept for it.
    present = [part for part in shape.parts if fit.make is None and fit.lanes[part.form]]
    for part in (*(part for part, _ in _sites(shape, fit)), *present):
        going, region = _in_the_way(shape, part), shape.places_of(part)
        for each in going:
            region |= shape.places_of(each)
        if region & shape.kept or any(each.use > Use.BATCH for each in going):
            continue
        if not _fits_without(shape, part, going):
            continue
        # Nomad itself hands on a device that suits the job, so that one need not be kept.
        if aim is Aim.KEEP_ONE and any(each.use and fit.lanes[each.form] for each in going):
            continue
        cost = Cost(
            jobs_to_outlast=sum(_jobs_on(shape, each) for each in going),
            intrudes=bool(region & ~shape.was_kept),
            size=size_of(shape.model.forms[part.form]),
        )
        after = shape._replace(kept=shape.kept | region)
        yield Move(cost, after, part.form, fit.lanes[part.form][0], region)


def _jobs_on(shape: Shape, part: Part) -> int:
    """About how many jobs have a device. Each of its memory units counts for a part of one."""
    if part.use is Use.IDLE:
        return 0
    form = shape.model.forms[part.form]
    held = form.ids - sum(part.free)
    return 1 + held * _JOBS_ON_A_FULL_CARD // form.ids if form.share_mode.unit_mib else held
