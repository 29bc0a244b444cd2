"""The report of the task groups that wait for GPUs."""

import shlex

from msgspec import Struct

from nomad_gpu.cluster.job import Ask, Constraint, DeviceRequest
from nomad_gpu.cluster.scheduling.constraints import ATTRIBUTE, EQUALS, MIG_PROFILE
from nomad_gpu.core.on_demand.messages import Note, State
from nomad_gpu.nomad.acl import hidden_allocations
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.text import Timestamp
from nomad_gpu.workflows.cluster.board import read_queue_and_plans


class WantedDevices(Struct):
    """One `device` block of a group that waits."""

    task: str
    name: str
    count: int
    constraints: list[str]
    in_brief: str  # such as `2 gpu-mig (memory >= 20 GiB)`


class WaitingGroup(Struct):
    """A task group that waits, and what is being done about it."""

    namespace: str
    job: str
    group: str
    priority: int
    queued: int
    since: Timestamp
    devices: list[WantedDevices]
    state: State
    status: str


class UnjudgedJob(Struct):
    """A job that could not be judged, and why."""

    namespace: str
    job: str
    status: str


class QueueReport(Struct):
    """The groups that wait, in the planner's order."""

    planner: str | None  # the name of the node that it runs on
    now: Timestamp  # by the servers' clock
    waiting: list[WaitingGroup]
    unjudged: list[UnjudgedJob]
    warnings: list[str]


def read_queue(http: NomadHttp) -> QueueReport:
    found = read_queue_and_plans(http)
    warnings = [str(each) for each in (found.planner.problem, *found.unjudged) if each]
    if hidden_allocations(http):
        warnings.append("the token cannot read every namespace, so more jobs may be waiting")
    planner = found.planner.board.node if found.planner.board else None
    waiting = [_waiting(*entry) for entry in found.entries]
    unjudged = [UnjudgedJob(each.namespace, each.job, str(each.problem)) for each in found.unjudged]
    return QueueReport(planner, Timestamp(found.now), waiting, unjudged, warnings)


def _waiting(ask: Ask, note: Note) -> WaitingGroup:
    devices = [_wanted(task.name, each) for task in ask.group.tasks for each in task.requests]
    status, since = str(note), Timestamp(note.since)
    if not note.fix and note.state in (State.UNSUITED, State.BACKED_OFF, State.UNPLANNED):
        namespace = [] if note.namespace == "default" else ["--namespace", note.namespace]
        status += f"; see `{shlex.join(['nomad-gpu', 'explain', note.job, *namespace])}`"
    return WaitingGroup(*note.key, ask.job.priority, ask.count, since, devices, note.state, status)


def _wanted(task: str, request: DeviceRequest) -> WantedDevices:
    brief = f"{request.count} {request.name.removeprefix('nvidia/')}"
    if rules := request.constraints:
        brief += f" ({', '.join(map(_in_brief, rules))})"
    return WantedDevices(task, request.name, request.count, list(map(str, rules)), brief)


def _in_brief(rule: Constraint) -> str:
    if rule.left == MIG_PROFILE and rule.operator in EQUALS:
        return rule.right
    name = rule.left.removeprefix(ATTRIBUTE).removeprefix("${device.").removesuffix("}")
    return f"{name} {rule.operator} {rule.right}".rstrip()
