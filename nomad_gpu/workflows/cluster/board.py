"""The planner's board, on which it says that it is at work, and what it does for each job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nomad_gpu.core.offers.summary import REVISION
from nomad_gpu.core.on_demand.messages import BOARD, BOARD_PERIOD, FORMAT, LOCK, Board, Note
from nomad_gpu.errors import ForbiddenError, Problem
from nomad_gpu.nomad.http import NomadHttp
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
