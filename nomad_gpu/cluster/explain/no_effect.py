"""Warnings for the parts of a request that Nomad accepts, but that have no effect."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from nomad_gpu.cluster.explain import other_types, repairs
from nomad_gpu.cluster.explain.finding import Finding, some
from nomad_gpu.cluster.job import Affinity, Constraint, DeviceRequest, TaskGroup
from nomad_gpu.cluster.node import Host, Pool
from nomad_gpu.cluster.scheduling.constraints import (
    DIFFERS,
    GROUP_NAME,
    IDS,
    MODEL,
    host_meets,
    pool_meets,
)
from nomad_gpu.cluster.scheduling.matching import large_enough

_NEGATIONS = (*DIFFERS, "is_not_set")


def in_request(request: DeviceRequest, pools: Sequence[Pool]) -> Iterator[Finding]:
    """What has no effect inside a `device` block that some group can meet."""
    landing = large_enough(pools, request)
    if not landing:
        return
    for rule in request.constraints:
        if finding := _rules_out_nothing(f"The constraint {rule}", rule, landing, pools):
            yield finding
    for affinity in request.affinities:
        if finding := _prefers_nothing(affinity, request, landing, pools):
            yield finding


def in_group(group: TaskGroup, hosts: Sequence[Host]) -> Iterator[Finding]:
    """What has no effect among the constraints and affinities on nodes. `hosts` can run it."""
    rules = [("constraint", rule) for rule in group.constraints if rule.operator in _NEGATIONS]
    for block, rule in rules + [("affinity", each.rule) for each in group.affinities]:
        if rule.is_about_devices:
            problem = f"The {block} {rule} has no effect outside a device block."
            yield Finding(problem, "Move it into the device block.")
    if not (group.requests and hosts):
        return
    for each in group.affinities:
        is_met = any(host_meets(host, each.rule) for host in hosts)
        if each.weight > 0 and not is_met and not each.rule.is_about_devices:
            yield Finding(f"The affinity {each.rule} has no effect: no usable GPU node meets it.")


def _rules_out_nothing(
    what: str, rule: Constraint, landing: Sequence[Pool], pools: Sequence[Pool]
) -> Finding | None:
    """For a negation that is miswritten. One that names what the cluster lacks is harmless."""
    if not rule.left.startswith("${") and not rule.right.startswith("${"):
        problem = f"{what} has no effect: it compares two plain texts."
        return Finding(problem, "Write the attribute as ${device.attr.NAME}")
    if rule.operator not in _NEGATIONS:
        return None
    opposite = "set_contains" if rule.left == IDS else "="
    positive = replace(rule, operator=opposite if rule.operator in DIFFERS else "is_set")
    named = [pool for pool in pools if pool.type == landing[0].type]
    if repairs.is_met(positive, named):
        return None
    return _miswritten(what, positive, named, negated=True)


def _miswritten(
    what: str, rule: Constraint, pools: Sequence[Pool], negated: bool = False
) -> Finding | None:
    """For a test that no group meets: its mistake, if it has one."""
    finding, better = repairs.repair(rule, pools)
    mistake = finding.problem.removeprefix(repairs.nothing_matches(rule))
    problem = f"{what} has no effect.{mistake}"
    is_known = repairs.values_of(rule.left, pools) or repairs.is_optional(rule.left)
    if better is None:
        is_mistaken = not is_known or (rule.left == IDS and mistake)
        return Finding(problem, finding.fix) if is_mistaken else None
    if not repairs.is_met(better, pools) and (sliced := _only_in_slices(better, pools)):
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
    return Finding(problem, f"Use {_negation(better, pools)}" if negated else finding.fix)


def _only_in_slices(rule: Constraint, pools: Sequence[Pool]) -> str:
    """The model that a test of the group's name would meet, if its cards were whole."""
    models = (pool.model for pool in pools if pool.profile and rule.left == GROUP_NAME)
    return next((model for model in models if model == rule.right), "")


def _negation(rule: Constraint, pools: Sequence[Pool]) -> str:
    """The constraints that together rule out what this one matches."""
    if rule.operator == "is_set":
        return str(replace(rule, operator="is_not_set"))
    models = {pool.model for pool in pools if pool_meets(pool, rule) and not pool.profile}
    if rule.left == GROUP_NAME and models:  # so that their MIG instances are ruled out too
        rule, values = replace(rule, left=MODEL), sorted(models)
    elif rule.operator == "=":
        values = [rule.right]
    elif rule.left == IDS:
        values = rule.right.split(",")
    else:
        matched = repairs.values_of(rule.left, [p for p in pools if pool_meets(p, rule)])
        values = [str(each.value) for each in matched]
    return " and ".join(str(Constraint(rule.left, "!=", value)) for value in values)


def _prefers_nothing(
    affinity: Affinity, request: DeviceRequest, landing: Sequence[Pool], pools: Sequence[Pool]
) -> Finding | None:
    rule, what = affinity.rule, f"The affinity {affinity.rule}"
    if met := [pool for pool in landing if pool_meets(pool, rule)]:
        if rule.left == IDS and all(len(pool.slots) > request.count for pool in met):
            return Finding(
                f"{what} has no effect inside a group, where Nomad picks ids at random.",
                "To choose by id, use a constraint.",
                changes="The job then waits while those devices are held.",
            )
        return _rules_out_nothing(what, rule, landing, pools)
    if finding := _miswritten(what, rule, landing):
        return finding
    if affinity.weight < 0:
        return None  # what it avoids is not there
    problem = f"{what} has no effect: no device that the block can get meets it."
    hardware = [other_types.as_if(request.parts[1], pool) for pool in pools]
    if not repairs.is_met(rule, hardware):
        finding, better = repairs.repair(rule, hardware)
        if better and not finding.changes:
            rule = better
    if others := other_types.suitable(DeviceRequest(request.name, 1, (rule,)), pools):
        problem += " " + some(f'{pool.kind} is offered as "{pool.type}"' for pool in others) + "."
    return Finding(problem)
