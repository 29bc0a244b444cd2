"""The report of a node's GPUs, whether it is this machine or another."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from nomad_gpu.cluster.devices import DeviceHolder, DeviceId, holder_of
from nomad_gpu.cluster.fleet.room import IdCounts, counts_of, memory_of
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.mig.spans import spans
from nomad_gpu.core.offers.reservation import docker_string
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.offers.summary import GpuSummary, Trouble
from nomad_gpu.core.sharing.modes import (
    MEMORY,
    ShareMode,
    name_in,
    share_mode_in,
    unoffered_mib,
    usable_mib,
)
from nomad_gpu.core.usage.activity import holder_key
from nomad_gpu.core.usage.parts import USUAL_SLICES, compute_slices
from nomad_gpu.model import Device, Readings
from nomad_gpu.nomad.readings import NO_STATS, NodeStats
from nomad_gpu.workflows.overview import Overview


class SizedDevice(Struct):
    """A device, or a share of one, that is offered under a sized or labelled type."""

    type: str
    id: str
    held: bool | None  # None if that is not known


class DeviceReport(Struct):
    """A whole GPU or a MIG instance."""

    uuid: str
    name: str
    selector: str  # what to call it in a message
    mig_profile: str | None
    memory_mib: int | None
    span: tuple[float, float]  # where on its card it is drawn, from 0 to 1
    readings: dict[str, Any]  # the fields of `Readings`
    allocations: list[DeviceHolder] | None = None  # None if Nomad cannot say
    docker_device: str | None = None
    ignored: bool = True  # it is not offered, and so has none of what follows
    type: str | None = None
    shared_as: str | None = None
    ids: int = 0
    counts: IdCounts = field(default_factory=IdCounts)
    unavailable: str | None = None  # why it takes no new work, whether or not anything is wrong
    memory: IdCounts | None = None  # in MiB, if it is shared in memory units
    sized: list[SizedDevice] = []

    def offered_as(
        self, kind: str, ids: Sequence[DeviceId], unoffered: int, gpu: GpuSummary, closed: str = ""
    ) -> None:
        """Fills in what follows from the ids that Nomad is offered of it, and the MiB in none."""
        self.ignored, self.ids = False, len(ids)
        self.unavailable = next((each.unavailable for each in ids if each.unavailable), None)
        self.counts = counts_of(ids, gpu, closed)
        self.memory = memory_of(ids, unoffered, gpu, closed)
        self.type = MEMORY if self.memory else kind
        if (mode := share_mode_in(ids[0].id)) != ShareMode():
            self.shared_as = str(mode)
        for each in sorted(ids, key=lambda each: each.id):
            if name := name_in(each.id):
                is_known = self.allocations is not None and not each.may_be_held
                held = bool(each.holder) if is_known else None
                self.sized.append(SizedDevice(name.type, each.id, held))

    @property
    def now(self) -> Readings:
        return Readings(**self.readings)


class CordonReport(Struct):
    """A GPU's cordon."""

    reason: str
    drained: bool
    reasons: list[str]


class GpuReport(Struct):
    """A GPU. Only its own machine knows the fields that have defaults."""

    index: int | None
    uuid: str | None
    name: str
    status: Status
    trouble: Trouble | None
    activity: str | None
    pci_bus_id: str | None
    mig: bool
    layout: str
    devices: list[DeviceReport]
    listed: bool | None = None
    memory_mib: int | None = None
    power_limit_w: int | None = None
    cordon: CordonReport | None = None
    xids: Mapping[int, int] | None = None


class LocalGpus(Struct):
    """This machine's GPUs."""

    gpus: list[GpuReport]
    warnings: list[str]
    all_read: bool  # the driver answered for every GPU


class NodeGpus(Struct):
    """Another node's GPUs."""

    name: str
    id: str
    status: str
    plugin: str | None
    closed: str | None  # why it takes no work
    gpus: list[GpuReport]


def local_gpus(now: Overview) -> LocalGpus:
    """The report of one look at this machine."""
    gpus = []
    for card, summary in zip(now.observed.cards, now.summaries, strict=True):
        gpu, cordon = card.gpu, now.intent.cordons.get(card.gpu.uuid)
        places = spans(gpu)
        devices = [_local_device(each, summary, places[each.uuid], now) for each in gpu.devices]
        report = _gpu_report(summary, devices)
        report.index, report.listed = gpu.index, not card.unlisted
        report.pci_bus_id, report.xids = gpu.pci_bus_id, now.observed.xid_counts.get(gpu.uuid, {})
        report.memory_mib, report.power_limit_w = gpu.memory_mib, gpu.power_limit_w
        if cordon:
            report.cordon = CordonReport(cordon.reason, cordon.released, cordon.reasons)
        gpus.append(report)
    return LocalGpus(gpus, now.problems + now.warnings, not now.problems)


def _local_device(
    device: Device, gpu: GpuSummary, span: tuple[float, float], now: Overview
) -> DeviceReport:
    uuid, readings = device.uuid, now.readings.get(device.uuid, Readings())._asdict()
    names = uuid, device.name, device.selector, device.profile
    report, holders = DeviceReport(*names, device.memory_mib, span, readings), []
    held: dict[str, Allocation] = {}
    for usage in (each for each in now.usages or () if each.device.uuid == uuid):
        holder = holder_of(usage.allocation, uuid, now.observed.idle)
        holder.used_mib, holder.budget_mib = usage.budget_mib and usage.used_mib, usage.budget_mib
        holder.busy_percent = now.busy.get((holder.id, uuid))
        holders.append(holder)
        held |= dict.fromkeys(usage.ids, usage.allocation)
    report.allocations = None if now.usages is None else holders
    report.docker_device = docker_string([device], now.observed, now.intent)
    offers = (each for each in now.inventory.offers.values() if each.device.uuid == uuid)
    if ids := [DeviceId(each.id, each.unavailable, held.get(each.id)) for each in offers]:
        unoffered = unoffered_mib([each.id for each in ids], usable_mib(device) or 0)
        report.offered_as(now.inventory.types[uuid], ids, unoffered, gpu)
    return report


def node_gpus(node: Node, stats: NodeStats = NO_STATS) -> NodeGpus:
    """The report of another node, from what Nomad has of it."""
    gpus = [_gpu_report(card.gpu, list(_remote_devices(card, stats))) for card in node.cards]
    return NodeGpus(node.name, node.id, node.status, node.plugin or None, node.closed or None, gpus)


def _remote_devices(card: Card, stats: NodeStats) -> Iterator[DeviceReport]:
    for span, device in sorted(zip(_spans(card), card.devices, strict=True), key=itemgetter(0)):
        uuid, group, ids = device
        selector = uuid[:10] if group.profile or card.gpu.index is None else card.name
        memory_mib = device.memory_mib(card.gpu)
        names, now = (uuid, group.kind, selector, group.profile or None), stats.readings.get(uuid)
        report = DeviceReport(*names, memory_mib, span, (now or Readings())._asdict())
        report.allocations = [
            replace(each, busy_percent=stats.busy.get(holder_key(each.id, uuid)))
            for each in card.node.holders.get(uuid, ())
        ]
        report.offered_as(
            group.type, ids, device.unoffered_mib(card.gpu), card.gpu, card.node.closed
        )
        yield report


def _spans(card: Card) -> list[tuple[float, float]]:
    """Where each of a card's devices lies. If its node does not say, they are in a row."""
    told = [span for each in card.devices if (span := card.gpu.span_of(each.uuid))]
    if len(told) == len(card.devices):
        return told
    in_a_row, right, in_all = [], 0.0, card.gpu.slices or USUAL_SLICES
    for _, group, _ in card.devices:
        width = compute_slices(group.profile) / in_all if group.profile else 1.0
        left, right = right, min(right + width, 1.0)
        in_a_row.append((left, right))
    return in_a_row


def _gpu_report(gpu: GpuSummary, devices: list[DeviceReport]) -> GpuReport:
    names = gpu.index, gpu.uuid or None, gpu.name
    state = gpu.status, gpu.trouble, gpu.activity or None
    has_mig = gpu.layout != "off"
    return GpuReport(*names, *state, gpu.pci_bus_id or None, has_mig, gpu.layout, devices)
