"""The order in which the planner serves the waiting task groups.

It is by priority, then by which team is furthest below its share, and then by age. Pending jobs
come last: Nomad's batch queue releases one only when the job before it has been placed, so a device
that was held for it instead of that job would stop the queue.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import groupby

import msgspec

from nomad_gpu.cluster.job import Ask, Phase, TaskGroup
from nomad_gpu.cluster.teams.shares import load_of
from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.core.on_demand.messages import Note, Standing


def take_turns(
    asks: Sequence[Ask],
    load: Callable[[str], float],
    serve: Callable[[Sequence[Ask], bool], bool],
    starting: Collection[tuple[str, str]] = (),
) -> None:
    """Calls `serve` for each ask in its turn, or once for all the asks that are all or nothing.

    `serve` is told whether another team waits, and then places just one allocation, after which
    `load` is asked again for each team. It returns whether the turn is over. The jobs that are
    `starting` have some of their parts, and go before all others.
    """

    def rank(ask: Ask) -> tuple[bool, bool, int]:
        is_starting = ask.is_all_or_nothing and ask.key[:2] in starting
        return not is_starting, ask.phase is Phase.PENDING, -ask.job.priority

    for _, equals in groupby(sorted(asks, key=lambda a: (rank(a), a.since, a.key)), key=rank):
        lines = _by_team(equals)
        while lines:
            team = min(lines, key=lambda name: (load(name), lines[name][0][0].since))
            if serve(lines[team][0], len(lines) > 1):
                lines[team].popleft()
                if not lines[team]:
                    del lines[team]


def _by_team(asks: Iterable[Ask]) -> dict[str, deque[list[Ask]]]:
    """Each team's turns."""
    turns: dict[object, list[Ask]] = defaultdict(list)
    for ask in asks:
        turns[ask.key[:2] if ask.is_all_or_nothing else ask.key].append(ask)
    lines: dict[str, deque[list[Ask]]] = defaultdict(deque)
    for turn in turns.values():
        lines[turn[0].job.namespace].append(turn)
    return dict(lines)


def in_queue_order(
    asks: Sequence[Ask],
    standings: Mapping[str, Standing] = {},
    wanted: Callable[[TaskGroup], float] = lambda group: 0.0,
) -> list[Ask]:
    """The asks in the order in which they would start, if each got its devices in its turn.

    `wanted` gives the cards that one allocation of a group takes.
    """
    in_order: list[Ask] = []
    given: dict[str, float] = defaultdict(float)

    def load(team: str) -> float:
        return load_of(standings[team], given[team]) if team in standings else 0.0

    def serve(turn: Sequence[Ask], is_contested: bool) -> bool:
        in_order.extend(turn)
        if len(standings) > 1:
            given[turn[0].job.namespace] += sum(ask.count * wanted(ask.group) for ask in turn)
        return True

    take_turns(asks, load, serve)
    return in_order


def positions(in_order: Iterable[GroupKey]) -> dict[GroupKey, int]:
    """The place of each task group's job in a queue, from 1. A job's groups share a place."""
    jobs: dict[tuple[str, str], int] = {}
    return {key: jobs.setdefault(key[:2], len(jobs) + 1) for key in in_order}


def with_positions(in_order: Sequence[Note]) -> list[Note]:
    """The notes of a whole queue, each with its job's place in it."""
    places = positions(note.key for note in in_order)
    return [msgspec.structs.replace(note, position=places[note.key]) for note in in_order]
