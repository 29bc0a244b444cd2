"""Turns a card's planned shape into its order, and gives back what has long been idle."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from nomad_gpu.cluster.job import Job
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.planner.card_plans import CardPlan
from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.shapes import PlannedDevice, Shape, Use, new_device
from nomad_gpu.core.on_demand.messages import CardDevice, CardModel, CardOrder, Kept
from nomad_gpu.core.sharing.modes import MEMORY, number_in
from nomad_gpu.core.sharing.naming import NO_NAMES, Naming

_MOST_JOBS_NAMED = 16
_ANY_INDEX = 1 << 53  # above that of every job

_ByKind = Mapping[tuple[CardModel, int], Job]


def idle_devices(
    draft: Draft, earlier: Mapping[CardDevice, float], now: float, timers: PlannerTimers
) -> tuple[dict[CardDevice, float], set[CardDevice]]:
    """Since when each device that nobody holds or waits for has been idle, and those to give back.

    A whole GPU keeps its name for longer while that is in use, since naming it again takes as long
    as dividing it.
    """
    allocations = (each for node in draft.nodes for each in node.allocations)
    in_use = {grant.type for each in allocations for grant in each.grants}
    idle_since, expired = {}, set()
    for card, shape in draft.shapes.items():
        busy = {(each.start, each.kind) for each in shape.devices if each.use is not Use.IDLE}
        for device in (each for each in card.report.devices if (each.start, each.kind) not in busy):
            kind, since = card.model.kinds[device.kind], earlier.get(device, now)
            is_wanted = any(name.type in in_use for name in device.naming.names)
            is_kept = is_wanted and kind.is_whole and not kind.share_mode.unit_mib
            idle_since[device] = since
            if now >= since + (timers.idle_named_for if is_kept else timers.idle_for):
                expired.add(device)
    return idle_since, expired


def order_for(
    card: Card, shape: Shape, plan: CardPlan, long_idle: Collection[CardDevice], last: _ByKind
) -> CardOrder:
    """The order that gives a card its shape. `last` has the last job that gets each kind."""
    present = {(each.start, each.kind): each for each in card.report.devices}
    expired = [
        each
        for each in shape.devices
        if each.use is Use.IDLE and not each.region & shape.kept
        if present[each.start, each.kind] in long_idle
    ]
    wanted = {(each.start, each.kind): each for each in _without(shape, expired)}
    namings = {at: _naming(card, each, present.get(at)) for at, each in wanted.items()}
    # A device that is planned where the very same one is, is that one.
    same = {at for at, device in present.items() if namings.get(at) == device.naming}
    is_change = not same == wanted.keys() == present.keys()
    return CardOrder(
        remove=tuple(device for at, device in present.items() if at not in same),
        make=tuple(
            CardDevice(kind, start, naming=namings[start, kind])
            for start, kind in wanted
            if (start, kind) not in same
        ),
        withhold=tuple(
            present.get((at, kind), CardDevice(kind, at))
            for (at, kind), device in wanted.items()
            if device.region & plan.offered_later
        ),
        made_for=tuple(plan.made_for)[:_MOST_JOBS_NAMED] if is_change else (),
        room_for=plan.kept[0][0].name if plan.kept and not plan.is_cleared else "",
        keep=_rooms(card, plan, last),
    )


def _naming(card: Card, planned: PlannedDevice, present: CardDevice | None) -> Naming:
    """A planned device's naming. Its units are those that are held, and then those on offer."""
    if not planned.names:
        return NO_NAMES
    units: list[int] = []
    if planned.units:
        grants = (grant for each in card.node.allocations for grant in each.grants)
        uuid, offered = (present.uuid, present.naming.units) if present else ("", ())
        held = sorted(number_in(g.id) for g in grants if (g.uuid, g.type) == (uuid, MEMORY))
        every = range(1, card.model.kinds[planned.kind].ids + 1)
        units = list(dict.fromkeys([*held, *offered, *every]))[: planned.units]
    return Naming(tuple(each.name for each in planned.names), tuple(sorted(units)))


def _rooms(card: Card, plan: CardPlan, last_served: _ByKind) -> tuple[Kept, ...]:
    """The devices from which newcomers are to be turned away."""

    lent = {
        device.uuid: plan.lent[name.type]
        for device in (card.report.devices if plan.lent else ())
        for name in device.naming.names
        if name.type in plan.lent
    }

    def uuids(region: int) -> tuple[str, ...]:
        return tuple(each.uuid for each in card.reported_in(region) if each.uuid not in lent)

    def room(job: Job, last: Job, region: int, is_ready: bool) -> Kept:
        team = job.namespace if job.namespace == last.namespace else ""
        rank = last.priority, last.index
        return Kept(job.name, *rank, uuids(region), is_ready, (), plan.is_cleared, team)

    rooms = [room(job, job, choice.region, False) for job, choice in plan.kept]
    for job, choice in plan.ready:
        # Jobs that are getting the same kind of device may as well have each other's.
        last = last_served[card.model, choice.kind]
        if choice.name and choice.name.has_label:  # so may all the jobs of a sweep
            last = replace(job, index=_ANY_INDEX)
        rooms.append(room(job, last, choice.region, True))
    rooms += [Kept(job.name, job.priority, job.index, (uuid,), True) for uuid, job in lent.items()]
    rooms += plan.handed_over.values()
    for region, smaller in plan.too_large.items():
        first, indexes = smaller[0], tuple(job.index for job in smaller)
        rooms.append(Kept(first.name, first.priority, first.index, uuids(region), False, indexes))
    return tuple(dict.fromkeys(each for each in rooms if each.devices))


def _without(shape: Shape, expired: list[PlannedDevice]) -> list[PlannedDevice]:
    """The card's devices once those that have been idle for long enough are given back."""
    model = shape.model
    if len(expired) == len(shape.devices) and not shape.kept:
        for at, kind in enumerate(model.kinds):
            if kind.is_whole and kind.can_be_made:
                return [new_device(model, at, 0)]
    devices = []
    for device in shape.devices:
        kind = model.kinds[device.kind]
        if device in expired and kind.is_shared_on_demand and kind.twin is not None:
            devices.append(new_device(model, kind.twin, device.start))
        elif device in expired and not kind.can_be_made:  # it loses any name
            devices.append(new_device(model, device.kind, device.start))
        else:  # an instance stays for the next job of its size
            devices.append(device)
    return devices
