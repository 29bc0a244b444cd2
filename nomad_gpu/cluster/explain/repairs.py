"""Finds why one constraint matches no group, and the nearest constraint that does."""

import difflib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain import partitioning
from nomad_gpu.cluster.explain.finding import Finding, some
from nomad_gpu.cluster.explain.names import hardware_in, meant_by, one_of
from nomad_gpu.cluster.explain.sets import NVLINK, why_unlinked
from nomad_gpu.cluster.job import Constraint, DeviceRequest
from nomad_gpu.cluster.scheduling import constraints
from nomad_gpu.cluster.scheduling.constraints import (
    ATTRIBUTE,
    GROUP_NAME,
    IDS,
    MIG_PROFILE,
    MODEL,
    NUMBER,
    UNITS,
    magnitude,
    resolve,
)
from nomad_gpu.cluster.scheduling.matching import large_enough
from nomad_gpu.core.allocations import SHARE_SEPARATOR, uuid_in
from nomad_gpu.core.mig.profiles import PROFILE
from nomad_gpu.core.offers.groups import hardware_name
from nomad_gpu.core.offers.inventory import Attribute
from nomad_gpu.core.topology.sets import PLACE_ATTRIBUTES

_ALIASES = {"vram": "memory", "mem": "memory", "name": "model", "product": "model"}
_FILLERS = ("gpu", "device", "nvidia", "total", "size")  # words that add nothing to a name
_OWN_TARGETS = {"id": IDS, "ids": IDS, "uuid": IDS, "vendor": "${device.vendor}"}
# Only some groups have these, so their absence is no sign of a misspelling.
_OPTIONAL = ("mig_profile", "mps", "replica", "replicas", "index", *PLACE_ATTRIBUTES)
_OPTIONAL_SWITCHES = ("device_nodes", "cuda_visible_devices", "cdi")
_MOST_IDS = 16
_ABOUT_NODES = Finding(
    "A device block cannot see the node's attributes.",
    "Move it out of the device block, into the task or the group.",
)


@dataclass(frozen=True)
class _Guess:
    """A mistake, the constraint without it, and how that differs in meaning if it does."""

    mistake: str
    rule: Constraint
    changes: str = ""


def is_met(rule: Constraint, groups: Sequence[DeviceGroup]) -> bool:
    return bool(large_enough(groups, DeviceRequest("", 1, (rule,))))


def is_optional(target: str) -> bool:
    """Whether it is an attribute that the plugin gives to some groups only."""
    return target in [f"{ATTRIBUTE}{name}}}" for name in _OPTIONAL + _OPTIONAL_SWITCHES]


def repair(
    rule: Constraint, groups: Sequence[DeviceGroup], own: Sequence[DeviceGroup] = ()
) -> tuple[Finding, Constraint | None]:
    """The mistakes in a constraint, if it has any, and a corrected one if there is any.

    Whatever it suggests is met by a group, or would be after a change of MIG layout. `own` are the
    groups that have the request's type, if the others only stand for hardware of another.
    """
    problem, better, changes = "", rule, ""
    if rule.left.startswith(("${node.", "${meta.", "${attr.unique.")):
        return _ABOUT_NODES, None
    for step in (_target, _unit, _ids, _version, _pattern, _text, _profile, _number):
        among = own if own and step is _number else groups
        if guess := next(step(better, among), None):
            problem, better = f"{problem} {guess.mistake}".strip(), guess.rule
            changes = f"{changes} {guess.changes}".strip()
            alone = DeviceRequest("", 1, (better,))
            if large_enough(groups, alone) or partitioning.is_makeable(alone, groups):
                return Finding(problem, f"Use {better}", changes=changes), better
    if (better.left, better.right) == (NVLINK, "true"):
        finding = why_unlinked(groups)
        return replace(finding, problem=f"{problem} {finding.problem}".strip()), None
    if better.left in constraints.PLACES and not values_of(better.left, groups):
        problem = f"{problem} A group has it only if all its GPUs agree.".strip()
        return Finding(problem, "See `nomad-gpu topology` on a node, and its group_by."), None
    if values := values_of(better.left, groups):
        return Finding(problem, f"There is: {some(map(_shown, values))}"), None
    if rule.left.startswith("${attr."):
        return _ABOUT_NODES, None
    names = ", ".join(sorted({name for group in groups for name in group.attributes}))
    return Finding(f"{problem} No group has that attribute.".strip(), f"They have: {names}"), None


def values_of(target: str, groups: Sequence[DeviceGroup]) -> list[Attribute]:
    """The values that the groups have for the attribute of a constraint."""
    if target == IDS:
        return [Attribute(device_id.id) for group in groups for device_id in group.ids]
    if not target.startswith("${"):
        return []
    return list(dict.fromkeys(value for group in groups if (value := resolve(target, group))))


def _shown(attribute: Attribute) -> str:
    if isinstance(attribute.value, bool):
        return str(attribute.value).lower()
    return f"{attribute.value} {attribute.unit}".strip()


def _target(rule: Constraint, groups: Sequence[DeviceGroup]) -> Iterator[_Guess]:
    """Corrects the name of an attribute that no group has."""
    if values_of(rule.left, groups) or is_optional(rule.left) or rule.right.startswith("${"):
        return
    written = rule.left.strip("${}").rpartition(".")[2].lower()
    words = [word for word in re.split("[_-]", written) if word not in _FILLERS]
    word = "_".join(words)
    names = {"mig_profile"} | {name for group in groups for name in group.attributes}
    mistake = "There is no such attribute."
    if word in _OWN_TARGETS:
        yield _Guess(mistake, replace(rule, left=_OWN_TARGETS[word]))
    close = difflib.get_close_matches(_ALIASES.get(word, word), names, 1, 0.75)
    related = [name for name in sorted(names) if name in words or name.endswith(f"_{word}")]
    for name in close + related:
        is_misspelt = word in _ALIASES or difflib.get_close_matches(word, [name], 1, 0.8)
        changes = f'Check that {name} is what "{written}" was meant to test.'
        if is_misspelt and name.count("_") >= word.count("_"):
            changes = ""
        yield _Guess(mistake, replace(rule, left=f"{ATTRIBUTE}{name}}}"), changes)


def _unit(rule: Constraint, groups: Sequence[DeviceGroup]) -> Iterator[_Guess]:
    """Corrects a unit that is missing, or that Nomad does not know."""
    values = values_of(rule.left, groups)
    given = re.fullmatch(rf"\s*({NUMBER})\s*([A-Za-z/]*)\s*", rule.right)
    if not (given and values and values[0].unit and rule.operator in constraints.COMPARISONS):
        return
    dimension = magnitude(values[0])[0]
    if magnitude(constraints.literal(rule.right))[0] == dimension:
        return
    units = [name for name, (kind, _) in UNITS.items() if kind == dimension]
    unit = next(
        (name for name in units if given[2] and name.lower().startswith(given[2].lower())), None
    )
    changes = ""
    if unit is None:  # nobody asks for 16 MiB of a GPU
        unit = "GiB" if values[0].unit == "MiB" and float(given[1]) < 1024 else values[0].unit
        if given[2]:
            changes = f'Check that {unit} is what "{given[2]}" meant.'
    mistake = f'Nomad does not know "{given[2]}" here.' if given[2] else "The value needs a unit."
    yield _Guess(mistake, replace(rule, right=f"{given[1]} {unit}"), changes)


def _ids(rule: Constraint, groups: Sequence[DeviceGroup]) -> Iterator[_Guess]:
    """Corrects device ids that are cut short, or compared with the wrong operator."""
    picks = rule.operator in constraints.EQUALS or rule.operator.startswith("set_contains")
    if rule.left != IDS or not (picks or rule.operator in constraints.DIFFERS):
        return
    known = [str(value.value) for value in values_of(IDS, groups)]
    words = [word.strip() for word in rule.right.split(",")]
    if min(map(len, words)) < 8:
        yield _Guess("Ids are UUIDs, not indexes: `nomad-gpu devices` shows both.", rule)
        return
    meant = [[each for each in known if word.lower() in each.lower()] for word in words]
    if not (picks and all(meant)):
        return
    whole = list(dict.fromkeys(id_ for ids in meant for id_ in ids))
    mistakes = []
    if any(SHARE_SEPARATOR in each for each in whole) and whole != words:
        mistakes.append("A share's id is its device's UUID with a suffix.")
    elif whole != words:
        mistakes.append("An id must be whole, with its GPU- or MIG- prefix.")
    operator = rule.operator
    if not is_met(replace(rule, right=",".join(whole)), groups):
        mistakes.append("The ids are a list, and a request is filled from one group.")
        operator = "set_contains" if len(whole) == 1 else "set_contains_any"
    uuids = {uuid_in(each) for each in whole}
    if len(whole) <= _MOST_IDS:
        yield _Guess(" ".join(mistakes), Constraint(IDS, operator, ",".join(whole)))
    elif values_of(target := f"{ATTRIBUTE}uuid}}", groups):
        yield _Guess(mistakes[0] if mistakes else "", one_of(target, uuids))


def _version(rule: Constraint, groups: Sequence[DeviceGroup]) -> Iterator[_Guess]:
    """Corrects a version that is compared as a number or as text."""
    if "version" not in rule.left or rule.operator not in constraints.COMPARISONS:
        return
    if not values_of(rule.left, groups) or not re.fullmatch(r"\d{1,9}(\.\d{1,9}){0,2}", rule.right):
        return
    # 550 stands for every 550.x, so the next branch is where "more than 550" begins.
    *first, last = rule.right.split(".")
    following = ".".join([*first, str(int(last) + 1)])
    ranges = {">": f">= {following}", "<=": f"< {following}"}
    ranges |= dict.fromkeys(constraints.EQUALS, f"~> {rule.right}.0")
    if rule.operator in constraints.DIFFERS:  # no one constraint rules out a whole branch
        yield _Guess("Nomad reads that as a number. Give a whole version.", rule)
    else:
        wanted = ranges.get(rule.operator, f"{rule.operator} {rule.right}")
        yield _Guess(
            'Versions need their own operator, "version".', Constraint(rule.left, "version", wanted)
        )


def _pattern(rule: Constraint, groups: Sequence[DeviceGroup]) -> Iterator[_Guess]:
    """Corrects an attempt to match part of a text."""
    texts = [each.value for each in values_of(rule.left, groups) if isinstance(each.value, str)]
    if rule.left == IDS or not texts:
        return
    if rule.operator == "regexp" and not isinstance(constraints.literal(rule.right).value, str):
        yield _Guess("Nomad reads that as a number.", replace(rule, right=f".*{rule.right}"))
    elif rule.operator == "regexp":
        if is_met(better := replace(rule, right=f"(?i){rule.right}"), groups):
            yield _Guess("A pattern must match in its case.", better)
    elif rule.operator.startswith("set_contains"):
        items = rule.right.split(",") if rule.operator.endswith("any") else [rule.right]
        if meant := {text for item in items for text in _meant(item, rule.left, groups)}:
            mistake = "That operator takes whole items of a list, not parts of a text."
            yield _Guess(mistake, one_of(rule.left, meant))


def _meant(text: str, target: str, groups: Sequence[DeviceGroup]) -> list[str]:
    """The values of an attribute that a text stands for. A model's name never means its slices."""
    if target == GROUP_NAME:
        models, profile = hardware_in(text, groups) or ([], "")
        if profile and not models:
            return list({group.name for group in groups if group.profile == profile})
        return [hardware_name(model, profile) for model in models]
    if target == MIG_PROFILE:  # 1g.5gb is not 1g.5gb+me, nor 1c.1g.5gb
        return []
    return meant_by(text, [str(each.value) for each in values_of(target, groups)])


def _text(rule: Constraint, groups: Sequence[DeviceGroup]) -> Iterator[_Guess]:
    """Replaces a text that no group has with those that it stands for."""
    values = values_of(rule.left, groups)
    if not values or rule.left == IDS or rule.operator not in constraints.EQUALS:
        return
    if not isinstance(values[0].value, str):
        return
    mistake = "A value must match whole, and in its case."
    meant = _meant(rule.right, rule.left, groups)
    shares = [group for group in groups if group.kind in meant and group.name != group.kind]
    if rule.left == GROUP_NAME and shares:
        mistake = "That is the name of a group, which for shares and sets adds to the model's."
        models = {group.model for group in shares}
        if any(group.profile and group.model in models for group in groups):
            yield _Guess(mistake, one_of(GROUP_NAME, {group.name for group in shares}))
        else:
            yield _Guess(mistake, one_of(MODEL, models))
    elif meant:
        yield _Guess(mistake, one_of(rule.left, meant))


def _profile(rule: Constraint, groups: Sequence[DeviceGroup]) -> Iterator[_Guess]:
    """Corrects the way that a MIG profile is written, whether or not any node has it now."""
    match = PROFILE.search(rule.right.lower())
    if not match or rule.operator not in constraints.EQUALS:
        return
    better = Constraint(MIG_PROFILE, rule.operator, match[0])
    if better != rule and hardware_in(rule.right, groups) == ([], match[0]):
        yield _Guess("A profile belongs in mig_profile, alone and in lower case.", better)


def _number(rule: Constraint, groups: Sequence[DeviceGroup]) -> Iterator[_Guess]:
    """Replaces a number that no group reaches with the nearest that one has."""
    kind, wanted = magnitude(constraints.literal(rule.right))
    alike = [value for value in values_of(rule.left, groups) if magnitude(value)[0] == kind]
    if not alike or kind in ("bool", "str") or rule.operator in constraints.DIFFERS:
        return
    if rule.operator not in constraints.COMPARISONS or rule.left in constraints.PLACES:
        return
    nearest = min(alike, key=lambda value: abs(magnitude(value)[1] - wanted))
    operator = rule.operator
    if operator in ("<", ">"):  # so that the nearest value itself passes
        operator += "="
    is_more = magnitude(nearest)[1] > wanted or rule.operator == "<"
    changes = f"That is {'more' if is_more else 'less'} than the job asks for."
    better = Constraint(rule.left, operator, _shown(nearest))
    yield _Guess(f"The nearest is {_shown(nearest)}.", better, changes)
