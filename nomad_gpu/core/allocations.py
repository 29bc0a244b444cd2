"""Nomad's allocations, as far as the rules need them."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from nomad_gpu.core.job_terms import JobTerms
from nomad_gpu.core.run_limits import RunLimits

SHARE_SEPARATOR = "::"
# The seconds for which an allocation is new. By then, its downloads and its other tasks are worth
# too much to do again.
NEW_FOR = 60.0

GroupKey = tuple[str, str, str]  # a task group's namespace, job and name


def uuid_in(device_id: str) -> str:
    """The UUID of the device that an id stands for, or is a share of."""
    return device_id.partition(SHARE_SEPARATOR)[0]


def with_namespace(namespace: str, name: str) -> str:
    """A job's or an allocation's name in a message, after its namespace unless that is default."""
    return name if namespace in ("default", "") else f"{namespace}/{name}"


def nomad_command(command: str, namespace: str, *arguments: str) -> str:
    """A command of Nomad's CLI for a message. It names the namespace unless that is the default."""
    flag = [] if namespace == "default" else ["-namespace", namespace]
    return shlex.join(["nomad", *command.split(), *flag, *arguments])


class Cause(Enum):
    """Why an allocation is stopped."""

    MIG_CHANGE = "mig_change"
    FAULT = "fault"
    OVER_BUDGET = "over_budget"
    DRAIN = "drain"
    REPARTITION = "repartition"
    MOVE = "move"  # to make room for a job that waits, like the next
    PREEMPTION = "preemption"


@dataclass(frozen=True)
class Grant:
    """One device id, with the group that Nomad counts its use under."""

    type: str
    group: str
    id: str

    @property
    def uuid(self) -> str:
        return uuid_in(self.id)


class Amounts(NamedTuple):
    """What a node has, or an allocation takes, beside devices."""

    cpu_mhz: int = 0
    memory_mb: int = 0
    disk_mb: int = 0


class TaskAmounts(NamedTuple):
    """What one task takes, and when it runs."""

    cpu_mhz: int
    memory_mb: int
    hook: str = ""  # of its `lifecycle` block
    is_sidecar: bool = False


def peak_amounts(tasks: Sequence[TaskAmounts], disk_mb: int) -> Amounts:
    """What Nomad counts for an allocation: the most that its tasks take at any one time."""
    prestart = [task for task in tasks if task.hook == "prestart"]
    poststop = [task for task in tasks if task.hook == "poststop"]
    main = [task for task in tasks if task.hook not in ("prestart", "poststop")]
    phases = prestart, main + [task for task in prestart if task.is_sidecar], poststop
    cpu = max(sum(task.cpu_mhz for task in phase) for phase in phases)
    return Amounts(cpu, max(sum(task.memory_mb for task in phase) for phase in phases), disk_mb)


@dataclass(frozen=True)
class Newcomer:
    """An allocation that has yet to start on its devices, so that it can be queued again."""

    priority: int
    job_index: int  # Nomad's JobModifyIndex, which is lower for a job that was submitted sooner
    is_replacement: bool = False
    arrived_at: float | None = None  # by its node's clock; None if that was only just now


@dataclass(frozen=True, slots=True)  # a fleet has tens of thousands
class Allocation:
    """One allocation, with the devices that Nomad has given it."""

    id: str
    namespace: str  # nothing if it is hidden from the token
    job: str
    group: str
    name: str  # job.group[n]: a replacement has the same one
    kind: str = "service"
    grants: tuple[Grant, ...] = ()
    # For the ids of tasks that have started, and so have reserved: a time before they did.
    reserved_after: Mapping[str, float] = field(default_factory=dict)
    last_starts: Mapping[str, float] = field(default_factory=dict)  # of those tasks, likewise
    confined_ids: frozenset[str] = frozenset()  # those whose task can reach no other GPU
    alive: bool = True  # it may still have processes
    wanted: bool = True  # the servers want it to run
    moved: bool = False  # someone asked for it to be stopped and replaced
    judged: bool = True  # Nomad has a verdict on its health, whether good or bad
    has_failed: bool = False  # one of its tasks has; its poststop tasks may still run
    retrying: bool = False  # it failed, and Nomad will try again
    lost_retry: bool = False  # it failed, and Nomad has dropped the reschedule that it is owed
    failed_at: float = 0.0  # by its node's clock, and known only with `lost_retry`
    newcomer: Newcomer | None = None
    node: str = ""  # the id
    created_at: float = field(default=0.0, compare=False)  # by the servers' clock, like the next
    changed_at: float = field(default=0.0, compare=False)
    exit_seconds: float = 0.0  # its shutdown delays and kill timeouts together
    amounts: Amounts = field(default_factory=Amounts)
    ports: frozenset[int] = frozenset()
    job_version: int = 0
    limits: RunLimits | None = None  # known only on its node, and while it runs
    is_healthy: bool = True  # it runs, and Nomad's verdict is good
    # These two are known only on its node. The time is by that node's clock.
    terms: JobTerms | None = field(default=None, compare=False)  # of its own version of the job
    started_at: float | None = field(default=None, compare=False)  # of its first task with a GPU

    @property
    def group_key(self) -> GroupKey:
        """What all the allocations of one task group have in common."""
        return self.namespace, self.job, self.group

    @property
    def stoppable(self) -> bool:
        return self.alive and self.wanted and not self.moved

    @property
    def is_system(self) -> bool:
        """Whether it is a system job's, which Nomad replaces only at the next evaluation."""
        return self.kind == "system"

    @property
    def is_batch(self) -> bool:
        """Whether it ends by itself, so that to stop it is to lose its work."""
        return self.kind in ("batch", "sysbatch")

    @property
    def grants_by_device(self) -> dict[str, list[Grant]]:
        """The grants by device UUID. A device has several if many of its shares are held."""
        found: dict[str, list[Grant]] = {}
        for grant in self.grants:
            found.setdefault(grant.uuid, []).append(grant)
        return found

    @property
    def evidence(self) -> dict[str, str]:
        """What an entry about it in the history says of it."""
        names = {"allocation": self.id, "namespace": self.namespace, "job": self.job}
        return names | {"devices": ",".join(grant.id for grant in self.grants)}

    def uses(self, uuids: Collection[str]) -> bool:
        return any(grant.uuid in uuids for grant in self.grants)

    def __str__(self) -> str:
        return f"{with_namespace(self.namespace, self.name)} ({self.id[:8]})"


def by_group(allocations: Sequence[Allocation]) -> dict[GroupKey, list[Allocation]]:
    """The allocations of each task group, in the order given."""
    groups: dict[GroupKey, list[Allocation]] = {}
    for allocation in allocations:
        groups.setdefault(allocation.group_key, []).append(allocation)
    return groups


def held_devices(allocations: Sequence[Allocation]) -> set[str]:
    """The UUIDs of the devices that the live ones hold."""
    return {grant.uuid for each in allocations if each.alive for grant in each.grants}
