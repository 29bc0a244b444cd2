"""A job, as far as its placement goes, and the ask for places for one of its groups."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property

from nomad_gpu.core.allocations import Allocation, Amounts, GroupKey, with_namespace
from nomad_gpu.core.job_terms import JobTerms, terms_of
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.sharing.modes import MEMORY
from nomad_gpu.core.sized_types import SizedType, sized_type
from nomad_gpu.errors import Problem


@dataclass(frozen=True)
class Constraint:
    """One `constraint` block: its attribute, operator and value."""

    left: str
    operator: str
    right: str

    @property
    def is_about_devices(self) -> bool:
        """Whether it tests a device, which works only inside a `device` block."""
        return "${device." in self.left or "${device." in self.right

    def __str__(self) -> str:
        if "_set" in self.operator:  # is_set and is_not_set take no value
            return f"{self.left} {self.operator}"
        return f'{self.left} {self.operator} "{self.right}"'


@dataclass(frozen=True)
class Affinity:
    """One `affinity` block: what it tests, and how much that counts for or against."""

    rule: Constraint
    weight: int = 50


@dataclass(frozen=True)
class DeviceRequest:
    """One `device` block."""

    name: str
    count: int = 1
    constraints: tuple[Constraint, ...] = ()
    affinities: tuple[Affinity, ...] = ()

    @cached_property
    def parts(self) -> tuple[str, str, str]:
        """Vendor, type and name. An empty one matches anything."""
        words = self.name.split("/", 2)
        if len(words) == 1:
            return "", words[0], ""
        if len(words) == 2:
            return words[0], words[1], ""
        return words[0], words[1], words[2]

    @cached_property
    def sized(self) -> SizedType | None:
        """Its size and label, if its device has to be made to order."""
        return sized_type(self.parts[1])

    @property
    def without_label(self) -> "DeviceRequest":
        """What is the same for the requests that differ only in their labels."""
        return replace(self, name=re.sub("@[^/]*", "", self.name))

    @property
    def device_count(self) -> int:
        """How many devices it is for. Memory units all come from one."""
        return 1 if self.parts[1] == MEMORY else self.count


@dataclass(frozen=True)
class DriverConfig:
    """The parts of a task's `config` block by which it can reach a GPU."""

    runtime: str = ""
    privileged: bool = False
    devices: tuple[str, ...] = ()  # paths on the host, or CDI names
    command: str = ""  # with its arguments
    unveiled: tuple[str, ...] = ()  # the paths that an exec2 task may write to


@dataclass(frozen=True)
class Task:
    """A task, with its requests for NVIDIA devices and the variables that it sets itself."""

    name: str
    driver: str
    requests: tuple[DeviceRequest, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    env_templates: str = ""
    config: DriverConfig = field(default_factory=DriverConfig)
    file_templates: str = ""  # the text of its other templates, which may be scripts
    mounts_volumes: bool = False


@dataclass(frozen=True)
class TaskGroup:
    """A task group, which Nomad places whole on one node, `count` times."""

    name: str
    count: int
    tasks: tuple[Task, ...]
    constraints: tuple[Constraint, ...] = ()  # on nodes: the job's and the tasks' too
    affinities: tuple[Affinity, ...] = ()  # likewise
    amounts: Amounts = field(default_factory=Amounts)  # that each allocation takes
    cores: int = 0  # that each reserves, beside the CPU in `amounts`
    ports: frozenset[int] = frozenset()  # the static ones
    volumes: frozenset[str] = frozenset()  # host volumes, by name
    apart_from: frozenset[str] = frozenset()  # its job's groups that distinct_hosts keeps away
    canaries: int = 0
    unchecked: str = ""  # a need that only Nomad can check, such as "a CSI volume"
    unknown_key: str = ""  # in a `device` block, which may change what the block means
    meta_keys: frozenset[str] = frozenset()  # those for GPUs, in its own meta and in its tasks'

    @cached_property
    def requests(self) -> tuple[DeviceRequest, ...]:
        return tuple(request for task in self.tasks for request in task.requests)

    @property
    def node_rules(self) -> tuple[Constraint, ...]:
        """Its constraints on nodes, and the rules of its affinities for them."""
        return (*self.constraints, *(each.rule for each in self.affinities))

    @property
    def is_labelled(self) -> bool:
        """Whether it asks for devices, and for all of them under a label."""
        return bool(self.requests) and all(r.sized and r.sized.label for r in self.requests)


@dataclass(frozen=True)
class Job:
    """A job's task groups, and where it lets them run."""

    id: str
    namespace: str
    kind: str
    datacenters: tuple[str, ...]
    node_pool: str
    groups: tuple[TaskGroup, ...]
    region: str = ""  # none: that of the agent which is asked
    priority: int = 50
    version: int = 0
    index: int = 0  # Nomad's JobModifyIndex, which is lower for a job that was submitted sooner
    meta: Mapping[str, str] = field(default_factory=dict, compare=False)  # its keys for GPUs

    @cached_property
    def terms(self) -> JobTerms:
        return terms_of(self.kind, self.priority, self.meta)

    @property
    def name(self) -> str:
        """Its id, after its namespace unless that is the default."""
        return with_namespace(self.namespace, self.id)

    @property
    def runs_everywhere(self) -> bool:
        return self.kind in ("system", "sysbatch")


class Phase(Enum):
    """How far Nomad has got with an ask."""

    PROPOSED = "proposed"  # it is only a question, as for `explain` or a forecast
    BLOCKED = "blocked"  # the scheduler has tried, and found no place
    RETRYING = "retrying"  # it has failed, and waits out its reschedule's delay
    PENDING = "pending"  # no scheduler has seen it, as in Nomad's batch queue
    MOVING = "moving"  # it still runs, and a drain waits for its new place


@dataclass(frozen=True)
class Ask:
    """Some allocations of one task group that need a place."""

    job: Job
    group: TaskGroup
    count: int = 1
    replaces: tuple[Allocation, ...] = ()  # the first ones take over from these, which still run
    phase: Phase = Phase.PROPOSED
    since: float = 0.0  # from when it has waited, by the servers' clock
    deployment_problem: Problem | None = None  # why it gets only one try at a place
    doubt: str = ""  # why it might not run, even with a place
    has_lost_a_race: bool = False  # to another scheduler; Nomad tries again within a minute

    @property
    def key(self) -> GroupKey:
        return self.job.namespace, self.job.id, self.group.name

    @property
    def is_all_or_nothing(self) -> bool:
        """Whether it gets devices only if all the job's labelled groups get all of theirs."""
        is_new = self.phase is not Phase.MOVING and not self.replaces
        return self.job.terms.all_or_nothing and self.group.is_labelled and is_new


def device_name(kind: object, group: str = "") -> str:
    """The name of a `device` block for that type of NVIDIA device, and any group of it."""
    return f"{VENDOR}/{kind}/{group}".removesuffix("/")
