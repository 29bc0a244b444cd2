"""Judges constraints as Nomad's scheduler does, odd corners included."""

import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import lru_cache
from typing import Any

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.job import Constraint
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.versions import version_meets
from nomad_gpu.core.offers.inventory import VENDOR, Attribute
from nomad_gpu.core.topology.sets import PLACE_ATTRIBUTES

IDS = "${device.ids}"
GROUP_NAME = "${device.model}"
TYPE = "${device.type}"
ATTRIBUTE = "${device.attr."
MODEL = "${device.attr.model}"
MEMORY_SIZE = "${device.attr.memory}"
MIG = "${device.attr.mig}"
MIG_PROFILE = "${device.attr.mig_profile}"
# Where in its node a group is. Their numbers are only names.
PLACES = tuple(f"{ATTRIBUTE}{name}}}" for name in PLACE_ATTRIBUTES)

_BYTES = {f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGTPE", 1)}
_BYTES |= {f"{prefix}B": 1000**power for power, prefix in enumerate("KMGTPE", 1)} | {"kB": 1000}
UNITS: dict[str, tuple[str, int | Fraction]] = {
    **{name: ("bytes", factor) for name, factor in _BYTES.items()},
    **{f"{name}/s": ("rate", factor) for name, factor in _BYTES.items()},
    **{f"{prefix}Hz": ("clock", 1000**power) for power, prefix in enumerate("MG", 2)},
    **{f"{p}W": ("power", Fraction(1000) ** n) for n, p in enumerate(["m", "", *"kMG"], -1)},
}
NUMBER = r"[+-]?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?"
_FLAGS = dict.fromkeys(("t", "T", "true", "True", "TRUE"), True)
_FLAGS |= dict.fromkeys(("f", "F", "false", "False", "FALSE"), False)
EQUALS = ("=", "==", "is")
DIFFERS = ("!=", "not")
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(EQUALS, operator.eq),
    **dict.fromkeys(DIFFERS, operator.ne),
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}
_LONGEST_MATCH = 0.05  # seconds


@lru_cache(maxsize=256)
def literal(text: str) -> Attribute:
    """A constraint's value as Nomad reads it: a number with its unit, a flag, or else text."""
    match = re.fullmatch(rf"({NUMBER})(?:\s*([A-Za-z/]+))?", text)
    if match and match[2] in (None, *UNITS):
        number = int(match[1]) if match[1].lstrip("+-").isdigit() else float(match[1])
        return Attribute(number, match[2] or "")
    return Attribute(_FLAGS.get(text, text))


def resolve(target: str, group: DeviceGroup) -> Attribute | None:
    if not target.startswith("${"):
        return literal(target)
    if target.startswith(ATTRIBUTE):
        return group.attributes.get(target.removeprefix(ATTRIBUTE).removesuffix("}"))
    own = {"ids": group.id_list, "model": group.name, "vendor": VENDOR, "type": group.type}
    return next((Attribute(v) for key, v in own.items() if target == f"${{device.{key}}}"), None)


def magnitude(attribute: Attribute) -> tuple[str, Any]:
    """An attribute's kind, and its value in that kind's base unit. Only like kinds compare."""
    if isinstance(attribute.value, bool | str):
        return type(attribute.value).__name__, attribute.value
    dimension, factor = UNITS.get(attribute.unit, ("number", 1))
    exact = attribute.value if isinstance(attribute.value, int) else Fraction(attribute.value)
    return dimension, exact * factor


def _is_met(name: str, left: Attribute | None, right: Attribute | None) -> bool:
    if name.startswith("distinct_"):
        return True
    if name in ("is_set", "is_not_set"):
        return (left is not None) == (name == "is_set")
    if left is None or right is None:
        return name in DIFFERS and left is not right
    if name in COMPARISONS:
        (kind, first), (other_kind, second) = magnitude(left), magnitude(right)
        if kind == "bool":  # to Nomad, one that differs is the greater
            first, second = first != second, False
        return kind == other_kind and COMPARISONS[name](first, second)
    text = str(left.value) if type(left.value) is int and "ver" in name else left.value
    if not isinstance(text, str) or not isinstance(right.value, str):
        return False
    return _is_met_by_text(name, text, right.value)


def _is_met_by_text(name: str, left: str, right: str) -> bool:
    if name in ("version", "semver"):
        return all(version_meets(left, each, name == "semver") for each in right.split(","))
    if name == "regexp":
        return _has_match(right, left)
    have, wanted = _items(left), _items(right)
    if name in ("set_contains", "set_contains_all"):
        return wanted <= have
    return name == "set_contains_any" and bool(wanted & have)


@lru_cache(maxsize=64)
def _items(text: str) -> frozenset[str]:
    return frozenset(item.strip() for item in text.split(","))


@lru_cache(maxsize=4096)
def _has_match(pattern: str, text: str) -> bool:
    """Whether a pattern matches. A slow one fails, as it can take hours here but not in Nomad."""
    import regex  # late, since few plugins ever need it

    try:
        return bool(regex.search(pattern, text, timeout=_LONGEST_MATCH))
    except (regex.error, TimeoutError, RecursionError, OverflowError):
        return False


def group_meets(group: DeviceGroup, rule: Constraint) -> bool:
    return _is_met(rule.operator, resolve(rule.left, group), resolve(rule.right, group))


def id_meets(device_id: str, group: DeviceGroup, rule: Constraint) -> bool:
    """Whether a constraint allows one id. Nomad always puts the id on the right for this."""
    if IDS not in (rule.left, rule.right):
        return True
    other = resolve(rule.right if rule.left == IDS else rule.left, group)
    return _is_met(rule.operator, other, Attribute(device_id))


def node_meets(node: Node, rule: Constraint) -> bool:
    if rule in node.verdicts:
        return node.verdicts[rule]
    return attributes_meet(node.attributes, rule)


def attributes_meet(attributes: Mapping[str, str], rule: Constraint) -> bool:
    """Whether a node meets a constraint.

    A node's values are all text, and only the orderings read numbers from it.
    """
    left, right = _node_value(attributes, rule.left), _node_value(attributes, rule.right)
    is_ordering = rule.operator[:1] in "<>"
    if (
        is_ordering
        and left
        and right
        and re.fullmatch(NUMBER, left)
        and re.fullmatch(NUMBER, right)
    ):
        return _is_met(rule.operator, literal(left), literal(right))
    return _is_met(
        rule.operator,
        None if left is None else Attribute(left),
        None if right is None else Attribute(right),
    )


def _node_value(attributes: Mapping[str, str], side: str) -> str | None:
    """One side of a constraint on nodes, with a `${...}` looked up."""
    if side.startswith("${"):
        return attributes.get(side[2:-1])
    return side
