"""Advice for a request whose hardware is there, but is offered under another device type.

`count` and `memory` mean something else in each type, so a request is translated, never renamed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.cluster.explain.finding import Finding, some, use
from nomad_gpu.cluster.explain.names import MEANINGS, pins
from nomad_gpu.cluster.job import Constraint, DeviceRequest
from nomad_gpu.cluster.node import Pool, Slot
from nomad_gpu.cluster.scheduling import constraints
from nomad_gpu.cluster.scheduling.constraints import GROUP_NAME, IDS, MEMORY_SIZE, TYPE
from nomad_gpu.cluster.scheduling.matching import allowed_slots, free_slots, large_enough, matching
from nomad_gpu.core.offers.inventory import VENDOR, Attribute
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, MIG_TYPE, SHARED, UNSHARED_TYPES

_CHANGES = {
    EXCLUSIVE: "The task then holds each device alone, with all its memory.",
    MIG_TYPE: "The task then holds a MIG instance alone, and never a whole GPU.",
    SHARED: "Other jobs then use the same device, and the task's budget is a part of its memory.",
    MEMORY: "The task then gets a memory budget on a device that is shared, not a device.",
}


def as_if(kind: str, pool: Pool) -> Pool:
    """A group's hardware under another type: each device once, by its own name, and undivided."""
    attributes = dict(pool.attributes)
    if worth := pool.worth_mib:
        parts = len(pool.slots) if pool.type == MEMORY else int(pool.text("replicas") or 1)
        attributes["memory"] = Attribute(worth * parts, "MiB")
    slots = tuple(Slot(uuid) for uuid in dict.fromkeys(slot.uuid for slot in pool.slots))
    return Pool(pool.node, kind, pool.kind, attributes, slots)


def least_mib(request: DeviceRequest) -> int:
    """The memory that a request's constraints insist on, or 0."""
    least = 0
    for rule in request.constraints:
        kind, size = constraints.magnitude(constraints.literal(rule.right))
        if rule.left == MEMORY_SIZE and kind == "bytes":
            if rule.operator in (">=", *constraints.EQUALS):
                least = max(least, math.ceil(size / 2**20))
            elif rule.operator == ">":
                least = max(least, math.floor(size / 2**20) + 1)
    return least


def suitable(request: DeviceRequest, pools: Sequence[Pool]) -> list[Pool]:
    """The groups of other types whose hardware the request would accept."""
    kind, one = request.parts[1], replace(request, count=1)
    others = [p for p in pools if p.type != kind and (p.profile or kind != MIG_TYPE)]
    return [p for p in others if large_enough([as_if(kind, p)], one)]


def advice(request: DeviceRequest, pools: Sequence[Pool]) -> Finding | None:
    """How to ask for the same hardware in the type that it has, or why that cannot be done."""
    candidates = suitable(request, pools)
    if not candidates:
        return None
    distinct = {(pool.type, pool.kind, pool.worth_mib): pool for pool in candidates}.values()
    options = [(pool, each) for pool in distinct if (each := _translated(request, pool, pools))]
    if not options:
        return _untranslatable(request, candidates[0], pools)
    pool, better = min(
        options,
        key=lambda o: (not is_free(o[1], pools), bool(o[0].profile), not is_free(o[1], [o[0]])),
    )
    problem = _offered_as(pool)
    if others := some(sorted({each.kind for each in candidates} - {pool.kind})):
        problem += f' Also not offered as "{request.parts[1]}": {others}.'
    fix, changes = use(better, request), _CHANGES[pool.type]
    if pool.type == MEMORY and better.count == len(pool.slots):
        changes += f" count = {better.count} is for all its memory."
    if request.parts[1] == MEMORY and not _wanted_mib(request, pools):
        changes += " Add a constraint on memory for the amount that it needs."
    return Finding(problem, fix, changes=changes, request=better)


def is_free(request: DeviceRequest, pools: Sequence[Pool]) -> bool:
    return any(len(free_slots(p, request)) >= request.count for p in large_enough(pools, request))


def _offered_as(pool: Pool) -> str:
    return f'{pool.kind} would suit, but is offered as "{pool.type}": {MEANINGS[pool.type]}.'


def _wanted_mib(request: DeviceRequest, pools: Sequence[Pool]) -> int:
    """The memory that a request needs on each device, or 0 if it does not say."""
    if request.parts[1] != MEMORY:
        return least_mib(request)
    unit = max((pool.worth_mib for pool in pools if pool.type == MEMORY), default=0)
    return max(least_mib(request), request.count * unit)


def _translated(request: DeviceRequest, pool: Pool, pools: Sequence[Pool]) -> DeviceRequest | None:
    """A request in the group's type, for as many devices and as much memory, that it can meet."""
    count, wanted = request.device_count, _wanted_mib(request, pools)
    targets = {rule.left for rule in request.constraints}
    rules = [rule for rule in request.constraints if rule.left not in (GROUP_NAME, IDS, TYPE)]
    if MEMORY in (pool.type, request.parts[1]):
        rules = [rule for rule in rules if rule.left != MEMORY_SIZE]
    if pool.type == MEMORY:
        if count != 1 or not pool.worth_mib:
            return None
        count = math.ceil(wanted / pool.worth_mib) or len(pool.slots)
    elif request.parts[1] == MEMORY and wanted:
        rules.append(Constraint(MEMORY_SIZE, ">=", f"{wanted} MiB"))
    if pool.type == SHARED and count > 1 and pool.text("mps") == "True":
        return None
    if request.parts[2] or GROUP_NAME in targets or pool.type == MEMORY:
        rules += pins([pool.model], pool.profile, [p for p in pools if p.type == pool.type])
    if IDS in targets:
        rules.append(_same_devices(request, pool, pools))
    units = [p.worth_mib for p in pools if (p.type, p.kind) == (MEMORY, pool.kind)]
    if pool.type == MEMORY and min(units) < pool.worth_mib:  # or the count could buy less
        rules.append(Constraint(MEMORY_SIZE, ">=", f"{pool.worth_mib} MiB"))
    name = f"{VENDOR}/{pool.type}"
    better = replace(request, name=name, count=count, constraints=tuple(dict.fromkeys(rules)))
    return better if large_enough(pools, better) else None


def _same_devices(request: DeviceRequest, pool: Pool, pools: Sequence[Pool]) -> Constraint:
    """The constraint that allows, in the group's type, the devices that the request's ids do."""
    if pool.type == MEMORY:
        return Constraint(f"{constraints.ATTRIBUTE}uuid}}", "=", pool.slots[0].uuid)
    ids = []
    for each in suitable(request, [other for other in pools if other.type == pool.type]):
        uuids = {slot.id for slot in allowed_slots(as_if(request.parts[1], each), request)}
        ids += [slot.id for slot in each.slots if slot.uuid in uuids]
    return Constraint(IDS, "set_contains_any", ",".join(ids))


def _untranslatable(request: DeviceRequest, pool: Pool, pools: Sequence[Pool]) -> Finding:
    """Why no request in the group's own type gives what this one asks for."""
    count, wanted = request.device_count, _wanted_mib(request, pools)
    beside = [p for p in pools if (p.node, p.type, p.kind) == (pool.node, pool.type, pool.kind)]
    views = matching([as_if(request.parts[1], each) for each in beside], request)
    devices = {slot.id for view in views for slot in allowed_slots(view, request)}
    problem = _offered_as(pool)
    if count > 1 and pool.type == MEMORY:
        problem += f" A task's units all come from one device, so none can get {count} devices."
    elif count > 1 and pool.text("mps") == "True":
        problem += " Under MPS a task can use only one device."
    elif pool.type == SHARED and wanted > pool.worth_mib > 0:
        problem += f" Each has {pool.worth_mib} MiB, and the task needs {wanted} MiB."
    if len(devices) < count:
        return Finding(f"{problem} {pool.node} has only {len(devices)} of them.")
    if request.parts[1] not in UNSHARED_TYPES or not pool.is_shared:
        return Finding(problem)
    fix = f"Take {count} of them out of the share block in the plugin's config on {pool.node}."
    return Finding(problem, fix, changes="Jobs that ask for shares then have fewer.")
