"""Device groups as the servers would list them, and requests for them, for `explain`'s rules."""

import re
from dataclasses import replace

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.job import Constraint, DeviceRequest
from nomad_gpu.cluster.node import Node
from nomad_gpu.core.allocations import Allocation, Amounts, Grant
from nomad_gpu.core.offers.inventory import Attribute

A100 = "NVIDIA A100-SXM4-40GB"
HOLDER = Allocation("12345678", "default", "holder", "main", "holder.main[0]")


def rule(attribute, operator, value):
    return Constraint(f"${{device.attr.{attribute}}}", operator, value)


def ask(*constraints, name="nvidia/gpu", count=1):
    return DeviceRequest(name, count, constraints)


def _uuids(model, cards):
    """Such as GPU-L4-00000, from the last word of the model."""
    return [f"GPU-{re.split('[ -]', model)[-1]}-{card:05}" for card in range(cards)]


def _pool(kind, name, ids, mib, node="node", held=False, unavailable=None, bus="", **more):
    values = {"mig": "mig_profile" in more, "driver_version": "580.95.05", **more}
    attributes = {key: Attribute(value) for key, value in values.items()}
    slots = tuple(DeviceId(each, unavailable, HOLDER if held else None, bus) for each in ids)
    return DeviceGroup(node, kind, name, attributes | {"memory": Attribute(mib, "MiB")}, slots)


def whole(model, mib, cards=1, **more):
    return _pool("gpu", model, _uuids(model, cards), mib, model=model, **more)


def mig(profile, mib, count, model=A100, bus="0000:07:00.0", **more):
    """The instances of one card."""
    ids, name = [f"MIG-{number:08}" for number in range(count)], f"{model} MIG {profile}"
    return _pool("gpu", name, ids, mib, bus=bus, model=model, mig_profile=profile, **more)


def replicas(model, mib, cards=1, mps=False):
    """The two groups of cards that have two replicas each."""
    pools = []
    for number in (1, 2):
        ids = [f"{uuid}::{number}-of-2" for uuid in _uuids(model, cards)]
        more = {"model": model, "mps": mps, "replica": number, "replicas": 2}
        pools.append(_pool("gpu-shared", f"{model} replica {number} of 2", ids, mib // 2, **more))
    return pools


def units(model, count, cards=1, unit_mib=1024, mps=False):
    """One group of memory units for each card."""
    pools = []
    for uuid in _uuids(model, cards):
        ids = [f"{uuid}::{unit_mib}mib-{number}" for number in range(1, count + 1)]
        more = {"model": model, "mps": mps, "uuid": uuid}
        pools.append(_pool("gpu-memory", f"{model} {uuid}", ids, unit_mib, **more))
    return pools


def nodes_with(groups):
    """The nodes of those groups, on each of which HOLDER has what is held."""
    nodes = []
    for name in dict.fromkeys(group.node for group in groups):
        own = tuple(group for group in groups if group.node == name)
        grants = tuple(Grant(g.type, g.name, i.id) for g in own for i in g.ids if i.holder)
        facts = {"node.unique.id": name, "node.datacenter": "dc1", "node.pool": "default"}
        node = Node(name, own, "", frozenset(["exec"]), facts, Amounts(1000, 1000, 1000))
        nodes.append(node.running([replace(HOLDER, node=name, grants=grants)] if grants else []))
    return nodes
