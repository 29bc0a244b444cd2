"""Finds the allocations that a waiting update will replace. Nomad only counts those."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.node import Node
from nomad_gpu.core.allocations import Allocation


def with_replaced(asks: Sequence[Ask], nodes: Sequence[Node]) -> list[Ask]:
    """The asks, each blocked one with the allocations of older versions that it replaces."""
    updated = {ask.key for ask in asks if ask.phase is Phase.BLOCKED and ask.job.version}
    live = defaultdict(list)
    for node in nodes if updated else ():
        for each in node.allocations:
            if each.wanted and each.group_key in updated:
                live[each.group_key].append(each)
    return [replace(a, replaces=_replaced(a, live[a.key])) if a.key in live else a for a in asks]


def _replaced(ask: Ask, live: Sequence[Allocation]) -> tuple[Allocation, ...]:
    """The old allocations that Nomad takes next."""
    old = [each for each in live if each.job_version < ask.job.version]
    if len(live) - len(old) < ask.group.canaries:  # those run beside the old ones
        return ()
    missing = max(ask.group.count - len(live), 0)
    return tuple(in_update_order(old)[: max(ask.count - missing, 0)])


def in_update_order(allocations: Iterable[Allocation]) -> list[Allocation]:
    """A group's allocations by the numbers in their names, which is how an update takes them."""
    return sorted(allocations, key=lambda each: (len(each.name), each.name))
