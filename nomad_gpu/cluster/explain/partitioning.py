"""Advice for a request that another MIG layout would meet: which cards, and the command."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.explain.finding import Finding, some
from nomad_gpu.cluster.explain.trial import Trial, roll_out
from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.cluster.scheduling.constraints import IDS
from nomad_gpu.cluster.scheduling.matching import matching
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.mig.profiles import PROFILE, slices_of, split_profile
from nomad_gpu.core.offers.groups import hardware_name
from nomad_gpu.core.offers.inventory import Attribute
from nomad_gpu.core.sharing.modes import EXCLUSIVE
from nomad_gpu.text import plural

# Each model's MIG profiles and how many of each fit, for advice about other nodes, whose drivers
# cannot be asked. The first match counts, and its last profile is the whole card.
_PROFILES_BY_MODEL = {
    r"\bA[18]00\b.*40GB": "1g.5gb:7 1g.5gb+me:1 1g.10gb:4 2g.10gb:3 3g.20gb:2 4g.20gb:1 7g.40gb:1",
    r"\bA30\b": "1g.6gb:4 1g.6gb+me:1 2g.12gb:2 2g.12gb+me:1 4g.24gb:1",
    r"\bH100 NVL": "1g.12gb:7 1g.24gb:4 2g.24gb:3 3g.47gb:2 4g.47gb:1 7g.94gb:1",
    r"\b[AH][18]00\b": "1g.10gb:7 1g.10gb+me:1 1g.20gb:4 2g.20gb:3 3g.40gb:2 4g.40gb:1 7g.80gb:1",
    r"\bH200\b": "1g.18gb:7 1g.18gb+me:1 1g.35gb:4 2g.35gb:3 3g.71gb:2 4g.71gb:1 7g.141gb:1",
    r"\bB200\b": "1g.23gb:7 1g.23gb+me:1 1g.45gb:4 2g.45gb:3 3g.90gb:2 4g.90gb:1 7g.180gb:1",
    r"RTX PRO 6000": "1g.24gb:4 1g.24gb+me:1 1g.24gb+gfx:4 2g.48gb:2 2g.48gb+gfx:2 4g.96gb:1",
}
# The least part of the GiB in a profile's name that the driver reports as its memory.
_LEAST_OF_AN_INSTANCE, _LEAST_OF_A_CARD = 0.88, 0.99
_MOST_COMPARED = 50  # layouts, of those for the least busy cards
_WHOLE = ""  # in place of a profile


def known_profiles(model: str) -> dict[str, int]:
    """The profiles that a model is known to have, each with how many fit on a card."""
    for pattern, cells in _PROFILES_BY_MODEL.items():
        if re.search(pattern, model):
            return {name: int(most) for name, most in (cell.split(":") for cell in cells.split())}
    return {}


class _NewLayout(NamedTuple):
    """One layout for some cards of one model on one node, and what a task group gains by it."""

    group: DeviceGroup  # that the new devices would be in
    cards: Sequence[Card]
    holders: Sequence[Allocation]  # of those cards
    gain: int  # how many more allocations have a place


def is_makeable(request: DeviceRequest, groups: Sequence[DeviceGroup]) -> bool:
    """Whether some layout of the groups' cards would suit the request."""
    unlike = {(g.model, g.text("mig_device_type")): g for g in groups if not g.is_shared}
    return any(_suiting_layout(request, group) for group in unlike.values())


def advice(trial: Trial, request: DeviceRequest) -> Finding | None:
    """The `mig apply` that places the allocations which have no place, or the most of them."""
    missing = trial.missing
    if not (missing and is_makeable(request, trial.groups)):
        return None
    sets = [cards for node in trial.nodes for cards in _changeable(node)]
    sets.sort(key=lambda cards: len(_holders(cards[0])))
    found = (_fewest_cards(trial, request, cards) for cards in sets)
    if not (options := list(islice(filter(None, found), _MOST_COMPARED))):
        return None
    best = min(options, key=lambda o: (len(o.holders), -min(o.gain, missing), len(o.cards)))
    node, model, profile = best.group.node, best.group.model, best.group.profile
    if not profile:
        problem = f"A whole {model} would suit, but {node} has it in MIG instances."
    elif any(group.kind == best.group.name for group in trial.groups):
        problem = f"Too few {profile} instances are free, and more can be made."
    else:
        problem = f"No {model} has a {profile} instance now."
    names, layout = ",".join(map(_name, best.cards)), f"{profile}:max" if profile else "off"
    cards = plural(len(best.cards), "card" if best.holders else "idle card")
    fix = f"Change {cards}. On {node}, run `nomad-gpu mig apply --gpu {names} --layout {layout}`"
    if best.gain < missing:
        fix += f", which is enough for {best.gain} of the {missing} that are missing"
    present = some(d.group.profile or "a whole GPU" for card in best.cards for d in card.devices)
    changes = f"That replaces what is there now: {present}."
    if best.holders:
        changes += f" It can stop {some(map(str, best.holders))}."
    return Finding(problem, fix, changes=changes)


def _name(card: Card) -> str:
    """The card as `--gpu` takes it, in a form that a reboot does not change."""
    first = card.devices[0]
    return first.ids[0].pci_bus_id if first.group.profile else first.uuid


def _holders(card: Card) -> list[Allocation]:
    return [holder for device in card.devices for holder in device.holders]


def _changeable(node: Node) -> list[list[Card]]:
    """By model, the cards that are in service, unshared and not on demand, the least busy first."""
    if node.lacks_report:
        return []  # any of its cards may be
    by_model = defaultdict(list)
    cards = (card for card in node.cards if card.devices and not card.is_on_demand)
    for card in sorted(cards, key=lambda card: (len(_holders(card)), _name(card))):
        if _name(card) and not any(d.group.is_shared or d.unavailable for d in card.devices):
            by_model[card.devices[0].group.model].append(card)
    return list(by_model.values())


def _layouts(request: DeviceRequest, model: str) -> dict[str, int]:
    """What a card can become, in the order to try, each with how many devices that gives."""
    known = known_profiles(model)
    counts = {_WHOLE: 1, **known} if known else {}
    for text in (request.name, *(rule.right for rule in request.constraints)):
        match = PROFILE.search(text)
        if match and match["compute"]:
            compute, instance = split_profile(match[0])
            slices = slices_of(instance)
            exists = compute < min(slices, 5) and (compute, slices) != (3, 4)
            if exists and instance in known:
                counts[match[0]] = known[instance] * (slices // compute)
    return counts


def _suiting_layout(request: DeviceRequest, sample: DeviceGroup) -> DeviceGroup | None:
    """The group that a card like the sample's would have in the first layout that suits.

    It has to suit whatever the exact memory of its devices turns out to be.
    """
    if any(IDS in (rule.left, rule.right) for rule in request.constraints):
        return None  # new devices have new ids
    for profile, count in _layouts(request, sample.model).items():
        sized_like = profile or list(known_profiles(sample.model))[-1]
        most_mib = named_mib(sized_like)
        least_mib = int(most_mib * (_LEAST_OF_AN_INSTANCE if profile else _LEAST_OF_A_CARD))
        attributes = {k: value for k, value in sample.attributes.items() if k != "mig_profile"}
        attributes["mig"], kind = Attribute(bool(profile)), EXCLUSIVE
        if profile:
            attributes["mig_profile"] = Attribute(profile)
            kind = sample.text("mig_device_type") or EXCLUSIVE
        name, ids = hardware_name(sample.model, profile), (DeviceId(""),) * count
        both = [
            DeviceGroup(sample.node, kind, name, attributes | {"memory": Attribute(n, "MiB")}, ids)
            for n in (least_mib, most_mib)
        ]
        if matching(both, request) == both:
            return both[0]
    return None


def _fewest_cards(trial: Trial, request: DeviceRequest, cards: Sequence[Card]) -> _NewLayout | None:
    """The best change of some cards of one node. Busy ones are added only if the idle give none."""
    node, new = cards[0].node, _suiting_layout(request, cards[0].devices[0].group)
    # A `share` block that names a profile takes the new instances too.
    if not new or any(
        g.is_shared and g.profile == new.profile != _WHOLE for g in node.device_groups
    ):
        return None
    draft, ask, best = trial.fork(), trial.ask, None
    before = len(roll_out(draft.fork(), ask, node).found)
    ids = [each for group in node.device_groups if group.kind == new.name for each in group.ids]
    others = [group for group in node.device_groups if group.kind != new.name]
    chosen: list[Card] = []
    for card in cards:
        kept = [device for device in card.devices if matching([device.group], request)]
        if len(kept) >= len(new.ids) or any(device.group.kind != new.name for device in kept):
            continue
        going = {device.uuid for device in card.devices if device not in kept}
        stopped = [holder for holder in _holders(card) if holder.uses(going)]
        if any(a.group_key[:2] == ask.key[:2] and a not in ask.replaces for a in stopped):
            continue  # the job would lose what it gains
        if best and (best.gain >= trial.missing or (_holders(card) and not best.holders)):
            break
        chosen.append(card)
        for holder in stopped:
            draft.remove(holder)
        others = [replace(g, ids=tuple(i for i in g.ids if i.uuid not in going)) for g in others]
        ids += (DeviceId(f"{_name(card)}/{n}") for n in range(len(kept), len(new.ids)))
        after = replace(node, device_groups=(*others, replace(new, ids=tuple(ids))))
        gain = len(roll_out(draft.fork(), ask, after).found) - before
        if gain > (best.gain if best else 0):
            best = _NewLayout(new, tuple(chosen), [a for c in chosen for a in _holders(c)], gain)
    return best


def named_mib(profile: str) -> int:
    """The memory that a profile's name gives."""
    return int(re.findall(r"(\d+)gb", profile)[0]) * 1024
