"""The pace of a drain: how many of a service's allocations may be stopped now."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nomad_gpu.core.allocations import Allocation

_LONGEST_START = 900.0  # with no news of an allocation for this long, no verdict is coming
_LONGEST_REPARTITION = 120.0  # from another node's stop until it offers the replacement's device


@dataclass(frozen=True)
class Service:
    """A task group's allocations in the whole cluster, and what its job now asks for."""

    allocations: Sequence[Allocation]
    count: int
    max_parallel: int


def room(service: Service, leaving: Collection[str]) -> int:
    """How many more may stop, by the rule of Nomad's own drain.

    That keeps all but `max_parallel` of the count running, each with a verdict on its health. One
    that is `leaving` needs no verdict, since it is stopped before those that have one.
    """
    serving = [a for a in service.allocations if a.stoppable and (a.judged or a.id in leaving)]
    return len(serving) - (service.count - service.max_parallel)


def room_off_a_fault(service: Service, leaving: Collection[str]) -> int:
    """How many more may stop on a faulty device.

    They do no good there, so a replacement that cannot be placed is not waited for.
    """
    group = service.allocations
    undecided = {a.name for a in group if a.alive and a.moved and a.wanted}
    serving = {a.name for a in group if a.stoppable and (a.judged or a.id in leaving)}
    placed = {a.name for a in group if (a.alive and (a.stoppable or a.moved)) or a.retrying}
    return service.max_parallel - len(undecided | (placed - serving))


def on_their_way(service: Service, leaving: Collection[str], here: str, now: float) -> list[str]:
    """The names of the allocations that are not serving, but should be soon with no help from here.

    `here` is this node's id, and `now` is by the servers' clock.
    """
    lately = _moved_elsewhere(service, here, since=now - _LONGEST_REPARTITION)
    names = {each.name for each in unreplaced(service, lately)}
    for each in service.allocations:
        is_starting = each.stoppable and not each.judged and each.id not in leaving
        awaits_scheduler = each.alive and each.moved and each.wanted
        if (is_starting or awaits_scheduler) and now < each.changed_at + _LONGEST_START:
            names.add(each.name)
    return sorted(names)


def lost_elsewhere(service: Service, here: str) -> list[Allocation]:
    """The allocations that were moved off other nodes, and that nothing has replaced since.

    A group that was short before can get its new allocation under another name.
    """
    newest = max((a.created_at for a in service.allocations if a.stoppable), default=0.0)
    return unreplaced(service, _moved_elsewhere(service, here, since=newest))


def _moved_elsewhere(service: Service, here: str, since: float) -> list[Allocation]:
    return [a for a in service.allocations if a.moved and a.node != here and a.changed_at >= since]


def unreplaced(service: Service, moved: Sequence[Allocation]) -> list[Allocation]:
    """The `moved` allocations whose replacement has not been placed."""
    placed = {a.name for a in service.allocations if a.stoppable}
    missing = {each.name: each for each in moved if each.name not in placed}
    return list(missing.values())[: max(service.count - len(placed), 0)]
