"""Turns a node's orders into changes. Orders are data, and are checked like typed input."""

from collections import Counter
from collections.abc import Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.mig.layout import can_coexist
from nomad_gpu.core.offers.availability import place_key
from nomad_gpu.core.offers.groups import is_offered
from nomad_gpu.core.on_demand.change import Change, tidied
from nomad_gpu.core.on_demand.messages import (
    CardDevice,
    CardModel,
    CardOrder,
    CardReport,
    DeviceKind,
    places,
)
from nomad_gpu.core.on_demand.reporting import gone_from
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import is_shared_on_demand, share_mode_for
from nomad_gpu.model import Gpu, Layout, Partition


def set_aside(card: CardReport, order: CardOrder) -> set[str]:
    """The UUIDs of the devices that are to take no new work, though they are not removed yet."""
    later = {(device.kind, device.start) for device in order.withhold}
    kept = {uuid for room in order.keep if not room.is_ready for uuid in room.devices}
    return {p.uuid for p in card.devices if p.uuid in kept or (p.kind, p.start) in later}


def withdrawn_once_made(card: CardReport, model: CardModel, order: CardOrder) -> set[str]:
    """The place keys of the instances that a change is to make, and that are offered later."""
    return {
        place_key(card.uuid, device.start, model.kinds[device.kind].profile.name)
        for device in order.make
        if device in order.withhold
    }


def back_to_whole(gpu: Gpu, card: CardReport, model: CardModel) -> Change | None:
    """The change for a card that has MIG on and no instances, which needs no planner."""
    if gpu.devices or not any(kind.is_whole and kind.can_be_made for kind in model.kinds):
        return None
    return Change(card.uuid, None, "made a whole GPU")


def left_unfinished(observed: Observed, intent: Intent) -> list[Change]:
    """The changes that put back in service the cards on which a change was cut short."""

    def target_of(gpu: Gpu) -> Layout:
        """The layout to leave a card with. All of one that another tool has made since stays."""
        return gpu.layout if gpu.uuid in observed.on_demand.left_alone else tidied(gpu)

    return [
        Change(card.gpu.uuid, target_of(card.gpu), "tidied up after a change that was cut short")
        for card in observed.cards
        if (begun := intent.changes.get(card.gpu.uuid)) and begun.is_on_demand and begun.stalled
        if not (card.problem or card.outdated or card.gpu.uuid in intent.cordons or intent.lost)
    ]


def needs_no_look(change: Change, observed: Observed) -> bool:
    """Whether a change neither removes a device nor makes an instance, and so needs no Nomad."""
    gpu = observed.gpu(change.gpu)
    return not change.leaving and set(change.target or ()) <= set(gpu.partitions)


def in_the_way(
    change: Change, observed: Observed, allocations: Sequence[Allocation]
) -> Allocation | None:
    """An allocation that has a device which leaves, or one of the card's that is already gone.

    The UUID of an instance that is gone could return as that of a new one.
    """
    if needs_no_look(change, observed):
        return None
    gpu = observed.gpu(change.gpu)
    uuids = change.leaving | gone_from(gpu, observed)
    return next((each for each in allocations if each.alive and each.uses(uuids)), None)


def held_as_shares(
    observed: Observed, allocations: Sequence[Allocation], config: Config
) -> dict[str, str]:
    """The devices that are not shared now, though all who have them have shares. With the boot."""
    grants = [grant for each in allocations if each.alive for grant in each.grants]
    return {
        device.uuid: card.epoch.boot
        for card in observed.cards
        for device in card.gpu.devices
        if is_shared_on_demand(device, config) and device.uuid not in observed.on_demand.shared
        if (own := [grant for grant in grants if grant.uuid == device.uuid])
        if all(
            is_offered(grant, device, share_mode_for(device, config), observed.topology, config)
            for grant in own
        )
    }


def change_for(gpu: Gpu, card: CardReport, model: CardModel, order: CardOrder) -> Change | None:
    """The change that an order asks for. None if it is empty, is done or no longer fits."""
    staying = [device for device in card.devices if device not in order.remove]
    if not (order.remove or order.make) or not set(order.remove) <= set(card.devices):
        return None
    if any(device.kind >= len(model.kinds) for device in order.make):
        return None
    kinds = model.kinds
    twins = {
        CardDevice(t, p.start): p for p in order.remove if (t := kinds[p.kind].twin) is not None
    }
    flipped = {twins[device]: kinds[device.kind] for device in order.make if device in twins}
    new = [device for device in order.make if device not in twins]
    target, leaving = gpu.layout, order.remove
    share = [device for device, kind in flipped.items() if kind.is_shared_on_demand]
    if new or len(flipped) < len(order.remove):
        if not (gpu.mig_enabled or new) or not _is_allowed(model, [*staying, *flipped], new):
            return None
        target = _layout(model, [*staying, *flipped, *new])
        if model.renumbers:  # a task would find another instance at its index
            leaving = card.devices
            share += [device for device in staying if kinds[device.kind].is_shared_on_demand]
    summary = _summary([kinds[p.kind] for p in order.remove], [kinds[p.kind] for p in order.make])
    return Change(
        gpu.uuid,
        target,
        summary,
        leaving=frozenset(device.uuid for device in leaving),
        share=frozenset(device.uuid for device in share),
        share_at=frozenset(
            device.start for device in new if kinds[device.kind].is_shared_on_demand
        ),
        jobs=order.made_for,
    )


def _is_allowed(model: CardModel, staying: Sequence[CardDevice], new: Sequence[CardDevice]) -> bool:
    """Whether the card may have its hardware changed, and could hold all these."""
    kinds, taken = model.kinds, 0
    if not any(kind.can_be_made for kind in kinds):
        return False
    for device in new:
        kind = kinds[device.kind]
        if not kind.can_be_made or device.start not in kind.profile.starts:
            return False
    for device in (*staying, *new):
        region = places(device.start, kinds[device.kind].profile.size)
        if region & taken:
            return False
        taken |= region
    return can_coexist([kinds[device.kind].profile for device in (*staying, *new)])


def _layout(model: CardModel, devices: Sequence[CardDevice]) -> Layout:
    if any(model.kinds[device.kind].is_whole for device in devices):
        return None
    placed = ((device.start, model.kinds[device.kind].profile) for device in devices)
    return tuple(sorted(Partition(at, p.size, p.id, (p.slices,), p.name) for at, p in placed))


def _summary(removed: Sequence[DeviceKind], made: Sequence[DeviceKind]) -> str:
    if not made:
        return f"removed {_listed(removed)}"
    if not removed:
        return f"made {_listed(made)}"
    if len(made) == len(removed) == 1 and made[0].profile == removed[0].profile:
        if made[0].is_shared_on_demand:
            return f"shared {removed[0]} as {made[0].share_mode}"
        return f"ended the sharing of {made[0]}"
    return f"made {_listed(made)} in place of {_listed(removed)}"


def _listed(kinds: Sequence[DeviceKind]) -> str:
    counts = Counter(map(str, kinds))
    return " and ".join(name if n == 1 else f"{n} of {name}" for name, n in counts.items())
