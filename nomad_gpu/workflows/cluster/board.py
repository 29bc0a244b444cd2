"""Reads the planner's board, where it says that it is at work, and what it does for each job."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import msgspec

from nomad_gpu.cluster.planner.order import with_positions
from nomad_gpu.core.on_demand.messages import (
    AT_WORK,
    BOARD,
    BOARD_PERIOD,
    BOARDS,
    FORMAT,
    LOCK,
    Board,
    Note,
    Standing,
)
from nomad_gpu.errors import ForbiddenError, Problem
from nomad_gpu.nomad.acl import USER_POLICY_FIX
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.variables import ListedVariable, Variables, decoded
from nomad_gpu.text import timestamp

_FOLDER = "on-demand/"  # of the board, the lock, the reports and the orders
_SILENT_AFTER = 3 * BOARD_PERIOD
_FORBIDDEN = "the token may not read what the planner does"


@dataclass(frozen=True)
class PlannerNews:
    """The board of a planner that is at work, or else why there is none to go by."""

    board: Board | None = None
    problem: Problem | None = None  # none with no board: the cluster has never had a planner
    written_at: float = 0.0  # of the board, by the servers' clock
    is_hidden: bool = False  # there is no board, but a planner may be at work all the same

    def now(self) -> float:
        """The servers' time. A board was written lately, whatever this machine's clock says."""
        if self.board is None:
            return time.time()
        return min(max(time.time(), self.written_at), self.written_at + BOARD_PERIOD)


def read_board(http: NomadHttp) -> PlannerNews:
    """The board of every namespace, for a node's token."""
    try:
        return _read(Variables(http), BOARD)
    except ForbiddenError:
        fix = "apply the policy that this release's `nomad-gpu policy` prints for it"
        return PlannerNews(problem=Problem(_FORBIDDEN, fix), is_hidden=True)


def read_board_for(http: NomadHttp, namespaces: Collection[str]) -> PlannerNews:
    """A board with the notes of at least those namespaces, for a person's token."""
    try:
        return _read(Variables(http), BOARD)
    except ForbiddenError:
        pass
    try:
        return _read_as_a_team(Variables(http), namespaces)
    except ForbiddenError:
        return PlannerNews(problem=Problem(_FORBIDDEN, USER_POLICY_FIX), is_hidden=True)


def _read_as_a_team(variables: Variables, namespaces: Collection[str]) -> PlannerNews:
    news = _read(variables, AT_WORK)
    if news.board is None:
        # Only a management token is shown whether the lock is held.
        if variables.read(LOCK, stale=True) is None:
            return news
        cause = "the planner has stopped, or is of a release that tells a team's token nothing"
        fix = "run `nomad-gpu doctor` on an on-demand node, and upgrade those that are behind"
        return PlannerNews(problem=Problem(cause, fix), is_hidden=True)
    notes: tuple[Note, ...] = ()
    teams: tuple[Standing, ...] = ()
    for namespace in sorted(namespaces):
        if own := decoded(variables.read(BOARDS + namespace, stale=True), Board):
            notes, teams = notes + own.notes, teams + own.teams
    return replace(news, board=msgspec.structs.replace(news.board, notes=notes, teams=teams))


def _read(variables: Variables, path: str) -> PlannerNews:
    document = variables.read(path, stale=True)
    if document is None:
        return PlannerNews()
    board = decoded(document, Board)
    if board is None or board.format != FORMAT:
        return PlannerNews(problem=Problem("the planner is of a newer release", "upgrade this one"))
    listed = variables.under(_FOLDER, stale=True)
    if _is_abandoned(path, {_FOLDER + name: each for name, each in listed.items()}):
        when = timestamp(document.written_at)
        cause = f"no planner is at work; the last, on {board.node}, fell silent at {when}"
        return PlannerNews(problem=Problem(cause, "run `nomad-gpu doctor` on an on-demand node"))
    if board.notes and not board.notes[0].position:  # as an older planner writes them
        board = msgspec.structs.replace(board, notes=tuple(with_positions(board.notes)))
    return PlannerNews(board, written_at=document.written_at)


def _is_abandoned(path: str, listed: Mapping[str, ListedVariable]) -> bool:
    """Whether the board's writer has since lost its lock, or has not kept up with the nodes.

    Nomad releases the lock of a planner that is gone, which moves the lock's index.
    """
    board, lock = listed.get(path), listed.get(LOCK)
    if board is None:
        return False
    if lock and lock.ModifyIndex > board.ModifyIndex:
        return True
    later = (each for each in listed.values() if each.ModifyIndex > board.ModifyIndex)
    return any(each.ModifyTime - board.ModifyTime > _SILENT_AFTER * 1e9 for each in later)
