"""The shape of an on-demand card: the devices that it has or would have, and who uses them.

A shape says nothing of which card it is, so cards that are alike have the same one.
"""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.scheduling.kinds import group_sizes
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.on_demand.messages import CardDevice, CardModel, DeviceKind, places
from nomad_gpu.core.sharing.modes import name_in, number_in, share_mode_in, unit_mib_in
from nomad_gpu.core.sharing.naming import DeviceName


class Use(IntEnum):
    """Who has a device. Only one that is idle can be removed."""

    IDLE = 0
    BATCH = 1  # only work that ends by itself
    LASTING = 2
    CLAIMED = 3  # a job that waits, and so it must stay on offer


class Readiness(IntEnum):
    """How far a device is from being on offer."""

    OFFERED = 0
    WITHDRAWN = 1
    PLANNED = 2


class PlannedName(NamedTuple):
    """A name of a device that is made to order, present or planned."""

    name: DeviceName
    use: Use


class PlannedDevice(NamedTuple):
    """A device, present or planned."""

    start: int
    kind: int
    free: tuple[int, ...]  # the ids in each of the groups of its usual type
    use: Use
    readiness: Readiness
    region: int  # a bit for each of its slices
    names: tuple[PlannedName, ...] = ()
    units: int = 0  # if it has names, the memory units that are offered beside them, free or not
    lasting_mib: int = 0  # in the memory units and sized shares that have a lasting use


class Shape(NamedTuple):
    """The devices that a card would have. `kept` and `was_kept` have a bit for each slice."""

    model: CardModel
    devices: tuple[PlannedDevice, ...]
    was_kept: int = 0  # where the previous plan kept room for a job
    kept: int = 0  # where this one does

    @property
    def names(self) -> list[DeviceName]:
        return [each.name for device in self.devices for each in device.names]


def shape_of(card: Card, holdings: Mapping[str, Mapping[Grant, Use]], was_kept: int) -> Shape:
    """The shape of a card as its node has reported it. `holdings` are by a device's UUID."""
    devices = (
        _as_reported(card, each, holdings.get(each.uuid, {})) for each in card.report.devices
    )
    return Shape(card.model, tuple(devices), was_kept)


def _as_reported(card: Card, device: CardDevice, held: Mapping[Grant, Use]) -> PlannedDevice:
    kind, naming = card.model.kinds[device.kind], device.naming
    by_name = {name_in(grant.id): use for grant, use in held.items()} if naming.names else {}
    is_closed = card.model.queue_only and not naming.has_label
    is_withdrawn = is_closed or device.uuid in card.report.withdrawn
    return PlannedDevice(
        device.start,
        device.kind,
        _free_ids(kind, device, held),
        max(held.values(), default=Use.IDLE),
        Readiness.WITHDRAWN if is_withdrawn else Readiness.OFFERED,
        places(device.start, kind.profile.size),
        tuple(PlannedName(name, by_name.get(name, Use.IDLE)) for name in naming.names),
        len(naming.units),
        sum(unit_mib_in(grant.id) for grant, use in held.items() if use is Use.LASTING),
    )


def _free_ids(kind: DeviceKind, device: CardDevice, held: Mapping[Grant, Use]) -> tuple[int, ...]:
    names = device.naming.names
    free = [len(device.naming.units)] if names else list(group_sizes(kind))
    for grant in (each for each in held if not names or name_in(each.id) not in names):
        has_replicas = len(free) > 1
        is_same_mode = not has_replicas or share_mode_in(grant.id) == kind.share_mode
        if grant.type == kind.type and is_same_mode:
            group = (number_in(grant.id) - 1) % len(free) if has_replicas else 0
            free[group] = max(free[group] - 1, 0)
        else:
            free = [0] * len(free)  # it has the hardware from before a change of config
    return tuple(free)


def with_change(planned: Shape, before: Shape, after: Shape) -> Shape:
    """A planned shape, once its holders have changed from those `before` to those `after`."""
    if planned == before:
        return after
    pairs = zip(before.devices, after.devices, strict=True)
    changed = {(old.start, old.kind): (old, new) for old, new in pairs if old != new}
    devices = []
    for device in planned.devices:
        old, new = changed.get((device.start, device.kind), (device, device))
        free = tuple(n + b - a for n, a, b in zip(device.free, old.free, new.free, strict=True))
        use = new.use if device == old else Use.CLAIMED
        # A name that the plan has claimed keeps that use.
        uses = dict(zip(old.names, new.names, strict=True))
        names = tuple(uses.get(each, each) for each in device.names)
        devices.append(
            device._replace(free=free, use=use, names=names, lasting_mib=new.lasting_mib)
        )
    return planned._replace(devices=tuple(devices))


def new_device(model: CardModel, kind: int, start: int) -> PlannedDevice:
    sizes, region = group_sizes(model.kinds[kind]), places(start, model.kinds[kind].profile.size)
    return PlannedDevice(start, kind, sizes, Use.IDLE, Readiness.PLANNED, region)
