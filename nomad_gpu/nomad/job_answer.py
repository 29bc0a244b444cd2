"""The job that comes with an allocation, as far as starting and stopping that depend on it."""

import msgspec

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.drain_pace import Service


class _Migrate(msgspec.Struct):
    """A task group's `migrate` block."""

    MaxParallel: int = 1


class _Lifecycle(msgspec.Struct):
    """A task's `lifecycle` block."""

    Hook: str = ""


class _Disk(msgspec.Struct):
    """A task group's `ephemeral_disk` block."""

    Sticky: bool = False
    Migrate: bool = False


class _Reschedule(msgspec.Struct):
    """A task group's `reschedule` block."""

    Unlimited: bool = False


class _Task(msgspec.Struct):
    """A task, as far as giving it devices and stopping it depend on it."""

    Name: str = ""
    Driver: str = ""
    VolumeMounts: list[msgspec.Raw] | None = None
    ShutdownDelay: int = 0  # in nanoseconds, like the next
    KillTimeout: int = 0
    Lifecycle: _Lifecycle | None = None

    @property
    def hook(self) -> str:
        """When it runs, or nothing for a main task."""
        return self.Lifecycle.Hook if self.Lifecycle else ""


class GroupAnswer(msgspec.Struct):
    """A task group, as far as stopping its allocations depends on it."""

    Name: str
    Count: int = 0
    Migrate: _Migrate | None = None
    ShutdownDelay: int | None = None
    Tasks: list[_Task] | None = None
    EphemeralDisk: _Disk | None = None
    ReschedulePolicy: _Reschedule | None = None

    def service(self, allocations: list[Allocation]) -> Service:
        return Service(allocations, self.Count, self.Migrate.MaxParallel if self.Migrate else 1)

    @property
    def keeps_its_disk(self) -> bool:
        """Whether a replacement is to get the data of the allocation before it."""
        disk = self.EphemeralDisk or _Disk()
        return disk.Sticky or disk.Migrate

    def exit_seconds(self) -> float:
        tasks = sum(task.ShutdownDelay + task.KillTimeout for task in self.Tasks or ())
        return ((self.ShutdownDelay or 0) + tasks) / 1e9


class JobAnswer(msgspec.Struct):
    """The job that an allocation belongs to."""

    Type: str
    TaskGroups: list[GroupAnswer]
    Priority: int = 0
    JobModifyIndex: int = 0

    def group(self, name: str) -> GroupAnswer:
        """That task group, or one with a count of 0 if the job no longer has it."""
        return next((each for each in self.TaskGroups if each.Name == name), GroupAnswer(name))
