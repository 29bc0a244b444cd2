"""Plans the moves that make room for one waiting job, or says why there are none to make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nomad_gpu.cluster.explain.in_the_way import InTheWay, command_for, described
from nomad_gpu.cluster.explain.team_limit import is_held_back, limits_on
from nomad_gpu.cluster.job import Ask, Job, Phase
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.updates import with_replaced
from nomad_gpu.cluster.room.advice import Advice, Fate, first_to_take
from nomad_gpu.cluster.room.clearing import MOST_ALLOCATIONS
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.core.on_demand.messages import Board, State
from nomad_gpu.errors import Problem, RefusedError
from nomad_gpu.nomad.acl import sees_every_namespace
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.text import plural
from nomad_gpu.workflows.cluster.board import PlannerNews, read_board_for
from nomad_gpu.workflows.cluster.room import read_advice
from nomad_gpu.workflows.cluster.snapshot import read_cluster, with_needs_of
from nomad_gpu.workflows.cluster.teams import visible_teams

OPERATOR_FIX = "use a token with the policy that this release's `nomad-gpu policy operator` prints"

_MOST_SERVICES = 200
_MOST_AHEAD = 20  # waiting task groups that are tried in the room


@dataclass(frozen=True)
class RoomPlan:
    """What is in a job's way, and whether `make-room` can move it."""

    advice: Advice
    in_the_way: InTheWay
    refusal: Problem | None
    warnings: list[str]


def plan_room(http: NomadHttp, job: Job) -> RoomPlan:
    """The plan for a job. Raises RefusedError if nobody is in its way."""
    if not sees_every_namespace(http):
        cause = "the token cannot read every namespace, so it cannot see all that is in the way"
        raise RefusedError(cause, fix=OPERATOR_FIX)
    reader, key = QueueReader(http, stale=False), (job.namespace, job.id)
    queue = [ask for ask in reader.read() if ask.phase is Phase.BLOCKED]
    name, see = f'job "{job.id}"', f"see `{command_for('explain', job)}`"
    if unjudged := next((u for u in reader.unjudged if (u.namespace, u.job) == key), None):
        raise RefusedError(str(unjudged))
    if not (asks := [ask for ask in queue if ask.key[:2] == key]):
        raise RefusedError(f"{name} does not wait for a GPU", fix=see)
    news, cluster = read_board_for(http, [job.namespace]), read_cluster(http, asks)
    if news.is_hidden or cluster.lacks_reports:
        raise RefusedError("the token may not read what the planner does", fix=OPERATOR_FIX)
    asks = with_replaced(asks, cluster.nodes)
    if news.board:
        asks = _within_limit(http, asks, cluster.nodes)
    ahead, now = _ahead_of(job, queue, news.board), news.now()
    nodes = with_needs_of(http, cluster.nodes, ahead)
    (advice,), draft = read_advice(http, nodes, [asks], now, _MOST_SERVICES, MOST_ALLOCATIONS)
    in_the_way = described(advice, now, news.board is not None, sees_all=True)
    if in_the_way is None and advice.with_room and not _lacks_a_part(advice):
        cause = f"{name} already has room, unless the jobs ahead of it need that"
        raise RefusedError(cause, fix="see `nomad-gpu queue` for what it waits for")
    if in_the_way is None:
        raise RefusedError(f"no move of other work would give {name} a place", fix=see)
    refusal, warnings = why_nothing_moves(advice, in_the_way, news), list(cluster.warnings)
    if not refusal and advice.left_out:
        warnings.append(f"{plural(advice.left_out, 'more allocation')} of it would still wait")
    if not refusal and (rival := first_to_take(draft, advice, ahead)):
        fix = "make room for that first, or give this one a higher priority"
        warnings.append(f"{rival.name} is ahead of it in the queue, and may take the room; {fix}")
    return RoomPlan(advice, in_the_way, refusal, warnings)


def _lacks_a_part(advice: Advice) -> bool:
    return bool(advice.left_out) and any(ask.is_all_or_nothing for ask in advice.asks)


def _within_limit(http: NomadHttp, asks: Sequence[Ask], nodes: Sequence[Node]) -> list[Ask]:
    """The asks for as much as the job's team may have. Raises RefusedError if that is nothing."""
    job = asks[0].job
    limits = limits_on(asks, visible_teams(http).get(job.namespace, Team()), nodes)
    if all(is_held_back(ask, limits) for ask in asks):
        problem = limits[asks[0].group.name].problem
        fix = problem.fix or "wait for its team's other jobs to end, or have the limit raised"
        raise RefusedError(f'room would not help job "{job.id}", as {problem.cause}', fix=fix)
    counts = {name: over.allowed for name, over in limits.items()}
    allowed = (replace(ask, count=counts.get(ask.group.name, ask.count)) for ask in asks)
    return [ask for ask in allowed if ask.count]


def _ahead_of(job: Job, queue: Sequence[Ask], board: Board | None) -> list[Ask]:
    """The first asks that the planner serves before the job, and that wait for room."""
    asks, ahead = {ask.key: ask for ask in queue}, []
    for note in board.notes if board else ():
        if note.key[:2] == (job.namespace, job.id):
            break
        if note.key in asks and note.state in (State.NO_ROOM, State.KEEPING_ROOM):
            ahead.append(asks[note.key])
    return ahead[:_MOST_AHEAD]


def why_nothing_moves(advice: Advice, in_the_way: InTheWay, news: PlannerNews) -> Problem | None:
    """Why nothing is moved, if that is so."""
    step = in_the_way.next_step
    if staying := advice.with_fate(Fate.STAYS):
        return Problem(f"{staying[0].allocation} {staying[0].why_it_stays}", step)
    if fixed := advice.with_fate(Fate.NEEDS_DRAIN):
        return Problem(f"{fixed[0].allocation} is on a GPU that is not on demand", step)
    if not advice.is_doable and advice.with_fate(Fate.FINISHES):
        return Problem("batch work is in the way, which this never stops", step)
    if not advice.is_doable:
        return Problem("what is in the way has been stopped already", step)
    if news.board is None:
        return news.problem or Problem("no planner is at work", step)
    if not news.board.revision:
        cause = f"the planner, on {news.board.node}, is of a release that moves nothing"
        return Problem(cause, "upgrade nomad-gpu on every node that has on-demand GPUs")
    return None
