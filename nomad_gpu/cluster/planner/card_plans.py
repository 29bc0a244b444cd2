"""What one pass of the planner notes of each waiting task group, and of each card."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Job
from nomad_gpu.cluster.scheduling.choices import Choice
from nomad_gpu.cluster.scheduling.matching import Exclusions
from nomad_gpu.cluster.scheduling.packing import Step
from nomad_gpu.core.on_demand.messages import Kept


class Turn(NamedTuple):
    """What came of one task group's turn in a pass."""

    ask: Ask
    excluded: Exclusions
    steps: Sequence[Step]  # the devices that it is getting
    served_for: float  # the seconds since it began to get them


@dataclass
class CardPlan:
    """What a card's order says beyond its shape. A region has a bit for each slice."""

    made_for: dict[str, None] = field(default_factory=dict)  # the jobs' names, in order
    kept: list[tuple[Job, Choice]] = field(default_factory=list)  # being emptied for big jobs
    ready: list[tuple[Job, Choice]] = field(default_factory=list)  # now going to such jobs
    lent: dict[str, Job] = field(default_factory=dict)  # types in kept room, and their last takers
    too_large: dict[int, list[Job]] = field(default_factory=dict)  # by region: jobs that need less
    offered_later: int = 0  # the regions of new devices that are withheld for now
    handed_over: dict[str, Kept] = field(default_factory=dict)  # by the device's UUID
    is_cleared: bool = False  # work is or was stopped, for the jobs in `kept` and `ready`
