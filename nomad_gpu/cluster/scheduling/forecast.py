"""The outlook: where the replacements of some allocations would go, if those were stopped now.

It is a forecast: another job can take a place before the replacement does.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.booking import NO_DEVICE, Bookings, Mover, Waiting
from nomad_gpu.cluster.scheduling.matching import free_ids, matching
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.errors import Problem

_FIRST_CLAIMS = ("service", "system", "batch")


class Destination(Enum):
    """Where a replacement would go. The values are JSON output."""

    ELSEWHERE = "elsewhere"  # on a device that is free now
    NEW_LAYOUT = "new_layout"  # on one that the re-partition makes
    NOWHERE = "nowhere"
    UNKNOWN = "unknown"

    @property
    def is_a_place(self) -> bool:
        return self in (Destination.ELSEWHERE, Destination.NEW_LAYOUT)


@dataclass(frozen=True)
class Forecast:
    """What would become of one allocation."""

    allocation: Allocation
    destination: Destination
    host: Node | None = None  # where there is room for it
    why: str = ""  # there is none, or that is not known
    warning: str = ""
    deployment_problem: Problem | None = None  # why only a device that is free now is a place
    timing: str = ""  # when it would be stopped, for the operator

    @property
    def has_place(self) -> bool:
        return self.destination.is_a_place

    @property
    def verdict(self) -> str:
        """What to say after the allocation's name."""
        if self.destination is Destination.NOWHERE:
            return f"has nowhere to go: {self.why}"
        if self.destination is Destination.UNKNOWN:
            return f"may have nowhere to go: {self.why}"
        if self.destination is Destination.NEW_LAYOUT:
            return "fits on the new layout"
        return f"has room on {self.host.name}" if self.host else "has room"

    def __str__(self) -> str:
        return f"{self.allocation} {self.verdict}"


def prospects(
    movers: Sequence[Mover],
    nodes: Sequence[Node],
    future: Node | None,
    queue: Sequence[Waiting] = (),
) -> list[Forecast]:
    """One for each mover. No two are given the same place.

    In `hosts`, the devices that go are unavailable. `future` is the movers' own node with its new
    layout, if it is getting one, and the `queue` competes for that.
    """
    bookings = Bookings()
    found: dict[str, Forecast] = {}
    for members in _by_group(movers):
        found |= _on_present_devices(members, nodes, bookings)
    if future:
        bookings = bookings.after_all(movers)
        homeless = [mover for mover in movers if not found[mover.allocation.id].has_place]
        can_wait = [mover for mover in homeless if not mover.deployment_problem]
        lasting = [mover for mover in can_wait if not mover.allocation.is_batch]
        found |= _on_new_layout(lasting, future, bookings, queue)
        # A batch job usually finishes before it is stopped, so it gets only what is left.
        batch = [mover for mover in homeless if mover.allocation.kind == "batch"]
        found |= _on_new_layout(batch, future, bookings, queue)
    for mover in movers:
        if mover.doubt and found[mover.allocation.id].has_place:
            found |= _all([mover], Destination.UNKNOWN, mover.doubt)
    candidates = [future, *nodes] if future else nodes
    return [
        replace(
            found[mover.allocation.id],
            warning=_one_card_warning(mover, candidates),
            deployment_problem=mover.deployment_problem,
        )
        for mover in movers
    ]


def _by_group(movers: Sequence[Mover]) -> list[list[Mover]]:
    """The movers by task group, in the order in which they get their places.

    A replacement that already waits takes the first, and those that get only one try go next.
    """
    groups = defaultdict(list)
    for mover in movers:
        groups[mover.allocation.group_key].append(mover)
    ranks = {kind: rank for rank, kind in enumerate(_FIRST_CLAIMS)}

    def rank(members: Sequence[Mover]) -> tuple[bool, bool, int]:
        first = members[0]
        kind = ranks.get(first.allocation.kind, len(ranks))
        return not first.allocation.moved, not first.deployment_problem, kind

    return sorted(groups.values(), key=rank)


def _on_present_devices(
    members: Sequence[Mover], nodes: Sequence[Node], bookings: Bookings
) -> dict[str, Forecast]:
    """The prospects of one task group's allocations, without any new layout."""
    first, waiting, found = members[0], list(members), {}
    if first.allocation.kind == "sysbatch":
        return _all(members, Destination.NOWHERE, "Nomad does not rerun a sysbatch job")
    why, unsure = "no node has a free device that suits it", ""
    for node in nodes:
        is_own = node.id == first.allocation.node
        if first.job.runs_everywhere and not is_own:
            continue
        if first.needs.unjudged and not is_own:  # its own node is known to meet that need
            if waiting and not bookings.copy().book(first, node):
                unsure = f"{node.name} has room, but the job also needs {first.needs.unjudged}"
            continue
        while waiting and not (refusal := bookings.book(waiting[0], node)):
            allocation = waiting.pop(0).allocation
            found[allocation.id] = Forecast(allocation, Destination.ELSEWHERE, node)
        if not waiting:
            break
        if refusal != NO_DEVICE:
            why = f"{node.name} has a free device, but {refusal}"
    if problem := first.deployment_problem:
        destination = Destination.UNKNOWN if unsure else Destination.NOWHERE
        why = f"{unsure or why}, and Nomad will not place it later, since {problem}"
        return found | _all(waiting, destination, why)
    if unsure:
        return found | _all(waiting, Destination.UNKNOWN, unsure)
    if first.job.runs_everywhere and why.startswith("no node"):
        why = "it is a system job, and this node has no other free device that suits it"
    elif waiting and any(node.has_on_demand for node in nodes):
        why += ", though one may be made on demand once it waits"
    return found | _all(waiting, Destination.NOWHERE, why)


def _all(movers: Sequence[Mover], destination: Destination, why: str) -> dict[str, Forecast]:
    return {m.allocation.id: Forecast(m.allocation, destination, why=why) for m in movers}


def _on_new_layout(
    movers: Sequence[Mover], future: Node, bookings: Bookings, queue: Sequence[Waiting]
) -> dict[str, Forecast]:
    """The prospects of those that fit there. They all wait for it at once, and so compete."""

    def choices(mover: Mover) -> int:
        return sum(len(matching(future.device_groups, request)) for request in mover.group.requests)

    before = bookings.copy()
    fitting = [mover for mover in sorted(movers, key=choices) if not bookings.book(mover, future)]
    found = {}
    for members in _by_group(fitting):
        own = members[0].allocation.group_key
        rivals = [(mover, 1) for mover in fitting]
        rivals += [(each.as_mover(future.id), each.queued) for each in queue]
        rivals = [(mover, count) for mover, count in rivals if mover.allocation.group_key != own]
        sure, takers = _fit_when_last(members, rivals, future, before)
        for mover in members[:sure]:
            found[mover.allocation.id] = Forecast(mover.allocation, Destination.NEW_LAYOUT, future)
        why = f"it fits on the new layout, but {' or '.join(takers[:3])} could take its place there"
        found |= _all(members[sure:], Destination.UNKNOWN, why)
    return found


def _fit_when_last(
    members: Sequence[Mover], rivals: Sequence[tuple[Mover, int]], future: Node, bookings: Bookings
) -> tuple[int, list[str]]:
    """How many of a group fit if Nomad places its rivals first, and the jobs that then get in.

    Each rival comes with its number. Priority is left out, since schedulers work side by side.
    """
    needed = {
        group for ask in members[0].group.requests for group in matching(future.device_groups, ask)
    }
    groups = tuple(sorted(future.device_groups, key=lambda group: group not in needed))
    worst, trial, takers = replace(future, device_groups=groups), bookings.copy(), []
    for rival, count in rivals:
        for _ in range(count):
            if trial.book(rival, worst):
                break
            takers.append(f'job "{rival.job.id}"')
    sure = sum(not trial.book(mover, worst) for mover in members)
    return sure, list(dict.fromkeys(takers)) or ["another job"]


def _one_card_warning(mover: Mover, nodes: Sequence[Node]) -> str:
    """Set if a request for several GPUs could be met by MIG instances of a single card."""
    for request in (each for each in mover.group.requests if each.count > 1):
        for node in nodes:
            for group in matching(node.device_groups, request):
                free = free_ids(group, request)
                if group.is_shared or not group.profile or len(free) < request.count:
                    continue
                if max(Counter(device_id.pci_bus_id for device_id in free).values()) > 1:
                    return (
                        f"{mover.allocation} asks for {request.count} GPUs, and could get "
                        f"{group.profile} slices of one card on {node.name}; to prevent that, add "
                        'the constraint ${device.attr.mig} = "false" to its device block'
                    )
    return ""
