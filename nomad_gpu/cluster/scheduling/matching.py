"""Finds where a task group's `device` blocks can be met, by Nomad's rules."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.job import DeviceRequest, Job, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.constraints import group_meets, id_meets, node_meets
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.text import cut_short

Taken = set[tuple[DeviceGroup, str]]  # the ids booked so far, each with its group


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


def free_ids(
    group: DeviceGroup, request: DeviceRequest, taken: Collection[tuple[DeviceGroup, str]] = ()
) -> list[DeviceId]:
    allowed = allowed_ids(group, request)
    return [
        device_id
        for device_id in allowed
        if device_id.is_free and (group, device_id.id) not in taken
    ]


def place(group: TaskGroup, nodes: Sequence[Node], count: int, each: int, taken: Taken) -> int:
    """Book up to `count` allocations, at most `each` to a node. Returns how many."""
    placed = 0
    for node in nodes:
        options = [
            (
                request.count,
                [(p, free_ids(p, request, taken)) for p in matching(node.device_groups, request)],
            )
            for request in group.requests
        ]
        options.sort(key=lambda option: sum(len(ids) for _, ids in option[1]))
        for _ in range(min(each, count - placed)):
            if (booked := _book(options, taken)) is None:
                break
            taken |= booked
            placed += 1
    return placed


def _book(
    options: Sequence[tuple[int, Sequence[tuple[DeviceGroup, Sequence[DeviceId]]]]], taken: Taken
) -> Taken | None:
    """The ids for one more allocation, or None if one of its requests cannot be met.

    Each option is one request's count, and the free ids of each group that suits it.
    """
    booked: Taken = set()
    for count, groups in options:
        for group, ids in groups:
            keys = [(group, device_id.id) for device_id in ids]
            left = [key for key in keys if key not in taken and key not in booked]
            if len(left) >= count > 0:
                booked.update(left[:count])
                break
        else:
            return None
    return booked
