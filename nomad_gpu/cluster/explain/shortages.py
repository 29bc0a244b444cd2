"""Finds why a `device` block that matches some group still does not get enough of it."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.cluster.explain import other_types, partitioning
from nomad_gpu.cluster.explain.finding import Finding, shortened, some
from nomad_gpu.cluster.explain.sets import NVLINK
from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.node import Pool
from nomad_gpu.cluster.scheduling.constraints import MEMORY_SIZE
from nomad_gpu.cluster.scheduling.matching import allowed_slots, free_slots, large_enough, matching
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.sharing.modes import MEMORY, SHARED
from nomad_gpu.text import plural


def too_many(request: DeviceRequest, pools: Sequence[Pool]) -> Finding:
    """For a count that no group could meet, even with nothing held."""
    matched = matching(pools, request)
    best = max(matched, key=lambda pool: len(allowed_slots(pool, request)))
    most = len(allowed_slots(best, request))
    beside = [pool for pool in matched if pool.node == best.node]
    problem = f"count = {request.count} must come from one group on one node."
    changes = f"The task then gets {plural(most, 'device')}, not {request.count}."
    if best.type == MEMORY:
        problem += f" The largest device has {plural(most, 'unit')} of {best.text('memory')} MiB."
        changes = "The task then gets less memory than it asks for."
    elif best.set_name and _devices_like(best, beside) >= request.count:
        problem += (
            f" On {best.node}, {best.group_by} divides the {best.kind} into sets of at most "
            f'{len(best.slots)}; a node with group_by = "model" has them in one group.'
        )
    elif len({pool.kind for pool in beside}) > 1:
        sizes = some(f"{len(pool.slots)} of {pool.kind}" for pool in beside)
        problem += f" Unlike devices are not combined: {best.node} has {sizes}."
    else:
        what = "different devices" if best.type == SHARED else "devices"
        problem += f" The most {what} in one is {most}: {best.kind} on {best.node}."
    fewer = replace(request, count=most)
    return Finding(problem, f"Use count = {most}.", changes=changes, request=fewer)


def _devices_like(pool: Pool, pools: Sequence[Pool]) -> int:
    return len({slot.uuid for each in pools if each.kind == pool.kind for slot in each.slots})


def occupied(request: DeviceRequest, pools: Sequence[Pool], problem: str) -> Finding:
    """Who holds the ids that would fit, and which are out of service."""
    taken: dict[tuple[str, str, str], int] = defaultdict(int)
    fixes = {}
    for pool in large_enough(pools, request):
        for slot in allowed_slots(pool, request):
            held = f"held by {slot.holder}" if slot.holder else ""
            if why := "; ".join(filter(None, [held, slot.unavailable])):
                taken[pool.node, slot.uuid, why] += 1
            if slot.holder and not slot.unavailable:
                fixes["held"] = "wait for a holder to end"
            if slot.unavailable:
                # Nomad passes on only this text from a node, so its first word is a protocol.
                by_hand = slot.unavailable.startswith(("cordoned", "drained"))
                command = "uncordon GPU" if by_hand else "doctor"
                fixes[command] = f"run `nomad-gpu {command}` on its node"
    lines = []
    for (node, uuid, why), count in taken.items():
        line = f"{node}  {uuid}  {why}"
        if count > 1:
            line += f" ({count} shares)"
        lines.append(line)
    changes = ""
    if others := some(pool.kind for pool in _free_alternatives(request, pools)):
        fixes["others"] = f"allow what is free now: {others}"
        changes = "What is free is not what the job asks for, so check that it would do."
    fix = ", or ".join(fixes.values())
    if fix:
        fix = f"{fix[0].upper()}{fix[1:]}."
    return Finding(problem, fix, shortened(lines), changes)


def ways_out(
    request: DeviceRequest, pools: Sequence[Pool], times: int, already: int = 0
) -> list[Finding]:
    """How else to meet the request that many more times: a new layout, or another type.

    Another type must also make up for the times that the request is met `already`.
    """
    findings = []
    if layout := partitioning.advice(request, pools, times):
        findings.append(layout)
    other = other_types.advice(request, pools)
    if other and (better := other.request):
        room = sum(len(free_slots(p, better)) // better.count for p in matching(pools, better))
        if room >= already + times:
            findings.append(other)
        elif room > already:
            changes = f"{other.changes} It is enough for only {room} of the {already + times}."
            findings.append(replace(other, changes=changes))
    return findings


def _free_alternatives(request: DeviceRequest, pools: Sequence[Pool]) -> list[Pool]:
    """Groups of the same type that the request rules out, with enough free, memory and links."""
    found = []
    needs = tuple(rule for rule in request.constraints if rule.left in (MEMORY_SIZE, NVLINK))
    for kind in {pool.type for pool in matching(pools, request)}:
        wider = DeviceRequest(f"{VENDOR}/{kind}", request.count, needs)
        for pool in matching(pools, wider):
            if len(free_slots(pool, wider)) >= request.count and not matching([pool], request):
                found.append(pool)
    return found
