"""When links or the fabric take a card out of service, and what its group then says of itself."""

from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import planning

from nomad_gpu.config import parse_config
from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.health.assess import to_evacuate
from nomad_gpu.core.health.cautions import cautions
from nomad_gpu.core.health.faults import FABRIC, Fault, Health, Remedy
from nomad_gpu.core.health.links import FABRIC_WAIT
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.records import Cordon, Intent, LogPosition, Observed, OnDemand, Reset
from nomad_gpu.core.topology.warnings import links_down
from nomad_gpu.core.topology.wiring import TRAINING_WAIT
from nomad_gpu.model import (
    CUDA_NOT_READY,
    CUDA_STARTS,
    CUDA_UNTOLD,
    SWITCH,
    UNTOLD,
    Epoch,
    Event,
    EventType,
    Scan,
    Vitals,
)

UP, LONG = (SWITCH,) * 18, 10**4
MIG = None  # in place of a card's links


def address(index):
    return f"00000000:{0x10 + index:02X}:00.0"


def board(*links, **more):
    """A card for each of these. The first half are on NUMA node 0."""
    return [
        planning.gpu(
            f"GPU-{index}",
            index,
            layout={0: "7g.80gb"} if own is MIG else None,
            links=own,
            pci_bus_id=address(index),
            numa_node=2 * index // len(links),
            **more,
        )
        for index, own in enumerate(links)
    ]


def bridged(count, pairs):
    ends = ([address(sum(pair) - at) for pair in pairs if at in pair] for at in range(count))
    return board(*map(tuple, ends))


class Node:
    def __init__(self, gpus, stored=None, **config):
        self.observed, self.intent, self.now = stored or Observed(), Intent(), 1.0
        self.config = parse_config(config)
        self.see(gpus)

    def see(self, gpus, seconds=1, boot="", **news):
        """Makes a pass after that time, and returns the indexes of the faulty cards."""
        self.now += seconds
        news = News(Scan(tuple(gpus), epoch=Epoch(boot)), **news)
        self.observed = advance(self.observed, self.intent, news, self.config, self.now).observed
        return sorted(int(fault.gpu[-1]) for fault in self.observed.health.faults)

    def attribute(self, name):
        (group,) = build_inventory(self.observed, self.config, self.intent).groups
        return group.attributes[name].value if name in group.attributes else None

    @property
    def warnings(self):
        found = [*links_down(self.observed, self.config, self.now)]
        return [each.cause for each in found + cautions(self.observed.cards, self.config)]


def test_a_card_that_loses_its_links_is_out_at_once_and_until_one_is_up():
    node, dead = Node(board(UP, UP, UP)), board(UP, (), UP)
    assert (node.see(dead), node.attribute("nvlink")) == ([1], True)
    assert not to_evacuate(node.observed, HealthPolicy("evict"), LONG)
    node.intent.resets["GPU-1"] = Reset(node.now, LogPosition("", 0))
    assert node.see(dead) == node.see(dead, LONG, "second") == [1]
    assert node.see(board(UP, UP, UP), boot="second") == []


def test_links_that_were_never_up_are_judged_by_the_other_cards():
    dead = board((), UP, UP)
    node = Node(dead, group_by="nvlink")
    assert (node.see(dead, TRAINING_WAIT - 1), node.warnings) == ([], [])
    assert (node.see(dead), node.attribute("nvlink")) == ([0], True)


@pytest.mark.parametrize("before", ["mig", "reboot", "reset"])
def test_links_get_time_to_train(before):
    node, boot = Node(board(UP, UP)), "second" if before == "reboot" else ""
    if before == "mig":
        assert node.see(board(MIG, UP), LONG) == []
    elif before == "reset":
        node.intent.resets["GPU-0"] = Reset(node.now, LogPosition(boot, 0))
    assert node.see(board((), UP), LONG, boot) == []
    assert (node.see(board((), UP), TRAINING_WAIT - 1, boot), node.warnings) == ([], [])
    assert node.see(board((), UP), 1, boot) == [0]


def test_links_that_come_up_late_and_card_by_card_get_time_to_train():
    node = Node(board(UP, UP, UP))
    assert node.see(board((), (), ()), boot="second") == []
    assert node.see(board(UP, (), ()), LONG, "second") == []
    assert node.see(board(UP, UP, ()), TRAINING_WAIT - 1, "second") == []
    assert node.see(board(UP, UP, ()), 1, "second") == [2]


MESH = list(combinations(range(4), 2))
TWO_MODELS = [replace(gpu, name=gpu.uuid) for gpu in board(UP, ())]


@pytest.mark.parametrize(
    ("before", "after", "warned"),
    [
        (board(UP, UP), board(MIG, UP), ""),
        (board(UP, UP), board((UNTOLD,) * 18, UP), ""),  # asleep
        (board(UP, UP), board(UP[:9] + (UNTOLD,) * 9, UP), ""),
        (board(()), board(()), ""),
        (board((), ()), board((), ()), ""),
        (bridged(3, [(0, 1)]), bridged(3, [(0, 1)]), ""),
        (bridged(2, [(0, 1)]), board((), MIG), ""),
        (TWO_MODELS, TWO_MODELS, ""),
        (board(UP, UP), board((), ()), "NVLink is down between GPU 0 and the switches"),
        (bridged(4, [(0, 1), (2, 3)]), bridged(4, [(2, 3)]), "NVLink is down between GPU 0 and"),
        (bridged(4, MESH), bridged(4, MESH[1:]), "NVLink is down between GPU 0 and GPU 1"),
        (board(UP), board(UP[1:]), "1 of 18 NVLinks is down between GPU 0"),
        (board(UP, UP[2:]), board(UP, UP[2:]), "2 of 18 NVLinks are down between GPU 1"),
        (bridged(2, [(0, 1)] * 12), bridged(2, [(0, 1)] * 8), "4 of 12 NVLinks are down"),
    ],
)
def test_what_is_at_most_a_warning(before, after, warned):
    node = Node(before)
    assert node.see(after) == node.see(after, LONG) == []
    assert (node.warnings or [""])[0].startswith(warned)
    assert bool(node.warnings) == bool(warned)


def test_a_card_that_is_cut_off_from_a_mesh_is_the_faulty_one():
    node = Node(bridged(4, MESH))
    assert node.see(bridged(4, [pair for pair in MESH if 2 not in pair])) == [2]
    assert node.attribute("nvlink") is True


@pytest.mark.parametrize("health", [{"on_fault": "report"}, {"ignore_signals": ["links"]}])
def test_a_dead_card_that_stays_in_service_keeps_its_say_until_it_is_cordoned(health):
    node = Node(board(UP, UP, UP), health=health)
    node.see(board(UP, (), UP))
    assert (node.attribute("healthy_devices"), node.attribute("nvlink")) == (3, False)
    node.intent.cordons["GPU-1"] = Cordon("dead links", 0)
    assert (node.attribute("healthy_devices"), node.attribute("nvlink")) == (2, True)


def test_the_card_that_is_left_of_a_dead_bridge_is_not_called_linked():
    node = Node(bridged(2, [(0, 1)]))
    node.see(bridged(2, []))
    node.intent.cordons["GPU-1"] = Cordon("dead links", 0)
    assert node.attribute("nvlink") is False


@given(st.lists(st.sampled_from(["", "cordon", "fault", "gone"]), min_size=4, max_size=4))
def test_a_group_and_the_planner_describe_the_cards_that_are_in_service(troubles):
    gpus = [replace(gpu, clique=f"c.{gpu.index % 2}") for gpu in bridged(4, [(0, 1), (2, 3)])]
    node, here = Node(gpus), [g for g in gpus if troubles[g.index] != "gone"]
    node.intent.cordons = {g.uuid: Cordon("", 0) for g in gpus if troubles[g.index] == "cordon"}
    xids = [Event(g.uuid, EventType.XID, 62) for g in gpus if troubles[g.index] == "fault"]
    node.see(here, events=xids)
    if good := [gpu for gpu in gpus if not troubles[gpu.index]]:
        for name in ("numa_node", "clique"):
            values = {getattr(gpu, name) for gpu in good}
            assert node.attribute(name) == (values.pop() if len(values) == 1 else None)
        assert node.attribute("nvlink") == (len({gpu.index // 2 for gpu in good}) == 1)
    report = planning.report(here, node.intent, node.observed)
    for card in report.cards:
        whole = next(kind for kind in report.models[card.model].kinds if kind.is_whole)
        told = {name: each.value for name, each in (*whole.attributes, *card.whole.attributes)}
        for name in ("nvlink", "island", "numa_node", "clique"):
            assert told.get(name) == node.attribute(name)


def test_cards_that_are_set_aside_on_demand_keep_their_say():
    node = Node(board(UP, UP))
    node.observed = replace(node.observed, on_demand=OnDemand(withdrawn={"GPU-1": "a"}))
    assert (node.attribute("healthy_devices"), node.attribute("numa_node")) == (1, None)


def with_fabric(**vitals):
    return board((), vitals=Vitals(**{"fabric_pending": False} | vitals))


@pytest.mark.parametrize(
    ("vitals", "faulty_if_new", "faulty_if_it_has_worked"),
    [
        ({"fabric_pending": True, "cuda_start": CUDA_NOT_READY}, True, True),
        ({"fabric_pending": True, "cuda_start": CUDA_UNTOLD}, False, True),
        ({"fabric_pending": True, "cuda_start": CUDA_STARTS}, False, False),
        ({"fabric_pending": True}, False, False),
        ({"fabric_error": 3}, False, True),
        ({"fabric_error": 0, "fabric_unhealthy": True}, True, True),
        ({"fabric_error": 0, "fabric_misconfigured": True}, True, True),
        ({"fabric_error": 0, "fabric_degraded": True}, False, False),
    ],
)
def test_a_fabric_in_trouble_is_a_fault_or_else_a_warning(
    vitals, faulty_if_new, faulty_if_it_has_worked
):
    gpus = with_fabric(**vitals)
    for first, faulty in [
        (gpus, faulty_if_new),
        (with_fabric(fabric_error=0), faulty_if_it_has_worked),
    ]:
        node = Node(first)
        node.see(gpus, boot="second")
        assert bool(node.see(gpus, FABRIC_WAIT, "second")) == faulty
        assert faulty or node.warnings
        assert not to_evacuate(node.observed, HealthPolicy("evict"), LONG)


@pytest.mark.parametrize(
    ("answer", "stays"), [(CUDA_NOT_READY, [0]), (CUDA_STARTS, []), (CUDA_UNTOLD, [])]
)
def test_a_stored_fabric_fault_lasts_until_cuda_has_been_tried(answer, stays):
    fault = Fault("GPU-0", FABRIC, "", Remedy.FABRIC, 0.0, Epoch(), spares_jobs=True)
    node = Node(with_fabric(fabric_pending=True), Observed(health=Health((fault,))))
    assert node.observed.health.faults == (fault,)
    assert node.see(with_fabric(fabric_pending=True, cuda_start=answer)) == stays
