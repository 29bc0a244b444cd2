"""When a node's stored names hold, lapse and are taken back, so that nothing is booked twice."""

from dataclasses import replace

import pytest
from support.planning import WHOLE_GPU, demand, gpu, sized
from support.pools import ask
from support.sized_planning import UNITS, Machine

from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.on_demand.following import change_for, in_the_way, without_old_names
from nomad_gpu.core.on_demand.recording import held_as_before, note_adopted
from nomad_gpu.core.records import AppliedLayout, Intent, Observed, Repartition
from nomad_gpu.core.requests import Operation, Request, Run, Source
from nomad_gpu.model import Epoch, MigDevice, Scan


class Plugin:
    """The passes of a machine's plugin, which remembers what it has seen."""

    def __init__(self, machine):
        machine.look()
        self.machine, self.observed = machine, machine.observed

    def offers(self, config=None, allocations=None, **news):
        """The types that are in service after a pass. Without allocations, Nomad has not spoken."""
        config = self.machine.config if config is None else parse_config(config)
        all_visible, intent = allocations is not None, self.machine.intent
        news = News(
            Scan(self.machine.gpus()), allocations=allocations, all_visible=all_visible, **news
        )
        self.observed = advance(self.observed, intent, news, config, 1.0).observed
        return {each.type for each in build_inventory(self.observed, config, intent).schedulable}

    def adopt(self, all_visible=True):
        holders, intent = list(self.machine.held.values()), self.machine.intent
        intent.revision += 1
        found = held_as_before(self.observed, holders, all_visible, self.machine.config)
        note_adopted(intent, found)


@pytest.mark.parametrize(
    ("kind", "text", "meanwhile", "usual"),
    [
        ("h100", "gpu@train", {}, "gpu"),
        ("l4", "10GB", {"share": [{"memory_unit": "1GiB"}]}, "gpu-memory"),
    ],
)
def test_a_name_that_has_lapsed_does_not_return_with_the_config(kind, text, meanwhile, usual):
    machine = Machine(kind, share=[UNITS | {"match": ["*L4"]}])
    machine.run("gone", sized(text))
    plugin = Plugin(machine)
    assert plugin.offers(meanwhile, allocations=[]) == {usual}
    assert plugin.offers() == {usual}, "a job may have it under that type by now"


def test_a_name_that_has_lapsed_is_taken_back_for_its_holder():
    machine = Machine("h100")
    machine.run("holder", sized("gpu@train"))
    plugin, holders = Plugin(machine), list(machine.held.values())
    assert plugin.offers({}, holders) == set()
    plugin.offers(allocations=holders)
    plugin.adopt()
    assert plugin.offers(allocations=holders) == {"gpu@train"}


def test_names_are_taken_back_only_when_every_holder_is_in_view():
    machine = Machine("l4", share=[UNITS])
    machine.run("seen", sized("5GB"))
    machine.run("hidden", sized("6GB"))
    plugin, hidden = Plugin(machine), machine.held.pop("hidden")
    machine.intent = Intent()
    plugin.offers()
    plugin.adopt(all_visible=False)
    assert plugin.offers() == set()
    machine.held["hidden"] = hidden
    plugin.adopt()
    assert plugin.offers(allocations=list(machine.held.values())) == {"5GB", "6GB"}


@pytest.mark.parametrize(
    ("kind", "request_"),
    [
        ("h100", sized("gpu@train")),
        ("l4", sized("10GB")),
        ("l4", ask(name="nvidia/gpu-memory")),
        ("l4", WHOLE_GPU),
    ],
)
def test_with_its_state_lost_a_card_in_use_is_not_offered_until_nomad_has_spoken(kind, request_):
    machine = Machine(kind, share=[UNITS | {"match": ["*L4"]}])
    machine.run("holder", request_)
    plugin, holders = Plugin(machine), list(machine.held.values())
    plugin.observed, machine.intent = Observed(), Intent()
    assert plugin.offers(in_use={machine.gpus()[0].uuid}, awaits_nomad=True) == set()
    plugin.offers(allocations=holders)
    plugin.adopt()
    assert plugin.offers(allocations=holders) == {request_.parts[1]}


def test_a_card_from_another_plugin_stays_in_service_where_nomad_never_answers():
    plugin = Plugin(Machine("h100"))
    plugin.observed = Observed()
    plugin.offers(in_use={"GPU-n0"}, awaits_nomad=True)
    assert plugin.offers() == {"gpu"}


def test_compute_instances_are_not_each_promised_the_memory_that_they_have_in_common():
    class Subdivided(Machine):
        def gpus(self):
            card = gpu("GPU-n0", layout={0: "3g.40gb"})
            parts = [MigDevice(f"MIG-{n}", n, None, "1c.3g.40gb", 0, n, 1, 40448) for n in range(3)]
            (partition,) = card.partitions
            partitions = (replace(partition, compute=(1, 1, 1)),)
            return (replace(card, mig_devices=tuple(parts), partitions=partitions),)

    machine = Subdivided("h100", mig_on_demand=[], share=[UNITS])
    assert machine.run("large", sized("30GB")) is None
    assert machine.run("third", sized("13GB"))


def test_a_share_is_not_removed_once_a_job_has_landed_on_it():
    machine = Machine("l4", share=[UNITS])
    for job, text in {"stays": "5GB", "late": "15GB"}.items():
        machine.run(job, sized(text))
    late, node = machine.held.pop("late"), machine.look()
    (order,) = (
        plan([node], [demand("j", sized("9GB"))], PlannerMemory(), 0).orders["n"].cards.values()
    )
    change = change_for(machine.gpus()[0], node.report.cards[0], node.report.models[0], order)
    assert in_the_way(change, machine.observed, [machine.held["stays"], late]) == late


@pytest.mark.parametrize("is_kept", [True, False])
def test_a_name_outlasts_an_operators_layout_only_on_an_instance_that_is_kept(is_kept):
    machine = Machine("h100")
    machine.run("holder", sized("40GB"))
    plugin, (card,), intent = Plugin(machine), machine.gpus(), machine.intent
    holders = list(machine.held.values()) if is_kept else []
    kept = frozenset(each.grants[0].uuid for each in holders)
    run = Run("run", Request(Operation.REPARTITION, (), Source.OPERATOR, False))
    intent.changes[card.uuid] = Repartition(card.layout, card.layout, kept, 0, "", True, run=run)
    plugin.offers(allocations=holders)
    intent.changes, intent.layouts = {}, {card.uuid: AppliedLayout(card.layout, Epoch())}
    assert plugin.offers(allocations=holders) == {"40GB" if is_kept else "gpu-mig"}
    assert without_old_names(card, plugin.observed, holders, machine.config) is None
    change = without_old_names(card, plugin.observed, [], machine.config)
    assert (change.to_withdraw if change else set()) == kept
