"""Finds the new cards that have taken the place of missing ones, as in a VM on another host.

A successor gets what belongs to the slot, which is its MIG layout. It gets nothing that belongs to
the old card: no fault, no cordon and no holder.
"""

from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.core.known_gpus import WAIT_AFTER_REBOOT, KnownGpu


def with_successors(cards: Sequence[KnownGpu], now: float) -> tuple[KnownGpu, ...]:
    """The cards, less each missing one that has a successor, which then names it."""
    known = {card.gpu.uuid for card in cards}  # a predecessor among them was only late
    cards = [replace(c, predecessor="") if c.predecessor in known else c for c in cards]
    sound = [card for card in cards if not (card.problem or card.needs_reset)]
    old = [card for card in cards if card.missing and _is_slot_filled(card, sound)]
    new = [card for card in sound if card.is_new]
    pairs = [(was, card) for was in old for card in new if _is_same_model(was, card)]
    pairs.sort(key=lambda pair: not _is_same_slot(*pair))  # the rest pair off in index order
    kept = {card.gpu.uuid: card for card in cards}
    for was, card in pairs:
        if was.gpu.uuid in kept and kept[card.gpu.uuid].is_new:
            del kept[was.gpu.uuid]
            kept[card.gpu.uuid] = _as_successor(card, was, now)
    return tuple(kept.values())


def _is_same_model(was: KnownGpu, card: KnownGpu) -> bool:
    """Whether they have one name or one PCI device id, since a new driver can rename a model.

    A card that was never sound enough to tell its model may be of any.
    """
    has_same_id = was.gpu.pci_device_id and was.gpu.pci_device_id == card.gpu.pci_device_id
    return bool(has_same_id) or was.gpu.name in (None, card.gpu.name)


def _is_same_slot(one: KnownGpu, other: KnownGpu) -> bool:
    return one.gpu.pci_bus_id == other.gpu.pci_bus_id


def _is_slot_filled(missing: KnownGpu, sound: Sequence[KnownGpu]) -> bool:
    """Whether a card of its model has its address. A VM can also have only new addresses."""
    if any(_is_same_slot(missing, each) and _is_same_model(missing, each) for each in sound):
        return True
    return all(card.is_new or card.predecessor for card in sound)


def _as_successor(card: KnownGpu, was: KnownGpu, now: float) -> KnownGpu:
    card = replace(card, is_new=False, predecessor=was.gpu.uuid)
    if (was.gpu.mig_enabled or was.withheld_until) and not card.gpu.mig_devices:
        return replace(card, withheld_until=now + WAIT_AFTER_REBOOT)
    return card
