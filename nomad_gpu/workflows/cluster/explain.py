"""The explanation of a job: our reading of its `device` blocks, and the scheduler's verdict."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.cluster.explain.finding import Finding
from nomad_gpu.cluster.explain.verdicts import GroupVerdict, explain, explain_without_nodes
from nomad_gpu.cluster.job import Ask, Job
from nomad_gpu.cluster.node import Node, unreadable_nodes
from nomad_gpu.cluster.planner.updates import in_update_order
from nomad_gpu.cluster.scheduling.limits import UnjudgedError, require_within_limits
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.on_demand.messages import Note, State
from nomad_gpu.errors import ForbiddenError, NomadError, Problem, RefusedError
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.acl import hidden_allocations
from nomad_gpu.nomad.cluster import read_gpu_nodes
from nomad_gpu.nomad.deployments import Deployments
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.job_spec import Spec, translated
from nomad_gpu.nomad.node_filters import MOST_VALUES, unjudged, with_verdicts
from nomad_gpu.workflows.cluster.board import read_board
from nomad_gpu.workflows.cluster.card_reports import reporting_nodes, with_reports
from nomad_gpu.workflows.remote.stop_reasons import Stop, recent_stops

_DEFAULT_REGION = "global"


@dataclass(frozen=True)
class Explanation:
    """Whether a job can be placed, and why, group by group."""

    job: Job
    groups: list[GroupVerdict]
    failures: dict[str, list[str]]  # the scheduler's reasons, by group
    despite: str  # how Nomad would place it even without free devices
    notes: list[str]
    stops: list[Stop]
    saw_nodes: bool = True  # if not, the verdict is the scheduler's alone
    on_demand: Mapping[str, Note] = field(default_factory=dict)  # the planner's word, by group
    is_forecast: bool = True  # whether that is only what it would say
    is_held_back: bool = False  # by its deployment, however much room there is

    @property
    def devices_fit(self) -> bool:
        return all(group.room == group.needed for group in self.groups)

    @property
    def has_verdict(self) -> bool:
        return bool(self.saw_nodes or self.failures or self.despite or self.is_held_back)

    @property
    def placeable(self) -> bool:
        if self.failures or self.is_held_back:
            return False
        return self.has_verdict and bool(self.devices_fit or self.despite)


def explain_job(http: NomadHttp, spec: Spec, registered: bool) -> Explanation:
    job = translated(spec)
    may_plan = True
    if job.region == _DEFAULT_REGION:
        # Nomad plans and runs such a job in the region of whichever agent is asked.
        may_plan = not registered or _is_agent_s_region(http)
        if not registered:
            http = http.in_region("")
    elif job.region:
        http = http.in_region(job.region)
    as_it_runs = registered and not spec.get("Stop")
    allocations = _allocations(http, job)
    placed, notes = allocations.placed, []
    problems = _deployment_problems(http, job) if as_it_runs else {}
    if registered and not as_it_runs:
        notes.append("the job is stopped, so this says whether it could be placed if run again")
    elif registered and spec.get("Status") == "dead" and not problems:
        notes.append("Nomad counts the job as ended, and will not place it unless it is run again")
    if (plan := _plan(http, spec) if may_plan else None) is None:
        plan = jobs.SchedulerPlan(jobs.recorded_failures(http, job) if as_it_runs else {})
        if not as_it_runs:
            why = "the token may not plan jobs" if may_plan else "this agent cannot plan there"
            notes.append(f"CPU, memory and ports were not checked, as {why}")
    wanted = {group.name: 1 if job.runs_everywhere else group.count for group in job.groups}
    met = {name for name, count in wanted.items() if placed[name] + plan.placements[name] >= count}
    # To the scheduler, a system job fails on every node that it does not run on.
    failures = {
        g: why for g, why in plan.failures.items() if not (job.runs_everywhere and g in met)
    }

    def needed(group: str) -> int:
        """How many allocations of the group must find devices."""
        if plan.canaries[group]:
            return plan.canaries[group]
        short = wanted[group] - placed[group] if as_it_runs else wanted[group]
        if short > 0:
            return short
        return 1 if group in failures else 0

    def replaced(nodes: Sequence[Node]) -> list[Allocation]:
        """The job's allocations that a new version takes over from. Canaries run beside them."""
        own = (a for node in nodes for a in node.allocations if a.group_key[:2] == job_key)
        old = (a for a in own if not as_it_runs or a.job_version < job.version)
        return in_update_order(a for a in old if a.wanted and a.group not in plan.canaries)

    job_key = job.namespace, job.id
    despite = ""
    if met == wanted.keys():
        despite = "by preempting other jobs" if plan.preempts else "as Nomad's own plan shows"
    counts = {name: needed(name) for name in wanted}
    # Nomad does place the canaries of a running deployment, and says so in its plan.
    held_back = {
        name: problem
        for name, problem in problems.items()
        if name not in met and name not in failures and not plan.canaries[name]
    }
    notes += dict.fromkeys(
        f"an allocation that is stopped is replaced only if there is room at once, since {problem}"
        for name, problem in problems.items()
        if name not in held_back
    )
    reporting = reporting_nodes(http)
    too_large = _why_too_large(job)
    nodes = None if too_large else _nodes(http, reporting)
    stops = recent_stops(http, job, allocations.moved, nodes or []) if registered else []
    if nodes is not None:
        nodes, unchecked = _with_node_rules(http, job, nodes)
        notes = [*hidden_allocations(http), *unreadable_nodes(nodes), *unchecked, *notes]
        groups = explain(job, nodes, counts, replaced(nodes))
        result = _held_back(Explanation(job, groups, failures, despite, notes, stops), held_back)
        if result.placeable or held_back:
            return result
        return _with_on_demand(result, http, nodes, replaced(nodes), reporting, as_it_runs)
    if not (failures or despite or stops or held_back):
        raise too_large or RefusedError(
            "the token may not read nodes, and Nomad's scheduler gave it no verdict on the job",
            fix="set NOMAD_TOKEN to one that has node:read",
        )
    notes.append(
        f"this is only the scheduler's verdict, and nothing is made on demand: {too_large}"
        if too_large
        else "the token lacks node:read, so this is the scheduler's verdict, with no GPU seen"
    )
    groups = explain_without_nodes(job, counts)
    result = Explanation(job, groups, failures, despite, notes, stops, saw_nodes=False)
    return _held_back(result, held_back)


def _deployment_problems(http: NomadHttp, job: Job) -> dict[str, Problem]:
    """By group, why the job's deployment keeps Nomad from filling a gap."""
    if job.kind != "service":
        return {}
    deployments = Deployments(http, job.namespace, job.id)
    return {g.name: problem for g in job.groups if (problem := deployments.problem(g.name))}


def _held_back(result: Explanation, problems: Mapping[str, Problem]) -> Explanation:
    """Adds the deployment as the first reason why each of those groups is short."""
    groups = []
    for group in result.groups:
        findings = group.findings
        if problem := problems.get(group.name):
            text = f"Nomad will not place what this group lacks, since {problem.cause}."
            findings = [Finding(text, problem.fix[:1].upper() + problem.fix[1:]), *findings]
        groups.append(replace(group, findings=findings))
    return replace(result, groups=groups, is_held_back=bool(problems))


def _why_too_large(job: Job) -> UnjudgedError | None:
    try:
        require_within_limits(job.groups)
    except UnjudgedError as error:
        return UnjudgedError(f"the job was not judged, as {error.cause}", fix=error.fix)
    return None


def _with_on_demand(
    result: Explanation,
    http: NomadHttp,
    nodes: Sequence[Node],
    replaced: Sequence[Allocation],
    reporting: Collection[str],
    is_waiting: bool,
) -> Explanation:
    """Adds what would be made for the job. For one that waits, the planner's own word counts."""
    if not reporting and any(node.has_on_demand for node in nodes):
        note = "some GPUs are made on demand, but the token may not read what could be made"
        return replace(result, notes=[*result.notes, note])
    if reporting and result.job.runs_everywhere:
        note = "nothing is made on demand for a system job, and `mig apply` takes a GPU off demand"
        return replace(result, notes=[*result.notes, note])
    job, needed = result.job, {group.name: group.needed for group in result.groups}
    nodes, unread = with_reports(
        http, nodes, reporting, [Ask(job, g) for g in job.groups if g.requests]
    )
    result = replace(result, notes=[*result.notes, *unread])
    if not any(node.report for node in nodes):
        return result
    result = replace(result, groups=explain(job, nodes, needed, replaced))
    plans = {group.name: group.on_demand for group in result.groups if group.on_demand}
    if not plans:
        return result
    planner = read_board(http)
    notes = planner.board.notes if planner.board and is_waiting else ()
    said = {n.group: n for n in notes if (n.namespace, n.job) == (job.namespace, job.id)}
    plans |= said
    short = [group.name for group in result.groups if group.room < group.needed]
    plans = {
        name: note
        for name, note in plans.items()
        if name in short or note.state is State.BACKED_OFF
    }
    made = {name for name, note in plans.items() if note.served >= note.queued}
    result = replace(
        result,
        groups=[_in_view_of(group, plans.get(group.name)) for group in result.groups],
        failures={name: why for name, why in result.failures.items() if name not in made},
        notes=[*result.notes, *([str(planner.problem)] if planner.problem else [])],
        on_demand=plans,
        is_forecast=not said,
    )
    if planner.board and made and made == set(short):
        return replace(result, despite="once its devices have been made on demand")
    return result


def _in_view_of(group: GroupVerdict, note: Note | None) -> GroupVerdict:
    """Drops the advice to change a job or a layout, where the planner can serve the group.

    What lists the holders stays, for a group that has to wait for them.
    """
    if note is None or (note.state is State.UNSUITED and not note.fix):
        return group

    def remaining(findings: list[Finding]) -> list[Finding]:
        return [each for each in findings if each.details and note.served < note.queued]

    asks = [replace(ask, findings=remaining(ask.findings)) for ask in group.asks]
    return replace(group, asks=asks, findings=remaining(group.findings))


def _is_agent_s_region(http: NomadHttp) -> bool:
    """Whether the client's region is the agent's own. Any token may ask for a region's leader."""
    return http.get("/v1/status/leader", str) == http.in_region("").get("/v1/status/leader", str)


def _allocations(http: NomadHttp, job: Job) -> jobs.Allocations:
    """The first request about the job, so the one that meets a wrong namespace or region."""
    try:
        return jobs.allocations(http, job)
    except ForbiddenError as error:
        raise jobs.refusal_in(http, job.namespace, error) from None
    except NomadError as error:
        if job.region and error.status:
            raise error.within(f'in region "{job.region}"') from None
        raise


def _nodes(http: NomadHttp, reporting: Collection[str]) -> list[Node] | None:
    """The nodes that have GPUs, or None if the token may not read nodes."""
    try:
        return read_gpu_nodes(http, also=lambda node: node.id in reporting)
    except ForbiddenError:
        return None


def _with_node_rules(http: NomadHttp, job: Job, nodes: list[Node]) -> tuple[list[Node], list[str]]:
    """The hosts with their verdicts on the job's rules, and a note on each rule that lacks some."""
    rules = [rule for group in job.groups for rule in group.constraints]
    rules += [affinity.rule for group in job.groups for affinity in group.affinities]
    nodes = with_verdicts(http, nodes, rules)
    assumed = dict.fromkeys(unjudged(nodes, rules), True)
    notes = [
        f"the nodes have over {MOST_VALUES} values for {rule}, so some were taken to meet it"
        for rule in assumed
    ]
    return [replace(node, verdicts={**assumed, **node.verdicts}) for node in nodes], notes


def _plan(http: NomadHttp, spec: Spec) -> jobs.SchedulerPlan | None:
    """The scheduler's plan, or None if the token may not plan."""
    try:
        return jobs.plan(http, spec)
    except ForbiddenError:
        return None
    except NomadError as error:
        if error.status is None:
            raise
        raise RefusedError(f"Nomad refuses the job: {error.answer}") from None
