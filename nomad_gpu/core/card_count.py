"""Compares the GPUs that the kernel has with those that the driver lists.

The driver's library leaves out a card that it cannot start, and says nothing of it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.numbering import pci_address, pci_name
from nomad_gpu.model import HostCard, Scan


@dataclass(frozen=True)
class UncountedCard:
    """A GPU of the host's that is not among the driver's. It is stored in state_dir."""

    address: str  # on PCI
    uuid: str | None  # if the kernel knows it
    why: str  # nothing if it is only kept from this process, as in a container


def uncounted_in(scan: Scan, cards: Sequence[KnownGpu]) -> tuple[UncountedCard, ...] | None:
    """The host's cards that a scan did not meet. None if the kernel does not say."""
    if scan.host_cards is None:
        return None
    listed = [card.gpu for card in cards if not card.unlisted]
    met = {pci_address(gpu.pci_bus_id) for gpu in (*listed, *scan.twins)}
    left = [each for each in scan.host_cards if pci_address(each.address) not in met]
    # A GPU that cannot be read does not tell its address, so it could be any of those.
    closed = [index for index in scan.closed.values() if index is not None]
    counted = len([*scan.gpus, *scan.twins, *scan.failures, *closed])
    usable = [each for each in scan.host_cards if each.has_driver and each.may_open]
    if len(usable) <= counted:
        left = [each for each in left if each not in usable]
    found = [UncountedCard(each.address, each.uuid, _why(each)) for each in left]
    for twin in scan.twins:
        why = f"it has the UUID of another card, {twin.uuid}, so only that one is offered"
        place = pci_name(twin.pci_bus_id) if twin.pci_bus_id else f"index {twin.index}"
        found.append(UncountedCard(place, twin.uuid, why))
    return tuple(found)


def _why(card: HostCard) -> str:
    if not card.has_driver:
        return "it is on the PCI bus, but the NVIDIA kernel module has not taken it"
    return "the kernel has it, but the driver could not start it" if card.may_open else ""
