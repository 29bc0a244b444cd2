"""The one way to count devices as used, free, spare, set aside or out of service."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import msgspec

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId, OfferedDevice
from nomad_gpu.cluster.node import Node
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.offers.summary import GpuSummary
from nomad_gpu.core.sharing.modes import MEMORY, has_label, name_in, unit_mib_in
from nomad_gpu.core.sharing.naming import SMALLEST_SHARE_MIB
from nomad_gpu.core.sized_types import SizedType, sized_type
from nomad_gpu.text import size

# What a node's capacity is counted in. These are keys in JSON output.
GPUS, INSTANCES, REPLICAS, MEMORY_MIB = UNITS = ("gpus", "instances", "replicas", "memory_mib")


class IdCounts(msgspec.Struct, kw_only=True):
    """How many ids are in each state. Only those that are out of service in use are in two."""

    total: int = 0
    used: int = 0  # a job holds them
    free: int = 0
    set_aside: int = 0  # for a change of layout or a job that waits, with nothing wrong
    out_of_service: int = 0
    out_of_service_in_use: int = 0
    unknown: int = 0  # free, unless an allocation that is hidden from the token holds them
    spare: int = 0  # not held, but offered only under a sized or labelled type, or not at all

    def add(self, ids: Iterable[DeviceId], gpu: GpuSummary, closed: str, in_mib: bool) -> None:
        """Counts some ids of a GPU. `closed` is why its node takes no work, if it takes none."""
        for each in ids:
            worth, is_out = unit_mib_in(each.id) if in_mib else 1, _is_out(each, gpu)
            self.total += worth
            if each.holder:
                self.used += worth
                self.out_of_service += worth if is_out else 0
                self.out_of_service_in_use += worth if is_out else 0
            elif is_out or closed:
                self.out_of_service += worth
            elif _is_for_labels(each, gpu):
                self.spare += worth
            elif each.unavailable:
                self.set_aside += worth
            elif each.may_be_held:
                self.unknown += worth
            elif name_in(each.id):
                self.spare += worth
            else:
                self.free += worth

    def add_unoffered(self, mib: int, is_out: bool) -> None:
        """Counts memory that is in none of its device's ids."""
        self.total += mib
        if is_out:
            self.out_of_service += mib
        else:
            self.spare += mib


class Capacity(IdCounts):
    """The sum for one kind of device, in which memory units and sized shares count as their MiB."""

    type: str
    name: str
    unit: str  # "devices", "replicas" or "MiB"
    counted_as: str  # one of UNITS
    nodes: int = 0


class LargestFit(msgspec.Struct):
    """The `device` block that would get the most memory on a node now."""

    device: str
    count: int
    memory_mib: int  # of all that it would get
    counted_as: str
    mig_profile: str | None
    on_demand: bool = False  # it would first be made from what is spare


def counts_of(ids: Iterable[DeviceId], gpu: GpuSummary, closed: str = "") -> IdCounts:
    """The counts of one device's ids."""
    counts = IdCounts()
    counts.add(ids, gpu, closed, in_mib=False)
    return counts


def memory_of(
    ids: Sequence[DeviceId], unoffered_mib: int, gpu: GpuSummary, closed: str = ""
) -> IdCounts | None:
    """The same in MiB, with what is in no id, if the device is shared in memory units."""
    if not unit_mib_in(ids[0].id):
        return None
    counts = IdCounts()
    counts.add(ids, gpu, closed, in_mib=True)
    counts.add_unoffered(unoffered_mib, bool(closed) or _is_out(ids[0], gpu))
    return counts


def capacities(nodes: Sequence[Node]) -> list[Capacity]:
    """The sum over those nodes for each kind of device.

    The memory that is left beside sized shares is in the row of the device's memory units.
    """
    rows: dict[tuple[str, str, str], Capacity] = {}
    node_ids = defaultdict(set)

    def row_of(node: Node, kind: str, group: DeviceGroup) -> Capacity:
        counted_as = _unit_of(group)
        if (key := (kind, group.kind, counted_as)) not in rows:
            unit = {REPLICAS: REPLICAS, MEMORY_MIB: "MiB"}.get(counted_as, "devices")
            rows[key] = Capacity(kind, group.kind, unit, counted_as)
        node_ids[key].add(node.id)
        rows[key].nodes = len(node_ids[key])
        return rows[key]

    for node in nodes:
        for card in node.cards:
            for device in card.devices:
                in_mib = _unit_of(device.group) == MEMORY_MIB
                for kind, ids in device.ids_by_type.items():
                    row_of(node, kind, device.group).add(ids, card.gpu, node.closed, in_mib)
                if mib := device.unoffered_mib(card.gpu):
                    is_out = bool(node.closed) or _is_out(device.ids[0], card.gpu)
                    row_of(node, MEMORY, device.group).add_unoffered(mib, is_out)
    return [rows[key] for key in sorted(rows, key=lambda key: (bool(sized_type(key[0])), key))]


def largest_fit(node: Node) -> LargestFit | None:
    """The largest request that fits. MIG instances count singly, since CUDA uses only one."""
    if node.closed:
        return None
    fits = []
    for group in (group for group in node.device_groups if not group.sized):
        if free := sum(each.is_free and not each.may_be_held for each in group.ids):
            count = 1 if group.profile and not group.unit_mib else free
            mib, profile = count * group.worth_mib, group.profile or None
            fits.append(LargestFit(group.full_name, count, mib, _unit_of(group), profile))
    needs_labels = any(card.gpu.queue_only for card in node.described_cards)
    if needs_labels or any(group.sized for group in node.device_groups):
        spare = (_from_spare(device, card.gpu) for card in node.cards for device in card.devices)
        fits += filter(None, spare)
    return max(fits, key=lambda fit: fit.memory_mib, default=None)


def _from_spare(device: OfferedDevice, gpu: GpuSummary) -> LargestFit | None:
    """The largest sized device that can be made of what is spare on a device, if any is."""
    group = device.group
    if memory := memory_of(device.ids, device.unoffered_mib(gpu), gpu):
        mib = memory.spare and memory.spare + memory.free
    else:
        mib = counts_of(device.ids, gpu).spare * group.worth_mib
    is_withdrawn = all(each.unavailable and not _is_for_labels(each, gpu) for each in device.ids)
    if mib < SMALLEST_SHARE_MIB or is_withdrawn or _is_out(device.ids[0], gpu):
        return None
    name = f"{VENDOR}/{SizedType(size(mib), 'LABEL' if gpu.queue_only else '')}"
    return LargestFit(name, 1, mib, _unit_of(group), group.profile or None, on_demand=True)


def _is_for_labels(device_id: DeviceId, gpu: GpuSummary) -> bool:
    """Whether an id that is not in trouble is off offer for `queue_only`."""
    return bool(gpu.queue_only and device_id.unavailable and not has_label(device_id.id))


def _is_out(device_id: DeviceId, gpu: GpuSummary) -> bool:
    return bool(device_id.unavailable and gpu.trouble and device_id.uuid in gpu.trouble.devices)


def _unit_of(group: DeviceGroup) -> str:
    if not group.is_shared:
        return INSTANCES if group.profile else GPUS
    return MEMORY_MIB if group.type == MEMORY or group.sized else REPLICAS
