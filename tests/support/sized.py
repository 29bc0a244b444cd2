"""A node that has sized devices, as it sees itself and as the servers see it, with no cluster."""

from dataclasses import replace
from typing import NamedTuple

import msgspec

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.node import Node
from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.offers.summary import summarize, summary_of
from nomad_gpu.core.on_demand.reporting import report_of
from nomad_gpu.core.records import AppliedLayout, Intent, MadeToOrder, Observed, OnDemand
from nomad_gpu.core.sharing.budgets import usages
from nomad_gpu.core.sharing.modes import share_mode_for
from nomad_gpu.core.sharing.naming import DeviceName, Naming
from nomad_gpu.model import Epoch, Scan
from nomad_gpu.workflows.overview import Overview
from support.planning import gpu, host, limits_of

UNITS = {"match": ["NVIDIA L4"], "memory_unit": "1GiB", "on_demand": True}
BOTH = {"mig_on_demand": [{}], "share": [UNITS]}
UNDER_MPS = {"share": [UNITS | {"mps": True}]}


class Machine(NamedTuple):
    here: Overview
    node: Node


def naming(*types, units=0):
    names = (DeviceName(each, types[:at].count(each) + 1) for at, each in enumerate(types))
    return Naming(tuple(sorted(names)), tuple(range(1, units + 1)))


def machine(name, cards, config, named=None, is_held=lambda grant: False, intent=None):
    """`cards` has models, or models with layouts. `named` has a Naming by a device's place.

    A named device is shared if a share block matches it.
    """
    cards = [(each, None) if isinstance(each, str) else each for each in cards]
    gpus = [
        gpu(f"GPU-{name}-{at}", at, kind, layout, pci_bus_id=f"0000:0{at}:00.0")
        for at, (kind, layout) in enumerate(cards)
    ]
    config, intent, boot = parse_config(config), intent or Intent(), Epoch().boot
    devices = [device for each in gpus for device in each.devices]
    for at, names in (named or {}).items():
        uuid, mode = devices[at].uuid, share_mode_for(devices[at], config)
        intent.made_to_order[uuid] = MadeToOrder(names, mode, boot)
        if mode.unit_mib:
            intent.shared_on_demand[uuid] = boot
    made = {each.uuid: AppliedLayout(each.partitions, Epoch()) for each in gpus}
    stored = Observed(on_demand=OnDemand(frozenset(made), made=made))
    observed = advance(stored, intent, News(Scan(tuple(gpus))), config, 0.0).observed
    inventory = build_inventory(observed, config, intent)
    holders = [
        Allocation(f"id-{n}", "default", f"job-{n}", "main", f"job-{n}", "batch", (grant,))
        for n, grant in enumerate(filter(is_held, inventory.health))
    ]
    summaries = [summary_of(c, observed, intent, inventory, config, 0) for c in observed.cards]
    in_use = usages(holders, observed.devices, (), {})
    groups = []
    for group in inventory.groups:
        ids = [DeviceId(o.id, o.unavailable, None, o.device.gpu.pci_bus_id) for o in group.offers]
        groups.append(DeviceGroup(name, group.type, group.name, group.attributes, tuple(ids)))
    report = report_of(observed, intent, inventory, config, limits_of(gpus), "life")
    node = host(name, (), groups, report=report if config.has_on_demand else None)
    node = replace(node, summary_text=summarize(observed, intent, inventory, config, (), 0))
    here = Overview(observed, intent, inventory, summaries, {}, in_use, {}, [], [])
    return Machine(here, node.running([replace(each, node=name) for each in holders]))


def of_an_older_release(node):
    models = tuple(msgspec.structs.replace(m, takes_names=False) for m in node.report.models)
    return replace(node, report=msgspec.structs.replace(node.report, models=models))
