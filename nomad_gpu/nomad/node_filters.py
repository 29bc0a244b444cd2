"""Finds out which nodes meet a job's constraints, without a request for each node.

The list of nodes has neither attributes nor meta, but the servers can filter it by both.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from nomad_gpu.cluster.job import Constraint
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.constraints import DIFFERS, EQUALS, attributes_meet
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.cluster import read_attributes, read_node_ids
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.isolation import by_itself

MOST_VALUES = 40  # of the facts in one constraint, where the servers cannot judge it themselves
_LONGEST_FILTER = 3000  # characters; it goes in a URL, and the servers are slow to parse it
_ITEMS_A_FILTER = 50  # of a long list, of which a node needs any one
_MOST_FILTERS = 60  # for one constraint
_MAPS = {"attr": "Attributes", "meta": "Meta"}
_FACT = re.compile(r"\$\{((?:attr|meta)\..*)\}", re.DOTALL)


def with_verdicts(
    http: NomadHttp, nodes: Sequence[Node], rules: Iterable[Constraint], stale: bool = True
) -> list[Node]:
    """The nodes with a verdict on each rule that turns on their attributes or meta.

    Past MOST_VALUES different values, the remaining nodes get no verdict on that rule. Nor does one
    that cannot be read.
    """
    verdicts = {
        rule: _verdicts_on(http, nodes, rule, stale)
        for rule in dict.fromkeys(rules)
        if nodes and needs_verdict(rule)
    }
    return [
        replace(
            node, verdicts={r: by_id[node.id] for r, by_id in verdicts.items() if node.id in by_id}
        )
        for node in nodes
    ]


def needs_verdict(rule: Constraint) -> bool:
    """Whether a rule turns on a node's attributes or meta."""
    return bool(_attributes_in(rule)) and not rule.operator.startswith("distinct_")


def unjudged(nodes: Sequence[Node], rules: Iterable[Constraint]) -> list[Constraint]:
    """The rules on which `with_verdicts` gave up for some of these nodes."""
    judged = {rule for node in nodes for rule in node.verdicts}
    return [
        rule
        for rule in dict.fromkeys(rules)
        if rule in judged and any(rule not in node.verdicts for node in nodes)
    ]


def _attributes_in(rule: Constraint) -> list[str]:
    return [match[1] for side in (rule.left, rule.right) if (match := _FACT.fullmatch(side))]


def _verdicts_on(
    http: NomadHttp, nodes: Sequence[Node], rule: Constraint, stale: bool
) -> dict[str, bool]:
    """By node id."""
    meeting = _let_through(http, _as_filters(rule), stale)
    if meeting is None:
        return _by_values(http, nodes, rule, stale)
    return {node.id: node.id in meeting for node in nodes}


def _let_through(http: NomadHttp, filters: Sequence[str], stale: bool) -> set[str] | None:
    """The ids of the nodes that any of the filters lets through. None if the servers cannot say."""
    if not 0 < len(filters) <= _MOST_FILTERS or max(map(len, filters)) > _LONGEST_FILTER:
        return None
    try:
        return {id_ for each in filters for id_ in read_node_ids(http, each, stale)}
    except NomadError as error:
        if error.status not in (400, 414, 431):
            raise
        return None


def _by_values(
    http: NomadHttp, nodes: Sequence[Node], rule: Constraint, stale: bool
) -> dict[str, bool]:
    """Reads one node, has the servers name all that have the same values, and so on."""
    verdicts: dict[str, bool] = {}
    unreadable: set[str] = set()
    for _ in range(MOST_VALUES):
        if not (left := [h for h in nodes if h.id not in verdicts and h.id not in unreadable]):
            break
        try:
            whole = by_itself(http, partial(read_attributes, http, left[0].id, stale))
        except UnjudgedError:
            unreadable.add(left[0].id)
            continue
        values = {name: whole.get(name) for name in _attributes_in(rule)}
        alike = {left[0].id}
        if len(left) > 1:
            same = " and ".join(_has_value(name, value) for name, value in values.items())
            alike |= _let_through(http, [same], stale) or set()
        known = {name: value for name, value in values.items() if value is not None}
        verdicts |= {
            h.id: attributes_meet({**h.attributes, **known}, rule) for h in left if h.id in alike
        }
    return verdicts


def _as_filters(rule: Constraint) -> list[str]:
    """Filters that together let through exactly the nodes that meet the rule, if there are any."""
    if rule.right.startswith("${"):
        return []
    if rule.operator == "set_contains_any":
        (name,), items = _attributes_in(rule), rule.right.split(",")
        starts = range(0, len(items), _ITEMS_A_FILTER)
        return [_has_item(name, *items[at : at + _ITEMS_A_FILTER]) for at in starts]
    return [expression] if (expression := _as_filter(rule)) else []


def _as_filter(rule: Constraint) -> str:
    (name,), operator = _attributes_in(rule), rule.operator
    if operator in EQUALS:
        return _has_value(name, rule.right)
    if operator in DIFFERS:
        return f"not {_has_value(name, rule.right)}"
    if operator == "is_set":
        return _is_set(name)
    if operator == "is_not_set":
        return _has_value(name, None)
    if operator == "regexp":
        return _matches(name, rule.right)
    if operator in ("set_contains", "set_contains_all"):
        return " and ".join(_has_item(name, item) for item in rule.right.split(","))
    return ""


def _is_set(name: str) -> str:
    kind, _, key = name.partition(".")
    return f"{_quoted(key)} in {_MAPS[kind]}"


def _test(name: str, operator: str, value: str) -> str:
    """A filter on one fact. Some versions of Nomad fail on a key that a node lacks."""
    kind, _, key = name.partition(".")
    return f"({_is_set(name)} and {_MAPS[kind]}[{_quoted(key)}] {operator} {_quoted(value)})"


def _has_value(name: str, value: str | None) -> str:
    return f"not {_is_set(name)}" if value is None else _test(name, "==", value)


def _matches(name: str, pattern: str) -> str:
    return _test(name, "matches", pattern)


def _has_item(name: str, *items: str) -> str:
    """The filter for a fact that is a list, and has any one of those items."""
    plain = "|".join(re.sub(r"([\\.+*?()|\[\]{}^$])", r"\\\1", each.strip()) for each in items)
    return _matches(name, rf"(^|,)\s*({plain})\s*(,|$)")


def _quoted(text: str) -> str:
    """A string for a filter. Only as an escape can a quote or a leading slash stand for itself."""
    escaped = re.sub(rb"[^\w .,:-]", lambda match: b"\\x%02x" % match[0][0], text.encode())
    return f'"{escaped.decode()}"'
