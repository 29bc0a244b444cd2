"""Keeps a device out of service while its hardware is held under a grant that is not offered now.

Nomad counts use by type, group name and id. So after a change of `share`, `group_by` or
`mig_device_type`, a rename by the driver, a switch of MIG mode or the loss of a device's sized
name, it would give the same hardware to a second job.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation, Grant, held_devices
from nomad_gpu.core.mig.restore import awaits_restore
from nomad_gpu.core.offers.groups import is_offered, set_in, set_of
from nomad_gpu.core.on_demand.ownership import mig_rule_for
from nomad_gpu.core.records import ActiveMode, Intent, Observed
from nomad_gpu.core.sharing.modes import (
    MIG_TYPE,
    ShareMode,
    device_type,
    is_ignored,
    is_shared_on_demand,
    name_in,
    offered_mode,
    share_mode_in,
)
from nomad_gpu.model import Device

HeldGrant = tuple[Allocation, Grant]

# A device in a new set keeps its id, by which Reserve cannot tell the old group from the new. The
# servers hand out the old one for up to 10 s, so until then the device is refused to every task.
REGROUPING = 15.0

UNKNOWN_NAME = ""  # in `Observed.names`, until Nomad has answered or been given up on


def wanted_mode(device: Device, observed: Observed, config: Config) -> ActiveMode:
    """The record of a device whose holders all have what is on offer."""
    mode = offered_mode(device, config, observed.on_demand.shared)
    return ActiveMode(
        mode,
        has_mig_type=device_type(device, mode, config) == MIG_TYPE,
        set_name=set_of(device, mode, observed.topology, config),
        is_named=device.uuid in observed.on_demand.named,
    )


def with_config(
    observed: Observed, intent: Intent, config: Config, now: float, in_use: Collection[str] = ()
) -> Observed:
    """Notes where the config asks for another share mode than a device's holders may have.

    A device that has no record yet, and is `in_use` by an allocation, came from another plugin.
    An on-demand card may instead have lost the record of its shares or names, so Nomad is asked.
    """
    names = dict(observed.names)
    awaited = {card.gpu.uuid for card in observed.cards if awaits_restore(card, intent, config)}
    modes = {  # instances that are about to be made again keep their records
        uuid: known
        for uuid, known in observed.schemes.items()
        if observed.parents.get(uuid) in awaited
    }
    for device in observed.devices:
        wanted, known = wanted_mode(device, observed, config), observed.schemes.get(device.uuid)
        if is_ignored(device, config):
            modes[device.uuid] = known or ActiveMode(ShareMode())
            continue
        if known is None:
            known = ActiveMode(ShareMode()) if device.uuid in in_use else wanted
            if device.uuid in in_use and _is_on_demand(device, config):
                names[device.uuid] = UNKNOWN_NAME
        # A device gets a name only once it has no holder who lacks one.
        is_named = known.is_named or wanted.is_named
        is_current = replace(known, outdated_since=None, is_named=is_named) == wanted
        if is_current or intent.is_cleared(device.uuid, known.outdated_since):
            modes[device.uuid] = wanted
        else:
            modes[device.uuid] = replace(known, outdated_since=known.outdated_since or now)
    return replace(observed, schemes=modes, names=names)


def _is_on_demand(device: Device, config: Config) -> bool:
    return bool(mig_rule_for(device.gpu, config)) or is_shared_on_demand(device, config)


def old_holders(
    observed: Observed, config: Config, allocations: Sequence[Allocation]
) -> dict[str, list[HeldGrant]]:
    """Who holds each device's hardware under a grant that is no longer offered, by device UUID."""
    devices = {device.uuid: device for device in observed.devices}
    shared = observed.on_demand.shared
    modes = {uuid: offered_mode(device, config, shared) for uuid, device in devices.items()}
    found: dict[str, list[HeldGrant]] = {}
    for allocation in (each for each in allocations if each.alive):
        for grant in allocation.grants:
            own, naming = devices.get(grant.uuid), observed.on_demand.naming_of(grant.uuid)
            if own is None:
                overlapping = _across_mig_switch(grant, observed)
            elif is_offered(grant, own, modes[own.uuid], observed.topology, config, naming):
                overlapping = []
            else:
                overlapping = [own]
            for device in overlapping:
                found.setdefault(device.uuid, []).append((allocation, grant))
    return found


def _across_mig_switch(grant: Grant, observed: Observed) -> Sequence[Device]:
    """The devices that have taken over the hardware of a grant whose own device is gone.

    Those are the instances of a GPU that was held whole, or the whole GPU of a held instance.
    """
    for gpu in observed.gpus:
        if grant.uuid == gpu.uuid:
            return gpu.devices
        if observed.parents.get(grant.uuid) == gpu.uuid and not gpu.mig_enabled:
            return gpu.devices
    return []


def with_holders(
    observed: Observed,
    config: Config,
    allocations: Sequence[Allocation],
    all_visible: bool,
    now: float,
) -> Observed:
    """Takes Nomad's word on which devices have old holders. Only a full view shows that none has.

    Other ids need no wait for the servers: Reserve refuses an old id that they still hand out.
    """
    modes, holders = dict(observed.schemes), old_holders(observed, config, allocations)
    for device in observed.devices:
        if device.uuid not in modes or is_ignored(device, config):
            continue
        wanted = wanted_mode(device, observed, config)
        if device.uuid in holders:
            _, grant = holders[device.uuid][0]
            switched = grant.uuid != device.uuid
            theirs = ActiveMode(
                share_mode_in(grant.id),
                has_mig_type=grant.type == MIG_TYPE,
                set_name=set_in(grant.group),
                is_named=wanted.is_named or bool(name_in(grant.id)),
            )
            if name_in(grant.id):  # which hides the type that it would otherwise have
                theirs = replace(theirs, has_mig_type=wanted.has_mig_type)
            if switched:
                theirs = wanted
            since = modes[device.uuid].outdated_since or now
            modes[device.uuid] = replace(
                theirs, outdated_since=since, renamed=theirs == wanted, mig_switched=switched
            )
        elif _is_regrouping(modes[device.uuid], wanted, now):
            continue
        elif all_visible or modes[device.uuid].mig_switched:  # that wait began with one in view
            modes[device.uuid] = wanted
    return replace(observed, schemes=modes)


def _is_regrouping(known: ActiveMode, wanted: ActiveMode, now: float) -> bool:
    is_recent = known.outdated_since is not None and now < known.outdated_since + REGROUPING
    return is_recent and known.scheme == wanted.scheme and known.set_name != wanted.set_name


def with_names_settled(
    observed: Observed,
    config: Config,
    allocations: Sequence[Allocation],
    all_visible: bool,
    now: float,
) -> Observed:
    """Ends the short wait of renamed devices for Nomad, which has answered or been given up on.

    If holders could be hidden, the device goes on waiting, for a full view or for an operator.
    The exception is a node that has never had API access, where that would be every device.
    """
    given_out = set(observed.names)
    given_out |= held_devices(allocations)
    names, modes = {}, dict(observed.schemes)
    for device in observed.devices:
        if device.uuid not in given_out:
            continue
        old_name = observed.names.get(device.uuid, device.name)
        if is_ignored(device, config):  # its holders are looked for once it is offered again
            names[device.uuid] = old_name
            continue
        names[device.uuid] = device.name
        is_renamed = old_name not in (device.name, UNKNOWN_NAME)
        if is_renamed and observed.nomad_has_answered and not all_visible:
            known = modes[device.uuid]
            since = known.outdated_since or now
            modes[device.uuid] = replace(known, outdated_since=since, renamed=True)
    return replace(observed, names=names, schemes=modes)
