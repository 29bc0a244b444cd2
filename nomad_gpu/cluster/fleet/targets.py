"""Finds the nodes that --node and --node-pool name, and whether each can take a command."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from nomad_gpu.cluster.fleet.cards import HASHICORP, FleetNode
from nomad_gpu.cluster.node import Host
from nomad_gpu.errors import Problem, RefusedError
from nomad_gpu.text import did_you_mean

_EVERY_POOL = "all"  # Nomad's own name for it
_SHORTEST_ID = 4


@dataclass(frozen=True)
class Targets:
    """The values of --node and --node-pool. A node must suit both. With neither, any does."""

    nodes: tuple[str, ...] = ()  # names, ids and globs
    pools: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.nodes or self.pools)


def choose(hosts: Sequence[Host], targets: Targets, listening: Collection[str]) -> list[Host]:
    """The nodes that are meant, in the order of `hosts`.

    A glob or a pool means only GPU nodes: those with devices, and those whose ids are `listening`.
    """
    with_gpus = [host for host in hosts if host.pools or host.id in listening]
    chosen = with_gpus
    if targets.nodes:
        named = {host for word in targets.nodes for host in _named(word, hosts, with_gpus)}
        chosen = [host for host in hosts if host in named]
    known = {host.facts["node.pool"] for host in with_gpus}
    if unknown := set(targets.pools) - known - {_EVERY_POOL}:
        raise RefusedError(
            f'no GPU node is in the node pool "{min(unknown)[:100]}"',
            fix=f"the pools with GPUs are: {', '.join(sorted(known)) or 'none'}",
        )
    if targets.pools and _EVERY_POOL not in targets.pools:
        chosen = [host for host in chosen if host.facts["node.pool"] in targets.pools]
    if targets and not chosen:
        cause = "none of those nodes is in that pool" if targets.nodes else "no node has a GPU"
        raise RefusedError(cause, fix="`nomad-gpu nodes` lists the GPU nodes")
    return chosen


def _named(word: str, hosts: Sequence[Host], with_gpus: Sequence[Host]) -> list[Host]:
    found = [host for host in hosts if host.name == word]
    if len(found) > 1:  # a machine that was installed again leaves its old self behind
        found = [host for host in found if host.status != "down"] or found
    if not found and len(word) >= _SHORTEST_ID:
        found = [host for host in hosts if host.id.startswith(word.lower())]
    if len(found) > 1:
        ids = ", ".join(host.id[:8] for host in found[:10])
        raise RefusedError(f'"{word}" means {len(found)} nodes', fix=f"give an id: {ids}")
    found = found or [host for host in with_gpus if fnmatchcase(host.name, word)]
    if not found:
        hint = did_you_mean(word[:100], [host.name for host in with_gpus])
        raise RefusedError(
            f'no GPU node matches "{word[:100]}"{hint}', fix="`nomad-gpu nodes` lists them"
        )
    return found


def why_unavailable(node: FleetNode) -> Problem | None:
    """Why a node cannot take a command."""
    host = node.host
    if host.status != "ready":
        return Problem(f"it is {host.status}")
    if node.plugin == HASHICORP:
        return Problem("it runs HashiCorp's plugin", "install nomad-gpu there")
    if host.pools and not host.summary:
        return Problem(f"its plugin, {node.plugin}, is too old", "upgrade it")
    if node.summary and not node.summary.remote_control:
        return Problem("it has not opted in", "set remote_control = true in its plugin config")
    if node.listens:
        return None
    if not host.pools:
        return Problem("it offers no GPU, and does not listen for commands")
    return Problem(
        "it has opted in, but has not begun to listen",
        "give its token the policy from `nomad-gpu policy`, and run `nomad-gpu doctor` there",
    )
