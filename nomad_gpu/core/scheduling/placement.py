"""Where a task group's `device` blocks can be met, by Nomad's rules."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.scheduling.cluster import Host, Pool, Slot
from nomad_gpu.core.scheduling.constraints import id_meets, node_meets, pool_meets
from nomad_gpu.core.scheduling.job import DeviceRequest, Job, TaskGroup

Taken = set[tuple[Pool, str]]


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
    unmet = [rule for rule in group.constraints if not node_meets(host.facts, rule)]
    if not unmet:
        return ""
    misplaced = ", which only works inside the device block" * ("${device." in str(unmet[0]))
    return f"fails the constraint {unmet[0]}{misplaced}"


def has_name(pool: Pool, ask: DeviceRequest) -> bool:
    own = (VENDOR, pool.type, pool.name)
    return all(wanted in ("", part) for wanted, part in zip(ask.parts, own, strict=True))


def matching(pools: Sequence[Pool], ask: DeviceRequest) -> list[Pool]:
    return [
        pool
        for pool in pools
        if has_name(pool, ask) and all(pool_meets(pool, rule) for rule in ask.constraints)
    ]


def allowed_slots(pool: Pool, ask: DeviceRequest) -> list[Slot]:
    return [s for s in pool.slots if all(id_meets(s.id, pool, rule) for rule in ask.constraints)]


def large_enough(pools: Sequence[Pool], ask: DeviceRequest) -> list[Pool]:
    """Those that could meet it if nothing were held."""
    return [p for p in matching(pools, ask) if len(allowed_slots(p, ask)) >= ask.count > 0]


def free_slots(
    pool: Pool, ask: DeviceRequest, taken: Collection[tuple[Pool, str]] = ()
) -> list[Slot]:
    return [s for s in allowed_slots(pool, ask) if s.is_free and (pool, s.id) not in taken]


def place(group: TaskGroup, hosts: Sequence[Host], count: int, each: int, taken: Taken) -> int:
    """Book up to `count` allocations, at most `each` to a node. Returns how many."""
    placed = 0
    for host in hosts:
        options = [
            (ask.count, [(p, free_slots(p, ask, taken)) for p in matching(host.pools, ask)])
            for ask in group.asks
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
    booked: Taken = set()
    for count, pools in options:
        for pool, slots in pools:
            left = [key for s in slots if (key := (pool, s.id)) not in taken and key not in booked]
            if len(left) >= count > 0:
                booked.update(left[:count])
                break
        else:
            return None
    return booked
