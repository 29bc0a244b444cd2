"""Decides how a node empties the room that is kept for a big job, without harming those in it.

An id is never withdrawn under work that is to go on: Nomad would restart that work at its job's
next update. So each id is withdrawn as it comes free. Nomad usually gives it to a waiting job
before it hears of that, and such an allocation is turned away if it has nothing to lose.
"""

from collections.abc import Collection, Sequence

from nomad_gpu.core.allocations import Allocation, uuid_in
from nomad_gpu.core.on_demand.messages import Kept

LONGEST_PRESTART = 60.0  # seconds of other tasks' work that an allocation may have to do again


def turned_away_for(allocation: Allocation, rooms: Sequence[Kept], now: float) -> Kept | None:
    """The room that an allocation has to leave, if any. `now` is by this node's wall clock.

    One whose job has a higher priority than the big job, or the same and is no newer, may stay.
    """
    newcomer = allocation.newcomer
    if newcomer is None:
        return None
    if newcomer.prestart_since is not None and now > newcomer.prestart_since + LONGEST_PRESTART:
        return None
    for room in rooms:
        is_behind = (-newcomer.priority, newcomer.job_index) > (-room.priority, room.job_index)
        if room.too_large_for:
            is_behind = newcomer.job_index in room.too_large_for
        if is_behind and allocation.uses(room.devices):
            return room
    return None


def going_on(
    allocations: Sequence[Allocation], rooms: Sequence[Kept], now: float
) -> list[Allocation]:
    """The live allocations that are neither being stopped nor about to be turned away."""
    return [a for a in allocations if a.stoppable and not turned_away_for(a, rooms, now)]


def free_parts(
    uuids: Collection[str], ids: Collection[str], holders: Sequence[Allocation]
) -> set[str]:
    """What may be withdrawn of some devices: each that has no holder, and the others' free shares.

    `ids` are all that the node offers.
    """
    held = {grant.id for each in holders for grant in each.grants}
    in_use = {uuid_in(each) for each in held}.intersection(uuids)
    shares = {each for each in ids if uuid_in(each) in in_use and each != uuid_in(each)}
    return (set(uuids) - in_use) | (shares - held)
