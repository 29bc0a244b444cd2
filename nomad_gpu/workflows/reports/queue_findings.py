"""What `queue` learns from the nodes: the teams, who is in the way, and what is half placed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from nomad_gpu.cluster.explain import rivals
from nomad_gpu.cluster.explain.in_the_way import InTheWay, described
from nomad_gpu.cluster.explain.rivals import HalfPlaced, JobKey
from nomad_gpu.cluster.explain.team_limit import is_held_back, limits_on
from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.updates import with_replaced
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.cluster.scheduling.matching import node_needs
from nomad_gpu.cluster.teams.cards import CardCounter
from nomad_gpu.cluster.teams.settings import LIMIT, WEIGHT, Team
from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.core.on_demand.messages import Board, State
from nomad_gpu.errors import ForbiddenError, Problem
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.queue import parent_of
from nomad_gpu.workflows.cluster.room import read_advice
from nomad_gpu.workflows.cluster.snapshot import read_cluster, with_needs_of
from nomad_gpu.workflows.cluster.teams import TeamReport, team_reports, visible_teams

_MOST_ADVISED = 5  # jobs that differ in what they wait for
_MOST_CONSIDERED = 20  # likewise, since a limit may hold the first ones back
_NOT_ENFORCED = Problem(
    f"{LIMIT} and {WEIGHT} have no effect, since no node has on-demand GPUs",
    "set mig_on_demand or share.on_demand on the nodes",
)


@dataclass
class QueueFindings:
    """The findings on one queue."""

    counter: CardCounter = field(default_factory=lambda: CardCounter(()))
    teams: list[TeamReport] = field(default_factory=list)
    in_the_way: dict[GroupKey, InTheWay] = field(default_factory=dict)  # by a job's first group
    half_placed: dict[JobKey, HalfPlaced] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def read_findings(
    http: NomadHttp,
    asks: Sequence[Ask],
    namespace: str | None,
    board: Board | None,
    sees_all: bool,
    now: float,
    known: Sequence[Node] | None,
) -> QueueFindings:
    """The findings on the asks, which are in their order, for one namespace or for all.

    With nodes that are `known`, and have only their holders, nobody is found in the way. Without
    them, a lone team with no settings is left out.
    """
    teams, found = visible_teams(http), QueueFindings()
    states = {note.key: note.state for note in board.notes} if board else {}
    cleared_for = {note.key for note in board.notes if note.is_clearing} if board else set()
    shown = {name: team for name, team in teams.items() if namespace in (None, name)}
    found.problems += (problem for team in shown.values() for problem in team.problems)
    has_settings = any(team != Team() for team in shown.values())
    planned = [a for a in asks if a.key in states and states[a.key] is not State.UNSUITED]
    found.problems += filter(None, [rivals.left_to_nomad(planned)])
    if not (known is not None or asks or has_settings or len(teams) > 1 or not sees_all):
        return found
    with suppress(ForbiddenError, UnjudgedError):  # as for a token that may not read the nodes
        if known is not None:
            nodes = with_needs_of(http, known, asks[:1])
        else:
            nodes = read_cluster(http, asks[:1], with_cards=bool(asks)).nodes
        if has_settings and not any(node.has_on_demand for node in nodes):
            found.problems.append(_NOT_ENFORCED)
        own = with_replaced([a for a in asks if namespace in (None, a.job.namespace)], nodes)
        found.half_placed = rivals.half_placed(own, nodes)
        jobs = _different_jobs([a for a in own if a.key not in cleared_for], states)
        nodes = with_needs_of(http, nodes, [ask for job in jobs for ask in job])
        found.counter = CardCounter(nodes)
        reports = team_reports(nodes, asks, teams, board, sees_all, with_lone=known is not None)
        found.teams = [each for each in reports if namespace in (None, each.namespace)]
        if known is not None:
            return found
        jobs = [j for j in jobs if not (board and _is_held_back(j, teams, nodes))]
        if jobs:
            advice, _ = read_advice(http, nodes, jobs[:_MOST_ADVISED], now)
            for each in advice:
                if words := described(each, now, board is not None, sees_all):
                    found.in_the_way[each.asks[0].key] = words
        found.problems += filter(None, [_deadlock(http, found.half_placed, nodes)])
    return found


def _different_jobs(asks: Sequence[Ask], states: Mapping[GroupKey, State]) -> list[list[Ask]]:
    """The asks of the first jobs that wait for room, less any job that is like an earlier one."""
    by_job: dict[JobKey, list[Ask]] = defaultdict(list)
    for ask in (ask for ask in asks if ask.phase is Phase.BLOCKED):
        if states.get(ask.key) not in (State.MAKING, State.BACKED_OFF):
            by_job[ask.key[:2]].append(ask)
    different: dict[object, list[Ask]] = {}
    for (namespace, _), own in by_job.items():
        needs = tuple((a.count, a.group.requests, node_needs(a.job, a.group)) for a in own)
        different.setdefault((namespace, needs), own)
        if len(different) == _MOST_CONSIDERED:
            break
    return list(different.values())


def _is_held_back(asks: Sequence[Ask], teams: Mapping[str, Team], nodes: Sequence[Node]) -> bool:
    limits = limits_on(asks, teams.get(asks[0].job.namespace, Team()), nodes)
    return all(is_held_back(ask, limits) for ask in asks)


def _deadlock(
    http: NomadHttp, half_placed: Mapping[JobKey, HalfPlaced], nodes: Sequence[Node]
) -> Problem | None:
    """The problem of two jobs that hold each other up. A sweep's children are not looked at."""
    jobs = (each for each in half_placed.values() if not parent_of(each.job.id))
    compared = list(islice(jobs, rivals.MOST_COMPARED))
    if len(compared) < 2:
        return None
    nodes = with_needs_of(http, nodes, [ask for each in compared for ask in each.waiting])
    return rivals.holding_each_other_up(compared, Draft(nodes))
