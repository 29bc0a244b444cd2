"""The reports of the fleet: its nodes, their GPUs, its capacity, and what is out of service."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Generic, TypeVar

from msgspec import Struct

from nomad_gpu.cluster.devices import DeviceHolder
from nomad_gpu.cluster.fleet.aiming import aimed
from nomad_gpu.cluster.fleet.room import UNITS, Capacity, LargestFit, capacities, largest_fit
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.node import HASHICORP, Card, Node
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.offers.summary import Trouble
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.readings import NO_STATS, read_stats
from nomad_gpu.text import Timestamp, cut_short, plural
from nomad_gpu.workflows.cluster.fleet import FleetSurvey, survey
from nomad_gpu.workflows.reports.gpus import NodeGpus, node_gpus

ReportOfNode = TypeVar("ReportOfNode")


class NodeList(Struct, Generic[ReportOfNode]):
    """A report of each of some nodes."""

    nodes: list[ReportOfNode]
    warnings: list[str]


class NodeRow(Struct):
    """A node in sum. Each amount is by the unit that it is counted in."""

    name: str
    id: str
    node_pool: str
    datacenter: str
    status: str
    takes_work: bool
    models: Counter[str]
    driver: str | None
    plugin: str | None
    behind: bool
    too_new: bool
    remote_control: bool
    layouts: Counter[str]
    used: dict[str, int]
    free: dict[str, int]
    set_aside: dict[str, int]
    out_of_service: dict[str, int]
    unknown: dict[str, int]
    spare: dict[str, int]
    largest_fit: LargestFit | None
    idle: list[DeviceHolder]
    faulty: bool
    trouble: list[str]  # all that is wrong, and keeps work off it
    activity: list[str]


class CapacityReport(Struct):
    """The cluster's sum for each kind of device."""

    capacity: list[Capacity]
    idle: list[DeviceHolder]
    warnings: list[str]


class TroubledGpu(Struct):
    """A GPU that is faulty or out of service."""

    node: str
    node_id: str
    index: int | None
    uuid: str | None
    pci_bus_id: str | None
    name: str
    status: Status
    faulty: bool
    reason: str
    since: Timestamp | None
    remedy: str | None
    devices: tuple[str, ...]
    allocations: list[DeviceHolder]  # each only once


class FleetHealth(Struct):
    """The GPUs that are in trouble on some nodes, and those that are only being reshaped."""

    gpus: list[TroubledGpu]
    nodes: int
    ready_nodes: int
    activity: list[str]
    warnings: list[str]


def node_rows(found: FleetSurvey) -> NodeList[NodeRow]:
    """Those nodes in sum, with a warning of any that are behind."""
    warnings = list(found.warnings)
    if behind := cut_short(", ".join(node.name for node in found.nodes if node.is_behind)):
        warnings.append(f"these nodes are behind this release: {behind}; upgrade nomad-gpu there")
    return NodeList(list(map(node_row, found.nodes)), warnings)


def node_row(node: Node) -> NodeRow:
    gpus = [card.gpu for card in node.offered_cards]
    drivers = {group.text("driver_version") for group in node.device_groups} - {""}
    used, free, set_aside, out, unknown, spare = (dict.fromkeys(UNITS, 0) for _ in range(6))
    for row in capacities([node]):
        used[row.counted_as] += row.used
        free[row.counted_as] += row.free
        set_aside[row.counted_as] += row.set_aside
        out[row.counted_as] += row.out_of_service
        unknown[row.counted_as] += row.unknown
        spare[row.counted_as] += row.spare
    trouble = [f"the node {node.closed}"] if node.closed else []
    trouble += [] if node.device_groups else ["it offers no device"]
    return NodeRow(
        name=node.name,
        id=node.id,
        node_pool=node.attributes["node.pool"],
        datacenter=node.attributes["node.datacenter"],
        status=node.status,
        takes_work=not node.closed,
        models=Counter(gpu.name for gpu in gpus),
        driver=", ".join(sorted(drivers)) or None,
        plugin=node.plugin or None,
        behind=node.is_behind,
        too_new=node.is_too_new,
        remote_control=node.has_opted_in,
        layouts=Counter(gpu.layout for gpu in gpus),
        used=used,
        free=free,
        set_aside=set_aside,
        out_of_service=out,
        unknown=unknown,
        spare=spare,
        largest_fit=largest_fit(node),
        idle=node.idlers,
        faulty=any(gpu.status.is_fault for gpu in gpus),
        trouble=trouble + _by_reason((card, why.reason) for card, why in node.troubles),
        activity=_activity(node),
    )


def _activity(node: Node) -> list[str]:
    return _by_reason((card, card.gpu.activity) for card in node.cards if card.gpu.activity)


def _by_reason(reasons: Iterable[tuple[Card, str]]) -> list[str]:
    """A sentence for each reason, which names the GPUs that have it."""
    names = defaultdict(list)
    for card, reason in reasons:
        names[reason].append(card.name)
    return [f"GPU {', '.join(each)}: {reason}" for reason, each in names.items()]


def capacity_report(found: FleetSurvey) -> CapacityReport:
    idle = [each for node in found.nodes for each in node.idlers]
    return CapacityReport(capacities(found.nodes), idle, found.warnings)


def read_gpus(http: NomadHttp, targets: Targets) -> NodeList[NodeGpus]:
    """The GPUs of those nodes. Readings take a request for each, so only one by itself has them."""
    found, stats = survey(http, targets), NO_STATS
    try:
        if len(found.nodes) == 1 and found.nodes[0].status == "ready":
            stats = read_stats(http, found.nodes[0].id)
    except NomadError as error:
        found.warnings.append(f"readings are not shown: {error}")
    return NodeList([node_gpus(node, stats) for node in found.nodes], found.warnings)


def fleet_health(found: FleetSurvey) -> FleetHealth:
    nodes = found.nodes
    notes = [f"the GPUs of {n.name} take no work, as it {n.closed}" for n in nodes if n.closed]
    notes += [f"{node.name} offers no device" for node in nodes if not node.device_groups]
    if blind := sum(node.plugin == HASHICORP for node in nodes):
        notes.append(f"HashiCorp's plugin reports no faults, and runs on {plural(blind, 'node')}")
    gpus = [_troubled(card, trouble) for node in nodes for card, trouble in node.troubles]
    activity = [f"{node.name}: {each}" for node in nodes for each in _activity(node)]
    ready = sum(node.status == "ready" for node in nodes)
    return FleetHealth(gpus, len(nodes), ready, activity, notes + found.warnings)


def _troubled(card: Card, trouble: Trouble) -> TroubledGpu:
    node, gpu = card.node, card.gpu
    held = (each for uuid in (gpu.uuid, *trouble.devices) for each in node.holders.get(uuid, ()))
    names = node.name, node.id, gpu.index, gpu.uuid or None, gpu.pci_bus_id or None, gpu.name
    return TroubledGpu(
        *names,
        status=gpu.status,
        faulty=gpu.status.is_fault,
        reason=trouble.reason,
        since=Timestamp(trouble.since) if trouble.since else None,
        remedy=aimed(trouble.remedy, node) or None,
        devices=trouble.devices,
        allocations=sorted({each.id: each for each in held}.values(), key=str),
    )
