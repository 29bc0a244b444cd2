"""Finds why a `device` block cannot be met. Each mistake is put right in turn, to show the next.

What keeps the job's meaning is tried first: its spelling, then another MIG layout. After those come
another device type, and last a smaller request.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nomad_gpu.cluster.explain import names, other_types, partitioning, repairs, sets, shortages
from nomad_gpu.cluster.explain.finding import Finding, shortened, some, use
from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.node import Host, Pool
from nomad_gpu.cluster.scheduling.constraints import EQUALS, MEMORY_SIZE, MIG_PROFILE
from nomad_gpu.cluster.scheduling.matching import has_name, large_enough, matching
from nomad_gpu.core.mig.profiles import PROFILE, is_profile
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, MIG_TYPE


def causes(
    request: DeviceRequest, pools: Sequence[Pool], excluded: Mapping[Host, str], times: int = 1
) -> list[Finding]:
    """Every reason why the request cannot be met now. It is needed that many `times`.

    `pools` are the device groups on the nodes that the task group may use. `excluded` has the other
    nodes, each with the reason.
    """
    if request.count < 1:
        fix = "Remove the device block if the task needs no GPU, and otherwise give a count."
        return [Finding("Nomad cannot place count = 0.", fix)]
    if large_enough(pools, request):
        return _in_use(request, pools, times)
    one = replace(request, count=1)
    elsewhere = {
        host: why
        for host, why in excluded.items()
        if not pools
        or large_enough(host.pools, request)
        or (not large_enough(pools, one) and other_types.suitable(request, host.pools))
    }
    if not elsewhere and not pools:
        return [Finding("No node offers an NVIDIA GPU.", "Run `nomad-gpu doctor` on a GPU node.")]
    if not elsewhere:
        return _mistakes(request, pools, times)
    lines = [f"{host.name} {why}" for host, why in elsewhere.items()]
    problem = "The nodes that have such devices cannot run this group:"
    return [Finding(problem, details=shortened(lines)), *shortages.ways_out(request, pools, times)]


def _in_use(request: DeviceRequest, pools: Sequence[Pool], times: int) -> list[Finding]:
    """For a request that some group is large enough for: nothing, unless too little is free."""
    if other_types.is_free(request, pools):
        return []
    problem = " ".join(["No group has enough free.", *sets.scattered(request, pools)])
    held = shortages.occupied(request, pools, problem)
    return [held, *shortages.ways_out(request, pools, times)]


def _mistakes(request: DeviceRequest, pools: Sequence[Pool], times: int) -> list[Finding]:
    findings, corrected = _corrections(request, pools, times)
    if corrected is None:
        return findings
    if large_enough(pools, corrected):
        return findings + _in_use(corrected, pools, times)
    if large_enough(pools, replace(corrected, count=1)):
        return [
            *findings,
            shortages.too_many(corrected, pools),
            *shortages.ways_out(corrected, pools, times),
        ]
    if partitioning.advice(corrected, pools, times):
        return findings + shortages.ways_out(corrected, pools, times)
    if other := other_types.advice(corrected, pools):
        return _in_another_type(request, findings, other, pools, times)
    return [*findings, _absent(corrected, pools)]


def _in_another_type(
    written: DeviceRequest,
    earlier: Sequence[Finding],
    other: Finding,
    pools: Sequence[Pool],
    times: int,
) -> list[Finding]:
    """The findings joined into one, since the earlier fixes lead to what is not offered."""
    problem = " ".join(each.problem for each in (*earlier, other))
    if not other.fix:
        return [Finding(problem)]
    if other.request is None:  # the fix is on the node, and the earlier ones go with it
        return [*earlier, other]
    changes = " ".join(each.changes for each in (*earlier, other) if each.changes)
    merged = replace(other, problem=problem, fix=use(other.request, written), changes=changes)
    return [merged, *_in_use(other.request, pools, times)]


def _corrections(
    request: DeviceRequest, pools: Sequence[Pool], times: int
) -> tuple[list[Finding], DeviceRequest | None]:
    """What is wrong with how the block is written, and the corrected block if there is one."""
    findings = []
    if not any(has_name(pool, request) for pool in pools):
        finding = names.respelled(request, pools)
        if finding.request is None:
            return [finding], None
        if finding.request != request:
            findings.append(finding)
            request = finding.request
    kind = request.parts[1]
    own = [pool for pool in pools if has_name(pool, request)]
    hardware = own + [other_types.as_if(kind, pool) for pool in pools if pool.type != kind]
    named = [pool for pool in hardware if has_name(pool, request)] or list(pools)
    for rule in request.constraints:
        if large_enough(pools, replace(request, count=1)):
            break
        alone = replace(request, count=1, constraints=(rule,))
        is_met = repairs.is_met(rule, named) or partitioning.advice(alone, pools, times)
        if is_met and not sets.has_old_name(rule, own):
            continue
        if rule.left == MIG_PROFILE and rule.operator in EQUALS and is_profile(rule.right):
            continue  # it is well written, and only absent
        finding, better = repairs.repair(rule, named, own)
        if better is None:
            return [*findings, finding], None
        rules = tuple(better if each == rule else each for each in request.constraints)
        request = replace(request, constraints=rules)
        findings.append(replace(finding, request=request))
    if kind == MEMORY and (amount := _amount(request, own)) and amount.request:
        return [*findings, amount], amount.request
    return findings, request


def _amount(request: DeviceRequest, pools: Sequence[Pool]) -> Finding | None:
    """For memory units that are asked for by a constraint, or by a count of MiB: the count."""
    rules = tuple(rule for rule in request.constraints if rule.left != MEMORY_SIZE)
    unsized = replace(request, constraints=rules)
    suiting = [pool for pool in matching(pools, unsized) if pool.text("memory")]
    if not suiting or large_enough(pools, request):
        return None
    unit = min(int(pool.text("memory")) for pool in suiting)  # so that any of them gives enough
    if (wanted := other_types.least_mib(request)) > unit:
        better = replace(unsized, count=max(request.count, math.ceil(wanted / unit)))
        problem = f"Here memory is what one unit is worth: {unit} MiB."
        removed = " and ".join(str(rule) for rule in request.constraints if rule not in rules)
        fix = f"Remove {removed}, and ask for the amount with count = {better.count}."
        return Finding(problem, fix, request=better)
    better = replace(request, count=math.ceil(request.count / unit))
    if request.count >= unit and large_enough(pools, better):
        problem = f"count is a number of units of {unit} MiB, not of MiB."
        return Finding(problem, f"Use count = {better.count}.", request=better)
    return None


def _absent(request: DeviceRequest, pools: Sequence[Pool]) -> Finding:
    """For a block that is well written, but that describes no device that there is or can be."""
    exact = [rule.right for rule in request.constraints if rule.operator in EQUALS]
    if match := PROFILE.search(" ".join([request.name, *exact])):
        same_type = [pool for pool in pools if pool.type == request.parts[1]]
        if match[0] not in {pool.profile for pool in same_type}:
            return _absent_profile(match[0], request.parts[1], same_type)
    for rule in reversed(request.constraints):
        others = tuple(each for each in request.constraints if each != rule)
        wider = replace(request, constraints=others)
        if fitting := large_enough(pools, wider):
            return Finding(
                "No group meets them all: the name, the count and every constraint.",
                f"Without {rule}, {fitting[0].kind} would fit.",
                changes="The job then accepts devices that it rules out now.",
                request=wider,
            )
    kinds = some(sorted(pool.kind for pool in pools), 8)
    return Finding("No group has that name and meets every constraint.", f"There are: {kinds}")


def _absent_profile(profile: str, kind: str, pools: Sequence[Pool]) -> Finding:
    problem = f'No node offers a {profile} instance as "{kind}" now.'
    fix = "`nomad-gpu mig profiles` lists what a node can make."
    if kind == MIG_TYPE:
        fix += f' That type is for unshared instances, where mig_device_type = "{MIG_TYPE}".'
    elif kind != EXCLUSIVE:
        fix += " A share block must then match the new instances."
    if present := some(sorted(pool.profile for pool in pools if pool.profile)):
        changes = "Another profile has other memory or compute."
        return Finding(problem, f"Ask for one of {present}. {fix}", changes=changes)
    return Finding(problem, fix)
