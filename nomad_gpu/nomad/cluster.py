"""Reads every node's GPUs, and who holds them."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

import msgspec

from nomad_gpu.core.allocations import Allocation, Amounts, Grant
from nomad_gpu.core.offers.inventory import Attribute
from nomad_gpu.core.scheduling.cluster import Host, Pool, Slot
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.responses import (
    ALIVE_STATUSES,
    AllocationAnswer,
    DevicesAnswer,
    ResourcesAnswer,
    any_server,
)

_ALIVE_FILTER = " or ".join(f'ClientStatus == "{status}"' for status in ALIVE_STATUSES)


class _Driver(msgspec.Struct):
    """A task driver on a node."""

    Healthy: bool = False


class _Node(msgspec.Struct):
    """A node, with what the scheduler looks at."""

    ID: str
    Name: str
    Datacenter: str
    Status: str
    SchedulingEligibility: str
    NodeClass: str = ""
    NodePool: str = "default"
    Drain: bool = False
    Drivers: dict[str, _Driver] | None = None
    NodeResources: ResourcesAnswer | None = None
    ReservedResources: ResourcesAnswer | None = None
    HostVolumes: dict[str, object] | None = None
    Attributes: dict[str, str] | None = None  # these two are not in the list of nodes
    Meta: dict[str, str] | None = None


def read_hosts(
    http: NomadHttp,
    with_facts: bool = False,
    counts: Callable[[Allocation], bool] = lambda allocation: True,
    stale: bool = True,
) -> list[Host]:
    """The nodes that have GPUs, from any server if `stale`, or else from the leader.

    `with_facts` adds their attributes and meta, at the cost of a request for each node. What an
    allocation has that `counts` rejects is taken to be free.
    """
    listed = http.get("/v1/nodes", list[_Node], resources="true", **any_server(stale))
    nodes = [node for node in listed if node.NodeResources and node.NodeResources.ours()]
    if with_facts:
        with ThreadPoolExecutor(4) as threads:
            nodes = list(threads.map(lambda node: _whole(http, node.ID, stale), nodes))
    return _hosts(nodes, _alive(http, _ALIVE_FILTER, stale), counts)


def read_some_hosts(http: NomadHttp, node_ids: Collection[str]) -> list[Host]:
    """Those nodes with their attributes and meta, from the leader."""
    nodes = [_whole(http, node_id, stale=False) for node_id in node_ids]
    on_them = " or ".join(f'NodeID == "{node_id}"' for node_id in node_ids)
    alive = _alive(http, f"({on_them}) and ({_ALIVE_FILTER})", stale=False)
    return _hosts(nodes, alive, lambda allocation: True)


def read_facts(http: NomadHttp, node_id: str) -> Mapping[str, str]:
    """One node's facts, with its attributes and meta."""
    return _host(_whole(http, node_id, stale=True), ()).facts


def _whole(http: NomadHttp, node_id: str, stale: bool) -> _Node:
    return http.get(f"/v1/node/{quote(node_id)}", _Node, **any_server(stale))


def _alive(http: NomadHttp, which: str, stale: bool) -> list[AllocationAnswer]:
    query = {"namespace": "*", "resources": "true", "task_states": "false", **any_server(stale)}
    try:
        return http.get("/v1/allocations", list[AllocationAnswer], filter=which, **query)
    except NomadError as error:
        if error.status != 403:
            raise
        return []  # as with any namespace that it cannot read, which callers warn of


def _hosts(
    nodes: Sequence[_Node], alive: Sequence[AllocationAnswer], counts: Callable[[Allocation], bool]
) -> list[Host]:
    tenants = defaultdict(list)
    for answer in alive:
        if counts(allocation := answer.translated()):
            tenants[allocation.node].append(allocation)
    return [_host(node, tenants[node.ID]) for node in sorted(nodes, key=lambda node: node.Name)]


def _host(node: _Node, tenants: Sequence[Allocation]) -> Host:
    closed = ""
    if node.Status != "ready":
        closed = f"is {node.Status}"
    elif node.Drain:
        closed = "is draining"
    elif node.SchedulingEligibility != "eligible":
        closed = f"is ineligible; run `nomad node eligibility -enable {node.ID[:8]}`"
    facts = {f"attr.{key}": value for key, value in (node.Attributes or {}).items()}
    facts |= {f"meta.{key}": value for key, value in (node.Meta or {}).items()}
    facts |= {
        "node.unique.id": node.ID,
        "node.unique.name": node.Name,
        "node.datacenter": node.Datacenter,
        "node.class": node.NodeClass,
        "node.pool": node.NodePool,
    }
    resources = node.NodeResources or ResourcesAnswer()
    holders = {grant: allocation for allocation in tenants for grant in allocation.grants}
    pools = [_pool(node, group, holders) for group in resources.ours()]
    reserved = (node.ReservedResources or ResourcesAnswer()).amounts()
    drivers = frozenset(name for name, driver in (node.Drivers or {}).items() if driver.Healthy)
    return Host(
        node.Name,
        tuple(sorted(pools, key=lambda pool: pool.full_name)),
        closed,
        drivers,
        facts,
        Amounts(*(has - keeps for has, keeps in zip(resources.amounts(), reserved, strict=True))),
        frozenset(node.HostVolumes or ()),
        tuple(tenants),
    )


def _pool(node: _Node, group: DevicesAnswer, holders: Mapping[Grant, Allocation]) -> Pool:
    slots = tuple(
        Slot(
            each.ID,
            None if each.Healthy else each.HealthDescription or "unhealthy",
            holders.get(Grant(group.Type, group.Name, each.ID)),
            each.Locality.PciBusID.rstrip("\0") if each.Locality else "",
        )
        for each in group.Instances or ()
    )
    attributes = {name: _attribute(value) for name, value in (group.Attributes or {}).items()}
    return Pool(node.Name, group.Type, group.Name, attributes, slots)


def _attribute(answer: Mapping[str, Any]) -> Attribute:
    kinds = {"Int": int, "Float": float, "Bool": bool, "String": str}
    values = (kind(answer[key]) for key, kind in kinds.items() if answer.get(key) is not None)
    return Attribute(next(values, ""), answer.get("Unit") or "")
