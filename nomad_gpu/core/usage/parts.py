"""The one rule for how much of a card an allocation holds.

    its part = its ids / the device's ids  x  the device's compute slices / the card's

A whole GPU has one id and all the slices. The parts of one card never sum to more than 1.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction

from nomad_gpu.core.mig.profiles import PROFILE
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import counts_as, share_mode_in
from nomad_gpu.model import Device

USUAL_SLICES = 7  # for a card whose driver does not say
_GRAIN = 1 << 48  # floats that are multiples of its inverse add up exactly, in any order


def compute_slices(profile: str) -> int:
    """The compute slices of a MIG device with that profile, or 1 if the profile is unknown."""
    match = PROFILE.match(profile)
    return int(match["compute"] or match["slices"]) if match else 1


def part_of_card(device: Device) -> Fraction:
    """The part of its card that all of a device is."""
    if device.mig is None:
        return Fraction(1)
    slices = {
        mig.uuid: mig.compute_slices or compute_slices(mig.profile or "")
        for mig in device.gpu.mig_devices
    }
    in_all = max(device.gpu.slices or USUAL_SLICES, sum(slices.values()))
    return Fraction(slices[device.uuid], in_all)


def parts_held(usages: Sequence[Usage]) -> list[float]:
    """The part of its card for each of a node's holders, in the same order.

    Where more is held than a device has, as while one allocation replaces another, they share it.
    """
    of_device = [part_of_device(usage.ids, usage.device) for usage in usages]
    held: dict[str, Fraction] = defaultdict(Fraction)
    for usage, part in zip(usages, of_device, strict=True):
        held[usage.device.uuid] += part
    return [
        as_float(part / max(held[usage.device.uuid], Fraction(1)) * part_of_card(usage.device))
        for usage, part in zip(usages, of_device, strict=True)
    ]


def part_of_device(ids: Iterable[str], device: Device) -> Fraction:
    """The part of a device that some of its ids are."""
    parts = (counts_as(each) / max(share_mode_in(each).count(device), 1) for each in ids)
    return sum(parts, Fraction())


def as_float(part: Fraction) -> float:
    """Rounded down a hair, so that no sum of a card's parts is rounded to above 1."""
    return math.floor(part * _GRAIN) / _GRAIN
