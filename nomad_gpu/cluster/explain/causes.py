"""Finds why a `device` block cannot be met. Each mistake is put right in turn, to show the next.

What keeps the job's meaning is tried first: its spelling, then another MIG layout. After those come
another device type, and last a smaller request.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain import names, other_types, partitioning, repairs, sets, shortages
from nomad_gpu.cluster.explain.finding import Finding, shortened, some, use
from nomad_gpu.cluster.explain.never_served import groups_to_make
from nomad_gpu.cluster.explain.trial import Suppose, Trial
from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.scheduling.constraints import EQUALS, MEMORY_SIZE, MIG_PROFILE
from nomad_gpu.cluster.scheduling.matching import has_name, large_enough, matching, why_excluded
from nomad_gpu.core.mig.profiles import PROFILE, is_profile
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, MIG_TYPE


def causes(trial: Trial, request: DeviceRequest) -> list[Finding]:
    """Every reason why a block of the trial's task group cannot be met now."""
    groups, ask = trial.groups, trial.ask
    if request.count < 1:
        fix = "Remove the device block if the task needs no GPU, and otherwise give a count."
        return [Finding("Nomad cannot place count = 0.", fix)]
    if large_enough(groups, request):
        return shortages.in_the_way(trial, request) + shortages.ways_out(trial, request)
    has_none = not large_enough(groups, replace(request, count=1))
    lines = [
        f"{node.name} {why}"
        for node in trial.fork().nodes
        if node.device_groups and (why := why_excluded(node, ask.job, ask.group))
        if not groups
        or large_enough(node.device_groups, request)
        or (has_none and other_types.suitable(request, node.device_groups))
    ]
    if lines:
        problem = "The nodes that have such devices cannot run this group:"
        return [Finding(problem, details=shortened(lines)), *shortages.ways_out(trial, request)]
    if not groups:
        return [Finding("No node offers an NVIDIA GPU.", "Run `nomad-gpu doctor` on a GPU node.")]
    corrections, corrected = _corrections(request, groups)
    if corrected is None:
        return [_withdrawn(each) for each in corrections]
    trial = trial.edited(request, corrected) if corrections else trial
    ways_out = shortages.ways_out(trial, corrected)
    if large_enough(groups, corrected) or not trial.is_hopeless:  # some may be made on demand
        findings = shortages.in_the_way(trial, corrected) + ways_out
    elif large_enough(groups, replace(corrected, count=1)):
        findings = _tried(trial, corrected, _too_many(trial, corrected)) + ways_out
    elif any(way.request is None for way in ways_out):  # a new layout
        findings = ways_out
    elif (other := other_types.advice(corrected, groups)) is None:
        findings = _tried(trial, corrected, _absent(corrected, groups))
    elif other.fix and other.request is None:  # the fix is on the node, and goes with the others
        findings = [other]
    else:
        return _tried(trial, corrected, _joined(request, [*corrections, other]))
    if trial.is_hopeless and not (ways_out or any(each.request for each in findings)):
        corrections = [_withdrawn(each) for each in corrections]
    return corrections + findings


def too_high(trial: Trial, request: DeviceRequest) -> list[Finding]:
    """The finding on a count that no group meets, unless a larger group could be made on demand."""
    if large_enough(trial.groups, replace(request, count=1)):
        finding = _too_many(trial, request)
        one_more = replace(request, count=(finding.request or request).count + 1)
        if trial.edited(request, one_more).is_hopeless:
            return _tried(trial, request, finding)
    return []


def _too_many(trial: Trial, request: DeviceRequest) -> Finding:
    # A card that has sized shares offers only some of its memory units at a time.
    more = groups_to_make(request, trial.nodes) if request.parts[1] == MEMORY else []
    return shortages.too_many(request, trial.groups + more)


def _joined(written: DeviceRequest, findings: Sequence[Finding]) -> Finding:
    """Findings as one, for when the earlier fixes lead to a device type that is not offered."""
    problem, edit = " ".join(each.problem for each in findings), findings[-1].request
    if edit is None:
        return Finding(problem)
    changes = " ".join(each.changes for each in findings if each.changes)
    return Finding(problem, use(edit, written), changes=changes, request=edit)


def _withdrawn(finding: Finding) -> Finding:
    """A finding without its edit, if that gives something up. A plain correction always holds."""
    return Finding(finding.problem) if finding.request and finding.changes else finding


def _tried(trial: Trial, request: DeviceRequest, finding: Finding) -> list[Finding]:
    """A finding, if its edit of the block lets the group run; and what is still in the way."""
    if finding.request is None:
        return [finding]
    edited = trial.edited(request, finding.request)
    if edited.is_hopeless:
        why = edited.place_afresh(Suppose.BEST).refusal
        return [Finding(f"{finding.problem} Even with that changed, {why}.")]
    return [finding, *shortages.in_the_way(edited, finding.request)]


def _corrections(
    request: DeviceRequest, groups: Sequence[DeviceGroup]
) -> tuple[list[Finding], DeviceRequest | None]:
    """What is wrong with how the block is written, and the corrected block if there is one."""
    findings = []
    if not any(has_name(group, request) for group in groups):
        finding = names.respelled(request, groups)
        if finding.request is None:
            return [finding], None
        if finding.request != request:
            findings.append(finding)
            request = finding.request
    kind = request.parts[1]
    own = [group for group in groups if has_name(group, request)]
    hardware = own + [other_types.as_if(kind, group) for group in groups if group.type != kind]
    named = [group for group in hardware if has_name(group, request)] or list(groups)
    for rule in request.constraints:
        if large_enough(groups, replace(request, count=1)):
            break
        alone = replace(request, count=1, constraints=(rule,))
        is_met = repairs.is_met(rule, named) or partitioning.is_makeable(alone, groups)
        if is_met and not sets.has_old_name(rule, own):
            continue
        if rule.left == MIG_PROFILE and rule.operator in EQUALS and is_profile(rule.right):
            continue  # it is well written, and only absent
        finding, better = repairs.repair(rule, named, own)
        finding = replace(finding, problem=f"Nothing matches {rule}. {finding.problem}".strip())
        if better is None:
            return [*findings, finding], None
        rules = tuple(better if each == rule else each for each in request.constraints)
        request = replace(request, constraints=rules)
        findings.append(replace(finding, request=request))
    if kind == MEMORY and (amount := _amount(request, own)) and amount.request:
        return [*findings, amount], amount.request
    return findings, request


def _amount(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Finding | None:
    """The right count for memory units that are asked for by a constraint, or by a count of MiB."""
    rules = tuple(rule for rule in request.constraints if rule.left != MEMORY_SIZE)
    unsized = replace(request, constraints=rules)
    suiting = [group for group in matching(groups, unsized) if group.text("memory")]
    if not suiting or large_enough(groups, request):
        return None
    unit = min(int(group.text("memory")) for group in suiting)  # so that any of them gives enough
    if (wanted := other_types.least_mib(request)) > unit:
        better = replace(unsized, count=max(request.count, math.ceil(wanted / unit)))
        problem = f"Here memory is what one unit is worth: {unit} MiB."
        removed = " and ".join(str(rule) for rule in request.constraints if rule not in rules)
        fix = f"Remove {removed}, and ask for the amount with count = {better.count}."
        return Finding(problem, fix, request=better)
    better = replace(request, count=math.ceil(request.count / unit))
    if request.count >= unit and large_enough(groups, better):
        problem = f"count is a number of units of {unit} MiB, not of MiB."
        return Finding(problem, f"Use count = {better.count}.", request=better)
    return None


def _absent(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Finding:
    """The finding on a well-written block that describes no device that there is or can be."""
    exact = [rule.right for rule in request.constraints if rule.operator in EQUALS]
    if match := PROFILE.search(" ".join([request.name, *exact])):
        same_type = [group for group in groups if group.type == request.parts[1]]
        if match[0] not in {group.profile for group in same_type}:
            return _absent_profile(match[0], request.parts[1], same_type)
    for rule in reversed(request.constraints):
        others = tuple(each for each in request.constraints if each != rule)
        wider = replace(request, constraints=others)
        if fitting := large_enough(groups, wider):
            return Finding(
                "No group meets them all: the name, the count and every constraint.",
                f"Without {rule}, {fitting[0].kind} would fit.",
                changes="The job then accepts devices that it rules out now.",
                request=wider,
            )
    kinds = some(sorted(group.kind for group in groups), 8)
    return Finding("No group has that name and meets every constraint.", f"There are: {kinds}")


def _absent_profile(profile: str, kind: str, groups: Sequence[DeviceGroup]) -> Finding:
    problem = f'No node offers a {profile} instance as "{kind}" now.'
    fix = "`nomad-gpu mig profiles` lists what a node can make."
    if kind == MIG_TYPE:
        fix += f' That type is for unshared instances, where mig_device_type = "{MIG_TYPE}".'
    elif kind != EXCLUSIVE:
        fix += " A share block must then match the new instances."
    in_service = (group for group in groups if not all(each.unavailable for each in group.ids))
    if present := some(sorted(group.profile for group in in_service if group.profile)):
        changes = "Another profile has other memory or compute."
        return Finding(problem, f"Ask for one of {present}. {fix}", changes=changes)
    return Finding(problem, fix)
