"""When a device's new sharing scheme takes over from the old one.

Nomad counts use by id, so it would book a card twice if both schemes had holders at once.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.records import ActiveMode, Intent, Observed
from nomad_gpu.core.sharing.modes import (
    EXCLUSIVE,
    ShareMode,
    is_ignored,
    share_mode_for,
    share_mode_in,
)
from nomad_gpu.model import Device


def with_config(
    observed: Observed, intent: Intent, config: Config, now: float, busy: Collection[str] = ()
) -> Observed:
    """A device with no record that is `busy` with an allocation had it from another plugin."""
    schemes = {}
    for device in observed.devices:
        wanted, known = share_mode_for(device, config), observed.schemes.get(device.uuid)
        if is_ignored(device, config):
            schemes[device.uuid] = known or ActiveMode(ShareMode())
            continue
        if known is None:
            known = ActiveMode(
                ShareMode() if wanted.type != EXCLUSIVE and device.uuid in busy else wanted
            )
        current = known.scheme == wanted and not known.renamed
        if current or intent.is_cleared(device.uuid, known.outdated_since):
            schemes[device.uuid] = ActiveMode(wanted)
        else:
            schemes[device.uuid] = replace(known, outdated_since=known.outdated_since or now)
    return replace(observed, schemes=schemes)


def old_holders(
    device: Device, config: Config, allocations: Sequence[Allocation]
) -> list[tuple[Allocation, ShareMode]]:
    """Nomad counts use by group name too, which begins with the driver's name for the card."""
    wanted, model = share_mode_for(device, config), device.name.partition(" MIG ")[0]
    return [
        (allocation, share_mode_in(grant.id))
        for allocation in allocations
        if allocation.alive
        for grant in allocation.grants
        if grant.uuid == device.uuid
        if share_mode_in(grant.id) != wanted or not f"{grant.group} ".startswith(f"{model} ")
    ]


def with_holders(
    observed: Observed,
    config: Config,
    allocations: Sequence[Allocation],
    all_seen: bool,
    now: float,
) -> Observed:
    """No wait for the servers is needed: Reserve refuses an old id that they still hand out."""
    schemes = dict(observed.schemes)
    for device in observed.devices:
        if device.uuid not in schemes or is_ignored(device, config):
            continue
        if holders := old_holders(device, config, allocations):
            old, since = holders[0][1], schemes[device.uuid].outdated_since or now
            schemes[device.uuid] = ActiveMode(
                old, since, renamed=old == share_mode_for(device, config)
            )
        elif all_seen:
            schemes[device.uuid] = ActiveMode(share_mode_for(device, config))
    return replace(observed, schemes=schemes)
