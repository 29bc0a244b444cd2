"""The explanation of a job: one placement on a draft, held against what Nomad says of the job."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nomad_gpu.cluster.explain.finding import Finding
from nomad_gpu.cluster.explain.in_the_way import InTheWay, described
from nomad_gpu.cluster.explain.meta_keys import meta_problems
from nomad_gpu.cluster.explain.report import Explanation, GroupVerdict, OnDemandVerdict
from nomad_gpu.cluster.explain.team_limit import is_held_back, limits_on, under_limit
from nomad_gpu.cluster.explain.verdicts import explain, unplaced
from nomad_gpu.cluster.job import Ask, Job, Phase, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.updates import in_update_order
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.core.on_demand.messages import Note, State
from nomad_gpu.errors import ForbiddenError, Problem, RefusedError
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.acl import USER_POLICIES, sees_every_namespace
from nomad_gpu.nomad.deployments import Deployments
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.job_spec import Spec, translated
from nomad_gpu.workflows.cluster.board import PlannerNews, read_board_for
from nomad_gpu.workflows.cluster.room import read_advice
from nomad_gpu.workflows.cluster.snapshot import ClusterSnapshot, read_cluster
from nomad_gpu.workflows.cluster.teams import visible_teams
from nomad_gpu.workflows.remote.stop_reasons import recent_stops

_ENDED = "Nomad counts the job as ended, and will not place it unless it is run again"
_STOPPED = "the job is stopped, so this says whether it could be placed if run again"
_ONE_TRY = "an allocation that is stopped is replaced only if there is room at once"


class _GroupStanding(NamedTuple):
    """What Nomad says of one task group."""

    needed: int  # allocations still to place
    has_gaps: bool  # those join the ones that run, and replace none
    is_met: bool  # by what runs, with what the scheduler would place
    failures: list[str]  # the scheduler's reasons for leaving it short
    held_back: Problem | None  # why its deployment has the scheduler not even try


def explain_job(http: NomadHttp, spec: Spec, registered: bool) -> Explanation:
    """The explanation of a job that Nomad has, if it is `registered`, or else of one in a file."""
    job, is_live = translated(spec), registered and not spec.get("Stop")
    http, may_plan = _in_its_region(http, job, registered)
    placed, moved = jobs.allocations(http, job)
    problems = _deployment_problems(http, job) if is_live else {}
    notes = [_STOPPED] if registered and not is_live else []
    if is_live and spec.get("Status") == "dead" and not problems:
        notes.append(_ENDED)
    if (plan := jobs.plan(http, spec) if may_plan else None) is None:
        plan = jobs.recorded_plan(http, job, placed, is_live)
        if not is_live:
            why = "the token may not plan jobs" if may_plan else "this agent cannot plan there"
            notes.append(
                f"preemption and the needs that only Nomad can check are left out, as {why}"
            )
    nomad = {
        group.name: _standing(
            job, group, placed[group.name], plan, is_live, problems.get(group.name)
        )
        for group in job.groups
    }
    unheld = (problem for name, problem in problems.items() if not nomad[name].held_back)
    notes += dict.fromkeys(f"{_ONE_TRY}, since {problem}" for problem in unheld)

    is_met = all(each.is_met for each in nomad.values())
    cluster, unseen = _read_nodes(http, job, with_cards=not is_met or bool(plan.in_steps))
    nodes = cluster.nodes
    notes += cluster.warnings
    stops = recent_stops(http, job, moved, nodes) if registered else []
    if not unseen:
        needed = {name: each.needed for name, each in nomad.items()}
        beside = [name for name, each in nomad.items() if each.has_gaps]
        groups = explain(job, nodes, needed, beside, plan.canaries)
        # Nomad 1.11 leaves a system job's failures out of its placements, where 1.9 counts them.
        # A plan does not say which it does, so the draft decides whether any placement is real.
        for group in groups if job.kind == "system" else ():
            if group.name in plan.to_place and group.devices and not group.lacks:
                nomad[group.name] = nomad[group.name]._replace(is_met=True, failures=[])
    elif is_met or stops or any(each.failures or each.held_back for each in nomad.values()):
        notes.append(f"this is only the scheduler's verdict, since {unseen}")
        groups = [unplaced(group, nomad[group.name].needed) for group in job.groups]
    else:
        raise RefusedError(f"Nomad's scheduler gave no verdict, and {unseen.cause}", fix=unseen.fix)

    has_reports = any(node.report for node in nodes)
    planner = read_board_for(http, [job.namespace]) if has_reports else PlannerNews()
    notes += [str(planner.problem)] if planner.problem else []
    said = {n.key: n for n in planner.board.notes} if planner.board and is_live else {}
    groups = [
        _in_view_of(g, nomad[g.name], said.get((job.namespace, job.id, g.name))) for g in groups
    ]
    asks = _asks(job, nomad, nodes)
    team = Team()
    if asks and any(node.has_on_demand for node in nodes):  # only the planner keeps to a limit
        team = visible_teams(http).get(job.namespace, team)
    notes += map(str, (*team.problems, *meta_problems(job)))
    limited = limits_on(asks, team, nodes)
    groups = [under_limit(group, limited.get(group.name)) for group in groups]
    in_the_way = None
    is_cleared_for = any(said[ask.key].is_clearing for ask in asks if ask.key in said)
    if is_live and spec.get("Status") != "dead" and not (job.runs_everywhere or is_cleared_for):
        waiting = [a for a in asks if _waits(nomad[a.group.name]) and not is_held_back(a, limited)]
        in_the_way = _in_the_way(http, waiting, groups, nodes, planner)
    placeable, how = _verdict(groups, nomad, plan, has_planner=planner.board is not None)
    is_hidden = cluster.lacks_reports or (planner.is_hidden and any(g.on_demand for g in groups))
    if is_hidden and not placeable and _may_be_served(job, nomad):
        how = "has no place now, and this token cannot see whether one would be made on demand"
    fit = None if unseen else all(group.room_for == group.to_place for group in groups)
    summary = f'Job "{job.id}" {how}.'
    return Explanation(
        job.id, job.namespace, placeable, summary, fit, groups, stops, notes, in_the_way
    )


def _asks(job: Job, nomad: Mapping[str, _GroupStanding], nodes: Sequence[Node]) -> list[Ask]:
    """An ask for each group that has allocations with GPUs to place."""
    asks = []
    for group in (each for each in job.groups if each.requests and nomad[each.name].needed):
        own, key = nomad[group.name], (job.namespace, job.id, group.name)
        live = (a for node in nodes for a in node.allocations if a.group_key == key and a.wanted)
        replaced = () if own.has_gaps or group.canaries else in_update_order(live)[: own.needed]
        asks.append(Ask(job, group, own.needed, tuple(replaced), Phase.BLOCKED))
    return asks


def _waits(group: _GroupStanding) -> bool:
    return not (group.is_met or group.held_back)


def _in_the_way(
    http: NomadHttp,
    waiting: Sequence[Ask],
    groups: Sequence[GroupVerdict],
    nodes: Sequence[Node],
    planner: PlannerNews,
) -> InTheWay | None:
    """Who is in the way of the groups that wait, if any of them lacks room and is not served."""
    passed = State.MAKING, State.BACKED_OFF
    short = {
        g.name for g in groups if g.lacks and not (g.on_demand and g.on_demand.state in passed)
    }
    if not any(ask.group.name in short for ask in waiting):
        return None
    now = planner.now()
    (advice,), _ = read_advice(http, nodes, [waiting], now)
    return described(advice, now, planner.board is not None, sees_every_namespace(http))


def _in_its_region(http: NomadHttp, job: Job, registered: bool) -> tuple[NomadHttp, bool]:
    """The client for the job's region, and whether a plan that is asked for is made there."""
    if job.region != "global":
        return http.in_region(job.region) if job.region else http, True
    # Nomad plans and runs such a job in the region of whichever agent is asked.
    own, leader = http.in_region(""), "/v1/status/leader"
    return (http, http.get(leader, str) == own.get(leader, str)) if registered else (own, True)


def _deployment_problems(http: NomadHttp, job: Job) -> dict[str, Problem]:
    """By group, why the job's deployment keeps Nomad from filling a gap."""
    deployments = Deployments(http, job.namespace, job.id)
    groups = job.groups if job.kind == "service" else ()
    return {g.name: problem for g in groups if (problem := deployments.problem(g.name))}


def _standing(
    job: Job,
    group: TaskGroup,
    placed: int,
    plan: jobs.SchedulerPlan,
    is_live: bool,
    deployment_problem: Problem | None,
) -> _GroupStanding:
    wanted, canaries = 1 if job.runs_everywhere else group.count, plan.canaries[group.name]
    is_met = placed + plan.placements[group.name] >= wanted
    # To the scheduler, a system job fails on every node that it does not run on.
    failures = [] if job.runs_everywhere and is_met else plan.failures.get(group.name, [])
    short = wanted - placed if is_live else wanted
    needed = canaries or max(short, 1 if failures else 0)
    # Nomad does place the canaries of a running deployment, and says so in its plan.
    held_back = None if is_met or failures or canaries else deployment_problem
    return _GroupStanding(
        needed, is_live and short > 0, is_met and not failures, failures, held_back
    )


def _read_nodes(
    http: NomadHttp, job: Job, with_cards: bool
) -> tuple[ClusterSnapshot, Problem | None]:
    """The GPU nodes, or else why the job cannot be judged on them."""
    try:
        return read_cluster(http, [Ask(job, group) for group in job.groups], with_cards), None
    except UnjudgedError as error:
        problem = Problem(f"the job was not judged, as {error.cause}", error.fix)
        return ClusterSnapshot([], []), problem
    except ForbiddenError:
        fix = f"set NOMAD_TOKEN to one that has node:read, as with {USER_POLICIES}"
        return ClusterSnapshot([], [], lacks_reports=True), Problem(
            "the token lacks node:read", fix
        )


def _may_be_served(job: Job, nomad: Mapping[str, _GroupStanding]) -> bool:
    """Whether a planner would look at each of the job's groups that has no place."""
    short = [group for group in job.groups if not nomad[group.name].is_met]
    is_held_back = any(each.held_back for each in nomad.values())
    return all(group.requests for group in short) and not (job.runs_everywhere or is_held_back)


def _in_view_of(group: GroupVerdict, nomad: _GroupStanding, note: Note | None) -> GroupVerdict:
    """A group's verdict with what the scheduler, its deployment and the planner say of it."""
    if note and (group.on_demand or note.state is State.BACKED_OFF):
        # Where the draft has found no room either, its findings already say what to do.
        is_known = group.on_demand and group.on_demand.state is note.state is State.NO_ROOM
        status = group.on_demand.status if group.on_demand and is_known else str(note)
        word = OnDemandVerdict(note.state, status, note.served >= note.queued, is_forecast=False)
        group = replace(group, on_demand=word)
    if problem := nomad.held_back:
        cause = f"Nomad will not place what this group lacks, since {problem.cause}"
        problems = [Finding.of(replace(problem, cause=cause)), *group.problems]
        group = replace(group, problems=problems, on_demand=None)
    is_served = group.on_demand and group.on_demand.serves_all
    return replace(group, scheduler=[] if is_served else nomad.failures)


def _verdict(
    groups: Sequence[GroupVerdict],
    nomad: Mapping[str, _GroupStanding],
    plan: jobs.SchedulerPlan,
    has_planner: bool,
) -> tuple[bool, str]:
    """Whether the job can be placed, and that as the end of a sentence."""
    is_coming = any(g.on_demand and g.on_demand.state is State.KEEPING_ROOM for g in groups)
    cannot, how = "cannot be placed yet" if is_coming else "cannot be placed", ""
    if any(group.scheduler or nomad[group.name].held_back for group in groups):
        return False, cannot
    for group in (g for g in groups if g.on_demand or g.lacks or g.room_for is None):
        # A plan of an update's first step does not show that the others will follow.
        is_doubted = group.name in plan.in_steps and group.room_for is not None
        if group.on_demand and group.on_demand.serves_all and has_planner:
            how = ", once its devices have been made on demand"
        elif nomad[group.name].is_met and not is_doubted:
            how = ", by preempting other jobs" if plan.preempts else ", as Nomad's own plan shows"
        else:
            return False, "was not judged" if group.room_for is None else cannot
    if not any(group.to_place for group in groups):
        return True, "has nothing left to place"
    return True, f"can be placed{how}"
