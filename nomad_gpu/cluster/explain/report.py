"""What `explain` reports. The names of the fields are JSON output, so rename none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nomad_gpu.cluster.explain.finding import Finding
from nomad_gpu.cluster.explain.in_the_way import InTheWay
from nomad_gpu.core.on_demand.messages import State


@dataclass(frozen=True)
class FreeGroup:
    """A device group on one node that has enough free for a `device` block."""

    node: str
    group: str
    free: int
    total: int
    may_be_held: bool = False  # by allocations that are hidden from the token


@dataclass(frozen=True)
class BlockVerdict:
    """The verdict on one `device` block: where it fits, or else why it fits nowhere."""

    task: str
    name: str
    count: int
    fits: Sequence[FreeGroup] = ()
    problems: Sequence[Finding] = ()


@dataclass(frozen=True)
class OnDemandVerdict:
    """What the planner does for a task group, or would do if that were the only one to wait."""

    state: State
    status: str
    serves_all: bool = False
    is_forecast: bool = True


@dataclass(frozen=True)
class TaskWarning(Finding):
    """A finding that does not keep the job from being placed."""

    task: str = ""  # none if it is about the whole group


@dataclass(frozen=True)
class GroupVerdict:
    """The verdict on one task group."""

    name: str
    to_place: int  # allocations
    room_for: int | None  # how many of those the devices on offer allow; None if no node was seen
    devices: Sequence[BlockVerdict]
    warnings: Sequence[TaskWarning]
    problems: Sequence[Finding] = ()
    lacks: str | None = None  # the name of a Lack, if an allocation has no place even on demand
    on_demand: OnDemandVerdict | None = None
    scheduler: Sequence[str] = ()  # Nomad's own reasons for leaving it short


@dataclass(frozen=True)
class ExplainedStop:
    """An allocation that was moved, with all that can be found out about why."""

    allocation: str  # its id
    name: str
    node: str  # its name, or else the start of its id
    time: str
    reason: str
    evidence: Mapping[str, str] | None  # None unless its node has reported the stop


@dataclass(frozen=True)
class Explanation:
    """Whether a job can be placed, and why, group by group."""

    job: str
    namespace: str
    placeable: bool
    summary: str  # the verdict as a sentence
    devices_fit: bool | None  # None if no node was seen
    groups: Sequence[GroupVerdict]
    stops: Sequence[ExplainedStop]
    warnings: Sequence[str]
    in_the_way: InTheWay | None = None  # of a job that waits for room
