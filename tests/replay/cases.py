"""Busy clusters with big jobs, services and teams, and what is measured on each."""

import itertools
import statistics
from collections.abc import Callable
from typing import NamedTuple

from nomad_gpu.cluster.teams.settings import Team
from replay import workloads
from replay.cluster import Replay
from replay.workloads import SIZED

CARDS_EACH = 8
_CARDS = 2 * CARDS_EACH
_SEVERAL = {2: 4, 4: 4, 8: 4}  # the percent of the jobs that want each number of GPUs
_SWEEP = 300  # jobs


def mean_wait(replay, _):
    """In minutes, over the allocations that were submitted. A replacement is not one of those."""
    first = {}
    for run in replay.runs:
        first.setdefault((run.job, run.number), run)
    return statistics.mean(run.started_at - run.waited_from for run in first.values()) / 60


def worst_wait_of_biggest(replay, _):
    """In hours."""
    most = max(run.job.cards for run in replay.runs)
    return max(r.started_at - r.waited_from for r in replay.runs if r.job.cards == most) / 3600


def stranded(replay, seconds):
    """The percent of the GPUs' memory that is free while a job waits which would fit in it."""
    changes = []
    for run in replay.runs:
        changes += [(run.waited_from, 0.0, run, True), (run.started_at, run.job.cards, run, False)]
        changes.append((run.ended_at, -run.job.cards, run, False))
    changes.sort(key=lambda change: change[0])
    free, waiting, total = float(_CARDS), set(), 0.0
    for (at, taken, run, waits), (until, *_) in itertools.pairwise(changes):
        free -= taken
        (waiting.add if waits else waiting.discard)(run)
        if at < seconds and any(each.job.cards <= free for each in waiting):
            total += free * (min(until, seconds) - at)
    return 100 * total / _CARDS / seconds


def stopped(replay, _):
    """The percent of the allocations that were moved or preempted."""
    return 100 * statistics.mean(run.evicted_on is not None for run in replay.runs)


def part_of_second_team(replay, _):
    """Its percent of the GPU-hours, counted as `usage` does, while both teams have a backlog."""
    teams = [[run for run in replay.runs if run.job.task.team == name] for name in "ab"]
    began = max(min(run.waited_from for run in runs) for runs in teams)
    ended = min(max(run.started_at for run in runs) for runs in teams)
    first, second = (
        sum(r.part * max(min(r.ended_at, ended) - max(r.started_at, began), 0) for r in runs)
        for runs in teams
    )
    return 100 * second / (first + second)


class Case(NamedTuple):
    """A workload, the cluster that it runs on, and the figures that it gives."""

    title: str
    tasks: Callable  # of the seed, and the seconds for which jobs arrive
    measures: dict  # by the name of each figure
    models: tuple = ("h100", "h100")
    settings: dict = {}  # noqa: RUF012

    def figures(self, policy, seed, seconds):
        replay = Replay(policy, SIZED, seed, self.models, CARDS_EACH, **self.settings)
        replay.run(self.tasks(seed, seconds))
        return [measure(replay, seconds) for measure in self.measures.values()]


def _with_big_jobs(seed, seconds):
    return workloads.batch_jobs(seed, 0.7 * _CARDS, seconds, _SEVERAL)


def _with_limits(seed, seconds):
    return [
        task._replace(label=f"job-{number}", time_limit=2 * task.runs)
        for number, task in enumerate(_with_big_jobs(seed, seconds))
    ]


def _nearly_full(seed, seconds):
    return workloads.batch_jobs(seed, 0.95 * _CARDS, seconds)


def _with_services(seed, seconds):
    services = workloads.services(seed, 0.4 * 0.85 * _CARDS, seconds)
    return services + workloads.batch_jobs(seed, 0.6 * 0.85 * _CARDS, seconds)


def _two_sweeps(seed, _):
    """The first team fills the cluster, and keeps three times as many jobs waiting."""
    return workloads.sweep(seed, "a", 0, _SWEEP, 30) + workloads.sweep(seed, "b", 600, _SWEEP, 10)


def _labelled_sweeps(seed, seconds):
    return [task._replace(label=task.team) for task in _two_sweeps(seed, seconds)]


def _on_two_models(seed, seconds):
    """An A100 of 40 GB counts as half an H100."""
    return workloads.batch_jobs(seed, 0.7 * 1.5 * CARDS_EACH, seconds, {2: 4, 4: 4})


_MEAN = {"mean wait, min": mean_wait}
_WAITS = _MEAN | {"biggest jobs' worst wait, h": worst_wait_of_biggest}
_MOVES = _MEAN | {"stranded, %": stranded, "allocations moved, %": stopped}
_PARTS = {"second team's GPU-hours, %": part_of_second_team}
CASES = {
    "big": Case("70% load; 12% of jobs want 2, 4 or 8 GPUs", _with_big_jobs, _WAITS),
    "lent": Case("The same, with labels and time limits", _with_limits, _WAITS),
    "full": Case("95% load; one-GPU jobs", _nearly_full, _WAITS),
    "services": Case(
        '85% load; 40% is services; `"move"`',
        _with_services,
        _MOVES,
        settings={"make_room": "move"},
    ),
    "teams": Case("Two teams with a backlog, and a label each", _labelled_sweeps, _PARTS),
    "limit": Case(
        "The same, and a limit of 4 for the second",
        _labelled_sweeps,
        _PARTS,
        settings={"teams": {"b": Team(limit=4)}},
    ),
    "unlabelled": Case("Two teams that ask for the same types", _two_sweeps, _PARTS),
    "models": Case("70% load on 8 H100s and 8 A100s", _on_two_models, _WAITS, ("h100", "a100")),
}
