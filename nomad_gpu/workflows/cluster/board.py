"""The planner's board, on which it says that it is at work, and what it does for each job."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.planner.order import by_priority_and_age
from nomad_gpu.cluster.scheduling.limits import Unjudged
from nomad_gpu.core.offers.summary import REVISION
from nomad_gpu.core.on_demand.messages import BOARD, BOARD_PERIOD, FORMAT, LOCK, Board, Note, State
from nomad_gpu.errors import ForbiddenError, Problem
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.nomad.variables import ListedVariable, TooLargeError, Variables, decoded
from nomad_gpu.text import timestamp

_FOLDER = "on-demand/"  # of the board, the lock, the reports and the orders
_SILENT_AFTER = 3 * BOARD_PERIOD


@dataclass(frozen=True)
class PlannerNews:
    """The board of a planner that is at work, or else why there is none to go by."""

    board: Board | None = None
    problem: Problem | None = None  # none with no board: the cluster has never had a planner
    written_at: float = 0.0  # of the board, by the servers' clock


@dataclass(frozen=True)
class Queue:
    """The groups that wait for GPUs, in the planner's order, each with its word on them."""

    entries: list[tuple[Ask, Note]]
    planner: PlannerNews
    unjudged: list[Unjudged]
    now: float  # by the servers' clock, as nearly as that is known


def write_board(variables: Variables, node_name: str, notes: Sequence[Note]) -> None:
    while True:
        try:
            variables.write(BOARD, Board(FORMAT, node_name, tuple(notes), REVISION))
            return
        except TooLargeError:
            notes = notes[: len(notes) // 2]


def read_board(http: NomadHttp) -> PlannerNews:
    try:
        document = Variables(http).read(BOARD, stale=True)
        listed = Variables(http).under(_FOLDER, stale=True) if document else {}
    except ForbiddenError:
        fix = "apply the policy that this release's `nomad-gpu policy` prints for it"
        return PlannerNews(problem=Problem("the token may not read what the planner does", fix))
    if document is None:
        return PlannerNews()
    board = decoded(document, Board)
    if board is None or board.format != FORMAT:
        return PlannerNews(problem=Problem("the planner is of a newer release", "upgrade this one"))
    if _is_abandoned({_FOLDER + name: each for name, each in listed.items()}):
        when = timestamp(document.written_at)
        cause = f"no planner is at work; the last, on {board.node}, fell silent at {when}"
        return PlannerNews(problem=Problem(cause, "run `nomad-gpu doctor` on an on-demand node"))
    return PlannerNews(board, written_at=document.written_at)


def _is_abandoned(listed: Mapping[str, ListedVariable]) -> bool:
    """Whether the board's writer has since lost its lock, or has not kept up with the nodes.

    Nomad releases the lock of a planner that is gone, which moves the lock's index.
    """
    board, lock = listed.get(BOARD), listed.get(LOCK)
    if board is None:
        return False
    if lock and lock.ModifyIndex > board.ModifyIndex:
        return True
    later = (each for each in listed.values() if each.ModifyIndex > board.ModifyIndex)
    return any(each.ModifyTime - board.ModifyTime > _SILENT_AFTER * 1e9 for each in later)


def read_queue_and_plans(http: NomadHttp) -> Queue:
    planner = read_board(http)
    notes = {note.key: note for note in planner.board.notes} if planner.board else {}
    reader = QueueReader(http)
    asks = [replace(a, since=notes[a.key].since) if a.key in notes else a for a in reader.read()]
    text = "the planner has not said yet" if planner.board else "no planner is at work"
    entries = [
        (ask, notes.get(ask.key) or Note(*ask.key, ask.count, ask.since, State.UNPLANNED, text))
        for ask in by_priority_and_age(asks)
    ]
    now = time.time()
    if planner.board:  # it was written lately, whatever this machine's clock says
        now = min(max(now, planner.written_at), planner.written_at + BOARD_PERIOD)
    return Queue(entries, planner, reader.unjudged, now)
