"""Finds where a task group's `device` blocks can be met, by Nomad's rules."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from nomad_gpu.cluster.job import DeviceRequest, Job, TaskGroup
from nomad_gpu.cluster.node import Host, Pool, Slot
from nomad_gpu.cluster.scheduling.constraints import host_meets, id_meets, pool_meets
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.text import cut_short

Taken = set[tuple[Pool, str]]  # the ids booked so far, each with its group


def why_excluded(host: Host, job: Job, group: TaskGroup) -> str:
    """Why the group cannot run on a node, whatever its devices."""
    datacenter, node_pool = host.facts["node.datacenter"], host.facts["node.pool"]
    if host.closed:
        return host.closed
    if not any(fnmatchcase(datacenter, pattern) for pattern in job.datacenters):
        return f'is in datacenter "{datacenter}", which the job does not list'
    if job.node_pool not in ("all", node_pool):
        return f'is in node pool "{node_pool}", and the job in "{job.node_pool}"'
    if missing := sorted({task.driver for task in group.tasks} - host.drivers):
        return f"has no working {missing[0]} driver"
    unmet = [rule for rule in group.constraints if not host_meets(host, rule)]
    if not unmet:
        return ""
    rule = cut_short(str(unmet[0]))
    if unmet[0].is_about_devices:
        return f"fails the constraint {rule}, which only works inside the device block"
    return f"fails the constraint {rule}"


def has_name(pool: Pool, request: DeviceRequest) -> bool:
    own = (VENDOR, pool.type, pool.name)
    return all(wanted in ("", part) for wanted, part in zip(request.parts, own, strict=True))


def matching(pools: Sequence[Pool], request: DeviceRequest) -> list[Pool]:
    return [
        pool
        for pool in pools
        if has_name(pool, request) and all(pool_meets(pool, rule) for rule in request.constraints)
    ]


def allowed_slots(pool: Pool, request: DeviceRequest) -> list[Slot]:
    """The group's ids that the request's constraints allow, whether or not they are free."""
    return [
        slot
        for slot in pool.slots
        if all(id_meets(slot.id, pool, rule) for rule in request.constraints)
    ]


def large_enough(pools: Sequence[Pool], request: DeviceRequest) -> list[Pool]:
    """The groups that could meet the request if nothing were held."""
    return [
        pool
        for pool in matching(pools, request)
        if len(allowed_slots(pool, request)) >= request.count > 0
    ]


def free_slots(
    pool: Pool, request: DeviceRequest, taken: Collection[tuple[Pool, str]] = ()
) -> list[Slot]:
    allowed = allowed_slots(pool, request)
    return [slot for slot in allowed if slot.is_free and (pool, slot.id) not in taken]


def place(group: TaskGroup, hosts: Sequence[Host], count: int, each: int, taken: Taken) -> int:
    """Book up to `count` allocations, at most `each` to a node. Returns how many."""
    placed = 0
    for host in hosts:
        options = [
            (
                request.count,
                [(p, free_slots(p, request, taken)) for p in matching(host.pools, request)],
            )
            for request in group.requests
        ]
        options.sort(key=lambda option: sum(len(slots) for _, slots in option[1]))
        for _ in range(min(each, count - placed)):
            if (booked := _book(options, taken)) is None:
                break
            taken |= booked
            placed += 1
    return placed


def _book(
    options: Sequence[tuple[int, Sequence[tuple[Pool, Sequence[Slot]]]]], taken: Taken
) -> Taken | None:
    """The ids for one more allocation, or None if one of its requests cannot be met.

    Each option is one request's count, and the free ids of each group that suits it.
    """
    booked: Taken = set()
    for count, pools in options:
        for pool, slots in pools:
            keys = [(pool, slot.id) for slot in slots]
            left = [key for key in keys if key not in taken and key not in booked]
            if len(left) >= count > 0:
                booked.update(left[:count])
                break
        else:
            return None
    return booked
