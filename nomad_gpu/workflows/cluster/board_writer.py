"""Writes the planner's boards: one of the whole queue and, under ACLs, one for each namespace."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from nomad_gpu.cluster.planner.order import with_positions
from nomad_gpu.cluster.remote.paths import LONGEST_NAMESPACE
from nomad_gpu.core.offers.summary import REVISION
from nomad_gpu.core.on_demand.messages import (
    AT_WORK,
    BOARD,
    BOARD_PERIOD,
    BOARDS,
    FORMAT,
    Board,
    Note,
    Standing,
)
from nomad_gpu.nomad.acl import acls_are_on
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.variables import TooLargeError, Variables

_PAUSE = 1.0  # at the least, between two rounds of writes
_MOST_TEAMS = 100  # on the board of the whole queue, which has to fit in a variable
_MOST_NAMESPACES = 10  # in one round; when a job leaves, the positions of all behind it change

_Written = tuple[list[Note] | None, float]  # a board's notes, if they are known, and since when
_UNKNOWN: _Written = None, -math.inf


class BoardWriter:
    """The boards of one spell as the planner.

    All are in the default namespace, where the policy of each team lets it read its own.
    """

    def __init__(self, http: NomadHttp, node_name: str) -> None:
        self._variables, self._node_name = Variables(http), node_name
        self._has_teams = acls_are_on(http)
        self._shown: Sequence[Note] = ()
        self._round_at = self._shown_at = self._at_work_at = -math.inf
        self._wanted: dict[str, list[Note]] = {}  # by namespace
        self._written: dict[str, _Written] = {}  # likewise
        self._standings: dict[str, Standing] = {}  # likewise, without what changes all the time
        self._written_standings: dict[str, Standing | None] = {}
        if self._has_teams:
            self._written = dict.fromkeys(self._variables.under(BOARDS), _UNKNOWN)

    def show(self, notes: Sequence[Note], now: float, teams: Sequence[Standing] = ()) -> None:
        """Writes what is due. The notes are in the queue's order."""
        if now < self._round_at + _PAUSE:
            return
        if notes != self._shown or now >= self._shown_at + BOARD_PERIOD:
            placed = with_positions(notes)
            self._write(BOARD, placed, teams[:_MOST_TEAMS])
            self._standings = {each.namespace: replace(each, recent=0.0) for each in teams}
            self._shown, self._wanted = notes, _by_namespace(placed)
            self._round_at = self._shown_at = now
        if self._has_teams:
            self._show_to_teams(now)

    def _show_to_teams(self, now: float) -> None:
        if now >= self._at_work_at + BOARD_PERIOD:
            self._write(AT_WORK, ())
            self._at_work_at = now
        written = dict.fromkeys(self._wanted, _UNKNOWN) | self._written
        due = [name for name, (notes, _) in written.items() if notes != self._wanted.get(name, ())]
        due += [n for n in self._wanted if self._written_standings.get(n) != self._standings.get(n)]
        for name in sorted(set(due), key=lambda name: (written[name][1], name))[:_MOST_NAMESPACES]:
            self._round_at, self._written[name] = now, (None, now)  # in case no answer comes
            if name in self._wanted:
                own = self._standings.get(name)
                self._write(BOARDS + name, self._wanted[name], [own] if own else [])
                self._written_standings[name] = own
                self._written[name] = self._wanted[name], now
            else:
                self._variables.delete(BOARDS + name)
                del self._written[name]
                self._written_standings.pop(name, None)

    def _write(self, path: str, notes: Sequence[Note], teams: Sequence[Standing] = ()) -> None:
        while True:
            try:
                board = Board(FORMAT, self._node_name, tuple(notes), REVISION, tuple(teams))
                return self._variables.write(path, board)
            except TooLargeError:
                notes = _fewer(notes)


def _by_namespace(notes: Sequence[Note]) -> dict[str, list[Note]]:
    """The notes of each namespace whose name is short enough for a user's policy."""
    found = defaultdict(list)
    for note in notes:
        if len(note.namespace) < LONGEST_NAMESPACE:
            found[note.namespace].append(note)
    return dict(found)


def _fewer(notes: Sequence[Note]) -> list[Note]:
    """The notes without the last ones of the namespaces that have most."""
    most = max(Counter(note.namespace for note in notes).values()) // 2
    if not most:
        return list(notes[: len(notes) // 2])
    kept, counts = [], Counter[str]()
    for note in notes:
        counts[note.namespace] += 1
        if counts[note.namespace] <= most:
            kept.append(note)
    return kept
