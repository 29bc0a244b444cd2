"""Whose work the planner moves or preempts for a job that has no room."""

import random
from dataclasses import replace

import msgspec
import pytest
from support.planning import sized
from support.sized_planning import UNITS
from support.small_cluster import SmallCluster

from nomad_gpu.cluster.planner.victims import MOST_MOVES
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.core.on_demand.messages import Grounds, RoomRequest, State

PREEMPT = {"make_room": "preempt", "min_run_time": "10s"}
MOVE = {"make_room": "move", "make_room_after": "30s"}
FIXED, MOVABLE = {"gpu_movable": "false"}, {"gpu_movable": "true"}
TOGETHER = {"gpu_all_or_nothing": "true"}


def evictions(cluster):
    return [each for orders in cluster.make_plan().orders.values() for each in orders.evictions]


def test_an_urgent_job_takes_a_card_from_instances_which_run_again_afterwards():
    cluster = SmallCluster(1, **PREEMPT)
    cluster.start("small", "10GB", 7, priority=10)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.step()
    assert cluster.note("urgent").text == (
        "making room on GPU 0 of n0: preempting 7 allocations of lower priority"
    )
    cluster.step(20)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, ["small"] * 7)
    cluster.end("urgent")
    cluster.step(2)
    assert len(cluster.of("small")) == 7


@pytest.mark.parametrize(
    ("config", "holder"),
    [
        ({}, {"priority": 10}),
        (MOVE, {"priority": 10}),
        (PREEMPT, {"priority": 91}),
        (PREEMPT, {"priority": 10, "meta": FIXED}),
        (PREEMPT, {"priority": 10, "meta": {"gpu_movable": "flase"}}),
        (PREEMPT, {"priority": 10, "kind": "sysbatch"}),
        (PREEMPT | {"min_run_time": "1h"}, {"priority": 10}),
    ],
)
def test_work_that_the_rules_protect_is_never_stopped(config, holder):
    cluster = SmallCluster(1, **config)
    cluster.start("held", "40GB", **{**holder, "kind": "batch"})
    if "kind" in holder:
        held = cluster.machines[0].held
        held.update({name: replace(each, kind=holder["kind"]) for name, each in held.items()})
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.step(40)
    assert cluster.victims == []


def test_nothing_is_stopped_while_a_card_could_serve_or_is_about_to_be_free():
    cluster = SmallCluster(2, **PREEMPT)
    cluster.start("low", "gpu@low", priority=10)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.step(2)
    assert len(cluster.of("urgent")) == 1
    held, (ending,) = cluster.machines[0].held, cluster.of("urgent")
    held[ending.id] = replace(ending, wanted=False)
    cluster.submit("next", "40GB@next", priority=100)
    cluster.step(3)
    assert cluster.victims == []
    assert cluster.note("next").text.endswith("waiting for the work there to exit")


def test_the_idle_go_first_then_the_lowest_priority_and_then_the_least_work():
    cluster = SmallCluster(4, **PREEMPT)
    for name, priority in (("idle", 19), ("old", 15), ("young", 15), ("lowest", 10)):
        cluster.start(name, f"gpu@{name}", priority=priority)
    cluster.idle.add("idle")
    for number in range(4):
        cluster.submit(f"urgent-{number}", f"gpu@u{number}", priority=100)
        cluster.step(2)
    assert [each.job for each, _ in cluster.evicted] == ["idle", "lowest", "young", "old"]


def test_the_work_of_all_the_victims_counts():
    cluster = SmallCluster(1, 1, **PREEMPT)
    cluster.start("one", "10GB@one", on=0, priority=10)
    cluster.start("many", "10GB@many", 7, on=1, priority=10)
    cluster.step(10)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.step(3)
    assert cluster.victims == ["one"]


@pytest.mark.parametrize("jobs", [1, 7])
def test_one_victim_makes_room_for_as_many_as_its_card_holds(jobs):
    cluster = SmallCluster(3, **PREEMPT)
    cluster.start("low", "gpu@low", 3, priority=10)
    for number in range(jobs):
        cluster.submit(f"urgent-{number}", f"10GB@u{number}", 7 // jobs, priority=100)
    cluster.step(4)
    assert cluster.victims == ["low"]
    assert sum(each.job != "low" for each in cluster.allocations) == 7


def test_only_the_instances_or_shares_in_the_way_are_stopped():
    cluster = SmallCluster(1, **PREEMPT)
    cluster.start("small", "10GB", 7, priority=10)
    cluster.submit("urgent", "20GB@urgent", priority=100)
    cluster.step(4)
    assert len(cluster.of("urgent")) == 1
    assert cluster.victims == ["small"]  # the last instance has an unused slice beside it

    cluster = SmallCluster(["l40s"], share=[UNITS], **PREEMPT)
    cluster.start("fixed", "20GB@fixed", meta=FIXED, priority=10)
    cluster.start("small", "6GB", 4, priority=10)
    cluster.submit("urgent", "10GB@urgent", priority=100)
    cluster.step(4)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, ["small"] * 2)


def test_a_job_for_several_gpus_stops_work_on_one_node_and_only_if_it_gets_them_all():
    cluster = SmallCluster(2, 2, **PREEMPT)
    cluster.start("fixed", "gpu@fixed", on=0, meta=FIXED, priority=10)
    cluster.start("lowest", "gpu@lowest", on=0, priority=15)
    cluster.start("low", "gpu@low", 2, on=1, priority=20)
    cluster.submit("urgent", sized("gpu@urgent", count=2), priority=100)
    cluster.step(4)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, ["low"] * 2)


def test_the_choice_holds_while_a_node_is_slow_and_changes_once_it_declines():
    cluster = SmallCluster(2, **PREEMPT)
    cluster.start("a", "gpu@a", priority=10)
    cluster.start("b", "gpu@b", priority=20)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.now += 60
    first = evictions(cluster)
    assert [each.allocation for each in first] == [cluster.of("a")[0].id]
    cluster.idle.add("b")
    assert evictions(cluster) == first
    look = cluster.machines[0].look

    def declining():
        node = look()
        report = msgspec.structs.replace(node.report, declined=(first[0].allocation,))
        return replace(node, report=report)

    cluster.machines[0].look = declining
    assert [each.allocation for each in evictions(cluster)] == [cluster.of("b")[0].id]


def test_a_newcomer_in_the_room_does_not_cost_other_work_its_place():
    cluster = SmallCluster(1, 1, **PREEMPT)
    cluster.start("first", "40GB@first", on=0, priority=10)
    cluster.start("second", "gpu@second", on=1, priority=20)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    cluster.now += 60
    assert len(evictions(cluster)) == 1
    (victim,) = cluster.of("first")
    cluster.now += 5
    cluster.machines[0].held = {"new": replace(victim, id="new", created_at=cluster.now)}
    assert evictions(cluster) == []
    (order,) = cluster.plan.orders["n0"].cards.values()
    assert [room.is_cleared for room in order.keep] == [True]


def test_any_job_of_the_sweep_is_welcome_to_the_room_that_was_cleared_for_one():
    cluster = SmallCluster(1, **PREEMPT)
    cluster.start("low", "40GB@low", priority=10)
    for name in ("first", "second"):
        cluster.submit(name, "gpu@sweep", priority=100)
    cluster.step()
    cluster.machines[0].follow(cluster.make_plan())
    cluster.jobs["second"] = replace(cluster.jobs["second"], since=0.0)  # it wins Nomad's race
    cluster.schedule()
    assert (len(cluster.of("second")), cluster.turned_away) == (1, [])
    assert cluster.make_plan().orders == {}


def test_one_part_s_services_are_moved_while_batch_work_finishes_for_another():
    cluster = SmallCluster(1, 1, 1, **MOVE)
    cluster.start("web", "10GB@web", on=0, kind="service", meta=MOVABLE)
    cluster.start("batch", "gpu@batch", on=1)
    cluster.start("other", "10GB@other", on=2, kind="service", meta=FIXED)
    cluster.submit("pair", "gpu@pair", 2, meta=TOGETHER)
    cluster.step(10)
    assert (cluster.victims, cluster.of("pair")) == (["web"], [])
    cluster.end("batch")
    cluster.step(4)
    assert len(cluster.of("pair")) == 2


def test_the_parts_of_a_job_are_preempted_together_even_if_one_node_is_slow():
    cluster = SmallCluster(1, 1, **PREEMPT)
    cluster.submit("pair", "gpu@pair", 2, priority=10, meta=TOGETHER)
    cluster.step(5)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    assert len(evictions(cluster)) == 2
    cluster.machines[0].held.clear()
    for _ in range(2):
        assert [each.allocation for each in evictions(cluster)] == [cluster.of("pair")[0].id]


@pytest.mark.parametrize("first", [0, 1])
def test_a_preempted_job_gets_no_part_back_until_it_can_have_all(first):
    cluster = SmallCluster(1, 1, **PREEMPT)
    cluster.submit("pair", "gpu@pair", 2, priority=10, meta=TOGETHER)
    cluster.step(5)
    cluster.submit("urgent", "gpu@urgent", priority=100)
    assert len(evictions(cluster)) == 2
    cluster.machines[first].held.clear()
    cluster.make_plan()
    assert cluster.note("pair").served == 0
    cluster.machines[1 - first].held.clear()
    cluster.step(10)
    assert (len(cluster.of("urgent")), cluster.of("pair"), cluster.victims) == (1, [], [])
    cluster.end("urgent")
    cluster.step(5)
    assert len(cluster.of("pair")) == 2


def test_a_job_that_needs_all_its_parts_preempts_for_all_or_for_none():
    cluster = SmallCluster(1, 1, **PREEMPT)
    cluster.start("low", "gpu@low", on=0, priority=10)
    cluster.start("high", "gpu@high", on=1, priority=95)
    cluster.submit("pair", "gpu@pair", 2, priority=100, meta=TOGETHER)
    cluster.step(5)
    assert cluster.victims == []
    cluster.end("high")
    cluster.step(5)
    assert (len(cluster.of("pair")), cluster.victims) == (2, ["low"])


def test_a_team_takes_back_its_share_and_no_more():
    cluster = SmallCluster(2, 2, teams={"b": Team(weight=3)}, **PREEMPT)
    cluster.submit("sweep", "gpu@a", 40, team="a")
    cluster.step(5)
    cluster.submit("other", "gpu@b", 40, team="b")
    cluster.step(60)
    assert (cluster.held_by("a"), cluster.held_by("b")) == (1, 3)
    assert [each.grounds for _, each in cluster.evicted] == [Grounds.SHARE] * 3


def test_a_share_is_not_taken_from_work_of_a_higher_priority():
    cluster = SmallCluster(2, **PREEMPT)
    cluster.start("sweep", "gpu@a", 2, team="a", priority=51)
    cluster.submit("other", "gpu@b", team="b")
    cluster.step(10)
    assert cluster.victims == []


def pinned(**config):
    """Three cards that hold small services, which would fit on one."""
    cluster = SmallCluster(1, 1, 1, **config)
    for node in (0, 1):
        cluster.start("web", "10GB@web", node + 1, on=node, kind="service")
    cluster.start("api", "20GB@api", on=1, kind="service")
    cluster.start("alone", "10GB@alone", on=2, kind="service")
    cluster.submit("big", "gpu@big")
    return cluster


def test_a_service_that_stays_up_is_moved_once_its_new_device_is_on_offer():
    cluster = pinned(**MOVE)
    cluster.step(2)
    assert cluster.note("big").state is State.NO_ROOM
    cluster.step(2)
    assert cluster.note("big").text.endswith("making new places for 1 allocation of services")
    assert cluster.victims == []
    cluster.step()
    assert (cluster.victims, len(cluster.of("web"))) == (["web"], 2)
    cluster.step(20)
    assert (len(cluster.of("big")), cluster.victims) == (1, ["web"])


@pytest.mark.parametrize(("meta", "moved"), [({}, []), (FIXED, []), (MOVABLE, ["alone"])])
def test_a_service_that_would_be_down_is_moved_only_if_it_says_so(meta, moved):
    cluster = SmallCluster(1, 1, **MOVE)
    cluster.start("alone", "10GB@alone", on=0, kind="service", meta=meta)
    cluster.start("other", "10GB@other", on=1, kind="service", meta=FIXED)
    cluster.submit("big", "gpu@big")
    cluster.step(10)
    assert (cluster.victims, len(cluster.of("big"))) == (moved, len(moved))


def test_nothing_is_moved_unless_every_one_has_somewhere_to_go():
    cluster = SmallCluster(1, 1, **MOVE)
    cluster.start("pair", "20GB@pair", 2, on=0, kind="service", meta=MOVABLE)
    cluster.start("other", "10GB@other", 6, on=1, kind="service", meta=FIXED)
    cluster.submit("big", "gpu@big")
    cluster.step(10)
    assert (cluster.victims, cluster.plan.orders) == ([], {})


def test_services_are_moved_from_beside_batch_work_where_no_other_room_can_be_kept():
    cluster = SmallCluster(1, 1, **MOVE)
    cluster.start("web", "10GB@web", on=0, kind="service", meta=MOVABLE)
    cluster.start("batch", "10GB@batch", on=0)
    cluster.start("other", "10GB@other", on=1, kind="service", meta=FIXED)
    cluster.submit("big", "gpu@big")
    cluster.step(10)
    assert (cluster.victims, cluster.note("big").state) == (["web"], State.KEEPING_ROOM)
    cluster.end("batch")
    cluster.step(2)
    assert len(cluster.of("big")) == 1


@pytest.mark.parametrize("batch", ["40GB@batch", "gpu@big"])
def test_batch_work_that_could_make_the_room_is_given_time_before_a_service_is_moved(batch):
    cluster = SmallCluster(1, 1, 1, **MOVE)
    cluster.start("web", "10GB@web", on=0, kind="service", meta=MOVABLE)
    cluster.start("other", "10GB@other", on=1, kind="service", meta=FIXED)
    cluster.start("batch", batch, on=2)
    cluster.submit("big", "gpu@big")
    cluster.step(11)
    assert cluster.victims == []
    cluster.step(5)
    assert (cluster.victims, len(cluster.of("big"))) == (["web"], 1)


def test_the_moves_for_one_job_are_bounded():
    cluster = SmallCluster(["l40s"], ["l40s"], share=[UNITS], **MOVE)
    cluster.start("many", "1GB@many", MOST_MOVES + 1, on=0, kind="service")
    cluster.start("other", "1GB@other", on=1, kind="service", meta=FIXED)
    cluster.submit("big", "gpu@big")
    cluster.step(10)
    assert cluster.victims == []
    cluster.finish(cluster.of("many")[0])
    cluster.step(10)
    assert (len(cluster.victims), len(cluster.of("big"))) == (MOST_MOVES, 1)


def test_an_operator_s_request_moves_only_what_it_names_under_the_default_config():
    cluster = pinned()
    cluster.step(40)
    assert cluster.victims == []
    cluster.requests = [RoomRequest("default", "big", (cluster.of("alone")[0].id,))]
    cluster.step(4)
    assert [(each.job, why.grounds) for each, why in cluster.evicted] == [
        ("alone", Grounds.REQUEST)
    ]
    assert len(cluster.of("big")) == len(cluster.of("alone")) == 1


@pytest.mark.parametrize("seed", range(12))
def test_a_busy_cluster_stops_only_what_the_rules_allow_and_then_comes_to_rest(seed):
    chance, mode = random.Random(seed), ("wait", "move", "preempt", "preempt")[seed % 4]
    teams = {"a": Team(limit=2.5), "b": Team(weight=2)}
    config = {"make_room": mode, "make_room_after": "30s", "min_run_time": "30s"}
    cluster = SmallCluster(2, 2, teams=teams, **config)
    for number in range(30):
        size = chance.choice(["10GB", "20GB", "40GB", "gpu"])
        cluster.submit(
            f"job-{number}",
            f"{size}@j{number}",
            chance.choice([1, 1, 2]),
            chance.choice("abc"),
            chance.choice([{}, {}, FIXED, MOVABLE, TOGETHER]),
            priority=chance.choice([30, 50, 55, 70]),
            kind=chance.choice(["batch", "service"]),
        )
        if cluster.allocations and chance.random() < 0.7:
            cluster.end(chance.choice(cluster.allocations).job)
        known = len(cluster.evicted)
        cluster.step()
        assert cluster.held_by("a") <= 2.5
        for victim, eviction in cluster.evicted[known:]:
            own, waiting = cluster.jobs[victim.job].job, cluster.jobs[eviction.waiting[1]].job
            assert mode != "wait" and own.meta != FIXED
            if eviction.grounds is Grounds.MOVE:
                assert victim.kind == "service"
            else:
                gap = 10 if eviction.grounds is Grounds.PRIORITY else 0
                assert mode == "preempt" and own.priority <= waiting.priority - gap
                assert cluster.now - victim.created_at >= 30
    cluster.step(15)
    at_rest = len(cluster.evicted)
    cluster.step(8)
    assert len(cluster.evicted) == at_rest
    for name, ask in cluster.jobs.items():
        assert ask.job.meta != TOGETHER or len(cluster.of(name)) in (0, ask.count)
