"""The pace of a drain: which allocations may be stopped now.

Services go a few at a time, batch work is left to finish, and system jobs go last.
"""

from collections.abc import Collection, Sequence

from nomad_gpu.core.allocations import Allocation


def service_room(
    group: Sequence[Allocation], leaving: Collection[str], max_parallel: int, overdue: bool = False
) -> int:
    """How many more of a group may stop. `group` is all its allocations in the cluster.

    A replacement that cannot be placed does not count against `max_parallel`, since it may fit only
    on the GPUs that are being drained.
    """
    undecided = {a.name for a in group if a.alive and a.moved and a.wanted}
    if overdue:
        return max(max_parallel, 1) - len(undecided)
    serving = {a.name for a in group if a.stoppable and (a.healthy or a.id in leaving)}
    on_their_way = {a.name for a in group if (a.alive and (a.stoppable or a.moved)) or a.retrying}
    return max_parallel - len(undecided | (on_their_way - serving))


def unplaced(group: Sequence[Allocation], count: int) -> list[str]:
    """The names of allocations that were moved, and have no replacement."""
    placed = {a.name for a in group if a.alive and a.wanted}
    moved = sorted({a.name for a in group if a.moved} - placed)
    return moved[: max(count - len(placed), 0)]


def others_due(remaining: Sequence[Allocation], overdue: bool) -> list[Allocation]:
    """The allocations that are not services, and should be stopped now."""
    candidates = [a for a in remaining if a.stoppable and a.kind != "service"]
    if overdue:
        return candidates
    return candidates if all(a.kind == "system" for a in remaining) else []
