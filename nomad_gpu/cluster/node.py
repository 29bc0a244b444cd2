"""A node and its cards, as the servers have them and as the node's plugin describes them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from nomad_gpu.cluster.devices import (
    DeviceGroup,
    DeviceHolder,
    DeviceId,
    OfferedDevice,
    devices_in,
    holder_of,
)
from nomad_gpu.cluster.foreign_cards import pieced_together
from nomad_gpu.cluster.job import Constraint
from nomad_gpu.core.allocations import Allocation, Amounts
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.offers.summary import (
    FORMAT,
    REVISION,
    GpuSummary,
    NodeSummary,
    Trouble,
    format_of,
    summary_in,
)
from nomad_gpu.core.on_demand.messages import CardDevice, CardModel, CardReport, NodeReport, places
from nomad_gpu.core.sharing.modes import naming_in
from nomad_gpu.core.sharing.naming import Naming

HASHICORP = "HashiCorp"
_OUR_ATTRIBUTE = "healthy_devices"  # every release has it, and HashiCorp's plugin does not
_NO_REPORT, _NO_KINDS = CardReport("", 0, 0, ()), CardModel(())


@dataclass(frozen=True, eq=False, slots=True)
class Card:
    """One physical GPU, with the devices that it offers.

    An on-demand card also has its node's report of it, and the kinds of device that it can have.
    """

    node: "Node"
    gpu: GpuSummary
    key: str  # its UUID or, where that is not known, its PCI address
    report: CardReport = _NO_REPORT
    model: CardModel = _NO_KINDS

    @property
    def devices(self) -> Sequence[OfferedDevice]:
        return self.node.devices_by_card.get(self.key, ())

    @property
    def name(self) -> str:
        """What to call it, in a form that the commands take."""
        if self.gpu.index is not None:
            return str(self.gpu.index)
        return self.gpu.uuid or self.gpu.pci_bus_id

    @property
    def is_on_demand(self) -> bool:
        """Whether its node has reported it to the planner. False if that report was not read."""
        return self.report is not _NO_REPORT

    def reported_in(self, region: int) -> list[CardDevice]:
        """The devices in its report that overlap a region, which has a bit for each slice."""
        kinds, devices = self.model.kinds, self.report.devices
        return [d for d in devices if places(d.start, kinds[d.kind].profile.size) & region]

    def __str__(self) -> str:
        return f"GPU {self.name} of {self.node.name}"


@dataclass(frozen=True, eq=False)
class Node:
    """A Nomad client node."""

    name: str
    device_groups: tuple[DeviceGroup, ...]
    closed: str = ""  # why it takes no work at all
    drivers: frozenset[str] = frozenset()
    attributes: Mapping[str, str] = field(default_factory=dict)  # node.class, attr.x, meta.x
    amounts: Amounts = field(default_factory=Amounts)  # all that it has for allocations
    volumes: frozenset[str] = frozenset()  # the names of its host volumes
    allocations: tuple[Allocation, ...] = ()  # the live ones, with devices or without
    # Whether it meets each rule about its attributes or meta, where `attributes` lacks those.
    verdicts: Mapping[Constraint, bool] = field(default_factory=dict)
    status: str = "ready"
    core_mhz: int = 0  # what a task takes of the CPU for each core that it reserves
    summary_text: str = ""  # what its plugin says of it, as core/offers/summary.py writes it
    is_unreadable: bool = False  # only its names are known, and `closed` says why
    listens: bool = False  # it has, at some time, begun to listen for commands
    report: NodeReport | None = None  # of its on-demand cards, if that has been read

    @property
    def id(self) -> str:
        return self.attributes["node.unique.id"]

    @cached_property
    def summary(self) -> NodeSummary | None:
        return summary_in(self.summary_text)

    @property
    def has_on_demand(self) -> bool:
        """Whether its plugin says that it has GPUs which follow the queue."""
        return self.summary is not None and self.summary.on_demand

    @property
    def plugin(self) -> str:
        """The version of ours that it runs, or HASHICORP, or nothing if that is not known."""
        if self.summary:
            return self.summary.version
        is_ours = any(_OUR_ATTRIBUTE in group.attributes for group in self.device_groups)
        return "" if is_ours or self.summary_text or not self.device_groups else HASHICORP

    @property
    def is_behind(self) -> bool:
        """Whether its plugin is of an older release, which does less than this one."""
        return self.summary is not None and self.summary.revision < REVISION

    @property
    def is_too_new(self) -> bool:
        """Whether its summary is of a later format, which this release cannot read."""
        return self.summary is None and format_of(self.summary_text) > FORMAT

    @property
    def has_opted_in(self) -> bool:
        """Whether it has remote_control. One that offers no device cannot send its summary."""
        if self.summary:
            return self.summary.remote_control
        return self.listens and (bool(self.summary_text) or not self.device_groups)

    @cached_property
    def described_cards(self) -> list[Card]:
        """The cards that its plugin names, in its summary or its report."""
        gpus = list(self.summary.gpus if self.summary else ())
        reported = {}
        if self.report:
            models = list(map(_first_copy, self.report.models))
            reported = {each.uuid: (each, models[each.model]) for each in self.report.cards}
        summarized = {gpu.uuid for gpu in gpus}
        for uuid, (card, model) in reported.items():
            if uuid not in summarized:
                gpus.append(GpuSummary(uuid, card.index, model.name, ""))
        return [Card(self, gpu, gpu.uuid, *reported.get(gpu.uuid, ())) for gpu in gpus]

    @cached_property
    def devices_by_card(self) -> dict[str, list[OfferedDevice]]:
        """The devices that it offers, by the `key` of their card."""
        by_uuid: dict[str, str] = {}
        by_bus, found = {}, defaultdict(list)
        for card in (card for card in self.described_cards if card.key):
            troubled = card.gpu.trouble.devices if card.gpu.trouble else ()
            uuids = card.key, *troubled, *(each.uuid for each in card.report.devices)
            by_uuid |= dict.fromkeys(uuids, card.key)
            if card.gpu.index is not None and card.gpu.pci_bus_id:
                by_bus[card.gpu.pci_bus_id] = card.key
        for device in devices_in(self.device_groups):
            bus = device.ids[0].pci_bus_id.lower()
            found[by_uuid.get(device.uuid) or by_bus.get(bus, bus) or device.uuid].append(device)
        return found

    @property
    def lacks_report(self) -> bool:
        """Whether it has on-demand cards, and no report of them has been read."""
        return self.has_on_demand and not self.report

    @property
    def offered_cards(self) -> list[Card]:
        """Its cards, less the ignored ones."""
        return [card for card in self.cards if card.gpu.status is not Status.IGNORED]

    @cached_property
    def cards(self) -> list[Card]:
        """Its cards, with one pieced together for any devices that its plugin does not describe."""
        devices, has_summary = self.devices_by_card, bool(self.summary)
        others = sorted(devices.keys() - {card.key for card in self.described_cards})
        pieced = [Card(self, pieced_together(devices[key], has_summary), key) for key in others]
        return self.described_cards + pieced

    @cached_property
    def on_offer(self) -> set[str]:
        """The UUIDs of the devices on which the servers would place work."""
        return {i.uuid for group in self.device_groups for i in group.ids if not i.unavailable}

    @cached_property
    def namings(self) -> dict[str, Naming]:
        """What the servers have each device as, by its UUID."""
        devices = devices_in(self.device_groups)
        return {each.uuid: naming_in([own.id for own in each.ids]) for each in devices}

    def offers(self, device: CardDevice) -> bool:
        """Whether the servers would place work on a device, under the names in its report."""
        return device.uuid in self.on_offer and self.namings[device.uuid] == device.naming

    @property
    def troubles(self) -> list[tuple[Card, Trouble]]:
        """The cards that are faulty or out of service, each with the reason."""
        return [(card, card.gpu.trouble) for card in self.cards if card.gpu.trouble]

    @cached_property
    def holders(self) -> dict[str, list[DeviceHolder]]:
        """The live allocations on each device, by its UUID. None is idle on a node that is down."""
        idle = self.summary.idle if self.summary and self.status == "ready" else {}
        found = defaultdict(list)
        for allocation in self.allocations:
            for uuid in allocation.grants_by_device:
                found[uuid].append(holder_of(allocation, uuid, idle, self.name))
        return dict(found)

    @property
    def idlers(self) -> list[DeviceHolder]:
        """The holders that are idle."""
        if not (self.summary and self.summary.idle):  # which spares a large fleet much work
            return []
        return [each for holders in self.holders.values() for each in holders if each.idle]

    def with_ids(self, change: Callable[[DeviceGroup, DeviceId], DeviceId]) -> "Node":
        """The node with each of its device ids changed."""
        groups = (replace(g, ids=tuple(change(g, i) for i in g.ids)) for g in self.device_groups)
        return replace(self, device_groups=tuple(groups))

    def running(self, allocations: Sequence[Allocation]) -> "Node":
        """The node with just those live allocations on it, each holding its ids."""
        holders = {(g.type, g.group, g.id): each for each in allocations for g in each.grants}

        def held(group: DeviceGroup, own: DeviceId) -> DeviceId:
            holder = holders.get((group.type, group.name, own.id))
            return DeviceId(own.id, own.unavailable, holder, own.pci_bus_id, own.may_be_held)

        return replace(self.with_ids(held), allocations=tuple(allocations))


@lru_cache(maxsize=1024)
def _first_copy(model: CardModel) -> CardModel:
    """One object for all equal models. Each report has its own, which caches would keep alive."""
    return model


def has_unread_cards(nodes: Sequence[Node]) -> bool:
    """Whether some of the nodes have on-demand cards of which there is no report."""
    return any(node.lacks_report for node in nodes)


def unreadable_nodes(nodes: Sequence[Node]) -> list[str]:
    """A warning for each of those nodes that cannot be read."""
    return [f"node {n.name} was not judged, as it {n.closed}" for n in nodes if n.is_unreadable]


def with_allocations(nodes: Sequence[Node], allocations: Iterable[Allocation]) -> list[Node]:
    """The nodes with those live allocations on them."""
    by_node = defaultdict(list)
    for allocation in allocations:
        by_node[allocation.node].append(allocation)
    return [node.running(by_node[node.id]) for node in nodes]
