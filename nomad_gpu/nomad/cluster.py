"""Reads every node's GPUs, and who holds them."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import quote

import msgspec

from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.offers.inventory import Attribute
from nomad_gpu.core.scheduling.cluster import Host, Pool, Slot
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.responses import (
    ALIVE_STATUSES,
    AllocationAnswer,
    DevicesAnswer,
    ResourcesAnswer,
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
    Attributes: dict[str, str] | None = None  # these two are not in the list of nodes
    Meta: dict[str, str] | None = None


def read_hosts(
    http: NomadHttp,
    with_facts: bool = False,
    counts: Callable[[Allocation], bool] = lambda allocation: True,
) -> list[Host]:
    """The nodes that have GPUs.

    `with_facts` adds their attributes and meta, at the cost of a request for each node. The devices
    of an allocation that `counts` rejects are taken to be free.
    """
    listed = http.get("/v1/nodes", list[_Node], resources="true")
    nodes = [node for node in listed if node.NodeResources and node.NodeResources.ours()]
    if with_facts:
        with ThreadPoolExecutor(4) as threads:
            nodes = list(threads.map(lambda n: http.get(f"/v1/node/{quote(n.ID)}", _Node), nodes))
    holders = {
        (answer.NodeID, grant): allocation
        for answer in _alive(http)
        if counts(allocation := answer.translated())
        for grant in allocation.grants
    }
    return [_host(node, holders) for node in sorted(nodes, key=lambda node: node.Name)]


def _alive(http: NomadHttp) -> list[AllocationAnswer]:
    query = {"namespace": "*", "resources": "true", "task_states": "false"}
    try:
        return http.get("/v1/allocations", list[AllocationAnswer], filter=_ALIVE_FILTER, **query)
    except NomadError as error:
        if error.status != 403:
            raise
        return []  # as with any namespace that it cannot read, which callers warn of


def _host(node: _Node, holders: Mapping[tuple[str, Grant], Allocation]) -> Host:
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
    groups = node.NodeResources.ours() if node.NodeResources else []
    pools = [_pool(node, group, holders) for group in groups]
    drivers = frozenset(name for name, driver in (node.Drivers or {}).items() if driver.Healthy)
    return Host(node.Name, tuple(sorted(pools, key=lambda p: p.full_name)), closed, drivers, facts)


def _pool(
    node: _Node, group: DevicesAnswer, holders: Mapping[tuple[str, Grant], Allocation]
) -> Pool:
    slots = tuple(
        Slot(
            each.ID,
            None if each.Healthy else each.HealthDescription or "unhealthy",
            holders.get((node.ID, Grant(group.Type, group.Name, each.ID))),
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
