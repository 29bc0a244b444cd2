"""Finds the waiting jobs that are half placed, and those that get in each other's way."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

from nomad_gpu.cluster.explain.finding import quoted, some
from nomad_gpu.cluster.job import Ask, Job, Phase
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.job_terms import ALL_OR_NOTHING
from nomad_gpu.errors import Problem

JobKey = tuple[str, str]  # its namespace and id

MOST_COMPARED = 6  # jobs, each with every other


class HalfPlaced(NamedTuple):
    """A job of which some allocations have GPUs while others wait."""

    running: list[Allocation]
    waiting: list[Ask]

    @property
    def job(self) -> Job:
        return self.waiting[0].job


def half_placed(asks: Sequence[Ask], nodes: Sequence[Node]) -> dict[JobKey, HalfPlaced]:
    """Each such job. One that is being updated does not count, nor does a retry that is not due."""
    found: dict[JobKey, HalfPlaced] = {}
    for ask in (ask for ask in asks if ask.phase is Phase.BLOCKED and not ask.replaces):
        found.setdefault(ask.key[:2], HalfPlaced([], [])).waiting.append(ask)
    for each in (a for node in nodes for a in node.allocations if a.grants and a.stoppable):
        own = found.get(each.group_key[:2])
        if own and each.job_version == own.job.version:
            own.running.append(each)
    return {key: each for key, each in found.items() if each.running}


def holding_each_other_up(jobs: Sequence[HalfPlaced], draft: Draft) -> Problem | None:
    """The problem of two half-placed jobs, each of which would be whole but for the other."""

    def is_whole(job: HalfPlaced, without: Sequence[Allocation]) -> bool:
        trial = draft.fork()
        for each in without:
            trial.remove(each)
        asks = (replace(ask, phase=Phase.PROPOSED) for ask in job.waiting)
        return not any(trial.place(ask).refusal for ask in asks)

    stuck = [each for each in jobs if not is_whole(each, ())]
    for one, other in combinations(stuck, 2):
        has_the_key = all(ask.is_all_or_nothing for ask in (*one.waiting, *other.waiting))
        if not has_the_key and is_whole(one, other.running) and is_whole(other, one.running):
            return Problem(
                f"{one.job.name} and {other.job.name} each hold what the other waits for",
                f"if they need all their parts at once, stop one, and give each {ALL_OR_NOTHING} = "
                '"true" in its meta and a label of its own',
            )
    return None


def left_to_nomad(asks: Sequence[Ask]) -> Problem | None:
    """The problem of the first device name between whose takers the planner cannot choose."""
    by_type: dict[str, list[Ask]] = defaultdict(list)
    for ask in asks:
        for request in ask.group.requests:
            by_type[str(request.sized or request.parts[1])].append(ask)
    for name, takers in by_type.items():
        teams = dict.fromkeys(ask.job.namespace for ask in takers)
        whole = dict.fromkeys(ask.job.name for ask in takers if ask.is_all_or_nothing)
        if len(teams) > 1:
            who, lost = f"jobs of the namespaces {some(teams, 3)}", "shares and limits cannot steer"
        elif len(whole) > 1:
            who, lost = f"the jobs {some(whole, 3)}", "each may get only some of its parts"
        else:
            continue
        device = quoted(f"nvidia/{name}")
        return Problem(
            f"{who} wait for the same device {device}, so Nomad picks between them, and {lost}",
            'give each a label of its own, as in "nvidia/20GB@mine" or "nvidia/gpu@mine"',
        )
    return None
