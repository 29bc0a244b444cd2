"""Reads the fleet, in a number of requests that does not grow with each node."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from nomad_gpu.cluster.fleet.targets import Targets, choose
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.remote import paths
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.acl import hidden_allocations
from nomad_gpu.nomad.cluster import read_nodes, with_holders
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.variables import Variables


@dataclass(frozen=True)
class Survey:
    """The nodes that were asked for, by name."""

    nodes: list[Node]
    warnings: list[str]


def find_nodes(http: NomadHttp, targets: Targets, stale: bool = True) -> list[Node]:
    """The nodes that are meant, without their allocations."""
    nodes = read_nodes(http, stale)
    try:
        listening = Variables(http).under(paths.DOORBELLS, stale).keys()
    except ForbiddenError:
        listening = {}.keys()
    return [
        replace(node, listens=node.id in listening) for node in choose(nodes, targets, listening)
    ]


def survey(
    http: NomadHttp, targets: Targets, matters: Callable[[Node], object] = lambda node: True
) -> Survey:
    """The nodes that are meant. Each that `matters` comes with the holders of its devices."""
    nodes = find_nodes(http, targets)
    wanted = [node for node in nodes if matters(node)]
    filled = {node.id: node for node in with_holders(http, wanted)}
    nodes = [filled.get(node.id, node) for node in nodes]
    if not nodes:
        return Survey([], ["no node offers an NVIDIA GPU"])
    return Survey(nodes, hidden_allocations(http) if wanted else [])
