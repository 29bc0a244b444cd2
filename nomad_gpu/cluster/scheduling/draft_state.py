"""The state of a draft: who holds what, and each card's shape. Every change can be undone."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.cluster.scheduling.node_draft import NodeDraft
from nomad_gpu.cluster.scheduling.shape_index import ShapeIndex
from nomad_gpu.cluster.scheduling.shapes import Shape, shape_of, with_change
from nomad_gpu.core.allocations import Allocation


class DraftState:
    """Some nodes, and what has been removed from them and placed on them.

    `kept` has the regions in which the previous plan kept room, by a card's UUID. `obstacles` says
    why all the on-demand cards of a node must be left alone, by its id.
    """

    def __init__(
        self, nodes: Sequence[Node], kept: Mapping[str, int], obstacles: Mapping[str, str]
    ) -> None:
        self.nodes = nodes
        self.shapes: dict[Card, Shape] = {}  # of the on-demand cards that can be used
        self.obstacles: dict[Card, str] = {}  # for the other on-demand cards
        self._drafts = {node.id: NodeDraft.of(node) for node in nodes}
        self._cards: dict[str, list[Card]] = defaultdict(list)  # the keys of `shapes`, by node id
        for node in (node for node in nodes if node.report):
            holdings = self._drafts[node.id].holdings()
            for card in (card for card in node.described_cards if card.is_on_demand):
                if why := obstacles.get(node.id) or _obstacle(card, holdings):
                    self.obstacles[card] = why
                else:
                    self.shapes[card] = shape_of(card, holdings, kept.get(card.gpu.uuid, 0))
                    self._cards[node.id].append(card)
        self._fixed: dict[Node, list[DeviceGroup]] = {}
        # The nodes, or the cards to begin with, that fail some requests until a removal.
        self._short: dict[object, set[object]] = defaultdict(set)
        self._replaced: list[NodeDraft | tuple[Card, Shape]] = []  # by each change so far

    def mark(self) -> int:
        """The present state, for `undo`."""
        return len(self._replaced)

    def undo(self, mark: int) -> None:
        """Takes back every change since that mark."""
        if len(self._replaced) > mark:
            self._short.clear()
        while len(self._replaced) > mark:
            before = self._replaced.pop()
            if isinstance(before, NodeDraft):
                self._drafts[before.node.id] = before
            else:
                self._index.file(*before, before=self.shapes[before[0]])
                self.shapes[before[0]] = before[1]

    def holders_on(self, node: Node) -> list[Allocation]:
        """The allocations that have devices on a node, and have not been removed."""
        removed = self._drafts[node.id].removed
        return [each for each in node.allocations if each.grants and each.id not in removed]

    def shape_without(self, card: Card, holder: Allocation) -> Shape:
        """The shape that a card would have once one of its holders has ended."""
        draft, shape = self._drafts[card.node.id], self.shapes[card]
        without = draft._replace(removed=draft.removed | {holder.id})
        before, after = (shape_of(card, d.holdings(), shape.was_kept) for d in (draft, without))
        return with_change(shape, before, after)._replace(kept=shape.kept)

    def lacks_more(self, ask: Ask, node: Node, holder: Allocation) -> bool:
        """Whether a node would lack more than devices for the ask, even without that holder."""
        return self._drafts[node.id].refusal(ask, holder) is not None

    def remove(self, *allocations: Allocation) -> None:
        """Ends allocations, which frees their devices, CPU, memory and ports."""
        changed: dict[str, NodeDraft] = {}
        for each in allocations:
            if draft := changed.get(each.node) or self._drafts.get(each.node):
                changed[each.node] = draft.with_removal(each)
        for draft in changed.values():
            self._change_holders(draft)
            self._short.clear()

    def keep(self, ask: Ask, node: Node, regions: Mapping[Card, int]) -> None:
        """Sets those regions of a node's cards aside for one allocation, whoever is in them."""
        for card, region in regions.items():
            self.reshape(card, self.shapes[card]._replace(kept=self.shapes[card].kept | region))
        self._adopt(self._drafts[node.id].with_expected(ask).with_planned(regions))

    def reserve(self, ask: Ask, node: Node, leaving: Sequence[Allocation]) -> None:
        """Sets aside one allocation's ports, and its CPU and memory less what `leaving` free."""
        self._adopt(self._drafts[node.id].with_reservation(ask, leaving))

    def end_reservations(self, node: Node) -> None:
        self._adopt(self._drafts[node.id].without_reservations())

    def release(self, regions: Mapping[Card, int]) -> None:
        """Lets others use those regions again."""
        for card, region in regions.items():
            self.reshape(card, self.shapes[card]._replace(kept=self.shapes[card].kept & ~region))
        self._short.clear()

    def reshape(self, card: Card, shape: Shape) -> None:
        """Gives a card another shape, which must leave what is in use as it is."""
        self._replaced.append((card, self.shapes[card]))
        self._index.file(card, shape, before=self.shapes[card])
        self.shapes[card] = shape

    @cached_property
    def _index(self) -> ShapeIndex:
        return ShapeIndex(self.shapes)

    def _change_holders(self, draft: NodeDraft) -> None:
        """Adopts a node's new draft, and brings the shapes of its cards into line with that."""
        if cards := self._cards.get(draft.node.id):
            before, after = self._drafts[draft.node.id].holdings(), draft.holdings()
            changed = {uuid for uuid in {*before, *after} if before.get(uuid) != after.get(uuid)}
            for card in (c for c in cards if any(d.uuid in changed for d in c.report.devices)):
                shape = self.shapes[card]
                old, new = (shape_of(card, each, shape.was_kept) for each in (before, after))
                if old != new:
                    self.reshape(card, with_change(shape, old, new))
        self._adopt(draft)

    def _adopt(self, draft: NodeDraft) -> None:
        self._replaced.append(self._drafts[draft.node.id])
        self._drafts[draft.node.id] = draft

    def _fixed_on(self, node: Node) -> list[DeviceGroup]:
        """A node's groups, with only the ids of the devices that no shape stands for."""
        if node not in self._fixed:
            shaped = {each.uuid for card in self._cards[node.id] for each in card.report.devices}
            ids = {g: tuple(i for i in g.ids if i.uuid not in shaped) for g in node.device_groups}
            self._fixed[node] = [replace(group, ids=own) for group, own in ids.items() if own]
        return self._fixed[node]


def _obstacle(card: Card, held: Collection[str]) -> str:
    """Why an on-demand card must be left alone. `held` has the UUIDs of the devices in use."""
    report = card.report
    if report.uuid in held and all(each.uuid != report.uuid for each in report.devices):
        return report.obstacle or "is still held whole"
    return report.obstacle
