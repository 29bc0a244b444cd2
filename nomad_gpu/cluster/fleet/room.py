"""One node's room: how much of its GPUs is used and free, and the largest request that fits."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.node import Node
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, MIG_TYPE

# What capacity is counted in. These are keys in JSON output.
GPUS, INSTANCES, REPLICAS, MEMORY_MIB = UNITS = ("gpus", "instances", "replicas", "memory_mib")


@dataclass(frozen=True)
class LargestFit:
    """A `device` block that could be met now."""

    group: DeviceGroup
    count: int
    memory_mib: int  # of all that it would get


def unit_of(group: DeviceGroup) -> str:
    if not group.is_shared:
        return INSTANCES if group.profile else GPUS
    return MEMORY_MIB if group.type == MEMORY else REPLICAS


def used_and_free(node: Node) -> tuple[Counter[str], Counter[str]]:
    """By unit. What is out of service and not held is neither."""
    used: Counter[str] = Counter()
    free: Counter[str] = Counter()
    for group in node.device_groups:
        unit, worth = unit_of(group), group.unit_mib or 1
        used[unit] += worth * sum(device_id.holder is not None for device_id in group.ids)
        free[unit] += worth * _free_ids(node, group)
    return used, free


def largest_fit(node: Node) -> LargestFit | None:
    """The one with the most memory. MIG instances count singly, since CUDA uses only one."""
    fits = []
    for group in node.device_groups:
        if free := _free_ids(node, group):
            count = 1 if group.profile and not group.unit_mib else free
            fits.append(LargestFit(group, count, count * group.worth_mib))
    return max(fits, key=lambda fit: fit.memory_mib, default=None)


def _free_ids(node: Node, group: DeviceGroup) -> int:
    return 0 if node.closed else sum(device_id.is_free for device_id in group.ids)


@dataclass(frozen=True)
class Capacity:
    """The cluster's sum for one kind of device. Its field names are JSON output."""

    type: str
    name: str
    unit: str
    nodes: int
    used: int
    free: int
    out_of_service: int
    out_of_service_in_use: int  # the part of that which jobs still hold


def capacities(nodes: Sequence[Node]) -> list[Capacity]:
    """The sum for each kind of device. Each id is used, free or out of service, and only one."""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    having = defaultdict(set)
    for node in nodes:
        for group in node.device_groups:
            having[key := (group.type, group.kind)].add(node)
            for device_id in group.ids:
                counts[key][_use_of(device_id, node)] += group.unit_mib or 1
    units = {EXCLUSIVE: "devices", MIG_TYPE: "devices", MEMORY: "MiB"}
    return [
        Capacity(
            *key,
            unit=units.get(key[0], "replicas"),
            nodes=len(having[key]),
            used=n["used"],
            free=n["free"],
            out_of_service=n["out"] + n["out, in use"],
            out_of_service_in_use=n["out, in use"],
        )
        for key, n in sorted(counts.items())
    ]


def _use_of(device_id: DeviceId, node: Node) -> str:
    if device_id.holder:
        return "out, in use" if device_id.unavailable else "used"
    return "out" if device_id.unavailable or node.closed else "free"
