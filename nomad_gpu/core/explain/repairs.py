"""Why one constraint matches no group, and the nearest one that does."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from nomad_gpu.core.allocations import SHARE_SEPARATOR
from nomad_gpu.core.explain.finding import Finding, some
from nomad_gpu.core.explain.names import missing_profile, nearest
from nomad_gpu.core.offers.inventory import Attribute
from nomad_gpu.core.scheduling import constraints
from nomad_gpu.core.scheduling.cluster import Pool
from nomad_gpu.core.scheduling.constraints import ATTRIBUTE, IDS, NUMBER, UNITS, magnitude, resolve
from nomad_gpu.core.scheduling.job import Constraint, DeviceRequest
from nomad_gpu.core.scheduling.placement import large_enough

_ALIASES = {"vram": "memory", "mem": "memory", "name": "model", "product": "model"}
_OWN_TARGETS = {"id": IDS, "ids": IDS, "uuid": IDS, "vendor": "${device.vendor}"}
Guess = tuple[str, Constraint]  # the mistake, and the constraint without it


def is_met(rule: Constraint, pools: Sequence[Pool]) -> bool:
    return bool(large_enough(pools, DeviceRequest("", 1, (rule,))))


def repair(rule: Constraint, pools: Sequence[Pool]) -> tuple[Finding, Constraint | None]:
    """What is wrong with a constraint, and a corrected one if there is any.

    Whatever it suggests has been tried against the groups.
    """
    problem, better = f"Nothing matches {rule}.", rule
    if rule.operator in constraints.EQUALS and (finding := missing_profile(rule.right, pools)):
        return finding, None
    for step in (_target, _unit, _ids, _version, _pattern, _value):
        if guess := next(step(better, pools), None):
            mistake, better = guess
            problem = f"{problem} {mistake}"
            if is_met(better, pools):
                return Finding(problem, f"Use {better}"), better
    if values := _values(better, pools):
        return Finding(problem, f"There is: {some(map(_shown, values))}"), None
    names = ", ".join(sorted({name for pool in pools for name in pool.attributes}))
    return Finding(f"{problem} No group has that attribute.", f"They have: {names}"), None


def _values(rule: Constraint, pools: Sequence[Pool]) -> list[Attribute]:
    if rule.left == IDS:
        return [Attribute(slot.id) for pool in pools for slot in pool.slots]
    return list(dict.fromkeys(value for pool in pools if (value := resolve(rule.left, pool))))


def _shown(attribute: Attribute) -> str:
    if isinstance(attribute.value, bool):
        return str(attribute.value).lower()
    return f"{attribute.value} {attribute.unit}".strip()


def _target(rule: Constraint, pools: Sequence[Pool]) -> Iterator[Guess]:
    """Corrects the name of an attribute that no group has."""
    if rule.left.startswith("${") and _values(rule, pools):
        return
    word = rule.left.strip("${}").rpartition(".")[2].lower()
    names = {name for pool in pools for name in pool.attributes}
    inside = [name for name in sorted(names) if name in word.split("_")]
    meant = (
        [_ALIASES[word]] if word in _ALIASES else difflib.get_close_matches(word, names, 1, 0.75)
    )
    targets = [_OWN_TARGETS[word]] if word in _OWN_TARGETS else []
    for target in targets or [f"{ATTRIBUTE}{name}}}" for name in meant + inside]:
        yield "There is no such attribute.", replace(rule, left=target)


def _unit(rule: Constraint, pools: Sequence[Pool]) -> Iterator[Guess]:
    """Corrects a unit that is missing, or that Nomad does not know."""
    values = _values(rule, pools)
    given = re.fullmatch(rf"\s*({NUMBER})\s*([A-Za-z/]*)\s*", rule.right)
    if not (given and values and values[0].unit):
        return
    dimension = magnitude(values[0])[0]
    if magnitude(constraints.literal(rule.right))[0] == dimension:
        return
    units = [name for name, (kind, _) in UNITS.items() if kind == dimension]
    unit = next(
        (name for name in units if given[2] and name.lower().startswith(given[2].lower())), None
    )
    if unit is None:  # nobody asks for 16 MiB of a GPU
        unit = "GiB" if values[0].unit == "MiB" and float(given[1]) < 1024 else values[0].unit
    mistake = f'Nomad does not know "{given[2]}" here.' if given[2] else "The value needs a unit."
    yield mistake, replace(rule, right=f"{given[1]} {unit}")


def _ids(rule: Constraint, pools: Sequence[Pool]) -> Iterator[Guess]:
    """Corrects device ids that are cut short, or compared with the wrong operator."""
    if rule.left != IDS:
        return
    known = [str(value.value) for value in _values(rule, pools)]
    words = [word.strip() for word in rule.right.split(",")]
    meant = [[each for each in known if word.lower() in each.lower()] for word in words]
    if min(map(len, words)) < 8:
        yield "Ids are UUIDs, not indexes: `nomad-gpu devices` shows both.", rule
        return
    if not all(meant):
        return
    whole = [id_ for ids in meant for id_ in ids]
    mistakes = []
    if any(SHARE_SEPARATOR in each for each in whole) and whole != words:
        mistakes.append("A share's id is its device's UUID with a suffix.")
    elif whole != words:
        mistakes.append("An id must be whole, with its GPU- or MIG- prefix.")
    operator = rule.operator
    if not is_met(replace(rule, right=",".join(whole)), pools):
        mistakes.append("The ids are a list, and a request is filled from one group.")
        operator = "set_contains" if len(whole) == 1 else "set_contains_any"
    if len(whole) <= 16:
        yield " ".join(mistakes), Constraint(IDS, operator, ",".join(whole))


def _version(rule: Constraint, pools: Sequence[Pool]) -> Iterator[Guess]:
    """Corrects a version that is compared as a number or as text."""
    if "version" in rule.left and rule.operator in constraints.COMPARISONS and _values(rule, pools):
        wanted = f"{rule.operator} {rule.right}"
        if rule.operator in constraints.EQUALS:
            wanted = f"~> {rule.right}.0"
        yield "Versions need their own operator.", Constraint(rule.left, "version", wanted)


def _pattern(rule: Constraint, pools: Sequence[Pool]) -> Iterator[Guess]:
    """Corrects an attempt to match part of a text."""
    if rule.operator == "regexp" and not isinstance(constraints.literal(rule.right).value, str):
        yield "Nomad reads that as a number.", replace(rule, right=f".*{rule.right}")
    elif rule.operator.startswith("set_contains") and rule.left != IDS:
        better = Constraint(rule.left, "regexp", f".*{rule.right}")
        if is_met(better, pools):
            yield "That operator takes whole items of a list, not parts of a text.", better


def _value(rule: Constraint, pools: Sequence[Pool]) -> Iterator[Guess]:
    """Replaces a value that no group has with the nearest that one does."""
    values, equality = _values(rule, pools), rule.operator in constraints.EQUALS
    if not values or rule.left == IDS or rule.operator not in constraints.COMPARISONS:
        return
    kind, wanted = magnitude(constraints.literal(rule.right))
    if isinstance(values[0].value, str):
        if rule.left == "${device.model}" and all(pool.kind != pool.name for pool in pools):
            rule = replace(rule, left=f"{ATTRIBUTE}model}}")
            values = _values(rule, pools)
        if equality and (meant := nearest(rule.right, [str(value.value) for value in values])):
            yield "A value must match whole, and in its case.", replace(rule, right=meant)
    elif kind != "bool" and (alike := [v for v in values if magnitude(v)[0] == kind]):
        closest = _shown(min(alike, key=lambda value: abs(magnitude(value)[1] - wanted)))
        operator = rule.operator
        if operator in ("<", ">"):  # so that the nearest value itself passes
            operator += "="
        yield f"The nearest is {closest}.", Constraint(rule.left, operator, closest)
