"""The jobs of a replay, and the runs of their allocations."""

import math
from dataclasses import dataclass, field, replace

from support.planning import demand, sized

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.on_demand.messages import Grounds
from nomad_gpu.core.run_limits import TIME_LIMIT
from replay.workloads import SIZES, Task


@dataclass(eq=False)
class Job:
    task: Task
    ask: Ask  # for those of its allocations that wait
    # For each of those, its number, the seconds that it has to run, and since when it has waited.
    queued: list = field(default_factory=list)

    @classmethod
    def of(cls, task, requests, index):
        """The job of a task. One for several GPUs asks for whole ones, under its own label."""
        name, request = f"job-{index}", requests[task.size]
        if task.gpus > 1:
            request = sized(f"gpu@{name}", count=task.gpus)
        elif task.label:
            request = sized(f"{task.size}GB@{task.label}")
        kind, count = "service" if task.replicas else "batch", task.replicas or 1
        ask = demand(name, request, queued=count, index=index, kind=kind, priority=task.priority)
        meta = {TIME_LIMIT: f"{math.ceil(task.time_limit)}s"} if task.time_limit else {}
        return cls(task, replace(ask, job=replace(ask.job, namespace=task.team, meta=meta)))

    @property
    def cards(self):
        """What one allocation asks for, in H100s' memory."""
        return self.task.size * self.task.gpus / SIZES[-1]

    @property
    def replacement(self):
        return replace(self.ask, count=1, phase=Phase.PROPOSED)


@dataclass(eq=False)
class Run:
    """One allocation on its devices."""

    job: Job
    allocation: Allocation
    number: int
    seconds: float  # that it has to run
    waited_from: float
    part: float  # of a card, by compute slices
    is_turned_away: bool = False
    evicted_on: Grounds | None = None
    ended_at: float | None = None

    @property
    def started_at(self):
        return self.allocation.created_at

    @property
    def uuids(self):
        return [grant.uuid for grant in self.allocation.grants]
