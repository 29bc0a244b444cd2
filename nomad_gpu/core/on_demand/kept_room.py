"""Decides how a node empties the room that is kept for a big job, without harming those in it.

An id is never withdrawn under work that is to go on: Nomad would restart that work at its job's
next update. So each id is withdrawn as it comes free. Nomad usually gives it to a waiting job
before it hears of that, and such an allocation is turned away if it has nothing to lose. That goes
for a service only where work has been stopped to clear the room.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.core.allocations import NEW_FOR, Allocation, Newcomer, uuid_in
from nomad_gpu.core.on_demand.messages import Kept
from nomad_gpu.core.sharing.modes import has_label

_CATCHING_UP = 5.0  # for the node and the planner, each of which sees an allocation a little late


@dataclass(frozen=True)
class Rooms:
    """The room that one node keeps. Times are by its own wall clock."""

    # Each with until when it counts. The order can end before the node has seen the newcomer.
    ordered: Mapping[Kept, float] = field(default_factory=dict)
    # Those from which a newcomer is being turned away, likewise.
    # The planner takes that allocation for a holder, but its replacement has to leave too.
    clearing: Mapping[Kept, float] = field(default_factory=dict)
    # By device: an allocation that came before this is left alone.
    since: Mapping[str, float] = field(default_factory=dict)
    spares_batch: bool = False  # the node's Nomad might lose a batch job that is turned away

    def after(
        self,
        ordered: Sequence[Kept],
        allocations: Sequence[Allocation],
        reserved_at: Mapping[str, float],
        now: float,
    ) -> "Rooms":
        """The rooms under new orders. `reserved_at` has when each id was last given to a task."""
        since = {uuid: now for room in ordered for uuid in room.devices} | dict(self.since)
        for device_id, at in reserved_at.items():
            if (uuid := uuid_in(device_id)) in since:
                since[uuid] = max(since[uuid], at)
        clearing = {room: until for room, until in self.clearing.items() if now < until}
        in_force = {
            room: min(until, now + _CATCHING_UP)
            for room, until in self.ordered.items()
            if now < until
        }
        in_force |= dict.fromkeys(ordered, math.inf)
        rooms = Rooms(in_force, clearing, since, self.spares_batch)
        for allocation in allocations:
            if allocation.alive and (room := rooms.turning_away(allocation, now)):
                clearing[room] = now + _CATCHING_UP
        devices = {uuid for room in (*in_force, *clearing) for uuid in room.devices}
        return replace(rooms, since={uuid: since[uuid] for uuid in devices})

    def turning_away(self, allocation: Allocation, now: float) -> Kept | None:
        """The room that an allocation has to leave, if any."""
        newcomer = allocation.newcomer
        if newcomer is None or (self.spares_batch and allocation.kind == "batch"):
            return None
        arrived = newcomer.arrived_at or now
        if now > arrived + NEW_FOR:
            return None
        for room, until in (*self.clearing.items(), *self.ordered.items()):
            if room.for_labels and any(has_label(grant.id) for grant in allocation.grants):
                continue
            kept_before = [uuid for uuid in room.devices if self.since[uuid] <= arrived]
            may_be_asked = allocation.kind == "batch" or room.is_cleared
            is_in_it = now < until and allocation.uses(kept_before)
            if may_be_asked and is_in_it and _must_leave(allocation.namespace, newcomer, room):
                return room
        return None

    def going_on(self, allocations: Sequence[Allocation], now: float) -> list[Allocation]:
        """The live allocations that are neither being stopped nor about to be turned away."""
        return [each for each in allocations if each.stoppable and not self.turning_away(each, now)]

    @property
    def being_cleared(self) -> set[str]:
        """The UUIDs of the devices that newcomers are leaving."""
        return {uuid for room in self.clearing for uuid in room.devices}


def _must_leave(namespace: str, newcomer: Newcomer, room: Kept) -> bool:
    """Whether it needs less than the device, or else is behind the big job in the queue."""
    if room.too_large_for:
        return newcomer.job_index in room.too_large_for
    if newcomer.priority != room.priority:
        return newcomer.priority < room.priority
    return room.namespace not in ("", namespace) or newcomer.job_index > room.job_index


def free_parts(
    keys: Collection[str], ids: Collection[str], holders: Sequence[Allocation]
) -> set[str]:
    """What may be withdrawn of some devices and ids: all that has no holder, and free shares.

    `ids` are all that the node offers.
    """
    held = {grant.id for each in holders for grant in each.grants}
    in_use = {uuid_in(each) for each in held}.intersection(keys)
    shares = {each for each in ids if uuid_in(each) in in_use and each != uuid_in(each)}
    return (set(keys) - in_use | shares) - held
