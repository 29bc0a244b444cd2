"""The order in which the planner serves the waiting task groups."""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.core.on_demand.messages import Note

QueueOrder = Callable[[Sequence[Ask]], list[Ask]]


def by_priority_and_age(asks: Sequence[Ask]) -> list[Ask]:
    """The usual order.

    Pending jobs come last. Nomad's batch queue releases one only when the job before it has been
    placed, so a device that was held for it instead of that job would stop the queue.
    """
    return sorted(asks, key=lambda a: (a.phase is Phase.PENDING, -a.job.priority, a.since, a.key))


def positions(in_order: Iterable[GroupKey]) -> dict[GroupKey, int]:
    """The place of each task group's job in a queue, from 1. A job's groups share a place."""
    jobs: dict[tuple[str, str], int] = {}
    return {key: jobs.setdefault(key[:2], len(jobs) + 1) for key in in_order}


def with_positions(in_order: Sequence[Note]) -> list[Note]:
    """The notes of a whole queue, each with its job's place in it."""
    places = positions(note.key for note in in_order)
    return [msgspec.structs.replace(note, position=places[note.key]) for note in in_order]
