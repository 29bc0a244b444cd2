"""The views, the stats and `usage` count each MiB of a card that has sized devices once."""

import random
from dataclasses import replace

import pytest
from support.sized import BOTH, machine, naming

from nomad_gpu.cli.devices import _capacity_lines
from nomad_gpu.cli.views.gpus import compact, full
from nomad_gpu.cli.views.nodes import LEGEND, nodes_table, top_table
from nomad_gpu.cluster.fleet.room import capacities, largest_fit
from nomad_gpu.cluster.scheduling import future
from nomad_gpu.cluster.usage.from_allocations import HardwareSizes, HeldSpan, hours_of
from nomad_gpu.cluster.usage.hours import Period
from nomad_gpu.config import parse_config
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.offers.stats import SUMMARY, Holder, Outline, stats_by_id
from nomad_gpu.core.records import Cordon, Intent
from nomad_gpu.core.usage.parts import parts_held
from nomad_gpu.daemon.metrics import _device_samples
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.workflows.reports.fleet import node_row
from nomad_gpu.workflows.reports.gpus import local_gpus, node_gpus

OF_AN_L4 = 22 * 1024
STATES = ("used", "free", "spare", "set_aside", "out_of_service")
MIXED = {0: naming("11GiB@web", "4GiB", "4GiB", units=2)}


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")


def text_of(lines):
    return " ".join(" ".join(line.plain for line in lines).split())


def mixed():
    return machine("node", ["l4"], BOTH, MIXED, lambda grant: grant.type == "11GiB@web")


@pytest.mark.parametrize("seed", range(40))
def test_every_view_counts_all_of_a_shared_card_once(seed):
    chance = random.Random(seed)
    types = chance.choices(["100MiB", "1GB@a", "3GiB", "5GB@b"], k=chance.randint(1, 3))
    named = {0: naming(*types, units=chance.randint(0, 4))}
    intent = Intent(cordons={"GPU-node-0": Cordon("fan", 5)} if seed % 4 == 0 else {})
    here, node = machine("node", ["l4"], BOTH, named, lambda _: chance.random() < 0.5, intent)
    (ours,), (theirs,) = local_gpus(here).gpus[0].devices, node_gpus(node).gpus[0].devices
    for field in ("memory", "counts", "sized", "type", "memory_mib", "unavailable"):
        assert getattr(ours, field) == getattr(theirs, field)
    memory, row = ours.memory, node_row(node)
    in_states = sum(getattr(memory, state) for state in STATES) - memory.out_of_service_in_use
    assert memory.total == in_states == OF_AN_L4
    assert memory.used == sum(each.budget_mib for each in here.usages)
    for state in STATES:
        assert sum(getattr(row, state).values()) == getattr(memory, state)
    assert sum(each.total for each in capacities([node])) == OF_AN_L4
    assert (row.largest_fit.memory_mib if row.largest_fit else 0) == memory.free + memory.spare

    spans = [HeldSpan(each, 0, 3600) for each in node.allocations]
    hours, warnings = hours_of(spans, Period(0, 3600), HardwareSizes([node]), {})
    assert [each.held for each in hours] == pytest.approx(parts_held(here.usages))
    assert sum(each.held for each in hours) == pytest.approx(memory.used / OF_AN_L4)
    assert not warnings and all(each.model == "NVIDIA L4" for each in hours)


def test_a_share_counts_the_same_once_its_card_is_given_back():
    spans = [HeldSpan(each, 0, 3600) for each in mixed().node.allocations]
    sizes = HardwareSizes([machine("node", ["l4"], BOTH).node])
    assert [each.held for each in hours_of(spans, Period(0, 3600), sizes, {})[0]] == [0.5]


def test_what_is_shown_of_a_card_with_shares_and_units():
    here, node = mixed()
    for gpus in (local_gpus(here).gpus, node_gpus(node).gpus):
        text = text_of(full(gpus, with_ids=True))
        assert "23034 MiB" in text and "2 GiB free and 9 GiB spare, of 22 GiB" in text
        assert "(id-0) 11GiB@web" in text and "spare, and offered as 2 x 4GiB" in text
    shown = [(node, node_row(node))]
    assert "11 GiB 2 GiB 9 GiB 11 GiB on demand" in text_of(nodes_table(shown))
    assert "[+]" in text_of(top_table(shown, with_jobs=False))
    table = text_of(_capacity_lines(capacities([node]), ""))
    heading = "in GiB NODES TOTAL USED FREE SPARE ASIDE OUT"
    assert f"nvidia/gpu-memory, {heading} NVIDIA L4 1 3 0 2 1 0 0" in table
    assert f"nvidia/4GiB, {heading} NVIDIA L4 1 8 0 0 8 0 0" in table


@pytest.mark.parametrize("label", ["web", "x" * 40, "\u8a9e" * 25])
def test_the_views_of_labelled_devices_fit_in_80_columns(monkeypatch, label):
    monkeypatch.setenv("COLUMNS", "80")
    named = {0: naming(f"4GiB@{label}", "2GiB"), 1: naming(f"40GB@{label}")}
    cards = ["l4", ("h100", {0: "3g.40gb"})]
    here, node = machine("node", cards, BOTH, named, lambda grant: "@" in grant.type)
    for view in (_capacity_lines(capacities([node]), ""), full(local_gpus(here).gpus, True)):
        lines = list(view)
        assert max(line.cell_len for line in lines) <= 80
        assert f"4GiB@{label}" in text_of(lines) and f"40GB@{label}" in text_of(lines)


@pytest.mark.parametrize("aside", [[0], [1], [0, 1]])
def test_a_card_is_in_service_while_any_of_its_shares_is(aside):
    here, _ = machine("node", ["l4"], BOTH, {0: naming("4GiB", "2GiB")})
    ids = list(here.inventory.offers)
    on_demand = replace(here.observed.on_demand, withdrawn={ids[at]: "mark" for at in aside})
    observed = replace(here.observed, on_demand=on_demand)
    inventory = build_inventory(observed, parse_config(BOTH), here.intent)
    samples = _device_samples(Snapshot(inventory, observed, here.intent))
    assert [value for name, _, value in samples if name == "device_in_service"] == [aside != [0, 1]]


def test_an_idle_labelled_device_is_spare_and_not_free():
    cards = ["h100", ("h100", {0: "1g.20gb"})]
    here, node = machine("node", cards, BOTH, {0: naming("gpu@train"), 1: naming("20GB")})
    row = node_row(node)
    assert (row.spare["gpus"], row.spare["instances"], sum(row.free.values())) == (1, 1, 0)
    assert (row.largest_fit.device, row.largest_fit.on_demand) == ("nvidia/81559MiB", True)
    assert "[s][s]" in text_of(top_table([(node, row)], with_jobs=False))
    assert "s spare" in LEGEND and len(LEGEND) <= 80
    assert "for gpu@train" in text_of(compact(local_gpus(here).gpus, with_bars=False))
    assert largest_fit(replace(node, closed="is down")) is None


@pytest.mark.parametrize("share", [{"memory_unit": "1GiB"}, {"replicas": 2}])
def test_another_node_s_shared_card_shows_its_memory(share):
    _, node = machine("node", ["l4"], {"share": [share]}, is_held=lambda _: True)
    assert node_gpus(node).gpus[0].devices[0].memory_mib == 23034
    (silent,) = node_gpus(replace(node, summary_text="")).gpus[0].devices
    assert OF_AN_L4 <= silent.memory_mib <= 23034


def test_a_new_layout_is_not_counted_on_to_keep_a_sized_name():
    here, node = machine("node", [("h100", {0: "1g.20gb"})], BOTH, {0: naming("20GB")})
    (gpu,), config = here.observed.gpus, parse_config(BOTH)
    emptied = future.without(node, {gpu.devices[0].uuid})
    after = future.with_layouts(emptied, [gpu], here.observed, here.intent, config)
    assert [group.type for group in after.device_groups] == ["gpu-mig"]


def test_the_stats_tell_free_units_from_idle_shares():
    here, _ = mixed()
    holders = [Holder(each.allocation.id, each.ids) for each in here.usages]
    stats = stats_by_id(here.inventory, Outline(holders, are_all=True), {})
    lines = {id_.partition("::")[2]: each[SUMMARY].value for id_, each in stats.items()}
    assert lines["1024mib-1"] == "2 of 22 units free (2048 MiB)"
    assert (
        lines["1024mib:4GiB:1"] == lines["1024mib:4GiB:2"] == "4096 MiB spare, for this type only"
    )
    assert [each["Not offered"].value for each in stats.values() if "Not offered" in each] == [1024]
