"""Turns a card's planned shape into its order, and gives back what has long been idle."""

from collections.abc import Mapping

from nomad_gpu.cluster.planner.sites import CardDraft
from nomad_gpu.cluster.scheduling.kinds import Demand
from nomad_gpu.cluster.scheduling.shapes import PlannedDevice, Use, new_device
from nomad_gpu.core.on_demand.messages import CardDevice, CardModel, CardOrder, Kept

_MOST_JOBS_NAMED = 16

_ByForm = Mapping[tuple[CardModel, int], Demand]


def idle_devices(card: CardDraft) -> list[CardDevice]:
    """Those that nobody holds, and that no job is waiting for."""
    busy = {
        (planned.start, planned.kind)
        for planned in card.shape.devices
        if planned.use is not Use.IDLE
    }
    return [device for device in card.report.devices if (device.start, device.kind) not in busy]


def order_for(
    card: CardDraft, idle_since: Mapping[CardDevice, float], last_served: _ByForm, now: float
) -> CardOrder:
    devices = {(device.start, device.kind): device for device in card.report.devices}
    expired = [
        planned
        for planned in card.shape.devices
        if planned.use is Use.IDLE and not card.shape.places_of(planned) & card.shape.kept
        if now >= idle_since[devices[planned.start, planned.kind]] + IDLE_FOR
    ]
    # A device that is planned where the very same one is, is that one.
    wanted = {(planned.start, planned.kind): planned for planned in _without(card, expired)}
    is_change = wanted.keys() != devices.keys()
    return CardOrder(
        remove=tuple(device for place, device in devices.items() if place not in wanted),
        make=tuple(
            CardDevice(kind, start) for start, kind in wanted if (start, kind) not in devices
        ),
        withhold=tuple(
            devices.get((start, kind), CardDevice(kind, start))
            for (start, kind), planned in wanted.items()
            if card.shape.places_of(planned) & card.offered_later
        ),
        made_for=tuple(card.made_for)[:_MOST_JOBS_NAMED] if is_change else (),
        room_for=card.room_for,
        keep=_rooms(card, last_served),
    )


def _rooms(card: CardDraft, last_served: _ByForm) -> tuple[Kept, ...]:
    """The devices from which newcomers are to be turned away."""

    def uuids(region: int) -> tuple[str, ...]:
        return tuple(device.uuid for device in card.devices_in(region))

    rooms = [Kept(d.name, d.priority, d.job_index, uuids(choice.region)) for d, choice in card.kept]
    for demand, choice in card.ready:
        # Jobs that are getting the same kind of device may as well have each other's.
        last = last_served[card.model, choice.kind]
        rooms.append(Kept(demand.name, last.priority, last.job_index, uuids(choice.region), True))
    for region, smaller in card.too_large.items():
        first, indexes = smaller[0], tuple(demand.job_index for demand in smaller)
        rooms.append(
            Kept(first.name, first.priority, first.job_index, uuids(region), False, indexes)
        )
    return tuple(dict.fromkeys(room for room in rooms if room.devices))


def _without(card: CardDraft, expired: list[PlannedDevice]) -> list[PlannedDevice]:
    """The card's parts once those that have been idle for long enough are given back."""
    shape, kinds = card.shape, card.model.kinds
    if len(expired) == len(shape.devices) and not shape.kept:
        for at, kind in enumerate(kinds):
            if kind.is_whole and kind.can_be_made:
                return [new_device(card.model, at, 0)]
    devices = []
    for device in shape.devices:
        kind = kinds[device.kind]
        if device in expired and kind.is_shared_on_demand and kind.twin is not None:
            devices.append(new_device(card.model, kind.twin, device.start))
        else:  # an instance stays for the next job of its size
            devices.append(device)
    return devices
