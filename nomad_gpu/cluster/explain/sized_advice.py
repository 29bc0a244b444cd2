"""Translates between a sized `device` block and one of the other types, for the same memory."""

import math
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain.finding import Finding, use
from nomad_gpu.cluster.explain.names import MEANINGS
from nomad_gpu.cluster.explain.other_types import is_free, least_mib
from nomad_gpu.cluster.explain.sized_spelling import smallest_unit_mib
from nomad_gpu.cluster.job import Constraint, DeviceRequest, device_name
from nomad_gpu.cluster.scheduling.constraints import ATTRIBUTE, EQUALS, MEMORY_SIZE, MIG
from nomad_gpu.cluster.scheduling.matching import large_enough
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, MIG_TYPE
from nomad_gpu.core.sized_types import is_size
from nomad_gpu.text import size

ISOLATION = f"{ATTRIBUTE}isolation}}"
_IN_PLACE_OF_ISOLATION = {
    "whole": Constraint(MIG, "=", "false"),
    "mig": Constraint(MIG, "=", "true"),
    "mps": Constraint(f"{ATTRIBUTE}mps}}", "=", "true"),
}


def unsized(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Finding | None:
    """The block that gets what a sized one asks for, from the groups of the usual types.

    A block that has something free comes first, and then the one that takes the least memory.
    """
    options = []
    for group in {(g.type, g.kind, g.worth_mib): g for g in groups if not g.sized}.values():
        block = _in_type_of(group, request, groups)
        if block and large_enough([g for g in groups if g.kind == group.kind], block):
            options.append((not is_free(block, groups), block.count * group.worth_mib, block))
    if not options:
        return None
    _, _, block = min(options, key=lambda option: option[:2])
    kind = block.parts[1]
    changes = f'"{kind}" is for {MEANINGS[kind]}.'
    if request.sized and request.sized.label:
        changes += " Without a label, any job can take the same devices."
    return Finding("", use(block, request), changes=changes, request=block)


def _in_type_of(
    group: DeviceGroup, request: DeviceRequest, groups: Sequence[DeviceGroup]
) -> DeviceRequest | None:
    mib, count, name = request.sized.mib if request.sized else 0, request.count, group.type
    rules = [_without_isolation(rule) for rule in request.constraints]
    is_isolated = rules != list(request.constraints)
    if name not in MEANINGS or (count > 1 and (name == MEMORY or group.text("mps") == "True")):
        return None
    if group.is_shared and (not mib or (is_isolated and group.text("mps") != "True")):
        return None
    if name == MEMORY and group.worth_mib:
        count = math.ceil(mib / group.worth_mib)
        if any(g.type == MEMORY and g.worth_mib < group.worth_mib for g in groups):
            rules.append(Constraint(MEMORY_SIZE, ">=", f"{group.worth_mib} MiB"))
    elif mib:
        rules.append(Constraint(MEMORY_SIZE, ">=", f"{mib} MiB"))
    elif name != EXCLUSIVE or any(g.type == EXCLUSIVE and g.profile for g in groups):
        rules.append(_IN_PLACE_OF_ISOLATION["whole"])
    whole_name = device_name(name, request.parts[2])
    return replace(request, name=whole_name, count=count, constraints=tuple(dict.fromkeys(rules)))


def _without_isolation(rule: Constraint) -> Constraint:
    """A constraint as it is written for the usual types, whose groups have no `isolation`."""
    if rule.left == ISOLATION and rule.operator in EQUALS:
        return _IN_PLACE_OF_ISOLATION.get(rule.right, rule)
    return rule


def as_sized(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Finding | None:
    """The sized block for one of the usual types that says how much memory it needs."""
    _, kind, name = request.parts
    mib, changes = least_mib(request), "It can then get a MIG instance, a share or a whole GPU."
    if kind == MEMORY and not mib:
        unit = smallest_unit_mib(groups)
        mib, changes = request.count * unit, f"{changes} That takes a unit to be {size(unit)}."
    if kind not in MEANINGS or name or mib < 1:
        return None
    amounts = [rule for rule in request.constraints if rule.left == MEMORY_SIZE]
    floors = [rule for rule in amounts if rule.operator in (">", ">=", *EQUALS)]
    written = floors[0].right.replace(" ", "") if len(floors) == 1 else ""
    text = written if is_size(written) and floors[0].operator != ">" else size(mib)
    rules = tuple(rule for rule in request.constraints if rule not in floors)
    block = replace(request, name=f"{VENDOR}/{text}", count=request.device_count, constraints=rules)
    if kind == MIG_TYPE:
        changes += f' To insist on an instance, add the constraint {ISOLATION} = "mig"'
    problem = f"An on-demand card can make a device of {text} for it."
    return Finding(problem, use(block, request), changes=changes, request=block)
