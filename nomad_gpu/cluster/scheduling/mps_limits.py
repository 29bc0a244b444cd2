"""The tasks that Reserve refuses under MPS, and for which no such share is therefore made."""

from dataclasses import replace

from nomad_gpu.cluster.job import Constraint, DeviceRequest, Task, TaskGroup
from nomad_gpu.cluster.scheduling.constraints import ATTRIBUTE

NO_MPS = Constraint(f"{ATTRIBUTE}mps}}", "=", "false")


def barred_from_mps(task: Task) -> str:
    """What a task has that it cannot have beside a sized share under MPS, or nothing."""
    if task.mounts_volumes:
        return "a volume_mount"
    return "a second device block" if len(task.requests) > 1 else ""


def as_it_is_made(request: DeviceRequest, task: Task) -> DeviceRequest:
    """One of a task's requests, narrowed to the devices that the task could start on."""
    if request.sized and barred_from_mps(task):
        return replace(request, constraints=(*request.constraints, NO_MPS))
    return request


def requests_to_make(group: TaskGroup) -> list[DeviceRequest]:
    """All of a group's requests, narrowed in that way."""
    return [as_it_is_made(request, task) for task in group.tasks for request in task.requests]
