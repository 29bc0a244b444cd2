"""The sets into which `group_by` divides a node's GPUs, and the attributes that describe them.

An island is a set of GPUs in which every pair is linked. It has the number of its first GPU, by
PCI address, so that a fault, a new card or a change of MIG mode in one renumbers no other.
"""

from collections.abc import Collection, Sequence
from itertools import combinations

from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.numbering import pci_address
from nomad_gpu.core.topology.wiring import Wire
from nomad_gpu.model import SWITCH, Device, Gpu

ISLAND, NUMA = "island", "numa"  # the words in a set's name, which a number follows
PLACE_ATTRIBUTES = ("numa_node", "island", "clique")


def _in_order(cards: Sequence[KnownGpu]) -> list[Gpu]:
    """The GPUs in slot order. One that is gone keeps its slot until another card is put there."""
    taken = {card.gpu.pci_bus_id for card in cards if not card.unlisted}
    gpus = [card.gpu for card in cards if not (card.unlisted and card.gpu.pci_bus_id in taken)]
    if all(pci_address(gpu.pci_bus_id) for gpu in gpus):
        return sorted(gpus, key=lambda gpu: pci_address(gpu.pci_bus_id) or ())
    return sorted(gpus, key=lambda gpu: gpu.index)


class Topology:
    """One node's GPUs with their wires."""

    def __init__(self, cards: Sequence[KnownGpu], wires: Sequence[Wire]) -> None:
        self._gpus = _in_order(cards)
        self._wires = {frozenset(wire.ends): wire for wire in wires}
        self._wired = {end for wire in wires for end in wire.ends}
        self._linked = {end for wire in wires if not wire.is_down for end in wire.ends}
        self.islands = self._find_islands()  # by UUID. A GPU of a model with no links has none

    def wire(self, one: str, other: str) -> Wire | None:
        """The wire between two GPUs' UUIDs, or between one and SWITCH."""
        return self._wires.get(frozenset([one, other]))

    def path(self, one: str, other: str) -> list[Wire]:
        """The wires that join two GPUs: a direct one, the two to the switches, or none."""
        if direct := self.wire(one, other):
            return [direct]
        switched = [wire for end in (one, other) if (wire := self.wire(end, SWITCH))]
        return switched if len(switched) == 2 else []

    def same_model(self, gpu: Gpu) -> list[Gpu]:
        return [each for each in self._gpus if each.name == gpu.name]

    def set_name(self, device: Device, group_by: str) -> str:
        """What is added to the name of a device's group. Nothing if its model is not divided."""
        gpu = device.gpu
        if group_by == "numa" and gpu.numa_node is not None:
            others = {each.numa_node for each in self.same_model(gpu)} - {gpu.numa_node, None}
            return f"{NUMA} {gpu.numa_node}" if others else ""
        if group_by == "nvlink" and not device.mig and gpu.uuid in self.islands:
            is_divided = self.are_partly_linked(self.same_model(gpu))
            if is_divided and not self.wire(gpu.uuid, SWITCH):
                return f"{ISLAND} {self.islands[gpu.uuid]}"
        return ""

    def are_partly_linked(self, gpus: Collection[Gpu]) -> bool:
        """Whether those GPUs make more than one island."""
        return len({self.islands.get(gpu.uuid) for gpu in gpus}) > 1

    def attributes(self, gpus: Collection[Gpu], are_whole: bool) -> dict[str, bool | int | str]:
        """The attributes of a group that has those GPUs, or instances of them."""
        uuids = {gpu.uuid for gpu in gpus}
        found: dict[str, bool | int | str] = {"nvlink": are_whole and self._are_linked(uuids)}
        places = [(gpu.numa_node, self.islands.get(gpu.uuid), gpu.clique or None) for gpu in gpus]
        for name, values in zip(PLACE_ATTRIBUTES, zip(*places, strict=True), strict=False):
            if len(set(values)) == 1 and values[0] is not None:
                found[name] = values[0]
        return found

    def _are_linked(self, uuids: Collection[str]) -> bool:
        paths = (self.path(one, other) for one, other in combinations(uuids, 2))
        return all(uuid in self._linked for uuid in uuids) and all(
            path and not any(wire.is_down for wire in path) for path in paths
        )

    def _find_islands(self) -> dict[str, int]:
        """The largest fully linked set is taken first, and then the largest of what is left."""
        numbers = {gpu.uuid: number for number, gpu in enumerate(self._gpus)}
        linked_models = {gpu.name for gpu in self._gpus if gpu.uuid in self._wired}
        left = [gpu.uuid for gpu in self._gpus if gpu.name in linked_models]
        islands: dict[str, int] = {}
        while left:
            members = [uuid for uuid in left if self.wire(uuid, SWITCH)] or self._largest(left)
            islands |= dict.fromkeys(members, numbers[members[0]])
            left = [uuid for uuid in left if uuid not in islands]
        return islands

    def _largest(self, uuids: Sequence[str]) -> list[str]:
        """The first of the largest sets among these in which every pair is wired."""
        best: list[str] = []
        for at, first in enumerate(uuids):
            neighbours = [other for other in uuids[at + 1 :] if self.wire(first, other)]
            if len(neighbours) >= len(best):
                best = max(best, [first, *self._largest(neighbours)], key=len)
        return best
