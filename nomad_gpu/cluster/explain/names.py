"""Guesses what was meant by a device name or a model that matches nothing."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain.finding import Finding, some, use
from nomad_gpu.cluster.job import Constraint, DeviceRequest
from nomad_gpu.cluster.scheduling.constraints import MIG, MIG_PROFILE, MODEL
from nomad_gpu.core.mig.profiles import PROFILE
from nomad_gpu.core.offers.groups import hardware_name, without_set
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, MIG_TYPE, SHARED, UNSHARED_TYPES

MEANINGS = {
    EXCLUSIVE: "whole GPUs or MIG instances",
    MIG_TYPE: "MIG instances, apart from whole GPUs",
    SHARED: "replicas, where count is a number of different devices",
    MEMORY: "memory units, where count is a number of units",
}
_MOST_WORDS = 16  # more than any name has


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", name.lower())


def meant_by(text: str, choices: Iterable[str]) -> list[str]:
    """Every choice that has all the words of `text`, or else the one that it misspells."""

    def runs(name: str) -> set[str]:
        words = _words(name)
        return {"".join(words[a:b]) for b in range(len(words) + 1) for a in range(b)}

    def numbered(name: str) -> list[str]:
        return [word for word in _words(name) if not word.isalpha()]

    words, ordered = _words(text), sorted(set(choices))
    if not 0 < len(words) <= _MOST_WORDS:
        return []
    key = "".join(words)
    if same := [each for each in ordered if "".join(_words(each)) == key]:
        return same
    needed = set(words) - {VENDOR} or set(words)  # "Tesla T4" does not say who makes it
    if found := [each for each in ordered if key in runs(each) or needed <= runs(each)]:
        return found
    # An L40 is not an L40S, however alike they look.
    alike = {"".join(_words(each)): each for each in ordered if numbered(each) == numbered(text)}
    return [alike[each] for each in difflib.get_close_matches(key, alike, 1, 0.75)]


def one_of(target: str, values: Collection[str]) -> Constraint:
    """The constraint that exactly these texts meet."""
    if len(values) == 1:
        return Constraint(target, "=", next(iter(values)))
    # Brackets, because a backslash would have to be doubled in a job file.
    escaped = (re.sub(r"[.+*?()|{}$]", r"[\g<0>]", value) for value in sorted(values))
    return Constraint(target, "regexp", f"^({'|'.join(escaped)})$")


def pins(
    models: Collection[str], profile: str, groups: Sequence[DeviceGroup]
) -> tuple[Constraint, ...]:
    """The constraints for that profile on those models, or with no profile for whole cards."""
    rules = [one_of(MODEL, models)] if models else []
    if profile:
        rules.append(Constraint(MIG_PROFILE, "=", profile))
    elif any(group.profile and group.model in models for group in groups):
        rules.append(Constraint(MIG, "=", "false"))
    return tuple(rules)


def hardware_in(text: str, groups: Sequence[DeviceGroup]) -> tuple[list[str], str] | None:
    """The models and the MIG profile that a text names. With no model, the profile is on any."""
    profile, rest = "", text
    if match := PROFILE.search(text.lower()):
        profile = match[0].rstrip(".,+-")  # a suffix can take in the punctuation that follows it
        rest = re.sub(r"\bmig\b", "", text.lower().replace(profile, " "))
        if _words(rest) in ([], [VENDOR]):
            return [], profile
    models = meant_by(rest, {group.model for group in groups})
    return (models, profile) if models else None


def respelled(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> Finding:
    """The finding on a name that matches no group, with the request as Nomad would understand it.

    It keeps its type and its hardware, so it may still be for something that no node offers.
    """
    problem = f'No device is named "{request.name}".'
    kind, name = _type_and_name(request)
    better = request
    if request.parts[0] not in ("", VENDOR) or request.parts[1:] != (kind, name):
        better = replace(request, name=f"{VENDOR}/{kind}")
    if name:
        regrouped = (group.kind for group in groups if without_set(group.name) == name)
        if (hardware := hardware_in(next(regrouped, name), groups)) is None:
            return Finding(problem, f"There are: {some(sorted(g.kind for g in groups), 8)}")
        models, profile = hardware
        whole_names = [hardware_name(model, profile) for model in models]
        in_sets = [group for group in groups if group.set_name and group.kind in whole_names]
        if kind in UNSHARED_TYPES and len(models) == 1 and not in_sets:
            better = replace(request, name=f"{VENDOR}/{kind}/{whole_names[0]}")
        else:
            rules = (*request.constraints, *pins(models, profile, groups))
            better = replace(request, name=f"{VENDOR}/{kind}", constraints=rules)
        if in_sets:
            problem += f' With {in_sets[0].group_by}, names are like "{in_sets[0].name}".'
        elif better.parts[2] != name:
            problem += " A name must match whole, and in its case."
    return Finding(problem, use(better, request), request=better)


def _type_and_name(request: DeviceRequest) -> tuple[str, str]:
    """The device type that a name means, and the part of it that is left to name hardware."""
    vendor, kind, name = request.parts
    if vendor.lower() in MEANINGS and not name:  # as in gpu/a100
        return vendor.lower(), kind
    if close := difflib.get_close_matches(kind.lower(), list(MEANINGS), 1):
        return close[0], name
    if name or kind.lower() in (VENDOR, "cuda", ""):
        return EXCLUSIVE, name
    return EXCLUSIVE, kind  # as in nvidia/a100
