"""Finds places for the services that are to move out of a waiting job's way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.room.search import Way
from nomad_gpu.cluster.scheduling.draft import Draft, Placement
from nomad_gpu.core.allocations import Allocation


class Move(NamedTuple):
    """One allocation of a service, and where its replacement goes."""

    allocation: Allocation
    replacement: Ask
    placement: Placement


def keep_and_move(
    draft: Draft, ask: Ask, way: Way, moving: Sequence[Allocation], running: Running
) -> list[Move] | Allocation:
    """Keeps a way's room, and places the replacements of some of its holders elsewhere.

    If one of them has nowhere to go, it returns that one, and leaves the draft as it was.
    """
    mark, moves = draft.mark(), []
    draft.keep(ask, way.node, way.regions)
    for old in moving:
        new = replace(running.replacements[old.group_key], replaces=(old,), phase=Phase.MOVING)
        if not (found := draft.place(new).found):
            draft.undo(mark)
            return old
        moves.append(Move(old, new, found[0]))
    return moves
