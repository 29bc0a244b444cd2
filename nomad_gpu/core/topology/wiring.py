"""The record of which GPUs are wired together by NVLink, kept since links are often not up.

MIG mode shuts a card's links, and so its neighbours' too, and so does a reset. But a bridge can
be taken off only with the power off. So a wire is forgotten only after a reboot, once both of its
cards have been whole for some minutes without showing it. One to a switch is part of the
board, and stays. Every card of a model has one if any has, so it is known even if it was never up.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.numbering import pci_address
from nomad_gpu.model import SWITCH

TRAINING_WAIT = 60.0  # links take a while to come up after a boot or a reset, or once MIG is off
GONE_AFTER = 300.0


@dataclass(frozen=True)
class Wire:
    """The NVLinks between two GPUs, or from one to the switches. It is stored in state_dir."""

    ends: tuple[str, str]  # two UUIDs in order, or a UUID and SWITCH
    links: int
    boot: str  # the latest in which it was seen
    down_since: float | None = None  # from when its cards have been whole, and not shown it
    most_links: int = 0  # that it has had in that boot, or that another card has to the switches

    @property
    def is_down(self) -> bool:
        return self.down_since is not None


def wires_after(earlier: Sequence[Wire], cards: Sequence[KnownGpu], now: float) -> tuple[Wire, ...]:
    """The wires that are known once the cards have been read."""
    by_uuid = {card.gpu.uuid: card for card in cards}
    far_ends = {uuid: _far_ends(card, cards) for uuid, card in by_uuid.items() if tells_links(card)}
    before = {wire.ends: wire for wire in earlier}
    shown = list(_shown(far_ends, by_uuid))
    wires = {}
    for wire in shown:
        most = _most_links(wire, before.get(wire.ends), shown, by_uuid)
        # A link that sleeps may not say where it leads, so the count may be too low.
        is_exact = not any(None in far_ends.get(end, ()) for end in wire.ends)
        wires[wire.ends] = replace(wire, links=wire.links if is_exact else most, most_links=most)
    implied = {wire.ends: wire for wire in _implied(shown, far_ends, by_uuid)}
    # If the first links have only just come up, as when Fabric Manager starts, the rest may follow.
    is_training = bool(shown) and all(w.ends in before and before[w.ends].is_down for w in shown)
    for wire in (implied | before).values():
        gpus = [end for end in wire.ends if end != SWITCH]
        if wire.ends in wires or not all(uuid in by_uuid for uuid in gpus):
            continue
        since = None
        if all(uuid in far_ends and None not in far_ends[uuid] for uuid in gpus):
            since = now if wire.down_since is None or is_training else wire.down_since
        has_rebooted = all(by_uuid[uuid].epoch.boot != wire.boot for uuid in gpus)
        is_gone = has_rebooted and since is not None and now >= since + GONE_AFTER
        if not is_gone or SWITCH in wire.ends:
            links = max(wire.links, wire.most_links)
            wires[wire.ends] = replace(wire, links=links, down_since=since)
    return tuple(wires[ends] for ends in sorted(wires))


def _most_links(
    wire: Wire, earlier: Wire | None, shown: Sequence[Wire], cards: Mapping[str, KnownGpu]
) -> int:
    """How many links a wire should have. After a reboot, a bridge may have been taken off."""
    counts = [wire.links]
    if earlier and earlier.boot == wire.boot:
        counts.append(earlier.most_links)
    if SWITCH in wire.ends:
        counts += (each.links for each in _switched_like(wire.ends[0], shown, cards))
    return max(counts)


def _switched_like(uuid: str, wires: Sequence[Wire], cards: Mapping[str, KnownGpu]) -> list[Wire]:
    """The wires to the switches from the cards of this one's model."""
    model = cards[uuid].gpu.name
    return [w for w in wires if SWITCH in w.ends and cards[w.ends[0]].gpu.name == model]


def _implied(
    shown: Sequence[Wire],
    far_ends: Mapping[str, Counter[str | None]],
    cards: Mapping[str, KnownGpu],
) -> Iterator[Wire]:
    """A wire to the switches for each card that shows no link, while others of its model do."""
    for uuid, ends in far_ends.items():
        if not ends and (others := _switched_like(uuid, shown, cards)):
            yield replace(others[0], ends=(uuid, SWITCH))


def tells_links(card: KnownGpu) -> bool:
    """Whether the card's record says how its links are now."""
    is_unread = card.problem or card.closed or card.outdated
    return not (is_unread or card.gpu.mig_enabled) and card.gpu.links is not None


def _far_ends(card: KnownGpu, cards: Sequence[KnownGpu]) -> Counter[str | None]:
    """How many links lead to each GPU, to the switches, and (None) to nothing that is known."""
    others = (each.gpu for each in cards if each is not card and not each.unlisted)
    at = {address: gpu.uuid for gpu in others if (address := pci_address(gpu.pci_bus_id))}
    ends: Counter[str | None] = Counter()
    for link in card.gpu.links or ():
        address = pci_address(link)
        if link == SWITCH:
            ends[SWITCH] += 1
        else:
            ends[at.get(address) if address else None] += 1
    return ends


def _shown(
    far_ends: Mapping[str, Counter[str | None]], cards: Mapping[str, KnownGpu]
) -> Iterator[Wire]:
    for uuid, ends in far_ends.items():
        for end, links in ends.items():
            if end is not None:
                pair = (uuid, end) if end == SWITCH or uuid < end else (end, uuid)
                yield Wire(pair, links, cards[uuid].epoch.boot)
