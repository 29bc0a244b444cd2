"""Counts what is held, wanted and planned in cards, by the rule in core/usage/parts.py."""

from collections.abc import Sequence
from functools import cached_property

from nomad_gpu.cluster.job import DeviceRequest, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.matching import matching
from nomad_gpu.cluster.usage.from_allocations import HardwareSizes
from nomad_gpu.core.allocations import SHARE_SEPARATOR, Allocation, Grant
from nomad_gpu.core.on_demand.messages import CardModel
from nomad_gpu.core.sharing.naming import DeviceName
from nomad_gpu.core.usage.parts import USUAL_SLICES, part_of_card, part_of_device

HAIR = 1e-6  # of a card; sevenths do not add up exactly


class CardCounter:
    """Counts in the cards of some nodes."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._nodes = nodes
        self._of_grant: dict[tuple[str, str], float] = {}
        self._of_request: dict[DeviceRequest, float] = {}

    @cached_property
    def capacity(self) -> int:
        """The cards that are in service."""
        ready = (node for node in self._nodes if node.status == "ready")
        cards = (card for node in ready for card in node.described_cards or node.cards)
        return sum(not card.gpu.trouble for card in cards)

    def held(self, allocation: Allocation) -> float:
        return sum(map(self._part_of, allocation.grants))

    def wanted(self, group: TaskGroup) -> float:
        """The least that one of its allocations would hold. What no card suits counts as 0."""
        for request in group.requests:
            if request not in self._of_request:
                self._of_request[request] = self._least_for(request)
        return sum(self._of_request[request] for request in group.requests)

    def _part_of(self, grant: Grant) -> float:
        key = grant.group, grant.id.partition(SHARE_SEPARATOR)[2]
        if (part := self._of_grant.get(key)) is None:
            device = self._sizes.device_of(grant)
            part = min(float(part_of_device([grant.id], device)), 1.0) * float(part_of_card(device))
            self._of_grant[key] = part
        return part

    def _least_for(self, request: DeviceRequest) -> float:
        name = DeviceName(str(request.sized)) if request.sized else None
        parts = [
            planned_part(model, kind, name)
            for model in self._models
            if (fit := fit_of(request, model))
            for kind, groups in enumerate(fit.groups)
            if groups and fit.make in (kind, None)
        ]
        if not (parts or name):
            groups = (g for node in self._nodes for g in matching(node.device_groups, request))
            if group := next((each for each in groups if each.ids), None):
                parts = [self._part_of(Grant(group.type, group.name, group.ids[0].id))]
        return min(parts, default=0.0) * request.count

    @cached_property
    def _sizes(self) -> HardwareSizes:
        return HardwareSizes(self._nodes)

    @cached_property
    def _models(self) -> set[CardModel]:
        on_demand = (node for node in self._nodes if node.report)
        return {card.model for node in on_demand for card in node.described_cards}


def planned_part(model: CardModel, at: int, name: DeviceName | None) -> float:
    """The part of its card that one id is, of a kind of device that may not exist yet."""
    kind = model.kinds[at]
    of_device = 1 / max(kind.ids, 1)
    if name and kind.share_mode.unit_mib:
        of_device = name.share_mib / kind.total_mib
    if kind.is_whole:
        return of_device
    slices = [each.profile.slices for each in model.kinds if not each.is_whole]
    in_all = max(slices) if any(each.is_whole for each in model.kinds) else USUAL_SLICES
    return of_device * kind.profile.slices / in_all
