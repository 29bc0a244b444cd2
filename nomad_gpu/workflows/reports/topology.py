"""The report of this node's NVLinks and NUMA nodes."""

from msgspec import Struct

from nomad_gpu.core.topology.sets import Topology
from nomad_gpu.core.topology.warnings import link_problems
from nomad_gpu.model import SWITCH, Device, Gpu
from nomad_gpu.nvidia.driver_files import cpus_of
from nomad_gpu.workflows.local_node import LocalNode


class LinkedPeer(Struct):
    """A GPU that another has NVLinks to."""

    index: int
    links: int
    switched: bool
    up: bool


class GpuTopology(Struct):
    """Where one GPU is in its machine."""

    index: int
    uuid: str
    name: str
    pci_bus_id: str | None
    mig: bool
    numa_node: int | None
    cpus: str | None
    island: int | None
    clique: str | None
    peers: list[LinkedPeer]


class TopologyReport(Struct):
    """How this node's GPUs are linked."""

    group_by: str
    gpus: list[GpuTopology]
    warnings: list[str]


def read_topology(local: LocalNode) -> TopologyReport:
    observed, gpus = local.current_gpus(), []
    for gpu in observed.listed:
        names = gpu.index, gpu.uuid, Device(gpu).name, gpu.pci_bus_id, gpu.mig_enabled
        sets = gpu.numa_node, cpus_of(gpu.numa_node), observed.topology.islands.get(gpu.uuid)
        peers = (_peer(gpu, other, observed.topology) for other in observed.listed)
        gpus.append(GpuTopology(*names, *sets, gpu.clique or None, list(filter(None, peers))))
    warnings = list(map(str, link_problems(observed, local.config)))
    if not gpus:
        warnings = ["the driver lists no usable GPU"]
    return TopologyReport(local.config.group_by, gpus, warnings)


def _peer(gpu: Gpu, other: Gpu, known: Topology) -> LinkedPeer | None:
    if gpu == other or not (path := known.path(gpu.uuid, other.uuid)):
        return None
    is_up = not (gpu.mig_enabled or other.mig_enabled or any(wire.is_down for wire in path))
    return LinkedPeer(other.index, min(wire.links for wire in path), SWITCH in path[0].ends, is_up)
