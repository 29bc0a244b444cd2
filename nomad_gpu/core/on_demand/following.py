"""Turns a node's orders into changes. Orders are data, and are checked like typed input."""

from collections import Counter
from collections.abc import Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation, held_devices
from nomad_gpu.core.mig.layout import can_coexist
from nomad_gpu.core.offers.availability import place_key
from nomad_gpu.core.on_demand.change import Change, tidied
from nomad_gpu.core.on_demand.messages import (
    CardDevice,
    CardModel,
    CardOrder,
    CardReport,
    places,
)
from nomad_gpu.core.on_demand.ownership import may_be_named
from nomad_gpu.core.on_demand.reporting import gone_from
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.naming import MOST_NAMES, Naming
from nomad_gpu.model import Gpu, Layout, Partition


def set_aside(card: CardReport, order: CardOrder) -> set[str]:
    """The UUIDs of the devices that are to take no new work, though they are not removed yet."""
    later = {(device.kind, device.start) for device in order.withhold}
    kept = {uuid for room in order.keep if not room.is_ready for uuid in room.devices}
    return {p.uuid for p in card.devices if p.uuid in kept or (p.kind, p.start) in later}


def withdrawn_once_made(card: CardReport, model: CardModel, order: CardOrder) -> set[str]:
    """The keys of the devices that a change is to make, and that are offered later."""
    later = {(device.kind, device.start) for device in order.withhold}
    made = ((model.kinds[p.kind], p.start) for p in order.make if (p.kind, p.start) in later)
    return {
        card.uuid if kind.is_whole else place_key(card.uuid, start, kind.profile.name)
        for kind, start in made
    }


def back_to_whole(gpu: Gpu, card: CardReport, model: CardModel) -> Change | None:
    """The change for a card that has MIG on and no instances, which needs no planner."""
    if gpu.devices or not any(kind.is_whole and kind.can_be_made for kind in model.kinds):
        return None
    return Change(card.uuid, None, "made a whole GPU")


def without_old_names(
    gpu: Gpu, observed: Observed, allocations: Sequence[Allocation], config: Config
) -> Change | None:
    """The change that takes the names from idle devices on a card that has left the planner."""
    on_demand = observed.on_demand
    held = held_devices(allocations)
    idle = frozenset(
        device.uuid
        for device in gpu.devices
        if device.uuid in on_demand.named and device.uuid not in held
        if not may_be_named(device, on_demand.gpus, config)
    )
    summary = "took the names from idle devices, as the card no longer follows the queue"
    return Change(gpu.uuid, gpu.layout, summary, leaving=idle) if idle else None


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
    return not change.to_withdraw and set(change.target or ()) <= set(gpu.partitions)


def in_the_way(
    change: Change, observed: Observed, allocations: Sequence[Allocation]
) -> Allocation | None:
    """An allocation that has a device or an id which goes, or a device that is already gone.

    The UUID of an instance that is gone could return as that of a new one.
    """
    if needs_no_look(change, observed):
        return None
    gpu = observed.gpu(change.gpu)
    uuids = change.leaving | gone_from(gpu, observed)
    for each in (each for each in allocations if each.alive):
        if each.uses(uuids) or any(grant.id in change.ending for grant in each.grants):
            return each
    return None


def change_for(gpu: Gpu, card: CardReport, model: CardModel, order: CardOrder) -> Change | None:
    """The change that an order asks for. None if it is empty, is done or no longer fits."""
    kinds, going = model.kinds, {device.hardware for device in order.remove}
    removed = [device for device in card.devices if device.hardware in going]
    staying = [device for device in card.devices if device.hardware not in going]
    if len(removed) < len(going) or not _are_sound(model, staying, order.make):
        return None
    # What is made where the same hardware is removed is only shared or named in another way.
    same = {(at, p.start): p for p in removed for at in (p.kind, kinds[p.kind].twin)}
    altered = {same[p.kind, p.start]: p for p in order.make if (p.kind, p.start) in same}
    new = [device for device in order.make if (device.kind, device.start) not in same]
    # Shares come and go on a device that stays shared, while its other shares are in use.
    recut = [
        p for p, q in altered.items() if p.kind == q.kind and kinds[p.kind].share_mode.unit_mib
    ]
    target, leaving = gpu.layout, [device for device in removed if device not in recut]
    if new or len(altered) < len(removed):
        if not (gpu.mig_enabled or new) or not _is_allowed(model, [*staying, *altered], new):
            return None
        target = _layout(model, [*staying, *altered, *new])
        if model.renumbers:  # a task would find another instance at its index
            leaving, recut = list(card.devices), []
    elif all((p.kind, p.naming) == (q.kind, q.naming) for p, q in altered.items()):
        return None
    after = {device: device for device in staying if device in leaving} | altered
    return Change(
        gpu.uuid,
        target,
        _summary(model, removed, order.make),
        leaving=frozenset(device.uuid for device in leaving),
        share=frozenset(p.uuid for p, q in after.items() if kinds[q.kind].is_shared_on_demand),
        share_at=frozenset(p.start for p in new if kinds[p.kind].is_shared_on_demand),
        jobs=order.made_for,
        named=tuple((p.uuid, q.naming) for p, q in after.items()),
        named_at=tuple((p.start, p.naming) for p in new),
        ending=frozenset(i for p in recut for i in _ids_ending(gpu, model, p, altered[p].naming)),
    )


def _are_sound(model: CardModel, staying: Sequence[CardDevice], made: Sequence[CardDevice]) -> bool:
    """Whether each device to make is of one of the card's kinds, and can have its names."""
    kinds = model.kinds
    if not all(p.kind < len(kinds) and kinds[p.kind].can_have(p.naming) for p in made):
        return False
    names = [name for device in (*staying, *made) for name in device.naming.names]
    return len(set(names)) == len(names) <= MOST_NAMES and len({p.start for p in made}) == len(made)


def _ids_ending(gpu: Gpu, model: CardModel, before: CardDevice, naming: Naming) -> set[str]:
    """The ids that a shared device loses by getting that naming."""
    (device,) = (each for each in gpu.devices if each.uuid == before.uuid)
    mode = model.kinds[before.kind].share_mode
    return set(mode.ids(device, before.naming)) - set(mode.ids(device, naming))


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


def _summary(model: CardModel, removed: Sequence[CardDevice], made: Sequence[CardDevice]) -> str:
    if not made:
        return f"removed {_listed(model, removed)}"
    if not removed:
        return f"made {_listed(model, made)}"
    before, after = model.kinds[removed[0].kind], model.kinds[made[0].kind]
    if len(made) == len(removed) == 1 and before.profile == after.profile:
        if made[0].naming.names:
            return f"offered {_listed(model, made)}"
        if before == after:
            return f"took the name {removed[0].naming} from {before.profile.name or 'a whole GPU'}"
        if after.is_shared_on_demand:
            return f"shared {before} as {after.share_mode}"
        return f"ended the sharing of {after}"
    return f"made {_listed(model, made)} in place of {_listed(model, removed)}"


def _listed(model: CardModel, devices: Sequence[CardDevice]) -> str:
    counts = Counter(model.kinds[each.kind].described(str(each.naming)) for each in devices)
    return " and ".join(name if n == 1 else f"{n} of {name}" for name, n in counts.items())
