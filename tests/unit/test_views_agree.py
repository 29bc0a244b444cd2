"""Every view counts a device the same way, and a card that is being reshaped is no trouble."""

import json
import random
from collections import Counter
from dataclasses import replace

import pytest
from support.controllers import allocation
from support.released import RELEASED

from nomad_gpu.cli.views.gpus import full
from nomad_gpu.cli.views.nodes import nodes_table, top_table
from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.fleet.room import IdCounts
from nomad_gpu.cluster.node import HASHICORP, Node
from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.offers.inventory import SUMMARY_ATTRIBUTE, build_inventory
from nomad_gpu.core.offers.summary import summarize, summary_of
from nomad_gpu.core.records import Cordon, Intent, Observed, OnDemand, Repartition
from nomad_gpu.core.sharing.budgets import usages
from nomad_gpu.model import Event, EventType, Gpu, MigDevice, Scan
from nomad_gpu.workflows.cluster.fleet import FleetSurvey, too_new
from nomad_gpu.workflows.overview import Overview
from nomad_gpu.workflows.reports import as_builtins
from nomad_gpu.workflows.reports.fleet import capacity_report, fleet_health, node_rows
from nomad_gpu.workflows.reports.gpus import local_gpus, node_gpus

NAMES = {"node.unique.id": "id", "node.pool": "default", "node.datacenter": "dc1"}
STATES = ("used", "free", "set_aside", "out_of_service")
BROKEN, RESHAPED = ("faulty", "cordoned", "stalled"), ("changing", "withdrawn")


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")


def gpu_at(index, instances):
    migs = [MigDevice(f"MIG-{index}-{n}", n, None, "1g.5gb", n + 1) for n in range(instances or 0)]
    migs = tuple(replace(mig, memory_mib=5000) for mig in migs)
    gpu = Gpu(f"GPU-{index}", index, "A100", pci_bus_id=f"0000:0{index}:00.0", memory_mib=40000)
    return replace(gpu, mig_enabled=instances is not None, mig_devices=migs)


def both_sides(gpus, conditions, chance, share=(), held=0.5):
    """One machine as it sees itself and as the servers see it. `conditions` has each GPU's."""
    config, intent, events = parse_config({"share": list(share)}), Intent(), []
    for gpu, own in zip(gpus, conditions, strict=True):
        if "faulty" in own:
            events.append(Event(gpu.uuid, EventType.XID, 119))
        if "cordoned" in own:
            intent.cordons[gpu.uuid] = Cordon("fan", 5)
    observed = advance(Observed(), intent, News(Scan(gpus), events=events), config, 9).observed
    withdrawn = {}
    for gpu, own in zip(gpus, conditions, strict=True):
        if {"changing", "stalled"} & own:
            kept = frozenset(each.uuid for each in gpu.devices[1:] if chance.random() < 0.5)
            intent.changes[gpu.uuid] = Repartition(None, (), kept, 1, "", stalled="stalled" in own)
        if "withdrawn" in own:
            offers = build_inventory(observed, config, intent).offers_of(gpu)
            withdrawn[chance.choice([offers[-1].id, offers[0].device.uuid])] = "mark"
    observed = replace(observed, on_demand=OnDemand(withdrawn=withdrawn))
    inventory = build_inventory(observed, config, intent)
    grants = [grant for grant in inventory.health if chance.random() < held]
    holders = [allocation(f"job-{n}", grant) for n, grant in enumerate(grants)]
    summaries = [summary_of(c, observed, intent, inventory, config, 0) for c in observed.cards]
    in_use = usages(holders, observed.devices, (), {})
    here = Overview(observed, intent, inventory, summaries, {}, in_use, {}, [], [])
    groups = []
    for group in inventory.groups:
        ids = [DeviceId(o.id, o.unavailable, None, o.device.gpu.pci_bus_id) for o in group.offers]
        groups.append(DeviceGroup("node", group.type, group.name, group.attributes, tuple(ids)))
    text = summarize(observed, intent, inventory, config, (), 0)
    node = Node("node", tuple(groups), attributes=NAMES, summary_text=text)
    return local_gpus(here), node.running(holders)


def counts_by_device(gpus):
    return {each.uuid: each.counts for gpu in gpus for each in gpu.devices}


@pytest.mark.parametrize("seed", range(6))
def test_the_views_agree(seed):
    chance = random.Random(seed)
    for _ in range(50):
        gpus = tuple(gpu_at(index, chance.choice([None, 1, 3])) for index in range(3))
        conditions = [{c for c in BROKEN + RESHAPED if chance.random() < 0.2} for _ in gpus]
        share = chance.choice([[], [{"replicas": 3}], [{"memory_unit": "2GiB"}]])
        worth = 2048 if "memory_unit" in str(share) else 1
        here, node = both_sides(gpus, conditions, chance, share)
        there, found = node_gpus(node), FleetSurvey([node], [])
        (row,), capacity = node_rows(found).nodes, capacity_report(found).capacity

        devices = counts_by_device(here.gpus)
        assert devices == counts_by_device(there.gpus)
        ours, theirs = ({d.uuid: d.span for g in s.gpus for d in g.devices} for s in (here, there))
        assert ours == theirs
        for state in STATES:
            on_devices = worth * sum(getattr(counts, state) for counts in devices.values())
            assert sum(getattr(row, state).values()) == on_devices
            assert sum(getattr(each, state) for each in capacity) == on_devices
        for each in (*devices.values(), *capacity):
            in_states = sum(getattr(each, state) for state in STATES)
            assert each.total == in_states - each.out_of_service_in_use
        assert sum(row.used.values()) == worth * len(node.allocations)

        _, line = top_table([(node, row)], with_jobs=False)
        marks = Counter(line.plain.split()[1])
        assert marks["x"] + marks["X"] == sum(bool(c.out_of_service) for c in devices.values())
        assert marks["#"] + marks["+"] + marks["X"] == sum(bool(c.used) for c in devices.values())

        broken = [index for index, own in enumerate(conditions) if own & set(BROKEN)]
        assert [gpu.index for gpu in fleet_health(found).gpus] == broken
        assert row.faulty == any("faulty" in own for own in conditions)
        for ours, theirs, own in zip(here.gpus, there.gpus, conditions, strict=True):
            assert (ours.status, ours.activity) == (theirs.status, theirs.activity)
            assert any(d.counts.out_of_service for d in ours.devices) == (ours.index in broken)
            if ours.index not in broken:
                assert (str(ours.status), bool(ours.activity)) == ("healthy", bool(own))


def test_a_cordoned_device_that_a_job_holds_is_both_used_and_out():
    here, _ = both_sides((gpu_at(0, None),), [{"cordoned"}], random.Random(0), held=1)
    expected = IdCounts(total=1, used=1, out_of_service=1, out_of_service_in_use=1)
    assert counts_by_device(here.gpus) == {"GPU-0": expected}


@pytest.mark.parametrize("instances", [None, 0, 2])
def test_a_card_in_the_middle_of_a_change_says_so_and_is_healthy(instances):
    gpus = gpu_at(0, instances), gpu_at(1, None)
    here, node = both_sides(gpus, [{"changing"}, set()], random.Random(0))
    found = FleetSurvey([node], [])
    (row,), health = node_rows(found).nodes, fleet_health(found)
    assert (row.trouble, health.gpus) == ([], [])
    assert health.activity == ["node: GPU 0: re-partitioning to off"]
    for lines in (full(here.gpus, True), nodes_table([(node, row)])):
        text = "\n".join(line.plain for line in lines)
        assert "re-partitioning to off" in text and "out" not in text.lower().split()


def test_nodes_are_named_as_behind_or_too_new_by_their_format_numbers():
    _, current = both_sides((gpu_at(0, None),), [set()], random.Random(0))
    released = (RELEASED / "0.2.0/summaries.jsonl").read_text().splitlines()[0]
    foreign = DeviceGroup("node", "gpu", "L4", {}, (DeviceId("GPU-0"),))
    nodes = [
        current,
        replace(
            current, name="old", summary_text=json.loads(released)[SUMMARY_ATTRIBUTE]["String"]
        ),
        replace(current, name="new", summary_text='{"format": 2, "gpus": {}}'),
        replace(current, name="damaged", summary_text="{"),
        replace(current, name="silent", summary_text=""),
        replace(current, name="foreign", summary_text="", device_groups=(foreign,)),
    ]
    report = node_rows(FleetSurvey(nodes, []))
    rows = as_builtins(report)["nodes"]
    assert [row["name"] for row in rows if row["behind"]] == ["old"]
    assert [row["name"] for row in rows if row["too_new"]] == ["new"]
    assert [row["plugin"] for row in rows[2:]] == [None, None, None, HASHICORP]
    assert "behind this release: old;" in report.warnings[0]
    assert "shown of them: new;" in too_new(nodes)[0] and too_new(nodes[:2]) == []
    lines = [line.plain for line in nodes_table(list(zip(nodes, report.nodes, strict=True)))]
    assert "0.2.0 (behind)" in lines[2] and "? (newer)" in lines[3]


def test_an_instance_that_is_set_aside_is_no_trouble_even_if_its_card_has_no_bus_id():
    _, node = both_sides((gpu_at(0, 1),), [{"withdrawn"}], random.Random(0), held=0)
    found = FleetSurvey([node.with_ids(lambda group, each: replace(each, pci_bus_id=""))], [])
    assert fleet_health(found).gpus == []
    assert [each.set_aside for each in capacity_report(found).capacity] == [1]
