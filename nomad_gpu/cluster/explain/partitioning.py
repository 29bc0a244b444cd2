"""Advice for a request that another MIG layout would meet: which cards, and the command."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.explain.finding import Finding, some
from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.cluster.scheduling.constraints import IDS
from nomad_gpu.cluster.scheduling.matching import free_ids, matching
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
_WHOLE = ""  # in place of a profile


def known_profiles(model: str) -> dict[str, int]:
    """The profiles that a model is known to have, each with how many fit on a card."""
    for pattern, cells in _PROFILES_BY_MODEL.items():
        if re.search(pattern, model):
            return {name: int(most) for name, most in (cell.split(":") for cell in cells.split())}
    return {}


@dataclass(frozen=True)
class _Card:
    """One physical GPU, with its ids and the group of each."""

    name: str  # as `--gpu` takes it
    members: Sequence[tuple[DeviceGroup, DeviceId]]

    @property
    def group(self) -> DeviceGroup:
        return self.members[0][0]

    @property
    def holders(self) -> list[str]:
        return [str(device_id.holder) for _, device_id in self.members if device_id.holder]


@dataclass(frozen=True)
class _Option:
    """One layout for some cards of one model on one node, and what the request gains by it."""

    profile: str
    cards: Sequence[_Card]
    gain: int  # how many more times the request can be met

    @property
    def holders(self) -> list[str]:
        return [holder for card in self.cards for holder in card.holders]


def advice(request: DeviceRequest, groups: Sequence[DeviceGroup], times: int) -> Finding | None:
    """The `mig apply` that lets the request be met that many more times, or comes closest."""
    if any(IDS in (rule.left, rule.right) for rule in request.constraints):
        return None  # new devices have new ids
    options = list(_options(request, groups, times))
    if not options:
        return None
    best = min(options, key=lambda o: (len(o.holders), -min(o.gain, times), len(o.cards)))
    node, model = best.cards[0].group.node, best.cards[0].group.model
    if not best.profile:
        problem = f"A whole {model} would suit, but {node} has it in MIG instances."
    elif any(group.kind == hardware_name(model, best.profile) for group in groups):
        problem = f"Too few {best.profile} instances are free, and more can be made."
    else:
        problem = f"No {model} has a {best.profile} instance now."
    layout = f"{best.profile}:max" if best.profile else "off"
    command = f"nomad-gpu mig apply --gpu {','.join(c.name for c in best.cards)} --layout {layout}"
    cards = plural(len(best.cards), "card" if best.holders else "idle card")
    fix = f"Change {cards}. On {node}, run `{command}`"
    if best.gain < times:
        fix += f", which is enough for {best.gain} of the {times} that are missing"
    present = some(group.profile or "a whole GPU" for c in best.cards for group, _ in c.members)
    changes = f"That replaces what is there now: {present}."
    if best.holders:
        changes += f" It can stop {some(best.holders)}."
    return Finding(problem, fix, changes=changes)


def _options(
    request: DeviceRequest, groups: Sequence[DeviceGroup], times: int
) -> Iterator[_Option]:
    # A `share` block that names a profile takes the new instances too.
    shared = {(group.node, group.profile) for group in groups if group.is_shared}
    for cards in _cards(groups):
        sample = cards[0].group
        counts = _layouts(request, sample.model)
        profile = next((each for each in counts if _would_suit(request, sample, each)), None)
        if profile is None or (profile and (sample.node, profile) in shared):
            continue
        if option := _fewest_cards(request, cards, profile, counts[profile], times):
            yield option


def _cards(groups: Sequence[DeviceGroup]) -> list[list[_Card]]:
    """The cards that can be re-partitioned, by node and model: not shared, and in service."""
    members: dict[tuple[str, str, str], list[tuple[DeviceGroup, DeviceId]]] = defaultdict(list)
    for group in groups:
        for device_id in group.ids:
            name = device_id.pci_bus_id if device_id.uuid.startswith("MIG-") else device_id.uuid
            members[group.node, group.model, name].append((group, device_id))
    cards: dict[tuple[str, str], list[_Card]] = defaultdict(list)
    for (node, model, name), ids in members.items():
        if name and not any(group.is_shared or device_id.unavailable for group, device_id in ids):
            cards[node, model].append(_Card(name, ids))
    return list(cards.values())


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


def _would_suit(request: DeviceRequest, group: DeviceGroup, profile: str) -> bool:
    """Whether the request would match this card as that profile, whatever its exact memory."""
    sized_like = profile or list(known_profiles(group.model))[-1]
    named_mib = int(re.findall(r"(\d+)gb", sized_like)[0]) * 1024
    least = _LEAST_OF_AN_INSTANCE if profile else _LEAST_OF_A_CARD
    attributes = {name: value for name, value in group.attributes.items() if name != "mig_profile"}
    attributes["mig"] = Attribute(bool(profile))
    kind = EXCLUSIVE
    if profile:
        attributes["mig_profile"] = Attribute(profile)
        kind = group.text("mig_device_type") or EXCLUSIVE
    name = hardware_name(group.model, profile)
    for mib in (int(named_mib * least), named_mib):
        sized = attributes | {"memory": Attribute(mib, "MiB")}
        future = replace(group, type=kind, name=name, attributes=sized)
        if not matching([future], request):
            return False
    return True


def _fewest_cards(
    request: DeviceRequest, cards: Sequence[_Card], profile: str, per_card: int, times: int
) -> _Option | None:
    """The least busy cards to change. Busy ones are added only while the idle give nothing."""
    groups = matching(list({group for card in cards for group, _ in card.members}), request)
    free = sum(len(free_ids(group, request)) for group in groups if group.profile == profile)
    already, best = free // request.count, None
    chosen: list[_Card] = []
    for card in sorted(cards, key=lambda card: (len(card.holders), card.name)):
        suiting = [group for group, _ in card.members if group in groups]
        if len(suiting) >= per_card or any(group.profile != profile for group in suiting):
            continue
        if best and (best.gain >= times or (card.holders and not best.holders)):
            break
        chosen.append(card)
        free += per_card - len(suiting)
        if (gain := free // request.count - already) > (best.gain if best else 0):
            best = _Option(profile, tuple(chosen), gain)
    return best
