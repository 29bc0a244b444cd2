"""Finds why a `device` block that matches some group still does not get enough of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain import other_types, partitioning
from nomad_gpu.cluster.explain.finding import Finding, shortened, some
from nomad_gpu.cluster.explain.sets import NVLINK
from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.scheduling.constraints import MEMORY_SIZE
from nomad_gpu.cluster.scheduling.matching import allowed_ids, free_ids, large_enough, matching
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.sharing.modes import MEMORY, SHARED
from nomad_gpu.text import plural


def too_many(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Finding:
    """For a count that no group could meet, even with nothing held."""
    matched = matching(groups, request)
    best = max(matched, key=lambda group: len(allowed_ids(group, request)))
    most = len(allowed_ids(best, request))
    beside = [group for group in matched if group.node == best.node]
    problem = f"count = {request.count} must come from one group on one node."
    changes = f"The task then gets {plural(most, 'device')}, not {request.count}."
    if best.type == MEMORY:
        problem += f" The largest device has {plural(most, 'unit')} of {best.text('memory')} MiB."
        changes = "The task then gets less memory than it asks for."
    elif best.set_name and _devices_like(best, beside) >= request.count:
        problem += (
            f" On {best.node}, {best.group_by} divides the {best.kind} into sets of at most "
            f'{len(best.ids)}; a node with group_by = "model" has them in one group.'
        )
    elif len({group.kind for group in beside}) > 1:
        sizes = some(f"{len(group.ids)} of {group.kind}" for group in beside)
        problem += f" Unlike devices are not combined: {best.node} has {sizes}."
    else:
        what = "different devices" if best.type == SHARED else "devices"
        problem += f" The most {what} in one is {most}: {best.kind} on {best.node}."
    fewer = replace(request, count=most)
    return Finding(problem, f"Use count = {most}.", changes=changes, request=fewer)


def _devices_like(group: DeviceGroup, groups: Sequence[DeviceGroup]) -> int:
    return len(
        {device_id.uuid for each in groups if each.kind == group.kind for device_id in each.ids}
    )


def occupied(request: DeviceRequest, groups: Sequence[DeviceGroup], problem: str) -> Finding:
    """Who holds the ids that would fit, and which are out of service."""
    taken: dict[tuple[str, str, str], int] = defaultdict(int)
    fixes = {}
    for group in large_enough(groups, request):
        for device_id in allowed_ids(group, request):
            held = f"held by {device_id.holder}" if device_id.holder else ""
            if why := "; ".join(filter(None, [held, device_id.unavailable])):
                taken[group.node, device_id.uuid, why] += 1
            if device_id.holder and not device_id.unavailable:
                fixes["held"] = "wait for a holder to end"
            if device_id.unavailable:
                # Nomad passes on only this text from a node, so its first word is a protocol.
                by_hand = device_id.unavailable.startswith(("cordoned", "drained"))
                command = "uncordon GPU" if by_hand else "doctor"
                fixes[command] = f"run `nomad-gpu {command}` on its node"
    lines = []
    for (node, uuid, why), count in taken.items():
        line = f"{node}  {uuid}  {why}"
        if count > 1:
            line += f" ({count} shares)"
        lines.append(line)
    changes = ""
    if others := some(group.kind for group in _free_alternatives(request, groups)):
        fixes["others"] = f"allow what is free now: {others}"
        changes = "What is free is not what the job asks for, so check that it would do."
    fix = ", or ".join(fixes.values())
    if fix:
        fix = f"{fix[0].upper()}{fix[1:]}."
    return Finding(problem, fix, shortened(lines), changes)


def ways_out(
    request: DeviceRequest, groups: Sequence[DeviceGroup], times: int, already: int = 0
) -> list[Finding]:
    """How else to meet the request that many more times: a new layout, or another type.

    Another type must also make up for the times that the request is met `already`.
    """
    findings = []
    if layout := partitioning.advice(request, groups, times):
        findings.append(layout)
    other = other_types.advice(request, groups)
    if other and (better := other.request):
        room = sum(len(free_ids(p, better)) // better.count for p in matching(groups, better))
        if room >= already + times:
            findings.append(other)
        elif room > already:
            changes = f"{other.changes} It is enough for only {room} of the {already + times}."
            findings.append(replace(other, changes=changes))
    return findings


def _free_alternatives(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> list[DeviceGroup]:
    """Groups of the same type that the request rules out, with enough free, memory and links."""
    found = []
    needs = tuple(rule for rule in request.constraints if rule.left in (MEMORY_SIZE, NVLINK))
    for kind in {group.type for group in matching(groups, request)}:
        wider = DeviceRequest(f"{VENDOR}/{kind}", request.count, needs)
        for group in matching(groups, wider):
            if len(free_ids(group, wider)) >= request.count and not matching([group], request):
                found.append(group)
    return found
