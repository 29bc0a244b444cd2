"""Why a `device` block cannot be met. Each mistake is put right in turn, to reveal the next."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nomad_gpu.core.explain import names, repairs
from nomad_gpu.core.explain.finding import Finding, some
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.scheduling.cluster import Host, Pool
from nomad_gpu.core.scheduling.job import Constraint, DeviceRequest
from nomad_gpu.core.scheduling.placement import (
    allowed_slots,
    free_slots,
    has_name,
    large_enough,
    matching,
)
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, SHARED
from nomad_gpu.text import plural

_MOST_DETAILS = 16


def causes(
    request: DeviceRequest, pools: Sequence[Pool], excluded: Mapping[Host, str]
) -> list[Finding]:
    """Every reason why the request cannot be met now.

    `pools` are the device groups on the nodes that the task group may use. `excluded` has the other
    nodes, each with the reason.
    """
    elsewhere = {
        host: why
        for host, why in excluded.items()
        if not pools or large_enough(host.pools, request)
    }
    if elsewhere and not large_enough(pools, request):
        lines = [f"{host.name} {why}" for host, why in elsewhere.items()]
        problem = "The nodes that have such devices cannot run this group:"
        return [Finding(problem, details=_shortened(lines))]
    if not pools:
        return [Finding("No node offers an NVIDIA GPU.", "Run `nomad-gpu doctor` on a GPU node.")]
    findings, fixed = _mistakes(request, pools)
    if fixed is None:
        return findings
    if not large_enough(pools, fixed):
        return [*findings, _too_many(fixed, matching(pools, fixed))]
    if all(len(free_slots(pool, fixed)) < fixed.count for pool in matching(pools, fixed)):
        findings.append(occupied(fixed, pools, "No group has enough free."))
    return findings


def _mistakes(
    request: DeviceRequest, pools: Sequence[Pool]
) -> tuple[list[Finding], DeviceRequest | None]:
    """What is wrong with the name and constraints, and the corrected request if there is one."""
    findings = []
    if not any(has_name(pool, request) for pool in pools):
        finding, renamed = names.rename(request, pools)
        if renamed is None:
            return [finding], None
        findings, request = [finding], renamed
    if large_enough(pools, replace(request, count=1)):
        return findings, request
    sizes = [rule for rule in request.constraints if rule.left == "${device.attr.memory}"]
    units = [pool for pool in pools if pool.type == MEMORY and has_name(pool, request)]
    if request.parts[1] == MEMORY and sizes and not repairs.is_met(sizes[0], units):
        problem = f"Here memory is what one unit is worth: {units[0].text('memory')} MiB."
        finding = Finding(problem, f"Remove {sizes[0]}, and ask for the amount with count.")
        rest = tuple(rule for rule in request.constraints if rule != sizes[0])
        later, fixed = _mistakes(replace(request, constraints=rest), pools)
        return [*findings, finding, *later], fixed
    if others := large_enough(pools, replace(request, name="", count=1)):
        kind = others[0].type
        name = f"{VENDOR}/{kind}" if kind != request.parts[1] else others[0].full_name
        problem = (
            f"{others[0].kind} meets the constraints, and is offered as {names.MEANINGS[kind]}."
        )
        finding = Finding(problem, f'Use device "{name}"{names.count_for_all_of(others[0])}')
        return [*findings, finding], replace(request, name=name)
    named = [pool for pool in pools if has_name(pool, request)]
    rules: list[Constraint | None] = []
    for rule in request.constraints:
        if repairs.is_met(rule, named):
            rules.append(rule)
        else:
            finding, better = repairs.repair(rule, named)
            findings.append(finding)
            rules.append(better)
    if None in rules:
        return findings, None
    request = replace(request, constraints=tuple(filter(None, rules)))
    if large_enough(named, replace(request, count=1)):
        return findings, request
    return [*findings, _conflict(request, named)], None


def _conflict(request: DeviceRequest, pools: Sequence[Pool]) -> Finding:
    problem = "Each constraint matches some group, but no group meets them all."
    for rule in reversed(request.constraints):
        others = tuple(each for each in request.constraints if each != rule)
        if fitting := large_enough(pools, DeviceRequest(request.name, 1, others)):
            return Finding(problem, f"Without {rule}, {fitting[0].kind} would fit.")
    return Finding(problem, "Remove some of them.")


def _too_many(request: DeviceRequest, pools: Sequence[Pool]) -> Finding:
    if request.count < 1:
        return Finding("Nomad cannot place count = 0.", "Remove the device block.")
    best = max(pools, key=lambda pool: len(allowed_slots(pool, request)))
    most = len(allowed_slots(best, request))
    beside = [pool for pool in pools if pool.node == best.node]
    problem = f"count = {request.count} must come from one group on one node."
    if best.type == MEMORY:
        unit = int(best.text("memory"))
        if unit <= request.count <= most * unit:
            problem = f"count is a number of units of {unit} MiB, not of MiB."
            return Finding(problem, f"Use count = {math.ceil(request.count / unit)}.")
        problem += f" The largest device has {plural(most, 'unit')} of {best.text('memory')} MiB."
    elif len({pool.kind for pool in beside}) > 1:
        sizes = some(f"{len(pool.slots)} of {pool.kind}" for pool in beside)
        problem += f" Unlike devices are not combined: {best.node} has {sizes}."
    else:
        what = "different devices" if best.type == SHARED else "devices"
        problem += f" The most {what} in one is {most}: {best.kind} on {best.node}."
    if best.type == EXCLUSIVE:
        return Finding(problem, f"Use count = {most}, or spread the work over several tasks.")
    return Finding(problem, f"Use count = {most}.")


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
    if others := some(pool.kind for pool in _free_alternatives(request, pools)):
        fixes["others"] = f"allow what is free now: {others}"
    fix = ", or ".join(fixes.values())
    if fix:
        fix = f"{fix[0].upper()}{fix[1:]}."
    return Finding(problem, fix, _shortened(lines))


def _free_alternatives(request: DeviceRequest, pools: Sequence[Pool]) -> list[Pool]:
    """The groups of the same type that have enough free, but that the request rules out."""
    found = []
    for kind in {pool.type for pool in matching(pools, request)}:
        wider = DeviceRequest(f"{VENDOR}/{kind}", request.count)
        for pool in matching(pools, wider):
            if len(free_slots(pool, wider)) >= request.count and not matching([pool], request):
                found.append(pool)
    return found


def _shortened(lines: Sequence[str]) -> tuple[str, ...]:
    if len(lines) <= _MOST_DETAILS:
        return tuple(lines)
    return (*lines[:_MOST_DETAILS], f"and {len(lines) - _MOST_DETAILS} more")
