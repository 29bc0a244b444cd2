"""The job that comes with an allocation, as far as starting and stopping that depend on it.

A node reads this for each of its allocations. It skips the rest of the job, so that no template or
driver config, however large or odd, can keep a node from seeing who holds its GPUs.
"""

import msgspec

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.drain_pace import Service
from nomad_gpu.core.job_terms import JobTerms, terms_of
from nomad_gpu.nomad.job_spec import DiskSpec, LifecycleSpec


class _Migrate(msgspec.Struct):
    """A task group's `migrate` block."""

    MaxParallel: int = 1


class _Reschedule(msgspec.Struct):
    """A task group's `reschedule` block."""

    Unlimited: bool = False


class _TaskAnswer(msgspec.Struct):
    """A task, as far as giving it devices and stopping it depend on it."""

    Name: str = ""
    Driver: str = ""
    VolumeMounts: list[msgspec.Raw] | None = None
    ShutdownDelay: int = 0  # in nanoseconds, like the next
    KillTimeout: int = 0
    Lifecycle: LifecycleSpec | None = None

    @property
    def hook(self) -> str:
        """When it runs, or nothing for a main task."""
        return (self.Lifecycle or LifecycleSpec()).Hook or ""


class GroupAnswer(msgspec.Struct):
    """A task group, as far as stopping its allocations depends on it."""

    Name: str
    Count: int = 0
    Migrate: _Migrate | None = None
    ShutdownDelay: int | None = None
    Tasks: list[_TaskAnswer] | None = None
    EphemeralDisk: DiskSpec | None = None
    ReschedulePolicy: _Reschedule | None = None

    def service(self, allocations: list[Allocation]) -> Service:
        return Service(allocations, self.Count, self.Migrate.MaxParallel if self.Migrate else 1)

    @property
    def keeps_its_disk(self) -> bool:
        """Whether a replacement is to get the data of the allocation before it."""
        disk = self.EphemeralDisk or DiskSpec()
        return bool(disk.Sticky or disk.Migrate)

    def exit_seconds(self) -> float:
        tasks = sum(task.ShutdownDelay + task.KillTimeout for task in self.Tasks or ())
        return ((self.ShutdownDelay or 0) + tasks) / 1e9


class JobAnswer(msgspec.Struct):
    """The job that an allocation belongs to."""

    Type: str
    TaskGroups: list[GroupAnswer]
    Priority: int = 0
    Version: int = 0
    JobModifyIndex: int = 0
    Meta: dict[str, str] | None = None

    @property
    def terms(self) -> JobTerms:
        return terms_of(self.Type, self.Priority, self.Meta or {})

    def group(self, name: str) -> GroupAnswer:
        """That task group, or one with a count of 0 if the job no longer has it."""
        return next((each for each in self.TaskGroups if each.Name == name), GroupAnswer(name))
