"""Matches a task group to nodes, and its `device` blocks to device groups, by Nomad's rules."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.job import DeviceRequest, Job, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.constraints import group_meets, id_meets, node_meets
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.text import cut_short


def why_excluded(node: Node, job: Job, group: TaskGroup) -> str:
    """Why the group cannot run on a node, whatever its devices."""
    datacenter, node_pool = node.attributes["node.datacenter"], node.attributes["node.pool"]
    if node.closed:
        return node.closed
    if not any(fnmatchcase(datacenter, pattern) for pattern in job.datacenters):
        return f'is in datacenter "{datacenter}", which the job does not list'
    if job.node_pool not in ("all", node_pool):
        return f'is in node pool "{node_pool}", and the job in "{job.node_pool}"'
    if missing := sorted({task.driver for task in group.tasks} - node.drivers):
        return f"has no working {missing[0]} driver"
    unmet = [rule for rule in group.constraints if not node_meets(node, rule)]
    if not unmet:
        return ""
    rule = cut_short(str(unmet[0]))
    if unmet[0].is_about_devices:
        return f"fails the constraint {rule}, which only works inside the device block"
    return f"fails the constraint {rule}"


def node_needs(job: Job, group: TaskGroup) -> object:
    """What is equal for the task groups that `why_excluded` treats alike."""
    drivers = frozenset(task.driver for task in group.tasks)
    return job.datacenters, job.node_pool, drivers, group.constraints


class Exclusions(dict[Node, str]):
    """For each node that is looked up, why a task group cannot run there, or else nothing."""

    def __init__(self, job: Job, group: TaskGroup) -> None:
        self._job, self._group = job, group

    def __missing__(self, node: Node) -> str:
        why = self[node] = why_excluded(node, self._job, self._group)
        return why


def has_name(group: DeviceGroup, request: DeviceRequest) -> bool:
    own = (VENDOR, group.type, group.name)
    return all(wanted in ("", part) for wanted, part in zip(request.parts, own, strict=True))


def matching(groups: Sequence[DeviceGroup], request: DeviceRequest) -> list[DeviceGroup]:
    return [
        group
        for group in groups
        if has_name(group, request)
        and all(group_meets(group, rule) for rule in request.constraints)
    ]


def allowed_ids(group: DeviceGroup, request: DeviceRequest) -> list[DeviceId]:
    """The group's ids that the request's constraints allow, whether or not they are free."""
    return [
        device_id
        for device_id in group.ids
        if all(id_meets(device_id.id, group, rule) for rule in request.constraints)
    ]


def large_enough(groups: Sequence[DeviceGroup], request: DeviceRequest) -> list[DeviceGroup]:
    """The groups that could meet the request if nothing were held."""
    return [
        group
        for group in matching(groups, request)
        if len(allowed_ids(group, request)) >= request.count > 0
    ]


def free_ids(group: DeviceGroup, request: DeviceRequest) -> list[DeviceId]:
    return [each for each in allowed_ids(group, request) if each.is_free]
