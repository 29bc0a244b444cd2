"""Forecasts where the replacements of some allocations would go, if those were stopped now.

Each ask here is for one replacement. Another job can take its place before it does.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.matching import free_ids, matching
from nomad_gpu.cluster.scheduling.node_draft import Lack
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.errors import Problem

_KIND_RANKS = {"service": 0, "system": 1, "batch": 2}


class Destination(Enum):
    """Where a replacement would go. The values are JSON output."""

    ELSEWHERE = "elsewhere"  # on a device that is free now, or that is made before the stop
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
    node: Node | None = None  # where there is room for it
    why: str = ""  # there is none, or that is not known
    warning: str = ""
    deployment_problem: Problem | None = None  # why only a device that is free now is a place
    timing: str = ""  # when it would be stopped, for the operator
    needs_making: bool = False  # its device is to be made on demand, and is not on offer yet

    @property
    def has_place(self) -> bool:
        return self.destination.is_a_place

    @property
    def has_place_now(self) -> bool:
        """Whether it may be stopped without first waiting for a device to be made."""
        return self.has_place and not self.needs_making

    @property
    def verdict(self) -> str:
        """What to say after the allocation's name."""
        if self.destination is Destination.NOWHERE:
            return f"has nowhere to go: {self.why}"
        if self.destination is Destination.UNKNOWN:
            return f"may have nowhere to go: {self.why}"
        if self.destination is Destination.NEW_LAYOUT:
            return "fits on the new layout"
        if self.node and self.needs_making:
            return f"has room on {self.node.name}, where a device would be made for it"
        return f"has room on {self.node.name}" if self.node else "has room"

    def __str__(self) -> str:
        return f"{self.allocation} {self.verdict}"


def forecast(
    asks: Sequence[Ask], nodes: Sequence[Node], future: Node | None, queue: Sequence[Ask] = ()
) -> list[Forecast]:
    """A forecast for each ask. No two are given the same place.

    In `nodes`, the devices that go are unavailable. `future` is the allocations' own node with its
    new layout, if it is getting one, and the `queue` competes for that.
    """
    draft, ordered = Draft(nodes), sorted(asks, key=_rank)
    if draft.shapes:  # what is free is given out first, before it can be made into something else
        as_it_is = Draft([replace(node, report=None) for node in nodes])
        served = {_old(ask).id for ask in ordered if _elsewhere(ask, as_it_is).has_place}
        ordered.sort(key=lambda ask: (_rank(ask), _old(ask).id not in served))
    found = {_old(ask).id: _elsewhere(ask, draft) for ask in ordered}
    if future:
        for ask in asks:
            draft.remove(_old(ask))
        unplaced = [ask for ask in asks if not found[_old(ask).id].has_place]
        lasting = [a for a in unplaced if not (a.deployment_problem or _old(a).is_batch)]
        # A batch job usually finishes before it is stopped, so it gets only what is left.
        for some in (lasting, [ask for ask in unplaced if _old(ask).kind == "batch"]):
            found |= {f.allocation.id: f for f in _on_new_layout(some, future, draft, queue)}
    results = []
    for ask in asks:
        own = found[_old(ask).id]
        if ask.doubt and own.has_place:
            own = Forecast(_old(ask), Destination.UNKNOWN, why=ask.doubt)
        warning = _one_card_warning(ask, [future, *nodes] if future else nodes)
        results.append(replace(own, warning=warning, deployment_problem=ask.deployment_problem))
    return results


def _old(ask: Ask) -> Allocation:
    return ask.replaces[0]


def _rank(ask: Ask) -> tuple[bool, bool, int]:
    """The key by which asks get their places.

    A replacement that already waits takes the first, and those that get only one try go next.
    """
    old = _old(ask)
    return not old.moved, not ask.deployment_problem, _KIND_RANKS.get(old.kind, len(_KIND_RANKS))


def _by_group(asks: Sequence[Ask]) -> list[list[Ask]]:
    groups = defaultdict(list)
    for ask in asks:
        groups[ask.key].append(ask)
    return list(groups.values())


def _elsewhere(ask: Ask, draft: Draft) -> Forecast:
    """The forecast for one ask without any new layout. Its place is taken in the draft."""
    old, unchecked = _old(ask), ask.group.unchecked
    if old.kind == "sysbatch":
        return Forecast(old, Destination.NOWHERE, why="Nomad does not rerun a sysbatch job")
    own = None
    if old.is_system or unchecked:  # only its own node is known to meet such a need
        own = next((node for node in draft.nodes if node.id == old.node), None)
        if own is None:
            return Forecast(old, Destination.UNKNOWN, why="its own node was not found")
    found, refusal = draft.place(ask, only_on=own)
    if found:
        making = bool(found[0].steps)  # a report cannot show that Nomad would give it a device
        return Forecast(old, Destination.ELSEWHERE, found[0].node, needs_making=making)
    destination, why = Destination.NOWHERE, str(refusal)
    if old.is_system:
        if refusal and refusal.lack is Lack.DEVICE:
            why = "it is a system job, and this node has no other free device that suits it"
    elif unchecked and (found := draft.fork().place(ask).found):
        destination = Destination.UNKNOWN
        why = f"{found[0].node.name} has room, but the job also needs {unchecked}"
    if problem := ask.deployment_problem:
        why += f", and Nomad will not place it later, since {problem}"
    return Forecast(old, destination, why=why)


def _on_new_layout(
    asks: Sequence[Ask], future: Node, draft: Draft, queue: Sequence[Ask]
) -> list[Forecast]:
    """The forecasts of the asks that fit there. They all wait for it at once, and so compete."""

    def choices(ask: Ask) -> int:
        return sum(len(matching(future.device_groups, request)) for request in ask.group.requests)

    before, found = draft.fork(), []
    fitting = [ask for ask in sorted(asks, key=choices) if draft.place(ask, future).found]
    for members in _by_group(fitting):
        rivals = [ask for ask in (*fitting, *queue) if ask.key != members[0].key]
        sure, takers = _fit_when_last(members, rivals, future, before.fork())
        found += [Forecast(_old(ask), Destination.NEW_LAYOUT, future) for ask in members[:sure]]
        why = f"it fits on the new layout, but {' or '.join(takers[:3])} could take its place there"
        found += [Forecast(_old(ask), Destination.UNKNOWN, why=why) for ask in members[sure:]]
    return found


def _fit_when_last(
    members: Sequence[Ask], rivals: Sequence[Ask], future: Node, trial: Draft
) -> tuple[int, list[str]]:
    """How many of a group fit if Nomad places its rivals first, and the jobs that then get in.

    Priority is left out, since schedulers work side by side.
    """
    groups, requests = future.device_groups, members[0].group.requests
    needed = {group for request in requests for group in matching(groups, request)}
    worst = replace(future, device_groups=tuple(sorted(groups, key=lambda g: g not in needed)))
    takers = [f'job "{rival.job.id}"' for rival in rivals if trial.place(rival, worst).found]
    sure = sum(len(trial.place(ask, worst).found) for ask in members)
    return sure, list(dict.fromkeys(takers)) or ["another job"]


def _one_card_warning(ask: Ask, nodes: Sequence[Node]) -> str:
    """A warning if a request for several GPUs could be met by MIG instances of a single card."""
    for request in (each for each in ask.group.requests if each.count > 1):
        for node in nodes:
            for group in matching(node.device_groups, request):
                free = free_ids(group, request)
                if group.is_shared or not group.profile or len(free) < request.count:
                    continue
                if max(Counter(device_id.pci_bus_id for device_id in free).values()) > 1:
                    return (
                        f"{_old(ask)} asks for {request.count} GPUs, and could get "
                        f"{group.profile} slices of one card on {node.name}; to prevent that, add "
                        'the constraint ${device.attr.mig} = "false" to its device block'
                    )
    return ""
