"""Says whether a job's `device` blocks can be met, and if not, why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain import no_effect
from nomad_gpu.cluster.explain.causes import causes
from nomad_gpu.cluster.explain.finding import Finding
from nomad_gpu.cluster.explain.pitfalls import pitfalls
from nomad_gpu.cluster.explain.shortages import occupied, ways_out
from nomad_gpu.cluster.job import DeviceRequest, Job, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling import matching as placement


@dataclass(frozen=True)
class Fit:
    """A device group on one node that has enough free for a request."""

    node: str
    group: str
    free: int
    total: int


@dataclass(frozen=True)
class RequestVerdict:
    """The verdict on one `device` block: where it fits, or else why it fits nowhere."""

    task: str
    ask: DeviceRequest
    fits: list[Fit]
    findings: list[Finding]


@dataclass(frozen=True)
class GroupVerdict:
    """The verdict on one task group: how many of its allocations the free devices allow."""

    name: str
    needed: int  # allocations still to place
    room: int  # how many of them the devices allow
    asks: list[RequestVerdict]
    findings: list[Finding]
    warnings: list[tuple[str, Finding]]  # with the task, or none for the whole group


def explain(job: Job, nodes: Sequence[Node], needed: Mapping[str, int]) -> list[GroupVerdict]:
    """A verdict for each task group. `needed` is how many allocations of each are to be placed."""
    taken: placement.Taken = set()
    groups = [device_group for node in nodes for device_group in node.device_groups]

    def choice(group: TaskGroup) -> int:
        free = [sum(fit.free for fit in _fits(request, groups)) for request in group.requests]
        return min(free, default=0)

    # Those with the least choice go first, or another could take their only device.
    ordered = sorted(job.groups, key=choice)
    verdicts = {each.name: _judge(job, each, nodes, needed[each.name], taken) for each in ordered}
    return [verdicts[group.name] for group in job.groups]


def explain_without_nodes(job: Job, needed: Mapping[str, int]) -> list[GroupVerdict]:
    """What the job alone shows. Devices are not judged, so every group is said to have room."""
    verdicts = []
    for group in job.groups:
        count = needed[group.name]
        asks = [RequestVerdict(t.name, ask, [], []) for t in group.tasks for ask in t.requests]
        verdicts.append(GroupVerdict(group.name, count, count, asks, [], _warnings(group, [])))
    return verdicts


def _judge(
    job: Job, group: TaskGroup, nodes: Sequence[Node], needed: int, taken: placement.Taken
) -> GroupVerdict:
    excluded = {node: why for node in nodes if (why := placement.why_excluded(node, job, group))}
    usable = [node for node in nodes if node not in excluded]
    groups = [device_group for node in usable for device_group in node.device_groups]
    room = needed
    if group.requests:
        most_per_node = 1 if _wants_distinct_hosts(group) else needed
        room = placement.place(group, usable, needed, most_per_node, taken)
    verdicts = []
    for task in group.tasks:
        for request in task.requests:
            fits = _fits(request, groups)
            reasons = causes(request, groups, excluded, needed) if needed and not fits else []
            verdicts.append(RequestVerdict(task.name, request, fits, reasons))
    findings = []
    if room < needed and all(each.fits for each in verdicts):
        findings = _too_little_room(group, min(verdicts, key=_spare), groups, room, needed)
    return GroupVerdict(group.name, needed, room, verdicts, findings, _warnings(group, usable))


def _too_little_room(
    group: TaskGroup,
    scarcest: RequestVerdict,
    groups: Sequence[DeviceGroup],
    room: int,
    needed: int,
) -> list[Finding]:
    """For a group whose blocks each fit somewhere, but not as often as it needs."""
    if room and _wants_distinct_hosts(group):
        problem = (
            f"With distinct_hosts, each of its {needed} allocations needs a node of its own, "
            f"and there are free devices on only {room}."
        )
        return [occupied(scarcest.ask, groups, problem)]
    if room:
        problem = f"There are free devices for only {room} of its {needed} allocations."
    else:
        problem = "Each block fits alone, but no node has room for all that the job asks for."
    each = group.requests.count(scarcest.ask)
    others = ways_out(scarcest.ask, groups, (needed - room) * each, already=room * each)
    return [occupied(scarcest.ask, groups, problem), *others]


def _warnings(group: TaskGroup, nodes: Sequence[Node]) -> list[tuple[str, Finding]]:
    groups = [device_group for node in nodes for device_group in node.device_groups]
    warnings = [("", each) for each in no_effect.in_group(group, nodes)]
    for task in group.tasks:
        warnings += [(task.name, each) for each in pitfalls(task, groups)]
        for request in task.requests:
            warnings += [(task.name, each) for each in no_effect.in_request(request, groups)]
    return warnings


def _wants_distinct_hosts(group: TaskGroup) -> bool:
    return any(
        rule.operator == "distinct_hosts" and rule.right != "false" for rule in group.constraints
    )


def _fits(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> list[Fit]:
    return [
        Fit(group.node, group.full_name, free, len(group.ids))
        for group in placement.matching(groups, request)
        if (free := len(placement.free_ids(group, request))) >= request.count > 0
    ]


def _spare(verdict: RequestVerdict) -> int:
    """How many times the request could be met from what is free."""
    return sum(fit.free // verdict.ask.count for fit in verdict.fits)
