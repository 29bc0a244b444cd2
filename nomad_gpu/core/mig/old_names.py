"""Finds the instances that a job may hold under the driver's own name, which has no `+me`.

HashiCorp's plugin offers such an instance under that name. Nomad counts use by name, so under the
name with the suffix it would look free.
"""

from collections.abc import Iterable
from dataclasses import replace

from nomad_gpu.core.records import ActiveMode, Observed
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.model import Device


def has_added_suffix(device: Device) -> bool:
    """Whether the device's name is the driver's with a suffix added."""
    return device.mig is not None and device.mig.name not in (None, device.name)


def with_old_names(observed: Observed, held: Iterable[Device], now: float) -> Observed:
    """Marks as renamed those of the `held` devices whose names have gained a suffix.

    That keeps them out of service until Nomad or an operator says that they are free.
    """
    modes = {}
    for device in filter(has_added_suffix, held):
        known = observed.schemes.get(device.uuid, ActiveMode(ShareMode()))
        since = known.outdated_since or now
        modes[device.uuid] = replace(known, outdated_since=since, renamed=True)
    return replace(observed, schemes=observed.schemes | modes) if modes else observed
