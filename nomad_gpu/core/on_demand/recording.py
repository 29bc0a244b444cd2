"""Decides what the intent is to say of the devices that are shared or named on demand."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.offers.groups import is_offered
from nomad_gpu.core.on_demand.change import Change
from nomad_gpu.core.on_demand.ownership import may_be_named
from nomad_gpu.core.records import Intent, MadeToOrder, Observed
from nomad_gpu.core.sharing.modes import (
    ShareMode,
    is_shared_on_demand,
    naming_in,
    offered_mode,
    share_mode_for,
    share_mode_in,
)
from nomad_gpu.core.sharing.naming import Naming
from nomad_gpu.model import Device, Gpu


def note_done(
    intent: Intent, change: Change, before: Gpu, after: Gpu, boot: str, config: Config
) -> None:
    """Removes a change's record, and sets the sharing and names that it asks for."""
    shared, named, named_at = set(change.share), dict(change.named), dict(change.named_at)
    starts = {part.id: part.start for part in after.partitions}
    for device in after.devices:
        start = starts.get(device.mig.gpu_instance_id) if device.mig else 0
        if start in change.share_at:
            shared.add(device.uuid)
        if start in named_at:
            named[device.uuid] = named_at[start]
    # An instance's UUID can return as another's, so what has gone leaves no entry behind.
    new = {device.uuid for device in after.devices} - {device.uuid for device in before.devices}
    intent.changes.pop(change.gpu, None)
    for uuid in change.leaving | new | named.keys():
        intent.shared_on_demand.pop(uuid, None)
        intent.made_to_order.pop(uuid, None)
    intent.shared_on_demand |= dict.fromkeys(shared, boot)
    for device in after.devices:
        if (naming := named.get(device.uuid)) and naming.names:
            mode = offered_mode(device, config, shared)
            intent.made_to_order[device.uuid] = MadeToOrder(naming, mode, boot, intent.revision)


def note_adopted(intent: Intent, held: Mapping[str, MadeToOrder]) -> None:
    """Sets the sharing and names that `held_as_before` has found."""
    for uuid, before in held.items():
        intent.shared_on_demand.pop(uuid, None)
        if before.share_mode != ShareMode():
            intent.shared_on_demand[uuid] = before.boot
        if before.naming.names:
            intent.made_to_order[uuid] = replace(before, revision=intent.revision)


def held_as_before(
    observed: Observed, allocations: Sequence[Allocation], all_visible: bool, config: Config
) -> dict[str, MadeToOrder]:
    """The devices whose holders all have shares or names that have lapsed, as in a reboot.

    Each comes with the sharing and the names that would put those grants on offer again. Names
    are taken back all at once, so only when no holder can be hidden.
    """
    grants = [grant for each in allocations if each.alive for grant in each.grants]
    on_demand, found = observed.on_demand, {}
    for card in observed.cards:
        for device in card.gpu.devices:
            own = [grant for grant in grants if grant.uuid == device.uuid]
            if not own or device.uuid in on_demand.named:
                continue
            mode, naming = share_mode_in(own[0].id), naming_in([grant.id for grant in own])
            is_unshared = mode != ShareMode() and device.uuid not in on_demand.shared
            if not (all_visible if naming.names else is_unshared):
                continue
            if _may_have(device, mode, naming, observed, config) and all(
                is_offered(grant, device, mode, observed.topology, config, naming) for grant in own
            ):
                found[device.uuid] = MadeToOrder(naming, mode, card.epoch.boot)
    return found


def _may_have(
    device: Device, mode: ShareMode, naming: Naming, observed: Observed, config: Config
) -> bool:
    """Whether the config lets the planner share and name a device in that way."""
    if is_shared_on_demand(device, config):
        is_allowed = mode in (ShareMode(), share_mode_for(device, config))
    else:
        is_allowed = mode == share_mode_for(device, config) == ShareMode()
    is_ours = may_be_named(device, observed.on_demand.gpus, config)
    return is_allowed and is_ours and mode.can_name(device, naming)
