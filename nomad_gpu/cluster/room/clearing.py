"""Clears room on a draft: keeps it for the waiting job, and finds places for those that move."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.room.search import Way
from nomad_gpu.cluster.scheduling.draft import Draft, Placement
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.on_demand.messages import Grounds

MOST_ALLOCATIONS = 64  # for which room is cleared at once
MOVED = (Grounds.MOVE, Grounds.REQUEST)  # the grounds on which a victim gets a new place first
_ROUNDS = 3  # of a search, each without the services that had nowhere to go

Victims = Sequence[tuple[Allocation, Grounds]]


class Move(NamedTuple):
    """One allocation of a service, and where its replacement goes."""

    allocation: Allocation
    replacement: Ask
    placement: Placement


class Clearing(NamedTuple):
    """The room for one allocation, and who is stopped or moved for it."""

    ask: Ask
    way: Way
    victims: Victims
    moves: Sequence[Move]

    @property
    def is_ready(self) -> bool:
        """Whether every replacement's devices are on offer."""
        return all(move.placement.is_on_offer for move in self.moves)


def keep_and_move(
    draft: Draft, ask: Ask, way: Way, moving: Sequence[Allocation], running: Running
) -> list[Move] | Allocation:
    """Keeps a way's room, and places the replacements of some of its holders elsewhere.

    If one of them has nowhere to go, it returns that one, and leaves the draft as it was.
    """
    mark, moves = draft.mark(), []
    draft.keep(ask, way.node, way.regions)
    # One that moves may get its new place on the same node, and then frees no CPU.
    draft.reserve(ask, way.node, [each for each in way.holders if each not in moving])
    for old in moving:
        new = replace(running.replacements[old.group_key], replaces=(old,), phase=Phase.MOVING)
        if not (found := draft.place(new).found):
            draft.undo(mark)
            return old
        moves.append(Move(old, new, found[0]))
    return moves


def ways_in_rounds(
    search: Callable[[], Iterable[Way]], placeless: Collection[str]
) -> Iterator[Way]:
    """The ways that `search` finds, less those of a service that turns out to have nowhere to go.

    The caller adds the id of such a service to `placeless`, and the search is then made again.
    """
    for _ in range(_ROUNDS):
        known = set(placeless)
        for way in search():
            if all(each.id in known or each.id not in placeless for each in way.holders):
                yield way
        if len(placeless) == len(known):
            return


def once_cleared(
    draft: Draft, node: Node, ways: Iterable[tuple[Ask, Way]], leaving: Iterable[Allocation]
) -> Draft:
    """A draft of one node, once its `leaving` have left and those asks have their places.

    So what the holders free beyond need is there for the next ask, at no further cost.
    """
    draft, own = draft.fork(node), [(ask, way) for ask, way in ways if way.node is node]
    for _, way in own:
        draft.release(way.regions)
    if own:
        draft.end_reservations(node)
    draft.remove(*leaving)
    for ask, _ in own:  # the draft already counts it for distinct_hosts
        draft.place(replace(ask, group=replace(ask.group, apart_from=frozenset())))
    return draft
