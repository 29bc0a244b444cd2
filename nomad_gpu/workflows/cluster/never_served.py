"""Finds the waiting jobs whose sized devices can never be made, where no planner has said so."""

from collections.abc import Sequence

from nomad_gpu.cluster.explain.never_served import why_never_served
from nomad_gpu.cluster.explain.sized_spelling import is_meant_as_sized
from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.cluster.scheduling.matching import node_needs
from nomad_gpu.cluster.scheduling.mps_limits import requests_to_make
from nomad_gpu.core.on_demand.messages import Note, State
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.workflows.cluster.snapshot import read_cluster, with_needs_of

_MOST_JUDGED = 50  # different requests; the children of a sweep count as one


def notes_of_never_served(
    http: NomadHttp, asks: Sequence[Ask], nodes: Sequence[Node] | None = None
) -> list[Note]:
    """A note for each such ask. Unless the `nodes` are given it reads them, if the token may."""
    sized = [ask for ask in asks if any(map(is_meant_as_sized, ask.group.requests))]
    different = list({_needs(ask): ask for ask in sized}.values())[:_MOST_JUDGED]
    if not different:
        return []
    try:
        if nodes is None:
            nodes = read_cluster(http, different).nodes
        else:
            nodes = with_needs_of(http, nodes, different)
    except (ForbiddenError, UnjudgedError):
        return []
    problems = {_needs(ask): why_never_served(ask, nodes) for ask in different}
    return [
        Note(*ask.key, ask.count, ask.since, State.UNSUITED, problem.cause, fix=problem.fix)
        for ask in sized
        if (problem := problems.get(_needs(ask)))
    ]


def _needs(ask: Ask) -> object:
    """What is equal for the asks that get the same answer."""
    return tuple(requests_to_make(ask.group)), node_needs(ask.job, ask.group)
