"""The parts that are used of an allocation, as Nomad's API gives it, and their translation.

Nomad leaves empty fields out of some answers.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime

import msgspec

from nomad_gpu.core.allocations import (
    Allocation,
    Amounts,
    Grant,
    Newcomer,
    peak_amounts,
)
from nomad_gpu.core.offers.tasks import DeviceTask, is_confined
from nomad_gpu.core.run_limits import IDLE_LIMIT, MEETING_TASK, TIME_LIMIT, RunLimits, limit_in
from nomad_gpu.nomad.job_answer import JobAnswer
from nomad_gpu.nomad.job_spec import LifecycleSpec, PortSpec
from nomad_gpu.nomad.node_answer import ResourcesAnswer

# The client statuses of an allocation that has not ended. A failed one can have processes too.
ALIVE_STATUSES = ("pending", "running", "unknown")
_AT_ONCE = 10.0  # seconds between two placements, of which the leader may have missed the first


class _TaskEvent(msgspec.Struct):
    """An event in a task's life, timed in nanoseconds since 1970."""

    Type: str
    Time: int


class _TaskState(msgspec.Struct):
    """What has happened to a task so far."""

    State: str = ""
    StartedAt: datetime | None = None
    FinishedAt: datetime | None = None
    Restarts: int = 0
    Events: list[_TaskEvent] | None = None

    @property
    def has_started(self) -> bool:
        return self.StartedAt is not None and self.StartedAt.year > 1


class _Shared(msgspec.Struct):
    """The resources that an allocation's tasks have together."""

    DiskMB: int = 0
    Ports: list[PortSpec] | None = None


class _Allocated(msgspec.Struct):
    """The resources of an allocation."""

    Tasks: dict[str, ResourcesAnswer] | None = None
    TaskLifecycles: dict[str, LifecycleSpec | None] | None = None
    Shared: _Shared = msgspec.field(default_factory=_Shared)

    def amounts(self) -> Amounts:
        """What Nomad counts for it. Tasks never share the cores that they reserve."""
        tasks, of_cores = [], 0
        for name, task in (self.Tasks or {}).items():
            when, cpu = (self.TaskLifecycles or {}).get(name) or LifecycleSpec(), task.Cpu.CpuShares
            if task.Cpu.ReservedCores:
                of_cores, cpu = of_cores + cpu, 0
            tasks.append(when.of(cpu, task.Memory.MemoryMB))
        peak = peak_amounts(tasks, self.Shared.DiskMB)
        return peak._replace(cpu_mhz=peak.cpu_mhz + of_cores)


class _Transition(msgspec.Struct):
    """What the servers have been asked to do with an allocation."""

    Migrate: bool | None = None


class _Reschedules(msgspec.Struct):
    """The failures that led to an allocation, and how its own reschedule went."""

    Events: list[msgspec.Raw] | None = None
    LastReschedule: str = ""


class _DeploymentStatus(msgspec.Struct):
    """An allocation's health, as deployments and drains judge it."""

    Healthy: bool | None = None


class AllocationTasks(msgspec.Struct, kw_only=True):
    """An allocation's tasks and their devices, which a client's database has as the API does."""

    TaskGroup: str
    ID: str = ""
    CreateIndex: int = 0
    CreateTime: int = 0  # in nanoseconds, by the leader's clock
    Job: JobAnswer | None = None
    AllocatedResources: _Allocated | None = None

    def has_any(self, device_ids: Collection[str]) -> bool:
        return any(grant.id in device_ids for _, grant in self.task_grants())

    def task_grants(self) -> list[tuple[str, Grant]]:
        """Its grants, each with its task's name."""
        tasks = self.AllocatedResources.Tasks if self.AllocatedResources else None
        return [
            (task, Grant(devices.Type, devices.Name, device_id))
            for task, resources in (tasks or {}).items()
            for devices in resources.ours()
            for device_id in devices.DeviceIDs or ()
        ]

    def device_tasks(self) -> list[DeviceTask]:
        """Its tasks that have NVIDIA devices. Without its job there are none."""
        resources = (self.AllocatedResources or _Allocated()).Tasks or {}
        tasks = self.Job.group(self.TaskGroup).Tasks if self.Job else None
        found = []
        for task in tasks or ():
            if task.Name in resources and (groups := resources[task.Name].ours()):
                blocks = [group.DeviceIDs or [] for group in groups]
                found.append(DeviceTask(blocks, task.Driver, bool(task.VolumeMounts)))
        return found


class AllocationAnswer(AllocationTasks):
    """An allocation, as Nomad lists it.

    A node lists these with their job and resources; a job lists them without.
    """

    ID: str
    Namespace: str
    JobID: str
    Name: str
    DesiredStatus: str
    ClientStatus: str
    CreateTime: int
    ModifyTime: int = 0
    NodeID: str = ""
    JobType: str = ""  # only where there is no `Job`, like the next
    JobVersion: int = 0
    DesiredTransition: _Transition = msgspec.field(default_factory=_Transition)
    EvalID: str = ""
    DeploymentID: str = ""
    FollowupEvalID: str = ""
    NextAllocation: str = ""
    PreviousAllocation: str = ""
    RescheduleTracker: _Reschedules | None = None
    TaskStates: dict[str, _TaskState] | None = None
    DeploymentStatus: _DeploymentStatus | None = None

    @property
    def is_alive(self) -> bool:
        """Whether it may still have processes.

        Nomad calls it failed as soon as one task has failed. Its other tasks may then still be
        ending, and its poststop tasks have yet to start.
        """
        if self.ClientStatus == "failed":
            return any(task.State != "dead" for task in (self.TaskStates or {}).values())
        return self.ClientStatus in ALIVE_STATUSES

    def as_holder(self) -> Allocation:
        """Only what the fleet's views need of it, which is far quicker over a whole cluster."""
        names = self.ID, self.Namespace, self.JobID, self.TaskGroup, self.Name
        return Allocation(
            *names,
            grants=tuple(grant for _, grant in self.task_grants()),
            wanted=self.DesiredStatus == "run",
            node=self.NodeID,
            created_at=self.CreateTime / 1e9,
            job_version=self.JobVersion,
        )

    def translated(self) -> Allocation:
        allocated, grants = self.AllocatedResources or _Allocated(), self.task_grants()
        wanted = self.DesiredStatus == "run"
        lost_retry = self._has_lost_retry()
        confined = (task for task in self.device_tasks() if is_confined(task.driver))
        health = (self.DeploymentStatus or _DeploymentStatus()).Healthy
        return Allocation(
            id=self.ID,
            namespace=self.Namespace,
            job=self.JobID,
            group=self.TaskGroup,
            name=self.Name,
            kind=self.Job.Type if self.Job else self.JobType or "service",
            grants=tuple(grant for _, grant in grants),
            reserved_after={grant.id: at for task, grant in grants if (at := self._received(task))},
            last_starts={grant.id: at for task, grant in grants if (at := self._last_start(task))},
            confined_ids=frozenset(device_id for task in confined for device_id in task.ids),
            alive=self.is_alive,
            # One that has failed serves nobody, and ends by itself.
            wanted=wanted and not (self.is_alive and self.ClientStatus == "failed"),
            moved=bool(self.DesiredTransition.Migrate),
            judged=health is not None,
            has_failed=self.ClientStatus == "failed",
            retrying=wanted and bool(self.FollowupEvalID) and not self.NextAllocation,
            lost_retry=lost_retry,
            failed_at=max(self._task_ends(), default=0.0) if lost_retry else 0.0,
            newcomer=self._as_newcomer(),
            node=self.NodeID,
            created_at=self.CreateTime / 1e9,
            changed_at=self.ModifyTime / 1e9,
            exit_seconds=self.Job.group(self.TaskGroup).exit_seconds() if self.Job else 0.0,
            amounts=allocated.amounts(),
            ports=frozenset(port.Value for port in allocated.Shared.Ports or () if port.Value),
            job_version=self.Job.Version if self.Job else self.JobVersion,
            limits=self._limits(),
            is_healthy=bool(health) and self.ClientStatus == "running",
            terms=self.Job.terms if self.Job else None,
            started_at=min(self._first_starts({task for task, _ in grants}), default=None),
        )

    def _first_starts(self, tasks: Collection[str]) -> list[float]:
        """When each of those tasks first started. Nomad keeps only the time of the last start."""
        return [
            self._created_on_node(state) if state.Restarts else state.StartedAt.timestamp()
            for task, state in (self.TaskStates or {}).items()
            if task in tasks and state.StartedAt and state.has_started
        ]

    def _limits(self) -> RunLimits | None:
        """None unless it is of a batch job that has limits, and one of its tasks runs."""
        if self.Job is None or self.Job.Type != "batch" or not self.Job.Meta:
            return None
        limits = limit_in(self.Job.Meta, TIME_LIMIT), limit_in(self.Job.Meta, IDLE_LIMIT)
        tasks = (task for name, task in (self.TaskStates or {}).items() if name != MEETING_TASK)
        running = (task for task in tasks if task.State == "running")
        starts = [task.StartedAt.timestamp() for task in running if task.StartedAt]
        return RunLimits(*limits, max(starts)) if any(limits) and starts else None

    def _has_lost_retry(self) -> bool:
        """Whether its first reschedule found no place, and it has a limited number of attempts."""
        tracker = self.RescheduleTracker
        if tracker is None or tracker.LastReschedule != "no placement" or tracker.Events:
            return False
        policy = self.Job.group(self.TaskGroup).ReschedulePolicy if self.Job else None
        is_owed = self.DesiredStatus == "run" and not self.NextAllocation
        return is_owed and policy is not None and not policy.Unlimited

    def _as_newcomer(self) -> Newcomer | None:
        """None if a stop could lose anything: another task's work, a disk or a count of retries.

        A deployment would fail if one of its allocations did not start.
        """
        if self.Job is None or self.Job.Type not in ("batch", "service"):
            return None
        if self.RescheduleTracker or self.DeploymentID:
            return None
        group = self.Job.group(self.TaskGroup)
        with_devices = {task for task, _ in self.task_grants()}
        tasks = group.Tasks or []
        main = {task.Name for task in tasks if not task.hook}
        if self.Job.Type == "batch" and (len(main) != 1 or with_devices != main):
            return None
        if group.keeps_its_disk or any(task.hook == "poststop" for task in tasks):
            return None
        states = self.TaskStates or {}
        if any(states.get(task, _TaskState()).has_started for task in with_devices):
            return None
        times = [event.Time / 1e9 for state in states.values() for event in state.Events or ()]
        rank = self.Job.Priority, self.Job.JobModifyIndex
        return Newcomer(*rank, bool(self.PreviousAllocation), min(times, default=None))

    def ended_at(self) -> float | None:
        """When its last task ended, or else when Nomad gave it up. None while it is alive.

        It is by the servers' clock. The node's, by which tasks end, gives only how long they took.
        """
        if self.is_alive:
            return None
        known = self._task_ends()
        if known and (len(known) == len(self.TaskStates or ()) or self.ClientStatus != "lost"):
            created = min(map(self._created_on_node, (self.TaskStates or {}).values()))
            return min(self.CreateTime / 1e9 + max(known) - created, self.ModifyTime / 1e9)
        return self.ModifyTime / 1e9

    def _task_ends(self) -> list[float]:
        """When each task that has ended did so, by the node's clock."""
        ends = (state.FinishedAt for state in (self.TaskStates or {}).values())
        return [each.timestamp() for each in ends if each and each.year > 1]

    def _last_start(self, task: str) -> float | None:
        """When a task that has yet to end was last started, by the node's clock."""
        state = (self.TaskStates or {}).get(task, _TaskState())
        if state.StartedAt is None or not state.has_started or state.State == "dead":
            return None
        # After a reboot, only its events show that a system job's task has started again.
        starts = (event.Time / 1e9 for event in state.Events or () if event.Type == "Started")
        return max(starts, default=state.StartedAt.timestamp())

    def _received(self, task: str) -> float | None:
        """When this node got a task that has since started, by its own clock."""
        state = (self.TaskStates or {}).get(task)
        if state is None or not state.has_started:
            return None
        return self._created_on_node(state)

    def _created_on_node(self, state: _TaskState) -> float:
        """When the node got a task, or a little before, by the node's clock.

        Nomad keeps only a task's last ten events. Without the first, this goes back from the last
        by as long as the servers had known the allocation when they heard of that.
        """
        events = state.Events or ()
        if received := [event.Time for event in events if event.Type == "Received"]:
            return min(received) / 1e9
        last = max((event.Time for event in events), default=self.ModifyTime)
        return (last - (self.ModifyTime - self.CreateTime)) / 1e9


def newest_task_with(
    ids: Sequence[str], allocations: Sequence[AllocationTasks]
) -> DeviceTask | None:
    """The task that has a device block with these ids. Earlier ones with them have ended."""
    holders = sorted((e for e in allocations if e.has_any(ids)), key=lambda e: -e.CreateIndex)
    for holder in holders:
        for task in holder.device_tasks():
            if set(ids) in map(set, task.blocks):
                gaps = (abs(each.CreateTime - holder.CreateTime) / 1e9 for each in holders)
                is_shared = sum(gap < _AT_ONCE for gap in gaps) > 1
                return replace(task, allocation=holder.ID, may_be_booked_twice=is_shared)
    return None
