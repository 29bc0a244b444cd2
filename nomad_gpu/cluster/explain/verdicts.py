"""Places a job on a draft, and says for each task group where it fits, or why it does not."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from nomad_gpu.cluster.explain import no_effect, shortages
from nomad_gpu.cluster.explain.causes import causes, too_high
from nomad_gpu.cluster.explain.finding import Finding
from nomad_gpu.cluster.explain.never_served import groups_to_make, never_served
from nomad_gpu.cluster.explain.pitfalls import of_a_pin, pitfalls
from nomad_gpu.cluster.explain.report import (
    BlockVerdict,
    GroupVerdict,
    OnDemandVerdict,
    TaskWarning,
)
from nomad_gpu.cluster.explain.trial import JobDraft, Suppose, Trial, roll_out
from nomad_gpu.cluster.job import Ask, DeviceRequest, Job, TaskGroup
from nomad_gpu.cluster.node import Node, has_unread_cards
from nomad_gpu.cluster.planner import wording
from nomad_gpu.cluster.planner.updates import in_update_order
from nomad_gpu.cluster.scheduling.matching import large_enough, why_excluded
from nomad_gpu.core.on_demand.messages import State


def explain(
    job: Job,
    nodes: Sequence[Node],
    needed: Mapping[str, int],
    beside: Collection[str] = (),
    canaries: Collection[str] = (),
) -> list[GroupVerdict]:
    """A verdict for each task group. `needed` is how many allocations of each are to be placed.

    Those replace the group's running ones, except in the groups that have `canaries` to place, and
    those that are only to be filled up `beside` what runs.
    """
    live = [a for n in nodes for a in n.allocations if a.group_key[:2] == (job.namespace, job.id)]
    running, asks = {}, []
    for group in (group for group in job.groups if group.requests):
        name, count = group.name, needed[group.name]
        own = in_update_order(each for each in live if each.wanted and each.group == name)
        all_stay = job.runs_everywhere or name in canaries or count < group.count
        running[name] = tuple(own if all_stay else own[: group.count])
        oldest = tuple(sorted(running[name], key=lambda each: each.job_version))
        asks.append(Ask(job, group, count, () if name in (*beside, *canaries) else oldest[:count]))
    # Nomad first stops the allocations that the job has no more use for.
    staying = {each.id for own in running.values() for each in own}
    if surplus := {each.id for each in live if each.wanted and each.grants} - staying:
        nodes = [n.running([a for a in n.allocations if a.id not in surplus]) for n in nodes]
    job_draft, verdicts = cache(partial(JobDraft, nodes, asks)), {}
    for ask in asks:
        name, usable = ask.group.name, [n for n in nodes if not why_excluded(n, job, ask.group)]
        trial = Trial(job_draft, ask, usable, running[name], name in canaries)
        verdicts[name] = _judge(trial, nodes)
    together = [ask for ask in asks if ask.is_all_or_nothing and ask.count]
    if any(verdicts[ask.group.name].lacks for ask in together):
        for name in (ask.group.name for ask in together):
            verdicts[name] = _with_nothing_made(verdicts[name], together)
    return [verdicts.get(g.name) or unplaced(g, needed[g.name], needed[g.name]) for g in job.groups]


def unplaced(group: TaskGroup, needed: int, room_for: int | None = None) -> GroupVerdict:
    """The verdict that a task group gets by itself, with no node looked at."""
    blocks = [BlockVerdict(t.name, r.name, r.count) for t in group.tasks for r in t.requests]
    return GroupVerdict(group.name, needed, room_for, blocks, _warnings(group, []))


def _with_nothing_made(verdict: GroupVerdict, together: Sequence[Ask]) -> GroupVerdict:
    """The verdict on a group of a job that is all or nothing, and lacks a place for some part."""
    if not (verdict.on_demand and verdict.on_demand.state is State.MAKING):
        return verdict
    status = wording.with_parts(together, State.NO_ROOM, "there is no room")
    return replace(verdict, on_demand=OnDemandVerdict(State.NO_ROOM, status))


def _judge(trial: Trial, nodes: Sequence[Node]) -> GroupVerdict:
    group, count, draft = trial.ask.group, trial.ask.count, trial.fork()
    found, refusal = roll_out(draft, trial.ask)
    to_make = [placement for placement in found if not placement.is_on_offer]
    room_for, on_demand, is_for_the_planner = count, None, False
    if to_make or refusal:
        room_for = trial.job_draft(Suppose.DEVICES_ONLY).room[group.name]
    left_over = replace(trial.ask, count=count - len(found) + len(to_make), replaces=())
    never = {
        request: [finding]
        for task in group.tasks
        for request in task.requests
        if refusal and (finding := never_served(request, task, trial.ask, nodes))
    }
    if to_make:
        status = wording.served(left_over, to_make)
        on_demand, is_for_the_planner = OnDemandVerdict(State.MAKING, status, not refusal), True
    elif refusal and (draft.shapes or draft.obstacles) and not never:
        state, problem = wording.Reasons(draft).why_not(left_over, refusal)
        on_demand = OnDemandVerdict(state, str(problem))
        is_for_the_planner = state is not State.UNSUITED or bool(problem.fix)
    fits = {request: trial.fits(request) for request in group.requests}
    unmet = {r: findings for r, findings in never.items() if not fits[r]}
    if refusal and not unmet:
        unmet = {
            request: _why_unmet(trial, request, is_for_the_planner)
            + shortages.by_other_naming(trial, request)
            for request in fits
            if not fits[request]
        }
    problems = []
    if refusal and not unmet:
        scarcest = min(fits, key=lambda r: sum(fit.free // r.count for fit in fits[r]))
        problems = shortages.in_the_way(trial, scarcest)
        problems += [] if is_for_the_planner else shortages.ways_out(trial, scarcest)
    blocks = [
        BlockVerdict(task.name, r.name, r.count, fits[r], unmet.get(r, ()))
        for task in group.tasks
        for r in task.requests
    ]
    warnings = _warnings(group, trial.nodes, unmet)
    lacks = refusal.lack.name.lower() if refusal else None
    return GroupVerdict(group.name, count, room_for, blocks, warnings, problems, lacks, on_demand)


def _why_unmet(trial: Trial, request: DeviceRequest, is_for_the_planner: bool) -> list[Finding]:
    """The findings on a block that fits nowhere. One that the planner can serve has no mistake."""
    if request.sized:
        return shortages.in_the_way(trial, request)
    if is_for_the_planner:
        has_holders = large_enough(trial.groups, request) or not trial.is_hopeless
        return shortages.in_the_way(trial, request) if has_holders else too_high(trial, request)
    for other in set(trial.ask.group.requests) - {request}:
        if not large_enough(trial.groups, other):  # its mistake would hide every fix of this one
            trial = trial.edited(other, None)
    return causes(trial, request)


def _warnings(
    group: TaskGroup, nodes: Sequence[Node], unmet: Mapping[DeviceRequest, list[Finding]] = {}
) -> list[TaskWarning]:
    groups = [device_group for node in nodes for device_group in node.device_groups]
    warnings = [TaskWarning(**vars(each)) for each in no_effect.in_group(group, nodes)]
    for task in group.tasks:
        sized = {request.parts[1]: request for request in task.requests if request.sized}
        possible = groups + [g for each in sized.values() for g in groups_to_make(each, nodes)]
        found = list(pitfalls(task, possible))
        for request in task.requests:
            edits = [request, *(each.request for each in unmet.get(request, ()) if each.request)]
            if not (request.sized and has_unread_cards(nodes)):  # or others may be made for it
                found += no_effect.in_request(request, possible if request.sized else groups)
            found += of_a_pin(edits[-1], groups)
        warnings += (TaskWarning(**vars(each), task=task.name) for each in found)
    return warnings
