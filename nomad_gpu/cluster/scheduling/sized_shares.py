"""Finds room on a device that is shared in memory units, and has or is to have sized shares.

Its memory is in three parts: the shares, the units that are offered beside them, and what is spare.
Spare memory is not offered, so it can be cut without first withdrawing anything from Nomad.
"""

from nomad_gpu.cluster.scheduling.shapes import PlannedDevice, PlannedName, Use
from nomad_gpu.core.on_demand.messages import DeviceKind


def spare_mib(kind: DeviceKind, device: PlannedDevice) -> int:
    """The memory of a shared device that is not offered in any way."""
    if not (device.names and kind.share_mode.unit_mib):
        return 0
    in_shares = sum(each.name.share_mib for each in device.names)
    return (kind.ids - device.units) * kind.share_mode.unit_mib - in_shares


def with_room(
    kind: DeviceKind, device: PlannedDevice, mib: int, is_crowded: bool
) -> PlannedDevice | None:
    """The device with room for a new share, or None if too much of it is in use.

    Its free units go first, all at once, and then its idle shares. `is_crowded` says that its card
    has as many names as it may. A device that has no shares yet loses its units when it gets one.
    """
    unit = kind.share_mode.unit_mib
    if device.names and spare_mib(kind, device) < mib:
        device = device._replace(free=(0,), units=device.units - device.free[0])
    while device.names and (is_crowded or spare_mib(kind, device) < mib):
        if not (smaller := _without_a_share(kind, device)):
            return None
        device, is_crowded = smaller, False
    return device if device.names or device.free[0] * unit >= mib else None


def with_units(kind: DeviceKind, device: PlannedDevice, units: int) -> PlannedDevice | None:
    """The device with that many free memory units, or None if too much of it is in use."""
    while device.names:
        more = max(units - device.free[0], 0)
        if spare_mib(kind, device) >= more * kind.share_mode.unit_mib:
            return device._replace(free=(device.free[0] + more,), units=device.units + more)
        if not (smaller := _without_a_share(kind, device)):
            return None
        device = smaller
    return device if device.free[0] >= units else None


def _without_a_share(kind: DeviceKind, device: PlannedDevice) -> PlannedDevice | None:
    """The device without its largest idle share, if it has any."""
    idle = [each for each in device.names if each.use is Use.IDLE]
    if not idle:
        return None
    return without_name(kind, device, max(idle, key=lambda each: each.name.share_mib))


def without_name(kind: DeviceKind, device: PlannedDevice, name: PlannedName) -> PlannedDevice:
    """The device without one of its idle names. With the last, its usual ids return."""
    if names := tuple(each for each in device.names if each != name):
        return device._replace(names=names)
    return device._replace(names=(), free=(device.free[0] + kind.ids - device.units,), units=0)
