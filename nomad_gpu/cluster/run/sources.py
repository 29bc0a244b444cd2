"""The ways in which cards could give a job some GPU memory, whether or not they are free."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.core.offers.inventory import Attribute
from nomad_gpu.core.sharing.modes import MEMORY, UNSHARED_TYPES
from nomad_gpu.core.sharing.naming import SMALLEST_SHARE_MIB
from nomad_gpu.core.usage.parts import USUAL_SLICES, compute_slices

_FIRST_WITH_GPM = 9.0  # Hopper's compute capability


@dataclass(frozen=True)
class Source:
    """A device that a card has, or a kind of device that an on-demand card can have."""

    card: Card
    type: str
    attributes: Mapping[str, Attribute]  # of its groups
    ids: int
    takes_names: bool = False  # it can meet a sized request
    needs_label: bool = False  # it meets only one that has a label, as under queue_only

    @property
    def model(self) -> str:
        return self._text("model") or self.card.gpu.name

    @property
    def id_mib(self) -> int:
        """The memory that one id stands for, or 0 if the driver does not say."""
        return int(self._text("memory") or 0)

    @property
    def most_mib(self) -> int:
        """The most memory that one job can get of it."""
        return self.id_mib * self.ids if self.type == MEMORY else self.id_mib

    @property
    def is_whole(self) -> bool:
        return self.type in UNSHARED_TYPES and self._text("mig") != "True"

    @property
    def is_under_mps(self) -> bool:
        return self._text("mps") == "True"

    @property
    def shows_idleness(self) -> bool:
        """Whether the driver says how busy it is, which before Hopper it does of no instance."""
        capability = float(self._text("compute_capability") or 0)
        return self._text("mig") != "True" or capability >= _FIRST_WITH_GPM

    def count_for(self, mib: int) -> int:
        """How many of its ids a job takes, to have that much memory."""
        mib = max(mib, SMALLEST_SHARE_MIB) if self.is_under_mps else mib
        return -(-mib // self.id_mib) if self.type == MEMORY else 1

    def cost_for(self, mib: int) -> int:
        """The memory that such a job keeps from others."""
        return self.count_for(mib) * self.id_mib

    def part_for(self, mib: int) -> float:
        """The part of its node's GPUs that such a job holds, counted as `usage` does."""
        part, profile = self.count_for(mib) / self.ids, self._text("mig_profile")
        if profile:
            part *= compute_slices(profile) / (self.card.gpu.slices or USUAL_SLICES)
        return part / len(self.card.node.cards)

    def _text(self, name: str) -> str:
        return str(self.attributes[name].value) if name in self.attributes else ""


def sources_on(nodes: Sequence[Node]) -> Iterator[Source]:
    for card in (card for node in nodes for card in node.cards):
        present = {device.kind for device in card.report.devices}
        for at, kind in enumerate(card.model.kinds):
            if kind.can_be_made or present & {at, kind.twin}:
                is_cut = kind.is_shared_on_demand and kind.type == MEMORY
                takes_names = card.model.takes_names and (is_cut or kind.type in UNSHARED_TYPES)
                naming = takes_names, card.model.queue_only
                if takes_names or not card.model.queue_only:
                    yield Source(card, kind.type, dict(kind.attributes), kind.ids, *naming)
        reported = {device.uuid for device in card.report.devices}
        for uuid, group, ids in card.devices:
            if uuid not in reported and not group.sized:
                yield Source(card, group.type, group.attributes, len(ids))


def is_model(glob: str, model: str) -> bool:
    """Whether a glob matches some whole words of a model: `l4` is an NVIDIA L4, but no L40S."""
    glob, words = (" ".join(re.split(r"[\s_-]+", each.lower().strip())) for each in (glob, model))
    return fnmatchcase(f" {words} ", f"* {glob} *")
