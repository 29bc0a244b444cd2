"""What `queue_only` keeps off offer, and what the planner, `explain` and `run` make of it."""

from dataclasses import replace

import pytest
from support.planning import ON_DEMAND, WHOLE_GPU, at_least, demand, gpu, holder, instance, sized
from support.pools import ask
from support.sized import machine
from support.sized_planning import SMALL_CARDS, Machine

from nomad_gpu.cluster.explain.labels import lacks_label
from nomad_gpu.cluster.explain.never_served import why_never_served
from nomad_gpu.cluster.fleet.room import capacities, largest_fit
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.run.choice import choose
from nomad_gpu.cluster.run.wish import Wish
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.teams.settings import Team, team_of
from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.offers.availability import shown_mark
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.naming import DeviceName, Naming
from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Scan
from nomad_gpu.workflows.doctor.scheduling import check_teams
from nomad_gpu.workflows.run.output import MarkedLines

STRICT = {**ON_DEMAND, "queue_only": True}
CONFIG = parse_config(STRICT)
CARDS = gpu("GPU-0"), gpu("GPU-1", 1), gpu("GPU-2", 2, "l4")


def after(observed, config=CONFIG, **news):
    return advance(observed, Intent(), News(Scan(CARDS), **news), config, 0.0).observed


def on_offer(observed, config=CONFIG):
    return {grant.id for grant in build_inventory(observed, config, Intent()).schedulable}


def test_a_device_is_closed_only_once_it_is_known_to_be_free():
    job = replace(holder("GPU-0"), grants=(Grant("gpu", CARDS[0].name, "GPU-0"),))
    work = {"allocations": [job], "all_visible": True}
    before = after(Observed(), parse_config(ON_DEMAND), **work)
    starting = after(before, awaits_nomad=True)
    assert on_offer(starting) == {"GPU-0", "GPU-2"}  # the L4 is not on demand
    assert on_offer(held := after(starting, **work)) == {"GPU-0", "GPU-2"}
    assert on_offer(after(held)) == on_offer(after(held, allocations=[])) == {"GPU-0", "GPU-2"}
    assert on_offer(free := after(held, allocations=[], all_visible=True)) == {"GPU-2"}
    assert on_offer(after(free, awaits_nomad=True)) == {"GPU-2"}  # as after a restart
    assert on_offer(after(free, **work)) == {"GPU-0", "GPU-2"}  # it was placed late
    plain = parse_config(ON_DEMAND)
    assert on_offer(after(free, plain), plain) == {"GPU-0", "GPU-1", "GPU-2"}


def test_a_closed_device_shows_its_mark_and_honours_what_was_placed_on_it():
    observed = after(Observed())
    observed = replace(observed, on_demand=replace(observed.on_demand, withdrawn={"GPU-0": "ab"}))
    offer = build_inventory(observed, CONFIG, Intent()).offers["GPU-0"]
    assert offer.unavailable.endswith(shown_mark("ab"))
    assert offer.out_of_service.honours_placements and offer.can_serve and not offer.is_in_trouble


def test_only_labelled_names_are_offered_and_the_rest_is_spare():
    names = {0: Naming((DeviceName("gpu@a"),)), 1: Naming((DeviceName("80GB"),))}
    _, node = machine("n", ["h100"] * 3, STRICT, names)
    assert node.on_offer == {"GPU-n-0"}
    assert [(c.gpu.status, c.gpu.activity) for c in node.cards] == [(Status.HEALTHY, "")] * 3
    assert [(row.total, row.spare) for row in capacities([node])] == [(1, 1)] * 3
    assert not any(card.withdrawn or card.obstacle for card in node.report.cards)
    assert largest_fit(node).device.endswith("@LABEL")


@pytest.mark.parametrize(
    ("request_", "name"),
    [
        (WHOLE_GPU, "gpu@web"),
        (ask(count=2), "gpu@web"),
        (sized("20GB"), "20GB@web"),
        (instance("3g.40gb"), "40GB@web"),
        (at_least(9), "10GB@web"),
        (ask(name="nvidia/gpu-memory", count=6), "6GiB@web"),
    ],
)
def test_nothing_is_made_without_a_label_and_the_fix_works(request_, name):
    node = Machine("h100", "h100", "l4", queue_only=True, share=SMALL_CARDS)
    waiting, seen = demand("web", request_), node.look()
    planned = plan([seen], [waiting], PlannerMemory(), 0.0)
    assert not planned.orders and f'"nvidia/{name}"' in planned.notes[0].fix
    assert not Draft([seen]).place(waiting).found
    better = lacks_label(request_, waiting.job, [seen]).request
    assert better.name == f"nvidia/{name}" and node.run("web", better)


def test_a_request_that_another_node_can_serve_is_not_called_hopeless():
    strict, other = machine("a", ["h100"], STRICT)[1], machine("b", ["l4"], {})[1]
    assert why_never_served(demand("web", WHOLE_GPU), [strict, other]) is None
    assert "@web" in why_never_served(demand("web", sized("500GB")), [strict]).fix


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"gpus": 2},
        {"memory": "10GB"},
        {"memory": "20GB", "model": "l4"},
        {"memory": "70GB", "idle_limit": "1h"},
        {"memory": "10GB", "only_print": True},
        {"gpus": 1, "only_print": True},
        {"gpus": 2, "nodes": 2},
        {"memory": "5GB", "nodes": 2},
    ],
)
def test_run_asks_under_a_label(flags):
    config = {**STRICT, "share": SMALL_CARDS}
    nodes = [machine(name, ["h100", "h100", "l4"], config)[1] for name in "ab"]
    wish = Wish(("true",), namespace="ml", **flags)
    choice = choose(wish, nodes)
    found, refusal = Draft(nodes).place(choice.ask(wish))
    assert choice.request.sized.label == "ml" and not refusal
    assert len({each.node for each in found}) == (wish.nodes or 1)


def test_run_takes_a_free_fixed_card_as_before_and_refuses_parts_that_cannot_be_served():
    strict, fixed = machine("a", ["h100"], STRICT)[1], machine("b", ["h100"], {})[1]
    assert choose(Wish(("true",)), [strict, fixed]).request.name == "nvidia/gpu"
    with pytest.raises(RefusedError, match="are on only 1 node"):
        choose(Wish(("true",), nodes=2), [strict, fixed])
    with pytest.raises(RefusedError, match="needs on-demand GPUs"):
        choose(Wish(("true",), nodes=2), [fixed, fixed])


def test_each_line_of_a_part_is_marked_however_it_is_cut():
    text = b"one\r\n\n10%\r20%\rtwo\nend"
    for cut in range(len(text)):
        written = []
        lines = MarkedLines("[1] ", written.append)
        lines.write(text[:cut])
        lines.write(text[cut:])
        lines.finish()
        assert b"".join(written) == b"[1] one\r\n[1] \n[1] 10%\r[1] 20%\r[1] two\n[1] end\n"


@pytest.mark.parametrize(
    ("config", "findings"),
    [
        ({}, ["not on demand: GPU 0, GPU 1, GPU 2"]),
        (ON_DEMAND, ["have no label", "not on demand: GPU 2"]),
        (STRICT, ["not on demand: GPU 2"]),
        ({**STRICT, "share": SMALL_CARDS}, ["holds on this node"]),
    ],
)
def test_doctor_says_where_a_limit_can_be_bypassed(config, findings):
    config = parse_config(config)
    observed, teams = after(Observed(), config), {"ml": team_of("ml", {"gpu_limit": "2"})}
    checks = list(check_teams(teams, observed, config))
    assert all(check.finding.endswith(end) for check, end in zip(checks, findings, strict=True))
    assert not list(check_teams({"ml": Team()}, observed, config))
