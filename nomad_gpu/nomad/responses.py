"""The parts of Nomad's API answers that are used, and their translation into our own values.

Nomad leaves empty fields out of some answers.
"""

from datetime import datetime
from typing import Any

import msgspec

from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.offers.inventory import VENDOR

# The client statuses of an allocation that may still have processes.
ALIVE_STATUSES = ("pending", "running", "unknown")


class _Locality(msgspec.Struct):
    """Where a device is on the PCI bus."""

    PciBusID: str = ""


class _Instance(msgspec.Struct):
    """One device id that a node offers."""

    ID: str
    Healthy: bool = False
    HealthDescription: str = ""
    Locality: _Locality | None = None


class DevicesAnswer(msgspec.Struct):
    """A device group, as a node offers it or as an allocation holds part of it."""

    Vendor: str
    Type: str
    Name: str
    Instances: list[_Instance] | None = None  # on a node
    Attributes: dict[str, dict[str, Any]] | None = None  # likewise
    DeviceIDs: list[str] | None = None  # in an allocation


class ResourcesAnswer(msgspec.Struct):
    """The resources of a node or a task, of which only the devices are read."""

    Devices: list[DevicesAnswer] | None = None

    def ours(self) -> list[DevicesAnswer]:
        return [group for group in self.Devices or () if group.Vendor == VENDOR]


class _LastDrain(msgspec.Struct):
    """A node's most recent drain."""

    Status: str = ""
    Meta: dict[str, str] | None = None


class NodeAnswer(msgspec.Struct):
    """A node, as the servers have it."""

    Name: str
    SchedulingEligibility: str
    NodeResources: ResourcesAnswer
    DrainStrategy: dict[str, object] | None = None
    LastDrain: _LastDrain | None = None

    def health(self) -> dict[Grant, bool]:
        return {
            Grant(group.Type, group.Name, instance.ID): instance.Healthy
            for group in self.NodeResources.ours()
            for instance in group.Instances or ()
        }

    def schedulable(self) -> frozenset[Grant]:
        return frozenset(grant for grant, healthy in self.health().items() if healthy)


class _Migrate(msgspec.Struct):
    """A task group's `migrate` block."""

    MaxParallel: int = 1


class _Group(msgspec.Struct):
    """A task group of an allocation's job."""

    Name: str
    Count: int = 1
    Migrate: _Migrate | None = None


class _Job(msgspec.Struct):
    """The job that an allocation belongs to."""

    Type: str
    TaskGroups: list[_Group]


class _Event(msgspec.Struct):
    """An event in a task's life, timed in nanoseconds since 1970."""

    Type: str
    Time: int


class _TaskState(msgspec.Struct):
    """What has happened to a task so far."""

    StartedAt: datetime | None = None
    Events: list[_Event] | None = None


class _Allocated(msgspec.Struct):
    """The resources of an allocation, by task."""

    Tasks: dict[str, ResourcesAnswer] | None = None


class _Transition(msgspec.Struct):
    """What the servers have been asked to do with an allocation."""

    Migrate: bool | None = None


class _Health(msgspec.Struct):
    """An allocation's health, as deployments and drains judge it."""

    Healthy: bool | None = None


class AllocationAnswer(msgspec.Struct):
    """An allocation, as Nomad lists it.

    A node lists these with their job and resources; a job lists them without.
    """

    ID: str
    Namespace: str
    JobID: str
    TaskGroup: str
    Name: str
    DesiredStatus: str
    ClientStatus: str
    CreateTime: int
    NodeID: str = ""
    DesiredTransition: _Transition = msgspec.field(default_factory=_Transition)
    FollowupEvalID: str = ""
    NextAllocation: str = ""
    Job: _Job | None = None
    AllocatedResources: _Allocated | None = None
    TaskStates: dict[str, _TaskState] | None = None
    DeploymentStatus: _Health | None = None

    def translated(self) -> Allocation:
        group = self._group()
        tasks = (self.AllocatedResources.Tasks if self.AllocatedResources else None) or {}
        grants = [
            (task, Grant(devices.Type, devices.Name, device_id))
            for task, resources in tasks.items()
            for devices in resources.ours()
            for device_id in devices.DeviceIDs or ()
        ]
        wanted = self.DesiredStatus == "run"
        return Allocation(
            id=self.ID,
            namespace=self.Namespace,
            job=self.JobID,
            group=self.TaskGroup,
            name=self.Name,
            kind=self.Job.Type if self.Job else "service",
            grants=tuple(grant for _, grant in grants),
            reserved_after={grant.id: at for task, grant in grants if (at := self._received(task))},
            alive=self.ClientStatus in ALIVE_STATUSES,
            wanted=wanted,
            moved=bool(self.DesiredTransition.Migrate),
            healthy=bool(self.DeploymentStatus and self.DeploymentStatus.Healthy),
            retrying=wanted and bool(self.FollowupEvalID) and not self.NextAllocation,
            group_count=group.Count,
            max_parallel=group.Migrate.MaxParallel if group.Migrate else 1,
        )

    def _group(self) -> _Group:
        """Its task group, or one with Nomad's defaults if the answer came without the job."""
        if self.Job:
            for group in self.Job.TaskGroups:
                if group.Name == self.TaskGroup:
                    return group
        return _Group(self.TaskGroup)

    def _received(self, task: str) -> float | None:
        """When this node got a task that has since started, by its own clock if possible."""
        state = (self.TaskStates or {}).get(task)
        if state is None or state.StartedAt is None or state.StartedAt.year == 1:
            return None
        times = [event.Time for event in state.Events or () if event.Type == "Received"]
        return min(times, default=self.CreateTime) / 1e9
