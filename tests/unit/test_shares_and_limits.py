"""Teams: their order in the queue, their shares and limits, and jobs that need all their parts."""

import math
import random
from dataclasses import replace

import pytest
from support.planning import sized
from support.sized_planning import UNITS
from support.small_cluster import SmallCluster

from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.teams.settings import Team, team_of
from nomad_gpu.core.job_terms import JobTerms, terms_of, unreadable_keys
from nomad_gpu.core.on_demand.messages import State

TOGETHER = {"gpu_all_or_nothing": "true"}
APART = {"apart_from": frozenset(["main"])}


def test_settings_are_read_as_people_type_them_and_a_bad_one_is_the_careful_choice():
    assert team_of("a", {"gpu_limit": " 0.5 ", "gpu_weight": "2"}) == Team(2, 0.5)
    assert team_of("a", {"gpu_limit": "", "other": "x"}) == Team()
    for text in ("two", "-1", "nan", "inf", "1e99"):
        team = team_of("a", {"gpu_limit": text, "gpu_weight": text})
        assert (team.weight, team.limit, len(team.problems)) == (1, 0, 2)
    assert team_of("a", {"gpu_weight": "0"}).weight == 1
    meta = {"gpu_movable": "True ", "gpu_all_or_nothing": "no", "gpu_time_limit": "1m"}
    assert terms_of("batch", 10, meta) == JobTerms(10, True, False, 60)
    meta = {"gpu_movable": "ture", "gpu_all_or_nothing": "ture"}
    assert terms_of("batch", 10, meta) == JobTerms(10, False, True)
    assert unreadable_keys(meta) == list(meta)


def test_the_order_is_priority_then_share_then_age():
    cluster = SmallCluster(1, teams={"b": Team(weight=2)})
    cluster.start("holder", "gpu@c", team="c")
    for team in "cab":
        for number in range(3):
            cluster.submit(f"{team}{number}", f"gpu@{team}{number}", team=team)
    cluster.submit("urgent", "gpu@urgent", team="c", priority=51)
    order = [note.job for note in cluster.make_plan().notes]
    assert order == ["urgent", "a0", "b0", "b1", "a1", "b2", "c0", "a2", "c1", "c2"]


def test_free_cards_are_dealt_out_by_weight_within_one_job_too():
    cluster = SmallCluster(4, 4, teams={"b": Team(weight=3)})
    cluster.submit("first", "gpu@a", 40, team="a")
    cluster.submit("second", "gpu@b", 40, team="b")
    cluster.step(2)
    assert (cluster.held_by("a"), cluster.held_by("b")) == (2, 6)
    assert [(each.held, each.share) for each in cluster.plan.teams] == [(2, 2), (6, 6)]


def test_what_a_team_does_not_want_or_may_not_have_is_shared_by_the_others():
    cluster = SmallCluster(4, 4, teams={"c": Team(limit=2)})
    for team, count in (("a", 1), ("b", 40), ("c", 40)):
        cluster.submit(team, f"gpu@{team}", count, team=team)
    cluster.step(2)
    assert [(each.held, each.share) for each in cluster.plan.teams] == [(1, 1), (5, 5), (2, 2)]


def test_recent_use_puts_a_team_behind_and_fades():
    cluster = SmallCluster(1)
    cluster.start("earlier", "gpu@earlier", team="a")
    cluster.make_plan()
    cluster.now += 3600
    cluster.make_plan()
    cluster.end("earlier")
    cluster.submit("older", "gpu@a", team="a")
    cluster.submit("newer", "gpu@b", team="b")
    assert [note.job for note in cluster.make_plan().notes] == ["newer", "older"]
    cluster.now += 2 * 86400
    assert [note.job for note in cluster.make_plan().notes] == ["older", "newer"]


def test_an_idle_cluster_is_lent_and_devices_change_hands_as_they_come_free():
    cluster = SmallCluster(2, 2)
    cluster.submit("sweep", "gpu@a", 40, team="a")
    cluster.step(2)
    assert cluster.held_by("a") == 4
    cluster.submit("other", "40GB@b", 40, team="b")
    cluster.step()
    held = []
    for _ in range(4):
        cluster.finish(cluster.of("sweep")[-1])
        cluster.step(2)
        held.append(cluster.held_by("a"))
    assert held == [3, 2, 2, 2]
    assert (len(cluster.of("other")), cluster.victims) == (4, [])


def test_a_higher_priority_gets_whichever_device_of_a_sweep_comes_free_first():
    cluster = SmallCluster(3)
    cluster.submit("sweep", "gpu@sweep", 40)
    cluster.step(2)
    cluster.submit("urgent", "20GB@urgent", priority=51)
    cluster.step()
    cluster.finish(cluster.of("sweep")[1])
    cluster.step(2)
    assert (len(cluster.of("urgent")), cluster.victims) == (1, [])
    assert cluster.plan.orders == {}


def test_a_limit_is_counted_in_cards_and_the_note_says_so():
    cluster = SmallCluster(
        2, ["l40s"], share=[{"match": ["*L40S"], **UNITS}], teams={"a": Team(limit=1)}
    )
    cluster.submit("sweep", sized("10GB@a"), 40, team="a")
    cluster.submit("huge", sized("gpu@huge", count=2), team="a")
    cluster.step(5)
    assert 1 - 1 / 4 < cluster.held_by("a") <= 1
    assert str(cluster.note("sweep")) == "its namespace's gpu_limit of 1 is taken up"
    assert str(cluster.note("huge")).startswith("it needs 2 GPUs, which is more than its namespace")


def test_an_idle_device_with_a_team_s_label_counts_until_it_has_lost_that():
    cluster = SmallCluster(1, teams={"a": Team(limit=0.5)})
    cluster.start("neighbour", "10GB@other", team="b")
    cluster.start("first", "40GB@first", team="a")
    cluster.end("first")
    cluster.memory = PlannerMemory()
    cluster.submit("second", "20GB@second", team="a")
    cluster.step()
    assert cluster.machines[0].types() == ["10GB@other", "gpu-mig"]
    assert "must first lose their names" in cluster.note("second").text
    cluster.submit("again", "40GB@first", team="a")
    cluster.step(5)
    assert (len(cluster.of("second")), cluster.of("again")) == (1, [])


def test_a_device_that_was_ordered_counts_though_no_report_has_it_yet():
    cluster = SmallCluster(2, teams={"a": Team(limit=1)})
    cluster.submit("first", "gpu@first", team="a")
    assert cluster.make_plan().orders == cluster.make_plan().orders != {}
    cluster.submit("urgent", "gpu@urgent", team="a", priority=90)
    assert cluster.make_plan().notes[0].state is State.NO_ROOM


def test_a_lowered_limit_is_reached_as_jobs_end():
    cluster = SmallCluster(4)
    cluster.submit("sweep", "gpu@a", 40, team="a")
    cluster.step(2)
    cluster.teams = {"a": Team(limit=2)}
    held = []
    for _ in range(4):
        cluster.step()
        cluster.finish(cluster.of("sweep")[0])
        cluster.step(3)
        held.append(cluster.held_by("a"))
    assert (held, cluster.victims) == ([3, 2, 2, 2], [])


@pytest.mark.parametrize("seed", range(8))
def test_no_order_of_labelled_jobs_or_of_planners_passes_a_limit(seed):
    chance = random.Random(seed)
    cluster = SmallCluster(2, 1, teams={"a": Team(limit=1.5)})
    for number in range(40):
        team, size = chance.choice("aab"), chance.choice(["10GB", "40GB", "gpu"])
        label, priority = f"{team}{chance.randrange(2)}", chance.choice([40, 50])
        cluster.submit(
            f"job-{number}", f"{size}@{label}", chance.randint(1, 2), team, priority=priority
        )
        while cluster.allocations and chance.random() < 0.65:
            cluster.finish(chance.choice(cluster.allocations))
            assert cluster.held_by("a") <= 1.5
        if chance.random() < 0.2:
            cluster.memory = PlannerMemory()
        cluster.step()
        assert cluster.held_by("a") <= 1.5


def test_two_jobs_that_need_both_nodes_run_one_after_the_other():
    cluster = SmallCluster(2, 2)
    for name in ("first", "second"):
        cluster.submit(name, sized(f"gpu@{name}", count=2), 2, meta=TOGETHER, **APART)
    cluster.step()
    assert cluster.allocations == []  # each device is withheld until all are made
    cluster.step()
    assert (len(cluster.of("first")), cluster.of("second")) == (2, [])
    assert cluster.note("second").text.startswith("it needs all its 2 parts at once")
    cluster.finish(cluster.of("first")[0])
    cluster.step(3)
    assert cluster.of("second") == []
    cluster.end("first")
    cluster.step(3)
    assert len(cluster.of("second")) == 2


@pytest.mark.parametrize("why", ["backed off", "too many sizes"])
def test_a_job_that_gets_no_turn_does_not_start_in_part(why):
    cluster = SmallCluster(1, 1)
    cluster.submit("pair", "40GB@pair", 2, meta=TOGETHER, **APART)
    cluster.step()  # its devices are made, and are yet to be offered
    if why == "backed off":
        waits = {key: replace(w, ignored_until=math.inf) for key, w in cluster.memory.waits.items()}
        cluster.memory = replace(cluster.memory, waits=waits)
    else:
        for number in range(64):
            cluster.submit(f"{number}", sized(f"{50_000 + number}MiB", count=2), priority=60)
    cluster.submit("whole", "gpu@whole", priority=90)
    cluster.step(3)
    assert (len(cluster.of("whole")), cluster.of("pair")) == (1, [])


def test_room_is_kept_for_all_of_a_job_s_parts_on_different_nodes():
    cluster = SmallCluster(2, 2, make_room_after="10s")
    cluster.start("busy", "gpu@busy", 2, on=1)
    cluster.submit("pair", "gpu@pair", 2, meta=TOGETHER, **APART)
    cluster.step(3)
    kept = [o.room_for for own in cluster.plan.orders.values() for o in own.cards.values()]
    assert (kept, sorted(cluster.plan.orders)) == (["pair", "pair"], ["n0", "n1"])


@pytest.mark.parametrize(("team", "cards"), [("a", 2), ("a", 1), ("b", 1)])
def test_a_higher_priority_does_not_wait_for_a_whole_sweep_that_is_at_its_limit(team, cards):
    cluster = SmallCluster(cards, teams={"a": Team(limit=1)})
    cluster.submit("sweep", "gpu@sweep", 40, team="a")
    cluster.step(5)
    cluster.submit("urgent", "gpu@urgent", team=team, priority=90)
    cluster.step()
    cluster.finish(cluster.of("sweep")[0])
    cluster.step(3)
    assert (len(cluster.of("urgent")), cluster.of("sweep")) == (1, [])
