"""Warnings for the parts of a request that Nomad accepts, but that have no effect."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain import other_types, repairs
from nomad_gpu.cluster.explain.finding import Finding, some
from nomad_gpu.cluster.job import Affinity, Constraint, DeviceRequest, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.constraints import (
    DIFFERS,
    GROUP_NAME,
    IDS,
    MODEL,
    group_meets,
    node_meets,
)
from nomad_gpu.cluster.scheduling.matching import large_enough

_NEGATIONS = (*DIFFERS, "is_not_set")


def in_request(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    """What has no effect inside a `device` block that some group can meet."""
    landing = large_enough(groups, request)
    if not landing:
        return
    for rule in request.constraints:
        if finding := _rules_out_nothing(f"The constraint {rule}", rule, landing, groups):
            yield finding
    for affinity in request.affinities:
        if finding := _prefers_nothing(affinity, request, landing, groups):
            yield finding


def in_group(group: TaskGroup, nodes: Sequence[Node]) -> Iterator[Finding]:
    """What has no effect among the constraints and affinities on nodes. `nodes` can run it."""
    rules = [("constraint", rule) for rule in group.constraints if rule.operator in _NEGATIONS]
    for block, rule in rules + [("affinity", each.rule) for each in group.affinities]:
        if rule.is_about_devices:
            problem = f"The {block} {rule} has no effect outside a device block."
            yield Finding(problem, "Move it into the device block.")
    if not (group.requests and nodes):
        return
    for each in group.affinities:
        is_met = any(node_meets(node, each.rule) for node in nodes)
        if each.weight > 0 and not is_met and not each.rule.is_about_devices:
            yield Finding(f"The affinity {each.rule} has no effect: no usable GPU node meets it.")


def _rules_out_nothing(
    what: str, rule: Constraint, landing: Sequence[DeviceGroup], groups: Sequence[DeviceGroup]
) -> Finding | None:
    """The warning for a miswritten negation. One that names what the cluster lacks is harmless."""
    if not rule.left.startswith("${") and not rule.right.startswith("${"):
        problem = f"{what} has no effect: it compares two plain texts."
        return Finding(problem, "Write the attribute as ${device.attr.NAME}")
    if rule.operator not in _NEGATIONS:
        return None
    opposite = "set_contains" if rule.left == IDS else "="
    positive = replace(rule, operator=opposite if rule.operator in DIFFERS else "is_set")
    named = [group for group in groups if group.type == landing[0].type]
    if repairs.is_met(positive, named):
        return None
    return _miswritten(what, positive, named, negated=True)


def _miswritten(
    what: str, rule: Constraint, groups: Sequence[DeviceGroup], negated: bool = False
) -> Finding | None:
    """The warning for a test that no group meets, if it has a mistake."""
    finding, better = repairs.repair(rule, groups)
    problem = f"{what} has no effect. {finding.problem}".strip()
    is_known = repairs.values_of(rule.left, groups) or repairs.is_optional(rule.left)
    if better is None:
        is_mistaken = not is_known or (rule.left == IDS and finding.problem)
        return Finding(problem, finding.fix) if is_mistaken else None
    if not repairs.is_met(better, groups) and (sliced := _only_in_slices(better, groups)):
        problem = f"{what} has no effect: every {sliced} is in MIG instances, with other names."
        better = Constraint(MODEL, "!=" if negated else "=", sliced)
        return Finding(problem, f"Use {better}", changes="That covers the model's instances too.")
    if better == rule:  # it is well written, and only another layout would meet it
        return None
    if finding.changes and is_known:
        return None
    if finding.changes:
        problem = f"{what} has no effect. There is no such attribute."
        return Finding(problem, f"See whether you meant {better.left}")
    return Finding(problem, f"Use {_negation(better, groups)}" if negated else finding.fix)


def _only_in_slices(rule: Constraint, groups: Sequence[DeviceGroup]) -> str:
    """The model that a test of the group's name would meet, if its cards were whole."""
    models = (group.model for group in groups if group.profile and rule.left == GROUP_NAME)
    return next((model for model in models if model == rule.right), "")


def _negation(rule: Constraint, groups: Sequence[DeviceGroup]) -> str:
    """The constraints that together rule out what this one matches."""
    if rule.operator == "is_set":
        return str(replace(rule, operator="is_not_set"))
    models = {group.model for group in groups if group_meets(group, rule) and not group.profile}
    if rule.left == GROUP_NAME and models:  # so that their MIG instances are ruled out too
        rule, values = replace(rule, left=MODEL), sorted(models)
    elif rule.operator == "=":
        values = [rule.right]
    elif rule.left == IDS:
        values = rule.right.split(",")
    else:
        matched = repairs.values_of(rule.left, [g for g in groups if group_meets(g, rule)])
        values = [str(each.value) for each in matched]
    return " and ".join(str(Constraint(rule.left, "!=", value)) for value in values)


def _prefers_nothing(
    affinity: Affinity,
    request: DeviceRequest,
    landing: Sequence[DeviceGroup],
    groups: Sequence[DeviceGroup],
) -> Finding | None:
    rule, what = affinity.rule, f"The affinity {affinity.rule}"
    if met := [group for group in landing if group_meets(group, rule)]:
        if rule.left == IDS and all(len(group.ids) > request.count for group in met):
            return Finding(
                f"{what} has no effect inside a group, where Nomad picks ids at random.",
                "To choose by id, use a constraint.",
                changes="The job then waits while those devices are held.",
            )
        return _rules_out_nothing(what, rule, landing, groups)
    if finding := _miswritten(what, rule, landing):
        return finding
    if affinity.weight < 0:
        return None  # what it avoids is not there
    problem = f"{what} has no effect: no device that the block can get meets it."
    hardware = [other_types.as_if(request.parts[1], group) for group in groups]
    if not repairs.is_met(rule, hardware):
        finding, better = repairs.repair(rule, hardware)
        if better and not finding.changes:
            rule = better
    if others := other_types.suitable(DeviceRequest(request.name, 1, (rule,)), groups):
        problem += (
            " " + some(f'{group.kind} is offered as "{group.type}"' for group in others) + "."
        )
    return Finding(problem)
