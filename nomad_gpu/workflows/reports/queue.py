"""The report of the task groups that wait for GPUs."""

import shlex
import time
from dataclasses import replace

from msgspec import Struct

from nomad_gpu.cluster.job import Ask, Constraint, DeviceRequest
from nomad_gpu.cluster.planner.order import by_priority_and_age, positions
from nomad_gpu.cluster.scheduling.constraints import ATTRIBUTE, EQUALS, MIG_PROFILE
from nomad_gpu.core.on_demand.messages import BOARD_PERIOD, Note, State
from nomad_gpu.nomad.acl import hidden_allocations
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.text import Timestamp
from nomad_gpu.workflows.cluster.board import read_board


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
    position: int | None = None  # of its job in the queue, from 1; None if that is not known yet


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


def read_queue(http: NomadHttp, namespace: str | None = None) -> QueueReport:
    """The groups that wait, in one namespace or in all, each with the planner's word on it."""
    news, reader = read_board(http), QueueReader(http)
    board, now, waiting = news.board, time.time(), []
    if board:  # it was written lately, whatever this machine's clock says
        now = min(max(now, news.written_at), news.written_at + BOARD_PERIOD)
    notes = {note.key: note for note in board.notes} if board else {}
    asks = [replace(a, since=notes[a.key].since) if a.key in notes else a for a in reader.read()]
    text = "the planner has not said yet" if board else "no planner is at work"
    asks = by_priority_and_age(asks)
    places = positions(ask.key for ask in asks)
    for ask in (ask for ask in asks if namespace in (None, ask.job.namespace)):
        note = notes.get(ask.key) or Note(*ask.key, ask.count, ask.since, State.UNPLANNED, text)
        waiting.append(_waiting(ask, note))
        waiting[-1].position = places[ask.key]
    warnings = [str(each) for each in (news.problem, *reader.unjudged) if each]
    if hidden_allocations(http):
        warnings.append("the token cannot read every namespace, so more jobs may be waiting")
    unjudged = [UnjudgedJob(u.namespace, u.job, str(u.problem)) for u in reader.unjudged]
    return QueueReport(board.node if board else None, Timestamp(now), waiting, unjudged, warnings)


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
