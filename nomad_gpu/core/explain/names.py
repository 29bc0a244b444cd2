"""What was probably meant by a device name, a model or a MIG profile that matches nothing."""

import difflib
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nomad_gpu.core.explain.finding import Finding, some
from nomad_gpu.core.mig.profiles import PROFILE
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.scheduling.cluster import Pool
from nomad_gpu.core.scheduling.job import Constraint, DeviceRequest
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, SHARED

MEANINGS = {
    EXCLUSIVE: "whole GPUs or MIG instances",
    SHARED: "replicas, where count is a number of different devices",
    MEMORY: "memory units, where count is a number of units",
}
# Each model's MIG profiles, for advice about other nodes, whose drivers cannot be asked. The first
# match counts.
_PROFILES_BY_MODEL = {
    r"\bA[18]00\b.*40GB": "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb 7g.40gb",
    r"\bA30\b": "1g.6gb 2g.12gb 4g.24gb",
    r"\bH100 NVL": "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb 7g.94gb",
    r"\b[AH][18]00\b": "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb 7g.80gb",
    r"\bH200\b": "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb 7g.141gb",
    r"\bB200\b": "1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb 7g.180gb",
    r"RTX PRO 6000": "1g.24gb 2g.48gb 4g.96gb",
}


def known_profiles(model: str) -> list[str]:
    for pattern, profiles in _PROFILES_BY_MODEL.items():
        if re.search(pattern, model):
            return profiles.split()
    return []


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
    """A clause to end a fix with where the group is offered as memory units, or else nothing."""
    if pool.type != MEMORY:
        return ""
    return f", and count = {len(pool.slots)} for all its memory"


def missing_profile(text: str, pools: Sequence[Pool]) -> Finding | None:
    """If the text names a MIG profile that nobody offers: how to make it."""
    match = PROFILE.search(text.lower())
    if not match:
        return None
    profile = match[0].rstrip(".,+-")  # a suffix can take in the punctuation that follows it
    if profile in {pool.profile for pool in pools}:
        return None
    problem = f"No node has a {profile} instance now."
    present = some(sorted(pool.profile for pool in pools if pool.profile))
    cards: dict[tuple[str, str, str], list[bool]] = {}  # whether each of a card's ids is free
    for pool in pools:
        if match["plain"] not in known_profiles(pool.model):
            continue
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


def rename(request: DeviceRequest, pools: Sequence[Pool]) -> tuple[Finding, DeviceRequest | None]:
    """For a name that matches no group: why, and the nearest request whose name does."""
    _, kind, name = request.parts
    types = sorted({pool.type for pool in pools})
    if kind.lower() not in MEANINGS and not name and kind.lower() != VENDOR:
        if close := difflib.get_close_matches(kind.lower(), list(MEANINGS), 1):
            kind = close[0]
        else:
            kind, name = EXCLUSIVE, kind  # as in nvidia/a100
    kind = kind.lower() if kind.lower() in MEANINGS else EXCLUSIVE
    problem = f'No device is named "{request.name}".'
    if not name:
        if kind not in types:
            offered = "; ".join(f"{VENDOR}/{each}, as {MEANINGS[each]}" for each in types)
            problem, kind = f"{problem} The GPUs are offered as {offered}.", types[0]
        renamed = replace(request, name=f"{VENDOR}/{kind}")
        return Finding(problem, f'Use device "{renamed.name}"'), renamed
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
        renamed = replace(request, name=pool.full_name)
        return Finding(problem, f'Use device "{renamed.name}"'), renamed
    attribute, value = ("mig_profile", pool.profile) if pool.profile else ("model", pool.model)
    rule = Constraint(f"${{device.attr.{attribute}}}", "=", value)
    renamed = DeviceRequest(f"{VENDOR}/{pool.type}", request.count, (*request.constraints, rule))
    fix = f'Use device "{renamed.name}" with the constraint {rule}{count_for_all_of(pool)}'
    return Finding(problem, fix), renamed
