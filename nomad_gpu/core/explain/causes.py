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
    ask: DeviceRequest, pools: Sequence[Pool], excluded: Mapping[Host, str]
) -> list[Finding]:
    """`pools` are those on the nodes that the group may use."""
    elsewhere = {h: why for h, why in excluded.items() if not pools or large_enough(h.pools, ask)}
    if elsewhere and not large_enough(pools, ask):
        lines = [f"{host.name} {why}" for host, why in elsewhere.items()]
        problem = "The nodes that have such devices cannot run this group:"
        return [Finding(problem, details=_shortened(lines))]
    if not pools:
        return [Finding("No node offers an NVIDIA GPU.", "Run `nomad-gpu doctor` on a GPU node.")]
    findings, fixed = _mistakes(ask, pools)
    if fixed is None:
        return findings
    if not large_enough(pools, fixed):
        return [*findings, _too_many(fixed, matching(pools, fixed))]
    if all(len(free_slots(pool, fixed)) < fixed.count for pool in matching(pools, fixed)):
        findings.append(occupied(fixed, pools, "No group has enough free."))
    return findings


def _mistakes(
    ask: DeviceRequest, pools: Sequence[Pool]
) -> tuple[list[Finding], DeviceRequest | None]:
    findings = []
    if not any(has_name(pool, ask) for pool in pools):
        finding, renamed = names.rename(ask, pools)
        if renamed is None:
            return [finding], None
        findings, ask = [finding], renamed
    if large_enough(pools, replace(ask, count=1)):
        return findings, ask
    sizes = [rule for rule in ask.constraints if rule.left == "${device.attr.memory}"]
    units = [pool for pool in pools if pool.type == MEMORY and has_name(pool, ask)]
    if ask.parts[1] == MEMORY and sizes and not repairs.is_met(sizes[0], units):
        problem = f"Here memory is what one unit is worth: {units[0].text('memory')} MiB."
        finding = Finding(problem, f"Remove {sizes[0]}, and ask for the amount with count.")
        rest = tuple(rule for rule in ask.constraints if rule != sizes[0])
        later, fixed = _mistakes(replace(ask, constraints=rest), pools)
        return [*findings, finding, *later], fixed
    if others := large_enough(pools, replace(ask, name="", count=1)):
        kind = others[0].type
        name = f"{VENDOR}/{kind}" if kind != ask.parts[1] else others[0].full_name
        problem = (
            f"{others[0].kind} meets the constraints, and is offered as {names.MEANINGS[kind]}."
        )
        return [
            *findings,
            Finding(problem, f'Use device "{name}"{names.count_for_all_of(others[0])}'),
        ], replace(ask, name=name)
    named = [pool for pool in pools if has_name(pool, ask)]
    rules: list[Constraint | None] = []
    for rule in ask.constraints:
        if repairs.is_met(rule, named):
            rules.append(rule)
        else:
            finding, better = repairs.repair(rule, named)
            findings.append(finding)
            rules.append(better)
    if None in rules:
        return findings, None
    ask = replace(ask, constraints=tuple(filter(None, rules)))
    if large_enough(named, replace(ask, count=1)):
        return findings, ask
    return [*findings, _conflict(ask, named)], None


def _conflict(ask: DeviceRequest, pools: Sequence[Pool]) -> Finding:
    problem = "Each constraint matches some group, but no group meets them all."
    for rule in reversed(ask.constraints):
        others = tuple(each for each in ask.constraints if each != rule)
        if fitting := large_enough(pools, DeviceRequest(ask.name, 1, others)):
            return Finding(problem, f"Without {rule}, {fitting[0].kind} would fit.")
    return Finding(problem, "Remove some of them.")


def _too_many(ask: DeviceRequest, pools: Sequence[Pool]) -> Finding:
    if ask.count < 1:
        return Finding("Nomad cannot place count = 0.", "Remove the device block.")
    best = max(pools, key=lambda pool: len(allowed_slots(pool, ask)))
    most = len(allowed_slots(best, ask))
    beside = [pool for pool in pools if pool.node == best.node]
    problem = f"count = {ask.count} must come from one group on one node."
    if best.type == MEMORY:
        unit = int(best.text("memory"))
        if unit <= ask.count <= most * unit:
            problem = f"count is a number of units of {unit} MiB, not of MiB."
            return Finding(problem, f"Use count = {math.ceil(ask.count / unit)}.")
        problem += f" The largest device has {plural(most, 'unit')} of {best.text('memory')} MiB."
    elif len({pool.kind for pool in beside}) > 1:
        sizes = some(f"{len(pool.slots)} of {pool.kind}" for pool in beside)
        problem += f" Unlike devices are not combined: {best.node} has {sizes}."
    else:
        what = "different devices" if best.type == SHARED else "devices"
        problem += f" The most {what} in one is {most}: {best.kind} on {best.node}."
    split = ", or spread the work over several tasks" * (best.type == EXCLUSIVE)
    return Finding(problem, f"Use count = {most}{split}.")


def occupied(ask: DeviceRequest, pools: Sequence[Pool], problem: str) -> Finding:
    """Who holds the ids that would fit, and which are out of service."""
    taken: dict[tuple[str, str, str], int] = defaultdict(int)
    fixes = {}
    for pool in large_enough(pools, ask):
        for slot in allowed_slots(pool, ask):
            held = f"held by {slot.holder}" if slot.holder else ""
            if why := "; ".join(filter(None, [held, slot.unavailable])):
                taken[pool.node, slot.uuid, why] += 1
            if slot.holder and not slot.unavailable:
                fixes["held"] = "wait for a holder to end"
            if slot.unavailable:
                by_hand = slot.unavailable.startswith(("cordoned", "drained"))
                command = "uncordon GPU" if by_hand else "doctor"
                fixes[command] = f"run `nomad-gpu {command}` on its node"
    lines = [
        f"{node}  {uuid}  {why}" + f" ({count} shares)" * (count > 1)
        for (node, uuid, why), count in taken.items()
    ]
    wider = [
        DeviceRequest(f"{VENDOR}/{kind}", ask.count)
        for kind in {p.type for p in matching(pools, ask)}
    ]
    spare = [p for w in wider for p in matching(pools, w) if len(free_slots(p, w)) >= ask.count]
    if others := some(pool.kind for pool in spare if not matching([pool], ask)):
        fixes["others"] = f"allow what is free now: {others}"
    fix = ", or ".join(fixes.values())
    return Finding(problem, fix and f"{fix[0].upper()}{fix[1:]}.", _shortened(lines))


def _shortened(lines: Sequence[str]) -> tuple[str, ...]:
    more = [f"and {len(lines) - _MOST_DETAILS} more"] * (len(lines) > _MOST_DETAILS)
    return (*lines[:_MOST_DETAILS], *more)
