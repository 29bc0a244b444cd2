"""What the planner makes for sized and labelled requests, and what a node accepts of its orders."""

import random
from dataclasses import replace

import msgspec
import pytest
from support.planning import WHOLE_GPU, at_least, demand, gpu, sized
from support.pools import ask, rule
from support.sized_planning import A100, H100, L4, SMALL_CARDS, UNITS, Machine

from nomad_gpu.cluster.job import Affinity, Constraint, Phase
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.core.on_demand.following import change_for
from nomad_gpu.core.on_demand.messages import CardDevice, CardOrder, State
from nomad_gpu.core.sharing.modes import ShareMode, name_in, share_mode_in
from nomad_gpu.core.sharing.naming import MOST_NAMES, DeviceName, Naming
from nomad_gpu.core.sized_types import sized_type
from nomad_gpu.model import Device


@pytest.mark.parametrize(
    ("text", "mib", "label"),
    [("20GB", 19073, ""), ("20 gb", 19073, ""), ("1.5Gi@équipe_1.b-c", 1536, "équipe_1.b-c")],
)
def test_a_type_is_read_and_written_back_unchanged(text, mib, label):
    asked = sized_type(text)
    assert (asked.mib, asked.label, str(asked)) == (mib, label, text)
    device = Device(gpu("GPU-0"))
    for mode in (ShareMode(), ShareMode(unit_mib=512, mps=True)):
        device_id = mode.named_id(device, DeviceName(text, 12))
        assert (name_in(device_id), share_mode_in(device_id)) == (DeviceName(text, 12), mode)


@pytest.mark.parametrize(
    "text",
    [
        *("gpu", "gpu-mig", "", "20", "20G", "0GB", "20GB@", "@a", "GPU@a", "gpu-mig@a", " 20GB"),
        *("20GB\n", "20GB@a\n", "20GB@a b", "20GB@a@b", "20GB@a:1", "20GB@a,b", "20GB@" + "a" * 41),
    ],
)
def test_other_types_are_not_made_to_order(text):
    assert sized_type(text) is None


@pytest.mark.parametrize(
    ("kind", "config", "request_", "expected"),
    [
        ("h100", {}, sized("10GB"), f"{H100} MIG 1g.10gb instance 1"),
        ("h100", {}, sized("10GiB"), f"{H100} MIG 1g.20gb instance 1"),
        ("h100", {}, sized("40GB"), f"{H100} MIG 3g.40gb instance 1"),
        ("h100", {}, sized("80GB"), H100),
        ("h100", {}, sized("80GB", rule("mig", "=", "true")), f"{H100} MIG 7g.80gb instance 1"),
        ("h100", {}, sized("gpu@train"), H100),
        ("h100", {}, sized("90GB"), None),
        ("h100", {"share": [UNITS]}, sized("20GB"), f"{H100} MIG 1g.20gb instance 1"),
        ("h100", {"share": [UNITS]}, sized("2GB"), f"{H100} MIG 1g.10gb share 1"),
        ("h100", {"share": [UNITS]}, sized("50GB"), f"{H100} share 1"),
        ("h100", {"share": [{"replicas": 2}]}, sized("10GB"), None),
        ("l4", {"share": [UNITS]}, sized("20GB"), f"{L4} share 1"),
        ("l4", {"share": [UNITS]}, sized("24GB"), L4),
        ("l4", {"share": [UNITS]}, sized("1GB", rule("isolation", "!=", "none")), L4),
        ("l4", {"share": [UNITS]}, sized("1GB", rule("isolation", "=", "mig")), None),
        ("l4", {"share": [UNITS]}, sized("1GB", count=2), None),
        ("l4", {"share": [{"replicas": 4, "on_demand": True}]}, sized("1GB"), L4),
        ("l4", {"share": [{"memory_unit": "1GiB"}]}, sized("1GB"), None),
        ("l4", {}, sized("1GB"), None),
    ],
)
def test_a_request_gets_the_least_of_a_card_that_serves(kind, config, request_, expected):
    assert Machine(kind, **config).run("j", request_) == expected


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (sized("20GB"), L4),
        (sized("40GB"), A100),
        (at_least(30), A100),
        (replace(sized("20GB"), affinities=(Affinity(rule("model", "regexp", "H100")),)), H100),
        (replace(sized("20GB"), affinities=(Affinity(rule("mig", "=", "false"), -10),)), A100),
    ],
)
def test_the_scarcer_model_is_spared_unless_the_job_prefers_it(request_, expected):
    machine = Machine("h100", "a100-80gb", "l4", share=SMALL_CARDS)
    machine.run("on-the-h100", sized("10GB", rule("model", "=", H100)))
    assert machine.run("j", request_).startswith(expected)


def test_a_whole_small_card_is_not_spent_where_an_instance_would_do():
    machine = Machine("h100", "l4", share=[{"match": [L4], "replicas": 2, "on_demand": True}])
    assert machine.run("j", sized("10GB")).startswith(H100)


def test_a_model_is_spared_for_a_waiting_job_that_can_use_no_other():
    machine, choosy = Machine("h100", "a100-80gb"), sized("70GB@old", rule("model", "=", A100))
    waiting = [demand("any", sized("70GB"), priority=90), demand("choosy", choosy)]
    machine.follow(plan([machine.look()], waiting, PlannerMemory(), 0))
    assert (machine.place("any", sized("70GB")), machine.place("choosy", choosy)) == (H100, A100)


def test_an_affinity_for_nodes_chooses_among_them_and_overflows():
    nodes = [Machine("h100", name=name).look() for name in "ab"]
    likes_b = (Affinity(Constraint("${node.unique.id}", "=", "b")),)
    found, _ = Draft(nodes).place(demand("j", sized("40GB"), queued=3, affinities=likes_b))
    assert [each.node.name for each in found] == ["b", "b", "a"]


def test_the_devices_of_one_request_are_on_different_cards_and_in_one_group():
    machine = Machine("h100", "h100")
    assert machine.run("single", sized("10GB")).endswith("instance 1")
    assert machine.run("pair", sized("10GB", count=2)).endswith("instance 2")
    assert len({grant.uuid[:10] for grant in machine.held["pair"].grants}) == 2
    assert machine.run("three", sized("10GB", count=3)) is None


def test_a_share_is_cut_from_spare_memory_with_no_withdrawal():
    machine = Machine("l4", share=[UNITS])
    machine.run("units", ask(name="nvidia/gpu-memory", count=4))
    assert machine.run("first", sized("6GiB")) and len(machine.withdrawn) == 18
    assert machine.run("second", sized("6GiB@b")) and not machine.withdrawn
    assert machine.run("more", ask(name="nvidia/gpu-memory", count=3)) and not machine.withdrawn
    assert machine.run("large", sized("4GiB")) is None
    del machine.held["first"]
    assert machine.run("large", sized("4GiB"))
    assert [name_in(each).type for each in machine.withdrawn] == ["6GiB"]
    del machine.held["large"], machine.held["second"]
    assert machine.run("rest", ask(name="nvidia/gpu-memory", count=15))
    assert machine.types() == ["gpu-memory"] * 22


def test_an_idle_device_is_renamed_for_others_and_given_back_after_a_while():
    machine = Machine("h100", "h100", "l4", share=SMALL_CARDS)
    for job, text in {"a": "70GB", "b": "70GB", "c": "gpu@x"}.items():
        assert machine.run(job, sized(text))
    del machine.held["a"], machine.held["c"]
    machine.rest(0, 21)
    assert machine.types() == ["70GB", "70GB", "gpu"], "another job is using that name"
    machine.rest(601)
    assert machine.types() == ["70GB", "gpu", "gpu"]
    del machine.held["b"]
    assert all(machine.run(job, WHOLE_GPU) for job in "xyz")


def test_a_renamed_device_is_a_place_only_once_the_servers_have_its_name():
    machine = Machine("l4", share=[UNITS])
    machine.run("first", sized("5GB"))
    earlier, waiting = machine.look(), demand("j", sized("6GB"), phase=Phase.BLOCKED)
    machine.follow(plan([earlier], [waiting], PlannerMemory(), 0))
    now = machine.look()
    nodes = replace(earlier, report=now.report), now
    assert [Draft([each]).place(waiting).found[0].is_on_offer for each in nodes] == [False, True]


def test_room_is_kept_from_a_stream_of_jobs_with_another_name():
    machine = Machine("h100")
    machine.run("holder", sized("70GB"))

    def state(text):
        return (
            plan([machine.look()], [demand("j", sized(text))], PlannerMemory(), 400).notes[0].state
        )

    assert (state("70GB@other"), state("70GB")) == (State.KEEPING_ROOM, State.NO_ROOM)


def test_names_and_sizes_are_limited_in_number():
    machine = Machine("l40s", share=[UNITS])
    labelled = [demand(f"j{n}", sized(f"1MiB@{n}"), since=n) for n in range(40)]
    machine.follow(plan([machine.look()], labelled, PlannerMemory(), 0))
    assert len(machine.types()) == MOST_NAMES
    assert machine.run("late", sized("1GB")) and len(machine.types()) == MOST_NAMES

    huge = [demand(f"huge{n}", sized(f"{900 + n}GB"), since=-1) for n in range(70)]
    sizes = [demand(f"j{n}", sized(f"{600 + n}MiB"), since=n) for n in range(65)]
    node = Machine("l40s", "l40s", "l40s", share=[UNITS]).look()
    notes = plan([node], huge + sizes, PlannerMemory(), 0).notes[70:]
    assert [note.served for note in notes] == [1] * 64 + [0]
    assert "64 other sizes" in notes[-1].text


def test_a_node_of_an_older_release_is_sent_no_names():
    node = Machine("h100").look()
    models = tuple(msgspec.structs.replace(m, takes_names=False) for m in node.report.models)
    node = replace(node, report=msgspec.structs.replace(node.report, models=models))
    assert plan([node], [demand("j", sized("10GB"))], PlannerMemory(), 0).orders == {}


@pytest.mark.parametrize(
    ("kind", "names", "units"),
    [
        (0, ["30GB"], ()),
        (0, ["1GB", "2GB"], ()),
        (0, ["1GB"], (1,)),
        (0, [], (1,)),
        (1, ["gpu@x"], ()),
        (1, ["20GB", "5GB"], ()),
        (1, ["20GB"], (1, 2, 3, 4)),
        (1, ["1GB"], (23,)),
        (1, ["1GB", "1GB"], ()),
        (1, [f"1MiB@{n}" for n in range(MOST_NAMES + 1)], ()),
    ],
)
def test_a_node_refuses_names_that_its_card_cannot_honour(kind, names, units):
    machine = Machine("l4", share=[UNITS])
    report = machine.look().report
    (card,), made = (
        report.cards,
        CardDevice(kind, 0, "", Naming(tuple(map(DeviceName, names)), units)),
    )
    order = CardOrder(card.devices, (made,))
    assert change_for(machine.gpus()[0], card, report.models[0], order) is None


@pytest.mark.parametrize("seed", range(6))
def test_whatever_the_planner_serves_can_be_placed_and_what_runs_is_left_alone(seed):
    chance = random.Random(seed)
    machine = Machine("h100", "h100", "l4", "l4", share=[UNITS] if seed % 2 else SMALL_CARDS)
    texts = ["2GB", "5GB", "5GB@a", "10GB", "20GB", "40GB", "70GB", "gpu@a"]
    requests = [sized(text, count=count) for text in texts for count in (1, 1, 2)]
    requests += [WHOLE_GPU, *(ask(name="nvidia/gpu-memory", count=n) for n in (1, 6))]
    for number in range(40):
        if machine.held and chance.random() < 0.45:
            del machine.held[chance.choice(sorted(machine.held))]
            continue
        waiting = [demand(f"j{number}-{n}", chance.choice(requests), since=n) for n in range(2)]
        planned = plan([machine.look()], waiting, PlannerMemory(), 0)
        machine.follow(planned)
        served = [each for each, note in zip(waiting, planned.notes, strict=True) if note.served]
        # Nomad places the larger first here, as the smaller could otherwise take one of its pair.
        for each in sorted(served, key=lambda each: -each.group.requests[0].count):
            assert machine.place(each.job.id, each.group.requests[0])
        offered = {(g.type, g.name, i.id) for g in machine.look().device_groups for i in g.ids}
        held = (grant for each in machine.held.values() for grant in each.grants)
        assert all((grant.type, grant.group, grant.id) in offered for grant in held)
