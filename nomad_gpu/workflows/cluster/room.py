"""Reads what it takes to say who is in the way of some waiting jobs."""

from collections.abc import Sequence

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.room.advice import Advice, advise, worth_searching
from nomad_gpu.cluster.room.verdicts import Holders
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.teams.cards import CardCounter
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.running import RunningReader
from nomad_gpu.workflows.cluster.snapshot import with_needs_of

_MOST_LOOKS = 10  # at the holders' jobs, each of which reads only so many


def read_advice(
    http: NomadHttp,
    nodes: Sequence[Node],
    jobs: Sequence[Sequence[Ask]],
    now: float,
    most_services: int = 40,
    most_allocations: int = 4,
) -> tuple[list[Advice], Draft]:
    """The advice for each job's asks, as if it alone waited; and the draft that it is from.

    `nodes` are from `read_cluster` for those asks. Each service takes a few requests to read.
    """
    searched = [{n.id for n in worth_searching(nodes, asks, most_services)} for asks in jobs]
    everywhere = [node for node in nodes if any(node.id in own for own in searched)]
    reader = RunningReader(http)
    for _ in range(_MOST_LOOKS):
        running = reader.read(everywhere)
        if reader.has_read_all:
            break
    nodes = with_needs_of(http, nodes, list(running.replacements.values()))
    draft, holders = Draft(nodes), Holders(nodes, running, CardCounter(nodes), now)
    return [
        advise(draft, asks, [node for node in nodes if node.id in own], holders, most_allocations)
        for asks, own in zip(jobs, searched, strict=True)
    ], draft
