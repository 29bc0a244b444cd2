"""Reads how the teams stand, as one token may know it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from msgspec import Struct

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.teams.cards import CardCounter
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.cluster.teams.shares import standings_of
from nomad_gpu.core.on_demand.messages import Board
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.namespaces import read_teams


class TeamReport(Struct):
    """How one namespace stands, in cards. The fields are JSON output."""

    namespace: str
    held: float
    waiting: float  # what its waiting jobs want
    share: float | None  # None if that depends on jobs that the token cannot see
    weight: float
    limit: float | None


def visible_teams(http: NomadHttp) -> dict[str, Team]:
    """The settings of the namespaces that the token may list."""
    with suppress(ForbiddenError):
        return read_teams(http)
    return {}


def team_reports(
    nodes: Sequence[Node],
    asks: Sequence[Ask],
    teams: Mapping[str, Team],
    board: Board | None,
    sees_all: bool,
    with_lone: bool,
) -> list[TeamReport]:
    """The teams that hold GPUs, wait or have settings. `with_lone` keeps a lone one with none."""
    standings = standings_of(nodes, asks, teams, CardCounter(nodes))
    # A planner for which nothing waits does not look at who holds what.
    planned = {s.namespace: s for s in board.teams} if board and board.notes and asks else {}
    standings |= {name: each for name, each in planned.items() if name in standings}
    has_settings = any(team != Team() for team in teams.values())
    if len(standings) < 2 and not (has_settings or with_lone):
        return []
    return [
        TeamReport(
            name,
            round(each.held, 3),
            round(each.waiting, 3),
            round(each.share, 3) if sees_all or name in planned else None,
            each.weight,
            each.limit,
        )
        for name, each in standings.items()
        if name  # or else it stands for all that the token cannot see
    ]
