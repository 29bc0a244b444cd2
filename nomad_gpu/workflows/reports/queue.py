"""The report of the task groups that wait for GPUs."""

from collections.abc import Sequence
from dataclasses import replace

from msgspec import Struct

from nomad_gpu.cluster.explain.in_the_way import InTheWay, command_for
from nomad_gpu.cluster.job import Ask, Constraint, DeviceRequest
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.order import in_queue_order, positions
from nomad_gpu.cluster.scheduling.constraints import ATTRIBUTE, EQUALS, MIG_PROFILE
from nomad_gpu.cluster.teams.cards import CardCounter
from nomad_gpu.core.on_demand.messages import Board, Note, State
from nomad_gpu.nomad.acl import require_namespace, sees_every_namespace
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.queue import QueueReader, parent_of
from nomad_gpu.text import Timestamp
from nomad_gpu.workflows.cluster.board import PlannerNews, read_board_for
from nomad_gpu.workflows.cluster.never_served import notes_of_never_served
from nomad_gpu.workflows.cluster.teams import TeamReport
from nomad_gpu.workflows.reports.queue_findings import QueueFindings, read_findings

_OWN_JOBS_ONLY = (
    "the token cannot read every namespace, and no planner counts the others' jobs for it, so "
    "more may be waiting ahead of these"
)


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
    parent: str | None = None  # the parameterized or periodic job that launched it
    half_placed: bool = False  # other allocations of its job have their GPUs
    running: int = 0  # how many, if so
    all_or_nothing: bool = False
    in_the_way: InTheWay | None = None  # of its job; looked for only for the first few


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
    sees_every_namespace: bool = True
    positions_count_all: bool = True  # or else they leave out the jobs that the token cannot see
    teams: list[TeamReport] = []


def read_queue(
    http: NomadHttp,
    namespace: str | None = None,
    reader: QueueReader | None = None,
    with_findings: bool = False,
    known: Sequence[Node] | None = None,
) -> QueueReport:
    """The groups that wait, in one namespace or in all, each with the planner's word on it.

    A caller that asks again and again passes the same `reader`, which then reads each job once.
    `with_findings` also reads the nodes, for the teams and for who is in the way. A caller that
    passes the nodes as `known` is not told who is in the way.
    """
    reader = reader or QueueReader(http)
    asks, sees_all = reader.read(), sees_every_namespace(http)
    if namespace and not sees_all:
        require_namespace(http, namespace)
    news = read_board_for(
        http, {a.job.namespace for a in asks if namespace in (None, a.job.namespace)}
    )
    board, now, waiting = news.board, news.now(), []
    notes = {note.key: note for note in board.notes} if board else {}
    asks = [replace(a, since=notes[a.key].since) if a.key in notes else a for a in asks]
    found = QueueFindings()
    if with_findings:
        in_order = _in_order(asks, board, found.counter)
        found = read_findings(http, in_order, namespace, board, sees_all, now, known)
    asks = _in_order(asks, board, found.counter)
    places = positions(ask.key for ask in asks)
    if board and not sees_all:  # only the planner can count the jobs that are hidden
        places = {key: note.position for key, note in notes.items()}
    text = _without_a_note(news)
    # A planner of an older release finds a sized request unsuited, and does not say why.
    vague = {key for key, note in notes.items() if note.state is State.UNSUITED and not note.fix}
    unexplained = [a for a in asks if namespace in (None, a.job.namespace)]
    unexplained = [a for a in unexplained if a.key in vague or not board]
    never = notes_of_never_served(http, unexplained, known)
    notes |= {note.key: note for note in never}
    for ask in (ask for ask in asks if namespace in (None, ask.job.namespace)):
        note = notes.get(ask.key) or Note(*ask.key, ask.count, ask.since, State.UNPLANNED, text)
        waiting.append(_waiting(ask, note, places.get(ask.key), found))
    left_out = [each for each in reader.unjudged if namespace in (None, each.namespace)]
    warnings = [str(each) for each in (news.problem, *left_out, *found.problems) if each]
    counts_all = sees_all or board is not None
    if waiting and not counts_all:
        warnings.append(_OWN_JOBS_ONLY)
    unjudged = [UnjudgedJob(u.namespace, u.job, str(u.problem)) for u in left_out]
    planner = board.node if board else None
    return QueueReport(
        planner, Timestamp(now), waiting, unjudged, warnings, sees_all, counts_all, found.teams
    )


def _in_order(asks: Sequence[Ask], board: Board | None, counter: CardCounter) -> list[Ask]:
    """The asks in the planner's order: as on its board, or as it will put them once it has all."""
    places = {note.key: at for at, note in enumerate(board.notes)} if board else {}
    standings = {each.namespace: each for each in board.teams} if board else {}
    if len(standings) > 1 and all(ask.key in places for ask in asks):
        return sorted(asks, key=lambda ask: places[ask.key])
    return in_queue_order(asks, standings, counter.wanted)


def _without_a_note(news: PlannerNews) -> str:
    """The status of a group of which no planner has said anything."""
    if news.board:
        return "the planner has not said yet"
    if news.problem and not news.is_hidden:
        return "no planner is at work"
    return "Nomad has not placed it yet"


def _waiting(ask: Ask, note: Note, position: int | None, found: QueueFindings) -> WaitingGroup:
    devices = [_wanted(task.name, each) for task in ask.group.tasks for each in task.requests]
    status, since = str(note), Timestamp(note.since)
    if not note.fix and note.state in (State.UNSUITED, State.BACKED_OFF, State.UNPLANNED):
        status += f"; see `{command_for('explain', ask.job)}`"
    rank, parent = ask.job.priority, parent_of(note.job)
    group = WaitingGroup(
        *note.key, rank, ask.count, since, devices, note.state, status, position, parent
    )
    if half := found.half_placed.get(ask.key[:2]):
        group.half_placed, group.running = True, len(half.running)
    group.all_or_nothing, group.in_the_way = ask.is_all_or_nothing, found.in_the_way.get(ask.key)
    return group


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
