"""Says whether a job's `device` blocks can be met, and if not, why."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain import no_effect
from nomad_gpu.cluster.explain.causes import causes
from nomad_gpu.cluster.explain.finding import Finding
from nomad_gpu.cluster.explain.pitfalls import pitfalls
from nomad_gpu.cluster.explain.shortages import occupied, ways_out
from nomad_gpu.cluster.job import Ask, DeviceRequest, Job, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner import wording
from nomad_gpu.cluster.scheduling.draft import Draft, Placement, Placements
from nomad_gpu.cluster.scheduling.matching import free_ids, matching
from nomad_gpu.cluster.scheduling.node_draft import Lack, Refusal
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.on_demand.messages import Note, State


@dataclass(frozen=True)
class FreeGroup:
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
    fits: list[FreeGroup]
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
    on_demand: Note | None = None  # what would be made for it, if it were the only one to wait


def explain(
    job: Job,
    nodes: Sequence[Node],
    needed: Mapping[str, int],
    replaced: Sequence[Allocation] = (),
) -> list[GroupVerdict]:
    """A verdict for each task group. `needed` is how many allocations of each are to be placed.

    The `replaced` are the job's live allocations that those take over from, in Nomad's order.
    """
    draft = Draft(nodes)
    asks = []
    for group in job.groups:
        old = tuple(each for each in replaced if each.group == group.name)
        asks.append(Ask(job, group, needed[group.name], old[: needed[group.name]]))
    succeeded = {old.id for ask in asks for old in ask.replaces}
    for surplus in (each for each in replaced if each.id not in succeeded):
        draft.remove(surplus)
    gone = {each.id for each in replaced}
    vacated = {
        n: n.running([a for a in n.allocations if a.id not in gone])
        for n in nodes
        if n.device_groups
    }
    offered = [group for node in vacated.values() for group in node.device_groups]

    def choice(ask: Ask) -> int:
        free = [sum(fit.free for fit in _fits(request, offered)) for request in ask.group.requests]
        return min(free, default=0)

    # Those with the least choice go first, or another could take their only device.
    verdicts = {
        a.group.name: _judge(a, draft, list(vacated.values())) for a in sorted(asks, key=choice)
    }
    return [verdicts[group.name] for group in job.groups]


def roll_out(draft: Draft, ask: Ask) -> Placements:
    """Places an ask as a rolling update does: an old allocation ends as its successor is placed."""
    found: list[Placement] = []
    for old in ask.replaces:
        one = draft.place(replace(ask, count=1, replaces=(old,)))
        if one.refusal:
            return Placements(found, one.refusal)
        found += one.found
        draft.remove(old)
    rest = draft.place(replace(ask, count=ask.count - len(found), replaces=()))
    return Placements(found + rest.found, rest.refusal)


def explain_without_nodes(job: Job, needed: Mapping[str, int]) -> list[GroupVerdict]:
    """What the job alone shows. Devices are not judged, so every group is said to have room."""
    verdicts = []
    for group in job.groups:
        count = needed[group.name]
        asks = [RequestVerdict(t.name, ask, [], []) for t in group.tasks for ask in t.requests]
        verdicts.append(GroupVerdict(group.name, count, count, asks, [], _warnings(group, [])))
    return verdicts


def _judge(ask: Ask, draft: Draft, nodes: Sequence[Node]) -> GroupVerdict:
    group, needed, exclusions = ask.group, ask.count, draft.exclusions(ask)
    excluded = {node: why for node in nodes if (why := exclusions[node])}
    usable = [node for node in nodes if node not in excluded]
    groups = [each for node in usable for each in node.device_groups]
    room, refusal, note = needed, None, None
    if group.requests:
        found, refusal = roll_out(draft, ask)
        to_make = [placement for placement in found if not placement.is_on_offer]
        room = len(found) - len(to_make)
        if room < needed and (draft.shapes or draft.obstacles):
            note = _on_demand(replace(ask, count=needed - room), to_make, refusal, draft)
    verdicts = []
    for task in group.tasks:
        for request in task.requests:
            fits = _fits(request, groups)
            reasons = causes(request, groups, excluded, needed) if needed and not fits else []
            verdicts.append(RequestVerdict(task.name, request, fits, reasons))
    findings = []
    if room < needed and all(each.fits for each in verdicts):
        findings = _too_little_room(group, min(verdicts, key=_spare), groups, room, needed)
        if refusal and refusal.lack in (Lack.VOLUME, Lack.PORT, Lack.AMOUNTS):
            findings = [Finding(f"{refusal}.")]
    return GroupVerdict(
        group.name, needed, room, verdicts, findings, _warnings(group, usable), note
    )


def _on_demand(ask: Ask, found: Sequence[Placement], refusal: Refusal | None, draft: Draft) -> Note:
    """What the planner would say of the allocations that the devices on offer leave over."""
    if found:
        return Note(*ask.key, ask.count, 0.0, State.MAKING, wording.served(ask, found), len(found))
    state, problem = wording.Reasons(draft).why_not(ask, refusal)
    return Note(*ask.key, ask.count, 0.0, state, problem.cause, fix=problem.fix)


def _too_little_room(
    group: TaskGroup,
    scarcest: RequestVerdict,
    groups: Sequence[DeviceGroup],
    room: int,
    needed: int,
) -> list[Finding]:
    """For a group whose blocks each fit somewhere, but not as often as it needs."""
    if room and group.apart_from:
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


def _fits(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> list[FreeGroup]:
    return [
        FreeGroup(group.node, group.full_name, free, len(group.ids))
        for group in matching(groups, request)
        if (free := len(free_ids(group, request))) >= request.count > 0
    ]


def _spare(verdict: RequestVerdict) -> int:
    """How many times the request could be met from what is free."""
    return sum(fit.free // verdict.ask.count for fit in verdict.fits)
