"""Wires, islands, and the groups that `group_by` makes of them."""

from dataclasses import replace
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import planning
from support.controllers import allocation
from support.pools import ask, rule

from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.offers import groups
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.transition import REGROUPING
from nomad_gpu.core.topology.warnings import link_problems
from nomad_gpu.core.topology.wiring import GONE_AFTER
from nomad_gpu.model import SWITCH, UNTOLD, Epoch, Failure, Scan

H100 = "NVIDIA H100 80GB HBM3"
PAIRS = [(0, 1), (2, 3)]
BY_PAIRS = {f"{H100} island 0": [0, 1], f"{H100} island 2": [2, 3]}
SEVEN = {0: "7g.80gb"}


def address(index):
    return f"00000000:{0x10 + index:02X}:00.0"


def cards(count, bridges=(), in_mig=(), switched=False, numa=None):
    """As the driver shows them: a link is up only while both of its ends are whole."""
    up = [pair for pair in bridges if not set(pair) & set(in_mig)]
    gpus = []
    for index in range(count):
        links = [address(sum(pair) - index) for pair in up if index in pair] + [SWITCH] * switched
        more = {"pci_bus_id": address(index), "numa_node": numa[index] if numa else None}
        if index in in_mig:
            gpus.append(planning.gpu(f"GPU-{index}", index, layout=SEVEN, **more))
        else:
            gpus.append(planning.gpu(f"GPU-{index}", index, links=tuple(links), **more))
    return gpus


class Node:
    def __init__(self, gpus, **config):
        self.observed, self.now = Observed(), 1.0
        self.config = parse_config({"group_by": "nvlink"} | config)
        self.see(gpus)

    def see(self, gpus, boot="first", seconds=60, **news):
        self.now += seconds
        news = News(Scan(tuple(gpus), epoch=Epoch(boot)), **news)
        self.observed = advance(self.observed, Intent(), news, self.config, self.now).observed
        self.inventory = build_inventory(self.observed, self.config, Intent())
        return self.groups

    @property
    def groups(self):
        return {g.name: [o.device.gpu.index for o in g.offers] for g in self.inventory.groups}

    def attribute(self, name):
        """Its value in each group, in the order of their names."""
        found = (group.attributes.get(name) for group in self.inventory.groups)
        return [each and each.value for each in found]


@given(st.sets(st.sampled_from(list(combinations(range(7), 2))), min_size=1))
def test_every_group_is_fully_linked_and_the_largest_set_is_kept(bridges):
    node = Node(cards(7, bridges))
    assert sorted(index for members in node.groups.values() for index in members) == list(range(7))
    for members in node.groups.values():
        assert set(combinations(members, 2)) <= bridges
    every_set = (each for size in range(2, 8) for each in combinations(range(7), size))
    largest = max(len(each) for each in every_set if set(combinations(each, 2)) <= bridges)
    assert max(map(len, node.groups.values())) == largest


@given(st.lists(st.tuples(st.sets(st.integers(0, 3)), st.booleans()), max_size=6))
def test_no_mig_mode_or_reboot_moves_a_whole_card_to_another_group(steps):
    node, boots = Node(cards(4, PAIRS)), 0
    for in_mig, reboots in steps:
        boots += reboots
        found = node.see(cards(4, PAIRS, in_mig), str(boots))
        for name, members in BY_PAIRS.items():
            assert found.get(name, []) == [index for index in members if index not in in_mig]


def test_by_default_the_groups_stay_and_say_whether_they_are_linked():
    for gpus, linked, island in [
        (cards(4, PAIRS), False, None),
        (cards(2, PAIRS[:1]), True, 0),
        (cards(8, switched=True), True, 0),
        (cards(1), False, None),
    ]:
        node = Node(gpus, group_by="model")
        assert list(node.groups) == [H100]
        assert (node.attribute("nvlink"), node.attribute("island")) == ([linked], [island])


@pytest.mark.parametrize("gpus", [cards(8, switched=True), cards(2, PAIRS[:1]), cards(4)])
def test_a_model_that_is_not_divided_keeps_its_name(gpus):
    assert list(Node(gpus).groups) == list(Node(gpus, group_by="numa").groups) == [H100]


def test_a_switched_board_keeps_its_name_beside_a_card_that_was_never_seen_whole():
    node = Node(cards(3, in_mig=[2], switched=True))
    assert node.groups[H100] == [0, 1]
    assert node.see(cards(3, switched=True)) == {H100: [0, 1, 2]}
    assert node.see(cards(3), "the next, before Fabric Manager runs") == {H100: [0, 1, 2]}
    assert node.attribute("nvlink") == [False]


def test_a_card_with_no_bridge_is_never_handed_out_with_another():
    assert sorted(Node(cards(4, PAIRS[:1])).groups.values()) == [[0, 1], [2], [3]]


def test_a_dead_link_keeps_its_group_until_a_reboot_shows_that_the_bridge_is_gone():
    node = Node(cards(4, PAIRS))
    assert node.see(cards(4, PAIRS[:1])) == BY_PAIRS
    assert node.attribute("nvlink") == [True, False]
    asleep = [replace(gpu, links=(UNTOLD,)) for gpu in cards(4)]
    assert node.see(asleep, "second") == BY_PAIRS
    assert node.attribute("nvlink") == [True, True]
    assert node.see(cards(4, PAIRS[:1]), "second") == BY_PAIRS
    assert node.see(cards(4, PAIRS[:1]), "second", GONE_AFTER - 1) == BY_PAIRS
    assert sorted(node.see(cards(4, PAIRS[:1]), "second").values()) == [[0, 1], [2], [3]]


@pytest.mark.parametrize("count", [2, 4])
def test_a_card_that_is_replaced_renames_no_group(count):
    node = Node(cards(count, PAIRS[: count // 2]))
    before, gpus = set(node.inventory.schedulable), cards(count, PAIRS[: count // 2])
    gpus[1] = replace(gpus[1], uuid="GPU-new")
    node.see(gpus, "second")
    after = {replace(each, id=each.id.replace("new", "1")) for each in node.inventory.schedulable}
    assert after == before


def test_a_card_that_was_never_read_renames_no_group():
    gpus, node = cards(4, PAIRS, numa=[0] * 4), Node([])
    scan = Scan(tuple(gpus[:3]), (Failure(3, "it fails", uuid="GPU-3"),))
    observed = advance(Observed(), Intent(), News(scan), node.config, 0).observed
    assert {g.name for g in build_inventory(observed, node.config, Intent()).groups} == set(
        BY_PAIRS
    )
    assert list(Node([*gpus[:3], replace(gpus[3], numa_node=None)], group_by="numa").groups) == [
        H100
    ]


@pytest.mark.parametrize(
    ("gpus", "config", "said"),
    [
        (cards(4, PAIRS, in_mig=[1, 3]), {}, "MIG mode has so far hidden any links of GPU 1, 3"),
        (cards(4, PAIRS, in_mig=[1]), {}, ""),
        (cards(4, PAIRS), {"group_by": "numa"}, "only partly linked"),
        (cards(4, PAIRS), {"group_by": "model", "ignored_gpu_ids": ["GPU-2", "GPU-3"]}, ""),
        (cards(3, in_mig=[2], switched=True), {"group_by": "model"}, ""),
    ],
)
def test_it_warns_only_where_a_job_could_get_an_unlinked_pair(gpus, config, said):
    node = Node(gpus, **config)
    found = "".join(map(str, link_problems(node.observed, node.config)))
    assert said in found
    assert bool(found) == bool(said)


def test_a_card_that_falls_off_the_bus_renames_no_group():
    node, left = Node(cards(4, PAIRS)), cards(4, PAIRS[1:])[1:]
    node.see([replace(gpu, index=gpu.index - 1) for gpu in left])
    assert set(node.groups) == set(BY_PAIRS)


def test_numa_divides_cards_and_instances_and_a_pair_can_span_two_nodes():
    gpus = cards(4, PAIRS, in_mig=[3], numa=[0, 1, 1, 1])
    assert Node(gpus, group_by="numa").groups == {
        f"{H100} numa 0": [0],
        f"{H100} numa 1": [1, 2],
        f"{H100} MIG 7g.80gb numa 1": [3],
    }
    node = Node(cards(4, PAIRS, numa=[0, 1, 2, 2]))
    assert node.attribute("numa_node") == [None, 2]


@pytest.mark.parametrize("group_by", ["nvlink", "numa"])
def test_shares_keep_their_guarantees(group_by):
    gpus = cards(4, PAIRS, numa=[0, 0, 1, 1])
    node = Node(gpus, group_by=group_by, share=[{"replicas": 2, "mps": True}])
    assert sorted(node.groups.values()) == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert {groups.model_in(name.partition(" MPS")[0]) for name in node.groups} == {H100}
    units = [{"memory_unit": "16GiB"}]
    by_model = Node(gpus, group_by="model", share=units)
    assert Node(gpus, group_by=group_by, share=units).groups == by_model.groups


@pytest.mark.parametrize("share", [[], [{"replicas": 2}]])
@pytest.mark.parametrize("change", [("model", "nvlink"), ("nvlink", "model"), ("nvlink", "numa")])
def test_a_regrouped_card_waits_for_its_holder_and_for_late_placements(change, share):
    gpus = cards(4, PAIRS, numa=[0, 0, 1, 1])
    node = Node(gpus, group_by=change[0], share=share)
    old = min(node.inventory.schedulable, key=lambda grant: grant.id)
    node.config = replace(node.config, group_by=change[1])

    def in_service(seconds, *holders, all_visible=True):
        node.see(gpus, seconds=seconds, allocations=holders, all_visible=all_visible)
        return {grant.uuid for grant in node.inventory.schedulable}

    assert in_service(0) == in_service(10) == set()
    assert in_service(REGROUPING, all_visible=False) == set()
    assert in_service(0, allocation("late", old)) == {"GPU-1", "GPU-2", "GPU-3"}
    assert len(in_service(1)) == 4


def served(wanted, held=(), **config):
    """The cards that the planner changes, on a node of two pairs that are all in MIG mode."""
    stored = Node(cards(4, PAIRS, numa=[0, 0, 1, 1])).observed
    gpus = cards(4, PAIRS, in_mig=range(4), numa=[0, 0, 1, 1])
    report = planning.report(gpus, stored=replace(stored, schemes={}), **config)
    tenants = [planning.holder(f"MIG-GPU-{index}-0", "service") for index in held]
    site = planning.host("n", tenants, report=report)
    orders = plan([site], [planning.demand("job", *wanted)], PlannerMemory(), 0.0).orders.get("n")
    return sorted(
        int(uuid[-1]) for uuid, each in (orders.cards if orders else {}).items() if each.made_for
    )


LINKED = rule("nvlink", "=", "true")


@pytest.mark.parametrize(
    ("wanted", "held", "group_by", "changed"),
    [
        ([ask(count=2)], [1], "nvlink", [2, 3]),
        ([ask(LINKED, count=2)], [3], "nvlink", [0, 1]),
        ([ask(count=2)], [1, 2], "nvlink", []),
        ([ask(count=2)], [1, 2], "model", [0, 3]),
        ([ask(LINKED, count=2)], [], "model", []),
        ([ask(count=3)], [], "numa", []),
        ([ask(count=2), ask(count=2)], [], "nvlink", [0, 1, 2, 3]),
        ([ask(rule("island", "=", "2"))], [3], "nvlink", [2]),
        ([ask(name=f"nvidia/gpu/{H100} island 2")], [2], "nvlink", [3]),
        ([ask(name=f"nvidia/gpu/{H100}")], [], "nvlink", []),
        (
            [ask(rule("numa_node", "=", "1"), rule("memory", "<", "11 GiB"), name="gpu-mig")],
            [2],
            "numa",
            [3],
        ),
    ],
)
def test_the_planner_makes_only_what_one_group_could_give(wanted, held, group_by, changed):
    assert served(wanted, held, group_by=group_by) == changed


def test_ignored_cards_have_no_say_in_what_the_planner_expects():
    assert served([ask(LINKED, count=2)], ignored_gpu_ids=["GPU-0", "GPU-1"]) == [2, 3]
