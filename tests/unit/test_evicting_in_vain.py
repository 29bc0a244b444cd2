"""Work is stopped only where that lets the waiting job start, and no such job waits for ever."""

from dataclasses import replace

import msgspec
import pytest
from support.controllers import allocation
from support.planning import ROOMY, sized
from support.sized_planning import UNITS
from support.small_cluster import SmallCluster
from support.stand_in import NomadStandIn

from nomad_gpu.cluster.planner import eviction_search
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.core.allocations import Amounts
from nomad_gpu.core.on_demand.messages import FORMAT, MOVES, REPORTS, NodeReport
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.workflows.cluster import survey

PREEMPT = {"make_room": "preempt", "min_run_time": "10s"}
FIXED, TOGETHER = {"gpu_movable": "false"}, {"gpu_all_or_nothing": "true"}
APART = {"apart_from": frozenset(["main"])}


def tenths(number):
    """So many tenths of a node's CPU."""
    return Amounts(ROOMY.cpu_mhz * number // 10)


def ordered(cluster):
    orders = cluster.make_plan().orders.values()
    return [eviction.allocation for each in orders for eviction in each.evictions]


def decline(machine, *ids):
    def look():
        node = type(machine).look(machine)
        return replace(node, report=msgspec.structs.replace(node.report, declined=ids))

    machine.look = look


def test_a_victim_whose_cpu_was_needed_does_not_take_it_back():
    cluster = SmallCluster(2, **PREEMPT)
    cluster.start("low", "gpu@low", 2, priority=10, amounts=tenths(3))
    cluster.submit("urgent", "gpu@urgent", priority=100, amounts=tenths(8))
    cluster.now += 60
    assert len(ordered(cluster)) == 2
    cluster.machines[0].held.clear()
    cluster.make_plan()
    cluster.schedule()  # before the node has made anything
    assert cluster.of("low") == []
    cluster.step(3)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, [])


@pytest.mark.parametrize("need", [{"amounts": tenths(6)}, {"ports": frozenset({80})}])
def test_a_later_job_does_not_get_the_cpu_or_port_that_the_urgent_one_will_need(need):
    cluster = SmallCluster(2, **PREEMPT)
    cluster.start("fixed", "40GB@fixed", meta=FIXED)
    cluster.start("low", "gpu@low", priority=10)
    cluster.submit("urgent", "gpu@urgent", priority=100, **need)
    cluster.submit("later", "10GB@later", meta=FIXED, **need)
    cluster.step(4)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, ["low"])


def test_a_later_job_does_not_use_up_the_limit_that_the_urgent_one_will_need():
    cluster = SmallCluster(2, teams={"a": Team(limit=1)}, **PREEMPT)
    cluster.start("fixed", "40GB@fixed", meta=FIXED)
    cluster.start("low", "gpu@low", priority=10)
    cluster.submit("urgent", "gpu@urgent", priority=100, team="a")
    cluster.submit("later", "10GB@later", team="a")
    cluster.step(4)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, ["low"])


def test_no_card_is_cleared_that_would_take_the_team_past_its_limit():
    cluster = SmallCluster(1, ["a100"], teams={"a": Team(limit=0.5)}, **PREEMPT)
    cluster.start("fixed", "gpu@fixed", on=0, meta=FIXED)
    cluster.start("low", "gpu@low", priority=10)
    cluster.submit("urgent", "30GB@urgent", priority=100, team="a")
    cluster.step(6)
    assert cluster.victims == []


def test_a_newcomer_beside_the_room_is_not_counted_on_to_leave():
    cluster = SmallCluster(1, **PREEMPT)
    cluster.start("low", "10GB@low", 6, priority=10)
    cluster.submit("urgent", "20GB@urgent", priority=100)
    cluster.now += 60
    first = ordered(cluster)
    cluster.now += 5
    held = cluster.machines[0].held
    for name in held.keys() - first:
        held[name] = replace(held[name], created_at=cluster.now)
    cluster.jobs["urgent"] = replace(cluster.jobs["urgent"], since=0.0)
    decline(cluster.machines[0], *first)
    ordered(cluster)
    assert "waiting for the work there to exit" not in cluster.note("urgent").text


def test_the_parts_that_go_anyway_spare_other_work():
    cluster = SmallCluster(3, **PREEMPT)
    cluster.submit("pair", "gpu@pair", 2, priority=20, meta=TOGETHER)
    cluster.step(4)
    cluster.start("single", "gpu@single", priority=10)
    cluster.submit("urgent", sized("gpu@urgent", count=2), priority=100)
    cluster.step(4)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, ["pair"] * 2)


def test_a_holder_that_was_once_declined_is_tried_again():
    cluster = SmallCluster(1, **PREEMPT)
    cluster.start("low", "gpu@low", priority=10)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.now += 60
    decline(cluster.machines[0], *ordered(cluster))
    cluster.step(18)
    decline(cluster.machines[0])
    cluster.step(22)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, ["low"])


def test_a_job_gets_its_part_back_if_the_other_cannot_be_stopped():
    cluster = SmallCluster(1, 1, **PREEMPT)
    cluster.submit("pair", "gpu@pair", 2, priority=10, meta=TOGETHER)
    cluster.step(5)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    assert len(ordered(cluster)) == 2
    cluster.machines[0].held.clear()
    cluster.end("urgent")
    cluster.now += 200  # in which the other node has stopped nothing
    assert ordered(cluster) == []
    assert cluster.note("pair").served == 1


@pytest.mark.parametrize(
    "hopeless",
    [{"queued": 2, "meta": TOGETHER}, {"ports": frozenset({80})}, {"volumes": frozenset({"v"})}],
)
def test_a_job_for_which_no_room_can_be_cleared_does_not_hold_up_one_like_it(hopeless):
    cluster = SmallCluster(2, **PREEMPT)
    cluster.start("fixed", "gpu@fixed", meta=FIXED, ports=frozenset({80}))
    cluster.start("low", "gpu@low", priority=10)
    cluster.submit("hopeless", "gpu@hopeless", priority=100, **hopeless)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.step(4)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, ["low"])


@pytest.fixture
def few_searches(monkeypatch):
    """Bounds to which a few nodes are a large fleet."""
    monkeypatch.setattr(eviction_search, "_NODES_FOR_ONE", 2)
    monkeypatch.setattr(eviction_search, "_NODES_IN_A_PASS", 4)


@pytest.mark.usefixtures("few_searches")
def test_the_search_of_a_large_fleet_gets_past_the_nodes_that_look_best():
    cluster = SmallCluster(1, 1, 1, 1, 1, **PREEMPT)
    cluster.start("fixed", "gpu@fixed", 4, priority=10, meta=FIXED)
    cluster.start("low", "gpu@low", priority=20)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.step(6)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, ["low"])


@pytest.mark.usefixtures("few_searches")
def test_a_large_fleet_is_searched_first_where_work_is_ending():
    cluster = SmallCluster(1, 1, 1, 1, **PREEMPT)
    cluster.start("low", "gpu@low", 3, priority=10)
    cluster.start("ending", "gpu@ending", priority=100)
    (ending,) = cluster.of("ending")
    cluster.machines[int(ending.node[1:])].held[ending.id] = replace(ending, wanted=False)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.step(3)
    assert cluster.victims == []


@pytest.mark.usefixtures("few_searches")
def test_the_bounds_of_a_pass_leave_time_for_all_the_parts_of_a_job():
    cluster = SmallCluster(1, 1, 1, 1, 1, **PREEMPT)
    cluster.start("low", "gpu@low", 5, priority=10)
    cluster.submit("urgent", "gpu@urgent", 5, priority=100, meta=TOGETHER)
    cluster.step(6)
    assert len(cluster.of("urgent")) == 5


def test_a_preempted_job_gets_no_share_back_on_a_card_that_others_use():
    cluster = SmallCluster(["l40s"], ["l40s"], share=[UNITS], **PREEMPT)
    for node in (0, 1):
        cluster.start(f"fixed-{node}", f"10GB@f{node}", on=node, meta=FIXED)
    cluster.submit("pair", "30GB@pair", 2, priority=10, meta=TOGETHER)
    cluster.step(5)
    cluster.submit("urgent", "30GB@urgent", priority=100)
    assert len(ordered(cluster)) == 2
    for part in cluster.of("pair"):
        del cluster.machines[int(part.node[1:])].held[part.id]
    cluster.step(5)
    assert (len(cluster.of("urgent")), cluster.of("pair")) == (1, [])


@pytest.mark.usefixtures("few_searches")
def test_a_part_that_has_room_anywhere_in_a_large_fleet_stops_nothing():
    cluster = SmallCluster(1, 1, 1, 1, 1, **PREEMPT)
    cluster.start("low", "gpu@low", 4, priority=10)
    cluster.start("high", "10GB@high", priority=100)
    cluster.submit("urgent", "40GB@urgent", 2, priority=100, meta=TOGETHER, **APART)
    cluster.step(6)
    assert (len(cluster.of("urgent")), cluster.victims) == (2, ["low"])


def test_a_new_planner_knows_of_no_victim_until_it_has_seen_every_node_s_cards(monkeypatch):
    monkeypatch.setattr(survey, "_MOST_READS", 1)
    nomad = NomadStandIn()
    nomad.running = (web,) = [allocation("web")]
    variables = Variables(nomad.http)
    variables.write(f"{MOVES}node/{web.id}", {})
    for node in ("node", "idle"):
        variables.write(REPORTS + node, NodeReport(FORMAT, "", 0, (), (), "preempt"))
    planner = survey.PlannerSurvey(nomad.http)
    assert [len(planner.look().running.terms) for _ in range(2)] == [0, 1]
