"""Advice for a request whose hardware is there, but is offered under another device type.

`count` and `memory` mean something else in each type, so a request is translated, never renamed.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.explain.finding import Finding, some, use
from nomad_gpu.cluster.explain.names import MEANINGS, pins
from nomad_gpu.cluster.job import Constraint, DeviceRequest
from nomad_gpu.cluster.scheduling import constraints
from nomad_gpu.cluster.scheduling.constraints import GROUP_NAME, IDS, MEMORY_SIZE, TYPE
from nomad_gpu.cluster.scheduling.matching import allowed_ids, free_ids, large_enough, matching
from nomad_gpu.core.offers.inventory import VENDOR, Attribute
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, MIG_TYPE, SHARED, UNSHARED_TYPES

_CHANGES = {
    EXCLUSIVE: "The task then holds each device alone, with all its memory.",
    MIG_TYPE: "The task then holds a MIG instance alone, and never a whole GPU.",
    SHARED: "Other jobs then use the same device, and the task's budget is a part of its memory.",
    MEMORY: "The task then gets a memory budget on a device that is shared, not a device.",
}


def as_if(kind: str, group: DeviceGroup) -> DeviceGroup:
    """A group's hardware under another type: each device once, by its own name, and undivided."""
    attributes = dict(group.attributes)
    if worth := group.worth_mib:
        parts = len(group.ids) if group.type == MEMORY else int(group.text("replicas") or 1)
        attributes["memory"] = Attribute(worth * parts, "MiB")
    ids = tuple(DeviceId(uuid) for uuid in dict.fromkeys(device_id.uuid for device_id in group.ids))
    return DeviceGroup(group.node, kind, group.kind, attributes, ids)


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


def suitable(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> list[DeviceGroup]:
    """The groups of other types whose hardware the request would accept.

    Sized devices, and the memory units beside them, come and go, so they are not counted on.
    """
    kind, one = request.parts[1], replace(request, count=1)
    named = {each.uuid for group in groups if group.sized for each in group.ids}
    usual = [] if request.sized else [g for g in groups if not g.sized]
    usual = [g for g in usual if not (g.unit_mib and g.ids[0].uuid in named)]
    others = [g for g in usual if g.type != kind and (g.profile or kind != MIG_TYPE)]
    return [g for g in others if large_enough([as_if(kind, g)], one)]


def advice(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Finding | None:
    """How to ask for the same hardware in the type that it has, or why that cannot be done."""
    candidates = suitable(request, groups)
    if not candidates:
        return None
    distinct = {(group.type, group.kind, group.worth_mib): group for group in candidates}.values()
    options = [(group, each) for group in distinct if (each := _translated(request, group, groups))]
    if not options:
        return _untranslatable(request, candidates[0], groups)
    group, better = min(
        options,
        key=lambda o: (not is_free(o[1], groups), bool(o[0].profile), not is_free(o[1], [o[0]])),
    )
    problem = _offered_as(group)
    if others := some(sorted({each.kind for each in candidates} - {group.kind})):
        problem += f' Also not offered as "{request.parts[1]}": {others}.'
    fix, changes = use(better, request), _CHANGES[group.type]
    if group.type == MEMORY and better.count == len(group.ids):
        changes += f" count = {better.count} is for all its memory."
    if request.parts[1] == MEMORY and not _wanted_mib(request, groups):
        changes += " Add a constraint on memory for the amount that it needs."
    return Finding(problem, fix, changes=changes, request=better)


def is_free(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> bool:
    return any(len(free_ids(g, request)) >= request.count for g in large_enough(groups, request))


def _offered_as(group: DeviceGroup) -> str:
    return f'{group.kind} would suit, but is offered as "{group.type}": {MEANINGS[group.type]}.'


def _wanted_mib(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> int:
    """The memory that a request needs on each device, or 0 if it does not say."""
    if request.parts[1] != MEMORY:
        return least_mib(request)
    unit = max((group.worth_mib for group in groups if group.type == MEMORY), default=0)
    return max(least_mib(request), request.count * unit)


def _translated(
    request: DeviceRequest, group: DeviceGroup, groups: Sequence[DeviceGroup]
) -> DeviceRequest | None:
    """A request in the group's type, for as many devices and as much memory, that it can meet."""
    count, wanted = request.device_count, _wanted_mib(request, groups)
    targets = {rule.left for rule in request.constraints}
    rules = [rule for rule in request.constraints if rule.left not in (GROUP_NAME, IDS, TYPE)]
    if MEMORY in (group.type, request.parts[1]):
        rules = [rule for rule in rules if rule.left != MEMORY_SIZE]
    if group.type == MEMORY:
        if count != 1 or not group.worth_mib:
            return None
        count = math.ceil(wanted / group.worth_mib) or len(group.ids)
    elif request.parts[1] == MEMORY and wanted:
        rules.append(Constraint(MEMORY_SIZE, ">=", f"{wanted} MiB"))
    if group.type == SHARED and count > 1 and group.text("mps") == "True":
        return None
    if request.parts[2] or GROUP_NAME in targets or group.type == MEMORY:
        rules += pins([group.model], group.profile, [g for g in groups if g.type == group.type])
    if IDS in targets:
        rules.append(_same_devices(request, group, groups))
    units = [g.worth_mib for g in groups if (g.type, g.kind) == (MEMORY, group.kind)]
    if group.type == MEMORY and min(units) < group.worth_mib:  # or the count could buy less
        rules.append(Constraint(MEMORY_SIZE, ">=", f"{group.worth_mib} MiB"))
    name = f"{VENDOR}/{group.type}"
    better = replace(request, name=name, count=count, constraints=tuple(dict.fromkeys(rules)))
    return better if large_enough(groups, better) else None


def _same_devices(
    request: DeviceRequest, group: DeviceGroup, groups: Sequence[DeviceGroup]
) -> Constraint:
    """The constraint that allows, in the group's type, the devices that the request's ids do."""
    if group.type == MEMORY:
        return Constraint(f"{constraints.ATTRIBUTE}uuid}}", "=", group.ids[0].uuid)
    ids = []
    for each in suitable(request, [other for other in groups if other.type == group.type]):
        uuids = {device_id.id for device_id in allowed_ids(as_if(request.parts[1], each), request)}
        ids += [device_id.id for device_id in each.ids if device_id.uuid in uuids]
    return Constraint(IDS, "set_contains_any", ",".join(ids))


def _untranslatable(
    request: DeviceRequest, group: DeviceGroup, groups: Sequence[DeviceGroup]
) -> Finding:
    """Why no request in the group's own type gives what this one asks for."""
    count, wanted = request.device_count, _wanted_mib(request, groups)
    beside = [g for g in groups if (g.node, g.type, g.kind) == (group.node, group.type, group.kind)]
    views = matching([as_if(request.parts[1], each) for each in beside], request)
    devices = {device_id.id for view in views for device_id in allowed_ids(view, request)}
    problem = _offered_as(group)
    if count > 1 and group.type == MEMORY:
        problem += f" A task's units all come from one device, so none can get {count} devices."
    elif count > 1 and group.text("mps") == "True":
        problem += " Under MPS a task can use only one device."
    elif group.type == SHARED and wanted > group.worth_mib > 0:
        problem += f" Each has {group.worth_mib} MiB, and the task needs {wanted} MiB."
    if len(devices) < count:
        return Finding(f"{problem} {group.node} has only {len(devices)} of them.")
    if request.parts[1] not in UNSHARED_TYPES or not group.is_shared:
        return Finding(problem)
    fix = f"Take {count} of them out of the share block in the plugin's config on {group.node}."
    return Finding(problem, fix, changes="Jobs that ask for shares then have fewer.")
