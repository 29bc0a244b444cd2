"""The nodes and cards of one planning pass, with what has been pencilled in on each."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.booking import amounts_left, lack, lack_of_amounts
from nomad_gpu.cluster.scheduling.kinds import Demand, group_sizes
from nomad_gpu.cluster.scheduling.matching import Taken
from nomad_gpu.cluster.scheduling.shapes import Choice, PlannedDevice, Readiness, Shape, Use
from nomad_gpu.core.allocations import Allocation, Amounts, Grant
from nomad_gpu.core.on_demand.messages import (
    CardDevice,
    CardModel,
    CardReport,
    DeviceKind,
    NodeReport,
)
from nomad_gpu.core.sharing.modes import number_in, share_mode_in

SetKey = tuple["NodeDraft", str]  # a node, and the name of one of its sets
_Holdings = Sequence[tuple[Use, Grant]]


@dataclass(frozen=True)
class Site:
    """A node that has on-demand cards, as the servers have it and as it reports itself."""

    host: Node
    report: NodeReport


@lru_cache(maxsize=1024)
def _first_copy(model: CardModel) -> CardModel:
    """One object for all equal models. Each report has its own, which caches would keep alive."""
    return model


class NodeDraft:
    """A node during a pass."""

    def __init__(self, site: Site, was_kept: Mapping[str, int]) -> None:
        """`was_kept` is by a card's UUID."""
        self.host, self.report = site.host, site.report
        self.has_sets = any(card.whole.set_name for card in self.report.cards)
        self.arrivals: list[Allocation] = []
        self.taken: Taken = set()  # of its devices that are not on demand
        holdings = defaultdict(list)
        for allocation in self.host.allocations:
            use = Use.BATCH if allocation.is_batch else Use.LASTING
            for grant in allocation.grants:
                holdings[grant.uuid].append((use, grant))
        own = [_first_copy(model) for model in self.report.models]
        self.cards = [
            CardDraft(self, card, own[card.model], holdings, was_kept.get(card.uuid, 0))
            for card in self.report.cards
        ]

    @cached_property
    def left(self) -> Amounts:
        return amounts_left(self.host, self.host.allocations)

    @cached_property
    def offered(self) -> set[str]:
        """The UUIDs of the devices on which the servers would place work."""
        return {
            device_id.uuid
            for group in self.host.device_groups
            for device_id in group.ids
            if not device_id.unavailable
        }

    @cached_property
    def fixed_groups(self) -> list[DeviceGroup]:
        """Its groups, with only the free ids of devices that are not on demand."""
        on_demand = self.report.uuids
        groups = []
        for group in self.host.device_groups:
            if ids := tuple(s for s in group.ids if s.is_free and s.uuid not in on_demand):
                groups.append(replace(group, ids=ids))
        return groups

    def amounts_for(self, demand: Demand) -> Amounts:
        if not demand.cores:
            return demand.amounts
        cpu = demand.amounts.cpu_mhz + demand.cores * self.host.core_mhz
        return demand.amounts._replace(cpu_mhz=cpu)

    def why_too_full(self, demand: Demand, leaving: Collection[str] = ()) -> str:
        """Why there is no room for one more allocation, once the devices `leaving` are free."""
        if not leaving and (why := lack_of_amounts(self.amounts_for(demand), self.left)):
            return why
        needs = demand.needs
        if not (leaving or needs.ports or needs.volumes or needs.apart_from):
            return ""
        staying = [each for each in self.host.allocations if not each.uses(leaving)]
        return lack(self._allocation_of(demand), needs, self.host, staying + self.arrivals)

    def book(self, demand: Demand) -> None:
        arrival = self._allocation_of(demand)
        self.left = Amounts(*(a - b for a, b in zip(self.left, arrival.amounts, strict=True)))
        self.arrivals.append(arrival)

    def _allocation_of(self, demand: Demand) -> Allocation:
        amounts, ports = self.amounts_for(demand), demand.needs.ports
        return Allocation("", *demand.key, demand.job.id, amounts=amounts, ports=ports)


class CardDraft:
    """A card during a pass. `shape` starts as `found`, and becomes what it is to be."""

    def __init__(
        self,
        node: NodeDraft,
        report: CardReport,
        model: CardModel,
        holdings: Mapping[str, _Holdings],
        was_kept: int,
    ) -> None:
        self.node, self.report, self.model = node, report, model
        self.set_key: SetKey = node, report.whole.set_name
        self.obstacle = report.obstacle
        if report.uuid in holdings and all(device.uuid != report.uuid for device in report.devices):
            self.obstacle = self.obstacle or "is still held whole"
        devices = [
            _part(device, model.kinds[device.kind], holdings.get(device.uuid, ()), report)
            for device in report.devices
        ]
        self.shape = self.found = Shape(model, tuple(devices), was_kept)
        self.made_for: dict[str, None] = {}  # the jobs' names, in order
        self.room_for = ""
        self.kept: list[tuple[Demand, Choice]] = []  # the room that is being emptied for big jobs
        self.ready: list[tuple[Demand, Choice]] = []  # the devices that such jobs are now getting
        self.too_large: dict[int, list[Demand]] = {}  # by places, the jobs that need fewer
        self.offered_later = 0  # the places of new instances that a smaller job might take

    @property
    def name(self) -> str:
        return f"GPU {self.report.index} of {self.node.host.name}"

    def devices_in(self, region: int) -> list[CardDevice]:
        """Those that the card has now in some of its places."""
        both = zip(self.report.devices, self.found.devices, strict=True)
        return [device for device, planned in both if self.found.places_of(planned) & region]


def _part(
    device: CardDevice, kind: DeviceKind, holdings: _Holdings, card: CardReport
) -> PlannedDevice:
    stage = Readiness.WITHDRAWN if device.uuid in card.withdrawn else Readiness.OFFERED
    free, use = list(group_sizes(kind)), Use.IDLE
    for own_use, grant in holdings:
        use = max(use, own_use)
        if grant.type != kind.type or (
            len(free) > 1 and share_mode_in(grant.id) != kind.share_mode
        ):
            free = [0] * len(free)  # it has the hardware from before a change of config
        else:
            group = (number_in(grant.id) - 1) % len(free) if len(free) > 1 else 0
            free[group] = max(free[group] - 1, 0)
    return PlannedDevice(device.start, device.kind, tuple(free), use, stage)
