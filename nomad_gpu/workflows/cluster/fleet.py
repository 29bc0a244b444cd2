"""Reads the fleet. Only a team's token needs a request for each node."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.cluster.fleet.targets import Targets, choose
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.remote import paths
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.cluster import read_nodes, with_holders
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.text import cut_short
from nomad_gpu.workflows.cluster.hidden import with_hidden

NO_NODES = "no node offers an NVIDIA GPU"


@dataclass(frozen=True)
class FleetSurvey:
    """The nodes that were asked for, by name, and what may be missing from them."""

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
) -> FleetSurvey:
    """The nodes that are meant. Each that `matters` comes with the holders of its devices."""
    nodes = find_nodes(http, targets)
    wanted = [node for node in nodes if matters(node)]
    wanted, unknown = with_hidden(http, with_holders(http, wanted), only_holders=True)
    filled = {node.id: node for node in wanted}
    nodes = [filled.get(node.id, node) for node in nodes]
    if not nodes:
        return FleetSurvey([], [NO_NODES])
    return FleetSurvey(nodes, unknown + too_new(nodes))


def too_new(nodes: Sequence[Node]) -> list[str]:
    """A warning that names the nodes whose summaries this release cannot read, if there are any."""
    names = cut_short(", ".join(node.name for node in nodes if node.is_too_new))
    cause = "these nodes describe their GPUs in a newer format, so less is shown of them"
    return [f"{cause}: {names}; upgrade nomad-gpu on this machine"] if names else []
