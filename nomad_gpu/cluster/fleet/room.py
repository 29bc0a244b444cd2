"""The one way to count devices as used, free, set aside or out of service."""

from collections.abc import Iterable, Sequence

import msgspec

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.node import Node
from nomad_gpu.core.offers.summary import GpuSummary
from nomad_gpu.core.sharing.modes import MEMORY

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

    def add(self, ids: Iterable[DeviceId], gpu: GpuSummary, closed: str, worth: int = 1) -> None:
        """Counts some ids of a GPU. `closed` is why its node takes no work, if it takes none."""
        in_trouble = gpu.trouble.devices if gpu.trouble else ()
        for each in ids:
            is_out = each.unavailable and each.uuid in in_trouble
            self.total += worth
            if each.holder:
                self.used += worth
                self.out_of_service += worth if is_out else 0
                self.out_of_service_in_use += worth if is_out else 0
            elif is_out or closed:
                self.out_of_service += worth
            elif each.unavailable:
                self.set_aside += worth
            elif each.may_be_held:
                self.unknown += worth
            else:
                self.free += worth


class Capacity(IdCounts):
    """The sum for one kind of device, in which memory units count as their MiB."""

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


def counts_of(ids: Iterable[DeviceId], gpu: GpuSummary, closed: str = "") -> IdCounts:
    """The counts of one device's ids."""
    counts = IdCounts()
    counts.add(ids, gpu, closed)
    return counts


def capacities(nodes: Sequence[Node]) -> list[Capacity]:
    """The sum over those nodes for each kind of device."""
    rows: dict[tuple[str, str], Capacity] = {}
    for node in nodes:
        for key, group in {(g.type, g.kind): g for g in node.device_groups}.items():
            unit = {REPLICAS: REPLICAS, MEMORY_MIB: "MiB"}.get(_unit_of(group), "devices")
            rows.setdefault(key, Capacity(*key, unit, _unit_of(group))).nodes += 1
        for card in node.cards:
            for _, group, ids in card.devices:
                rows[group.type, group.kind].add(ids, card.gpu, node.closed, group.unit_mib or 1)
    return [rows[key] for key in sorted(rows)]


def largest_fit(node: Node) -> LargestFit | None:
    """The largest request that fits. MIG instances count singly, since CUDA uses only one."""
    fits = []
    for group in () if node.closed else node.device_groups:
        if free := sum(each.is_free and not each.may_be_held for each in group.ids):
            count = 1 if group.profile and not group.unit_mib else free
            mib, profile = count * group.worth_mib, group.profile or None
            fits.append(LargestFit(group.full_name, count, mib, _unit_of(group), profile))
    return max(fits, key=lambda fit: fit.memory_mib, default=None)


def _unit_of(group: DeviceGroup) -> str:
    if not group.is_shared:
        return INSTANCES if group.profile else GPUS
    return MEMORY_MIB if group.type == MEMORY else REPLICAS
