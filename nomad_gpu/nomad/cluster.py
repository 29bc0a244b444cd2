"""Reads every node's GPUs, and who holds them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

import msgspec

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.node import Node, with_allocations
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.cluster.usage.from_allocations import HeldSpan
from nomad_gpu.core.allocations import Allocation, Amounts
from nomad_gpu.core.offers.inventory import SUMMARY_ATTRIBUTE, Attribute
from nomad_gpu.errors import ForbiddenError, NomadError
from nomad_gpu.nomad.allocation_answer import ALIVE_STATUSES, AllocationAnswer
from nomad_gpu.nomad.http import NomadHttp, any_server
from nomad_gpu.nomad.isolation import by_itself
from nomad_gpu.nomad.node_answer import DevicesAnswer, ResourcesAnswer

_NODES_A_PAGE, _IDS_A_PAGE, _ALLOCATIONS_A_PAGE = 200, 2000, 5000  # each page is a few MB
_WITH_TASKS_A_PAGE = 1000  # allocations, each with its tasks' events
_MOST_IN_A_FILTER = 20  # nodes; the servers try each name on every allocation
# The same as `AllocationAnswer.is_alive`, for lists that leave out the tasks.
_ALIVE_FILTER = " or ".join(
    [
        *(f'ClientStatus == "{status}"' for status in ALIVE_STATUSES),
        '(ClientStatus == "failed" and (any TaskStates as _, task { task.State != "dead" }))',
    ]
)


class _Driver(msgspec.Struct):
    """A task driver on a node."""

    Healthy: bool = False


class _BareNode(msgspec.Struct):
    """What the servers require of every node. The rest is as its own agent and plugins say."""

    ID: str
    Name: str
    Datacenter: str
    Status: str
    SchedulingEligibility: str


class _FullNode(_BareNode):
    """A node, with what the scheduler looks at."""

    NodeClass: str = ""
    NodePool: str = "default"
    Drain: bool = False
    Drivers: dict[str, _Driver] | None = None
    NodeResources: ResourcesAnswer | None = None
    ReservedResources: ResourcesAnswer | None = None
    HostVolumes: dict[str, object] | None = None
    Attributes: dict[str, str] | None = None  # these two are not in the list of nodes
    Meta: dict[str, str] | None = None


class _NodeId(msgspec.Struct):
    """A node in a list, where only which one it is matters."""

    ID: str


def read_gpu_nodes(
    http: NomadHttp, stale: bool = True, also: Callable[[Node], bool] = lambda node: False
) -> list[Node]:
    """The nodes that offer GPUs or cannot be read, and `also` some others, with their allocations.

    They are from any server if `stale`, or else from the leader.
    """
    nodes = [n for n in read_nodes(http, stale) if n.device_groups or n.is_unreadable or also(n)]
    alive = _allocations(http, nodes, _ALIVE_FILTER, stale)
    return with_allocations(nodes, (each.translated() for each in alive))


def read_nodes(http: NomadHttp, stale: bool = True) -> list[Node]:
    """Every node by name, with GPUs or without, as if nothing ran on it."""
    query = {"resources": "true", **any_server(stale)}
    listed = http.each("/v1/nodes", msgspec.Raw, _NODES_A_PAGE, **query)
    nodes = {node.id: node for node in map(_listed_node, listed)}
    return sorted(nodes.values(), key=lambda node: node.name)


def _listed_node(answer: msgspec.Raw) -> Node:
    """A node in the list. One that cannot be read takes no work, and says why."""
    try:
        return _translated(msgspec.json.decode(answer, type=_FullNode))
    except (ValueError, TypeError, msgspec.DecodeError) as error:
        closed = f"cannot be read: {error}"
    try:
        bare = msgspec.structs.asdict(msgspec.json.decode(answer, type=_BareNode))
    except (ValueError, msgspec.DecodeError) as error:
        raise NomadError(f"the list of nodes is not as Nomad gives it: {error}") from None
    return replace(_translated(_FullNode(**bare)), closed=closed, is_unreadable=True)


def with_holders(http: NomadHttp, nodes: Sequence[Node]) -> list[Node]:
    """Those nodes with the allocations that hold their devices, from any server."""
    alive = _allocations(http, nodes, _ALIVE_FILTER, stale=True)
    return with_allocations(
        nodes, (holder for each in alive if (holder := each.as_holder()).grants)
    )


def read_moved(http: NomadHttp, nodes: Sequence[Node]) -> list[Allocation]:
    """The allocations with devices that were moved off those nodes, and that Nomad still has."""
    stopped = _allocations(http, nodes, 'DesiredStatus == "stop"', stale=True)
    return [each for answer in stopped if (each := answer.translated()).moved and each.grants]


def read_held_spans(http: NomadHttp) -> list[HeldSpan]:
    """Every allocation with devices that Nomad still has, alive or not, from any server."""
    query = {"namespace": "*", "resources": "true", **any_server(True)}
    found = {}
    for answer in http.each("/v1/allocations", AllocationAnswer, _WITH_TASKS_A_PAGE, **query):
        if (holder := answer.as_holder()).grants:
            began = answer.CreateTime / 1e9
            found[answer.ID] = HeldSpan(holder, began, answer.ended_at(), answer.EvalID)
    return list(found.values())


def read_some_nodes(http: NomadHttp, node_ids: Collection[str]) -> list[Node]:
    """Those nodes with their attributes and meta, from the leader, less any that it cannot give."""
    nodes = []
    for node_id in node_ids:
        with suppress(UnjudgedError):
            nodes.append(_translated(by_itself(http, partial(_whole, http, node_id, stale=False))))
    nodes.sort(key=lambda node: node.name)
    alive = _allocations(http, nodes, _ALIVE_FILTER, stale=False, most_named=len(nodes))
    return with_allocations(nodes, (each.translated() for each in alive))


def read_attributes(http: NomadHttp, node_id: str, stale: bool) -> Mapping[str, str]:
    """One node's facts, with its attributes and meta."""
    return _translated(_whole(http, node_id, stale)).attributes


def read_node_ids(http: NomadHttp, which: str, stale: bool) -> set[str]:
    """The ids of the nodes that a filter lets through."""
    nodes = http.each("/v1/nodes", _NodeId, _IDS_A_PAGE, filter=which, **any_server(stale))
    return {node.ID for node in nodes}


def _whole(http: NomadHttp, node_id: str, stale: bool) -> _FullNode:
    return http.get(f"/v1/node/{quote(node_id)}", _FullNode, **any_server(stale))


def _allocations(
    http: NomadHttp,
    nodes: Sequence[Node],
    which: str,
    stale: bool,
    most_named: int = _MOST_IN_A_FILTER,
) -> Iterator[AllocationAnswer]:
    """The allocations on those nodes that a filter lets through.

    With more than `most_named` nodes, the servers send the whole cluster's.
    """
    if not nodes:
        return
    node_ids, seen = {node.id for node in nodes}, set()
    if len(node_ids) <= most_named:
        on_them = " or ".join(f'NodeID == "{node_id}"' for node_id in sorted(node_ids))
        which = f"({on_them}) and ({which})"
    query = {"namespace": "*", "resources": "true", "task_states": "false", **any_server(stale)}
    try:
        for answer in http.each(
            "/v1/allocations", AllocationAnswer, _ALLOCATIONS_A_PAGE, filter=which, **query
        ):
            if answer.NodeID in node_ids and answer.ID not in seen:
                seen.add(answer.ID)
                yield answer
    except ForbiddenError:  # as with any namespace that it cannot read, which callers warn of
        return


def _translated(node: _FullNode) -> Node:
    closed = ""
    if node.Status != "ready":
        closed = f"is {node.Status}"
    elif node.Drain:
        closed = "is draining"
    elif node.SchedulingEligibility != "eligible":
        closed = f"is ineligible; run `nomad node eligibility -enable {node.ID[:8]}`"
    attributes = {f"attr.{key}": value for key, value in (node.Attributes or {}).items()}
    attributes |= {f"meta.{key}": value for key, value in (node.Meta or {}).items()}
    attributes |= {
        "node.unique.id": node.ID,
        "node.unique.name": node.Name,
        "node.datacenter": node.Datacenter,
        "node.class": node.NodeClass,
        "node.pool": node.NodePool,
    }
    resources = node.NodeResources or ResourcesAnswer()
    groups = [_pool(node, group) for group in resources.ours()]
    reserved = (node.ReservedResources or ResourcesAnswer()).amounts()
    drivers = frozenset(name for name, driver in (node.Drivers or {}).items() if driver.Healthy)
    return Node(
        node.Name,
        tuple(sorted(groups, key=lambda device_group: device_group.full_name)),
        closed,
        drivers,
        attributes,
        Amounts(*(has - keeps for has, keeps in zip(resources.amounts(), reserved, strict=True))),
        frozenset(node.HostVolumes or ()),
        status=node.Status,
        core_mhz=resources.Cpu.CpuShares // max(resources.Cpu.TotalCpuCores, 1),
        summary_text=_summary_in(resources.ours()),
    )


def _summary_in(groups: Sequence[DevicesAnswer]) -> str:
    for group in groups:
        if answer := (group.Attributes or {}).get(SUMMARY_ATTRIBUTE):
            return str(_attribute(answer).value)
    return ""


def _pool(node: _FullNode, group: DevicesAnswer) -> DeviceGroup:
    ids = tuple(
        DeviceId(
            each.ID,
            None if each.Healthy else each.HealthDescription or "unhealthy",
            pci_bus_id=each.Locality.PciBusID.rstrip("\0") if each.Locality else "",
        )
        for each in group.Instances or ()
    )
    attributes = {
        name: _attribute(value)
        for name, value in (group.Attributes or {}).items()
        if name != SUMMARY_ATTRIBUTE
    }
    return DeviceGroup(node.Name, group.Type, group.Name, attributes, ids)


def _attribute(answer: Mapping[str, Any]) -> Attribute:
    kinds = {"Int": int, "Float": float, "Bool": bool, "String": str}
    values = (kind(answer[key]) for key, kind in kinds.items() if answer.get(key) is not None)
    return Attribute(next(values, ""), answer.get("Unit") or "")
