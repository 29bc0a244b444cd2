"""What was probably meant by a device name, a model or a MIG profile that matches nothing."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nomad_gpu.core.explain.finding import Finding, some
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.scheduling.cluster import Pool
from nomad_gpu.core.scheduling.job import Constraint, DeviceRequest
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, SHARED

MEANINGS = {
    EXCLUSIVE: "whole GPUs or MIG instances",
    SHARED: "replicas, where count is a number of different devices",
    MEMORY: "memory units, where count is a number of units",
}
_PROFILE = re.compile(r"(?:\dc\.)?(\dg\.\d+gb)(?:[+-][a-z.]+)?", re.IGNORECASE)
# For advice about other nodes, whose drivers cannot be asked. The first match counts.
_PROFILES = {
    r"\bA[18]00\b.*40GB": "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb",
    r"\bA30\b": "1g.6gb 2g.12gb 4g.24gb",
    r"\bH100 NVL": "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb 7g.94gb",
    r"\b[AH][18]00\b": "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
    r"\bH200\b": "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb",
    r"\bB200\b": "1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb 7g.180gb",
    r"RTX PRO 6000": "1g.24gb 2g.48gb 4g.96gb",
}


def known_profiles(model: str) -> list[str]:
    return next((each.split() for key, each in _PROFILES.items() if re.search(key, model)), [])


def nearest(text: str, choices: Iterable[str]) -> str | None:
    """The choice that has `text` as some of its words, or else that it is a misspelling of."""

    def words(name: str) -> list[str]:
        return re.findall(r"[a-z0-9]+", name.lower())

    def numbered(name: str) -> list[str]:
        return [word for word in words(name) if not word.isalpha()]

    key, ordered = "".join(words(text)), sorted(choices, key=lambda each: (len(each), each))
    for choice in ordered:
        parts = words(choice)
        if any("".join(parts[a:b]) == key for b in range(len(parts) + 1) for a in range(b)):
            return choice
    # An L40 is not an L40S, however alike they look.
    alike = {"".join(words(each)): each for each in ordered if numbered(each) == numbered(text)}
    return next((alike[each] for each in difflib.get_close_matches(key, alike, 1, 0.75)), None)


def count_for_all_of(pool: Pool) -> str:
    return f", and count = {len(pool.slots)} for all its memory" * (pool.type == MEMORY)


def missing_profile(text: str, pools: Sequence[Pool]) -> Finding | None:
    """If the text names a MIG profile that nobody offers: how to make it."""
    match = _PROFILE.search(text)
    if not match or (profile := match[0].lower()) in {pool.profile for pool in pools}:
        return None
    problem = f"No node has a {profile} instance now."
    present = some(sorted(pool.profile for pool in pools if pool.profile))
    cards: dict[tuple[str, str, str], list[bool]] = {}
    for pool in (each for each in pools if match[1].lower() in known_profiles(each.model)):
        for slot in pool.slots:
            card = slot.pci_bus_id if pool.profile else slot.uuid
            cards.setdefault((pool.node, pool.model, card), []).append(slot.is_free)
    if not cards:
        others = f"Ask for one of {present}. " if present else ""
        return Finding(problem, f"{others}`nomad-gpu mig profiles` lists what a node can make.")
    node, model, card = best = min(cards, key=lambda key: cards[key].count(False))
    use = "an idle" if all(cards[best]) else "the least busy"
    command = f"nomad-gpu mig apply --gpu {card} --layout {profile}:max"
    return Finding(problem, f"Make it from {use} {model}. On {node}, run `{command}`")


def rename(ask: DeviceRequest, pools: Sequence[Pool]) -> tuple[Finding, DeviceRequest | None]:
    """For a name that matches no group: why, and the nearest ask whose name does."""
    _, kind, name = ask.parts
    types = sorted({pool.type for pool in pools})
    if kind.lower() not in MEANINGS and not name and kind.lower() != VENDOR:
        if close := difflib.get_close_matches(kind.lower(), list(MEANINGS), 1):
            kind = close[0]
        else:
            kind, name = EXCLUSIVE, kind  # as in nvidia/a100
    kind = kind.lower() if kind.lower() in MEANINGS else EXCLUSIVE
    problem = f'No device is named "{ask.name}".'
    if not name:
        if kind not in types:
            offered = "; ".join(f"{VENDOR}/{each}, as {MEANINGS[each]}" for each in types)
            problem, kind = f"{problem} The GPUs are offered as {offered}.", types[0]
        return Finding(problem, f'Use device "{VENDOR}/{kind}"'), replace(
            ask, name=f"{VENDOR}/{kind}"
        )
    if finding := missing_profile(name, pools):
        return finding, None
    if (meant := nearest(name, {pool.kind for pool in pools})) is None:
        return Finding(problem, f"There are: {some(sorted(p.kind for p in pools), 8)}"), None
    pool = min((p for p in pools if p.kind == meant), key=lambda p: p.type != kind)
    if pool.type != kind:
        problem += f" {meant} is offered as {MEANINGS[pool.type]}."
    elif kind == EXCLUSIVE:
        problem += " A name must match whole, and in its case."
    if pool.type == EXCLUSIVE:
        return Finding(problem, f'Use device "{pool.full_name}"'), replace(ask, name=pool.full_name)
    attribute, value = ("mig_profile", pool.profile) if pool.profile else ("model", pool.model)
    rule = Constraint(f"${{device.attr.{attribute}}}", "=", value)
    fixed = DeviceRequest(f"{VENDOR}/{pool.type}", ask.count, (*ask.constraints, rule))
    return Finding(
        problem, f'Use device "{fixed.name}" with the constraint {rule}{count_for_all_of(pool)}'
    ), fixed
