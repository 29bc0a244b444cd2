"""Finds the nodes that --node and --node-pool name, and whether each can take a command."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from nomad_gpu.cluster.node import Node
from nomad_gpu.errors import Problem, RefusedError
from nomad_gpu.text import did_you_mean

_EVERY_POOL = "all"  # Nomad's own name for it
_SHORTEST_ID = 4


@dataclass(frozen=True)
class Targets:
    """The values of --node and --node-pool. A node must suit both. With neither, any does."""

    nodes: tuple[str, ...] = ()  # names, ids and globs
    node_pools: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.nodes or self.node_pools)


def choose(nodes: Sequence[Node], targets: Targets, listening: Collection[str]) -> list[Node]:
    """The nodes that are meant, in the order of `nodes`.

    A glob or a node pool means only GPU nodes: those with devices, and those that are `listening`.
    """
    with_gpus = [node for node in nodes if node.device_groups or node.id in listening]
    chosen = with_gpus
    if targets.nodes:
        named = {node for word in targets.nodes for node in _named(word, nodes, with_gpus)}
        chosen = [node for node in nodes if node in named]
    known = {node.attributes["node.pool"] for node in with_gpus}
    if unknown := set(targets.node_pools) - known - {_EVERY_POOL}:
        raise RefusedError(
            f'no GPU node is in the node pool "{min(unknown)[:100]}"',
            fix=f"the node pools with GPUs are: {', '.join(sorted(known)) or 'none'}",
        )
    if targets.node_pools and _EVERY_POOL not in targets.node_pools:
        chosen = [node for node in chosen if node.attributes["node.pool"] in targets.node_pools]
    if targets and not chosen:
        cause = "none of those nodes is in that node pool" if targets.nodes else "no node has a GPU"
        raise RefusedError(cause, fix="`nomad-gpu nodes` lists the GPU nodes")
    return chosen


def _named(word: str, nodes: Sequence[Node], with_gpus: Sequence[Node]) -> list[Node]:
    found = [node for node in nodes if node.name == word]
    if len(found) > 1:  # a machine that was installed again leaves its old self behind
        found = [node for node in found if node.status != "down"] or found
    if not found and len(word) >= _SHORTEST_ID:
        found = [node for node in nodes if node.id.startswith(word.lower())]
    if len(found) > 1:
        ids = ", ".join(node.id[:8] for node in found[:10])
        raise RefusedError(f'"{word}" means {len(found)} nodes', fix=f"give an id: {ids}")
    found = found or [node for node in with_gpus if fnmatchcase(node.name, word)]
    if not found:
        hint = did_you_mean(word[:100], [node.name for node in with_gpus])
        raise RefusedError(
            f'no GPU node matches "{word[:100]}"{hint}', fix="`nomad-gpu nodes` lists them"
        )
    return found


def why_unavailable(node: Node) -> Problem | None:
    """Why a node cannot take a command."""
    if node.status != "ready":
        return Problem(f"it is {node.status}")
    if node.device_groups and not node.summary_text:
        cause = "its plugin is HashiCorp's, or another that takes no commands"
        return Problem(cause, "install this release of nomad-gpu there")
    if node.summary and not node.summary.remote_control:
        return Problem("it has not opted in", "set remote_control = true in its plugin config")
    if node.listens:
        return None
    if not node.device_groups:
        return Problem("it offers no GPU, and does not listen for commands")
    return Problem(
        "it has opted in, but has not begun to listen",
        "give its token the policy from `nomad-gpu policy`, and run `nomad-gpu doctor` there",
    )
