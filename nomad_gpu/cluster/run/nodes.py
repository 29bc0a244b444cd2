"""Finds the nodes on which a wish could ever run, whatever GPU it wants and whatever is free."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from nomad_gpu.cluster.job import Constraint
from nomad_gpu.cluster.node import HASHICORP, Node
from nomad_gpu.cluster.run.wish import Wish
from nomad_gpu.cluster.scheduling.constraints import ATTRIBUTE, MIG
from nomad_gpu.errors import RefusedError
from nomad_gpu.text import did_you_mean, size

_IS_OURS = Constraint(MIG, "is_set", "")  # HashiCorp's plugin has no such attribute
_HAS_CDI = Constraint(f"{ATTRIBUTE}cdi}}", "=", "true")


class Where(NamedTuple):
    """Those nodes, and what a job must say to run on no others."""

    nodes: list[Node]
    driver: str
    node_pool: str
    constraints: tuple[Constraint, ...]  # on nodes
    device_rules: tuple[Constraint, ...]


def where_to_run(wish: Wish, gpu_nodes: Sequence[Node]) -> Where:
    """Raises RefusedError if there is no such node."""
    nodes = _only(
        gpu_nodes,
        lambda node: not node.is_unreadable and node.plugin != HASHICORP,
        "no node offers GPUs through nomad-gpu",
        "run `nomad-gpu doctor` on a GPU node",
    )
    pool = _node_pool(wish, nodes)
    nodes = [node for node in nodes if _is_in(pool, node)]
    driver, nodes = _with_driver(wish, nodes)
    for name in sorted(wish.host_volumes):
        if not (nodes := [node for node in nodes if name in node.volumes]):
            fix = "a path on the node begins with /, and needs --image"
            raise RefusedError(f'no GPU node has a host volume "{name}"', fix=fix)
    most = max(node.amounts.memory_mb for node in nodes)
    cause, fix = f"no GPU node has over {size(most)} of RAM for jobs", "lower --ram"
    nodes = _only(nodes, lambda node: node.amounts.memory_mb >= wish.ram_mib, cause, fix)
    cause, fix = f"no GPU node has {wish.cores} cores for jobs", "lower --cores"
    nodes = _only(nodes, lambda n: n.amounts.cpu_mhz >= wish.cores * n.core_mhz, cause, fix)

    # Nomad knows of the needs above. It must be told which nodes meet those below.
    device_rules: tuple[Constraint, ...] = ()
    if driver == "podman":
        cause, fix = "no GPU node can pass a GPU to Podman", "set cdi = true in the plugin's config"
        nodes, device_rules = _only(nodes, _has_cdi, cause, fix), (_HAS_CDI,)
    elif any(node.plugin == HASHICORP and _is_in(pool, node) for node in gpu_nodes):
        device_rules = (_IS_OURS,)
    constraints: tuple[Constraint, ...] = ()
    if wish.time or wish.idle_limit:
        keeping = _only(
            nodes,
            lambda node: node.summary is not None and node.summary.keeps_limits,
            "no GPU node can hold a job to --time or --idle-limit",
            "its plugin must be of this release, and able to stop allocations through Nomad's "
            "API, which `nomad-gpu doctor` checks there",
        )
        if keeping != nodes:
            ids = ",".join(node.id for node in keeping)
            nodes, constraints = (
                keeping,
                (Constraint("${node.unique.id}", "set_contains_any", ids),),
            )
    return Where(nodes, driver, pool, constraints, device_rules)


def _only(nodes: Sequence[Node], suits: Callable[[Node], bool], cause: str, fix: str) -> list[Node]:
    if found := list(filter(suits, nodes)):
        return found
    raise RefusedError(cause, fix=fix)


def _node_pool(wish: Wish, nodes: Sequence[Node]) -> str:
    """The pool that was asked for, or else the only one with GPUs, or else the default."""
    pools = sorted({node.attributes["node.pool"] for node in nodes})
    pool = wish.node_pool or (pools[0] if len(pools) == 1 else "default")
    if pool not in ("all", *pools):
        cause = f'node pool "{pool}"{did_you_mean(pool, pools)} has no GPUs'
        raise RefusedError(cause, fix=f"give --node-pool one of {', '.join(pools)}")
    return pool


def _is_in(pool: str, node: Node) -> bool:
    return pool in ("all", node.attributes["node.pool"])


def _with_driver(wish: Wish, nodes: Sequence[Node]) -> tuple[str, list[Node]]:
    """The task driver, and the nodes that have it."""
    for driver in wish.drivers:
        if found := [node for node in nodes if driver in node.drivers]:
            return driver, found
    working = ", ".join(sorted({driver for node in nodes for driver in node.drivers})) or "none"
    cause = f"no GPU node has a working {' or '.join(wish.drivers)} driver"
    fix = f"they have {working}. Docker and Podman run an --image, and the others run without one"
    raise RefusedError(cause, fix=fix)


def _has_cdi(node: Node) -> bool:
    return any("cdi" in group.attributes for group in node.device_groups)
