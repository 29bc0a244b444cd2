"""Finds the allocations that have lost their device.

Only positive evidence counts: a settled card, read without error, that lacks the device, or a GPU
that is on no card since a reboot. Not knowing is never a reason to stop a job.
"""

import re
from collections.abc import Mapping, Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.mig.profiles import without_suffix
from nomad_gpu.core.offers.availability import is_settled
from nomad_gpu.core.offers.groups import profile_in
from nomad_gpu.core.records import Intent, LastReservation, Observed
from nomad_gpu.model import UUID_PATTERN, Device

_GPU_UUID = re.compile(f"GPU-{UUID_PATTERN}")


def stranded(
    allocations: Sequence[Allocation],
    observed: Observed,
    intent: Intent,
    config: Config,
    complete: bool,
) -> dict[str, str]:
    """The evidence, by allocation id. `complete` says that the driver listed no unreadable GPU."""
    settled = {c.gpu.uuid: c.gpu for c in observed.cards if is_settled(c, intent, config)}
    present = {device.uuid: device for card in observed.cards for device in card.gpu.devices}
    all_settled = complete and bool(settled) and len(settled) == len(observed.cards)

    def evidence(allocation: Allocation, grant: Grant) -> str | None:
        gpu_uuid = observed.parents.get(grant.uuid, grant.uuid)
        if _is_on_no_card(gpu_uuid, observed, complete):
            return f"{grant.uuid} is no longer in this machine"
        if device := present.get(grant.uuid):
            if device.gpu.uuid in settled:
                return _altered(
                    grant, device, last_reservation(allocation, grant, observed.handovers)
                )
        elif gpu := settled.get(grant.uuid):
            return f"GPU {gpu.index} ({gpu.uuid}) is now in MIG mode"
        elif gpu := settled.get(gpu_uuid):
            return f"{grant.uuid} is no longer on GPU {gpu.index}"
        elif all_settled and grant.uuid.startswith("MIG-") and grant.uuid not in observed.parents:
            return f"{grant.uuid} is on none of this node's GPUs"
        return None

    return {
        allocation.id: reason
        for allocation in allocations
        if allocation.stoppable
        for grant in allocation.grants
        if (reason := evidence(allocation, grant))
    }


def _is_on_no_card(uuid: str, observed: Observed, complete: bool) -> bool:
    """Whether a GPU is certainly gone. One that was lost in this boot is a fault instead."""
    could_be_it = [each for each in observed.uncounted or () if each.uuid in (None, uuid)]
    if any(not each.why for each in could_be_it):
        return False  # a task may be able to open what the plugin cannot
    for card in observed.cards:
        if card.gpu.uuid == uuid:
            return card.missing
    if uuid in observed.successors:
        return True
    # It was written off, or is from before the plugin kept records.
    is_all_counted = complete and observed.uncounted is not None and not could_be_it
    return is_all_counted and bool(_GPU_UUID.fullmatch(uuid))


def last_reservation(
    allocation: Allocation, grant: Grant, reservations: Mapping[str, LastReservation]
) -> LastReservation | None:
    """The id's last reservation, if it was for this allocation and not to an earlier one."""
    reserved, earliest = reservations.get(grant.id), allocation.reserved_after.get(grant.id)
    return reserved if reserved and earliest is not None and reserved.at >= earliest else None


def _altered(grant: Grant, device: Device, reserved: LastReservation | None) -> str | None:
    # Only the profile is compared, since a driver upgrade can rename the card.
    profiles: list[tuple[str | None, str | None]] = [
        (profile_in(grant.group), profile_in(device.name))
    ]
    if reserved and device.gpu.partitions_known:
        profiles.append((reserved.profile, device.profile))
    for was, now in profiles:
        if was and now and not _same_profile(was, now):
            return f"{device.uuid} was {was} and is now {now}"
    if reserved and reserved.selector not in (None, device.selector):
        return f"{device.uuid} was index {reserved.selector} and is now {device.selector}"
    return None


def _same_profile(was: str, now: str) -> bool:
    """Whether two names are one profile. Some drivers leave a suffix out, so it may be gained."""
    return was in (now, without_suffix(now))
