"""Who is named as being in a waiting job's way, and that the planner then moves only those."""

import random
from dataclasses import replace

import pytest
from support.planning import WHOLE_GPU, demand, sized
from support.pools import nodes_with, whole
from support.small_cluster import SmallCluster

from nomad_gpu.cluster.explain import rivals
from nomad_gpu.cluster.explain.in_the_way import described
from nomad_gpu.cluster.explain.meta_keys import meta_problems
from nomad_gpu.cluster.explain.team_limit import limits_on
from nomad_gpu.cluster.explain.verdicts import explain
from nomad_gpu.cluster.planner.updates import with_replaced
from nomad_gpu.cluster.room.advice import Fate, advise, first_to_take, worth_searching
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.room.verdicts import Holders
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.teams.cards import CardCounter
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.core.job_terms import JobTerms
from nomad_gpu.core.on_demand.messages import RoomRequest, State
from nomad_gpu.nomad.job_spec import translated

SERVICE, PINNED, WHOLLY = (
    {"kind": "service"},
    {"gpu_movable": "false"},
    {"gpu_all_or_nothing": "true"},
)


def advice_on(nodes, ask, running, now=2000.0):
    holders = Holders(nodes, running, CardCounter(nodes), now)
    return advise(Draft(nodes), [ask], worth_searching(nodes, [ask], 40), holders, 64)


def advice_for(cluster, name, nodes=None):
    jobs = cluster.jobs.values()
    running = Running(
        {each.key[:2]: each.job.terms for each in jobs},
        {each.key: replace(each, count=1) for each in jobs if each.job.kind == "service"},
    )
    return advice_on(nodes or cluster.nodes(), cluster.jobs[name], running, cluster.now)


def words(advice, now=2000.0, has_planner=True, sees_all=True):
    return described(advice, now, has_planner, sees_all)


def fates(advice):
    return sorted((each.allocation.job, each.fate.value) for each in advice.blockers)


def spread(*by_node, **config):
    """A node with one H100 for each list of (name, size, more), which runs there."""
    cluster = SmallCluster(*[1] * len(by_node), **config)
    for node, jobs in enumerate(by_node):
        for name, size, more in jobs:
            cluster.start(name, f"{size}@{name}", on=node, **more)
    return cluster


def test_the_fewest_services_are_named_with_where_they_go():
    two = [("a", "10GB", SERVICE), ("b", "10GB", SERVICE)]
    cluster = spread(two, [("c", "20GB", SERVICE)])
    cluster.submit("big", "gpu@big", team="ml")
    found = words(advice_for(cluster, "big"))
    (holder,) = found.holders
    assert (holder.job, holder.node, holder.gpus) == ("c", "n1", ["0"])
    assert holder.description.endswith("move to GPU 0 of n0, and would be DOWN meanwhile")
    assert found.command == "nomad-gpu make-room big --namespace ml"
    assert "doctor" in words(advice_for(cluster, "big"), has_planner=False).command


def test_services_that_stay_up_come_before_one_that_would_be_down():
    cluster = spread([("alone", "10GB", SERVICE)], [])
    cluster.start("web", "10GB@web", 2, on=1, **SERVICE)
    cluster.submit("big", "gpu@big")
    found = words(advice_for(cluster, "big"))
    assert [(each.job, each.would_be_down) for each in found.holders] == [("web", False)] * 2


def test_a_service_whose_only_fellow_is_unhealthy_would_be_down():
    cluster = spread([("web", "10GB", SERVICE)], [])
    (holder,) = cluster.of("web")
    for is_healthy, others_up in ((True, 1), (False, 0)):
        fellow = replace(holder, id="fellow", name="web.main[1]", is_healthy=is_healthy)
        nodes = [replace(cluster.nodes()[0], allocations=(holder, fellow))]
        assert (
            Holders(nodes, Running({}, {}), CardCounter(nodes), 0.0).others_up(holder) == others_up
        )


def test_batch_work_is_waited_for_and_idle_work_is_named_first():
    cluster = spread([("busy", "10GB", {})], [("lazy", "10GB", {})])
    cluster.idle = {"lazy"}
    cluster.submit("big", "gpu@big")
    advice = advice_for(cluster, "big")
    found = words(advice, now=cluster.of("lazy")[0].created_at + 5400)
    assert found.holders[0].description.endswith("batch work that has run for 1h30m; it is idle")
    assert (advice.is_doable, found.next_step) == (False, "wait for 1 batch allocation to finish")


def test_a_service_that_may_not_move_is_named_only_if_nothing_else_will_do():
    pinned = ("db", "10GB", SERVICE | {"meta": PINNED})
    cluster = spread([pinned], [("one", "10GB", {}), ("two", "10GB", {})])
    cluster.submit("big", "gpu@big")
    assert fates(advice_for(cluster, "big")) == [("one", "finishes"), ("two", "finishes")]
    cluster = spread([pinned])
    cluster.submit("big", "gpu@big")
    found = words(advice_for(cluster, "big"))
    assert ('gpu_movable = "false"' in found.holders[0].description, found.command) == (True, None)


def test_nothing_is_doable_if_one_has_nowhere_to_go():
    full = [("db", "40GB", SERVICE | {"meta": PINNED})]
    cluster = spread([("a", "40GB", SERVICE), ("b", "40GB", SERVICE)], full)
    cluster.submit("big", "gpu@big")
    advice = advice_for(cluster, "big")
    assert (advice.is_doable, sorted(fate for _, fate in fates(advice))) == (
        False,
        ["moves", "stays"],
    )
    assert "nowhere to go" in advice.with_fate(Fate.STAYS)[0].why_it_stays


@pytest.mark.parametrize(
    ("count", "meta", "doable", "covered"),
    [(2, {}, True, 2), (3, {}, True, 2), (2, WHOLLY, True, 2), (3, WHOLLY, False, 0)],
)
def test_it_covers_what_it_can_or_else_all_or_none(count, meta, doable, covered):
    cluster = spread(*([(name, "10GB", SERVICE)] for name in "abc"))
    cluster.submit("big", "gpu@big", count, meta=meta)
    advice = advice_for(cluster, "big")
    assert (advice.is_doable, len(advice.ways)) == (doable, covered)


def test_nobody_is_named_for_a_job_that_has_room_or_could_never_have_it():
    cluster = spread([("a", "10GB", SERVICE)])
    cluster.submit("small", "20GB@small")
    cluster.submit("huge", sized("gpu@huge", count=2))
    assert [words(advice_for(cluster, name)) for name in ("small", "huge")] == [None, None]
    assert advice_for(cluster, "small").with_room == 1


def test_another_teams_holders_are_only_counted():
    cluster = spread([("secret", "10GB", SERVICE), ("mine", "10GB", {})])
    cluster.submit("big", "gpu@big")
    (node,) = cluster.nodes()
    seen = [replace(a, namespace="") if a.job == "secret" else a for a in node.allocations]
    found = words(advice_for(cluster, "big", [node.running(seen)]), sees_all=False)
    assert (found.hidden, [each.job for each in found.holders]) == (1, ["mine"])
    assert ("secret" in str(found), found.next_step.startswith("have an operator")) == (False, True)


def test_a_service_on_a_plain_gpu_needs_a_drain():
    nodes = nodes_with([whole("NVIDIA L4", 23034, held=True)])
    running = Running({("default", "holder"): JobTerms()})
    advice = advice_on(nodes, demand("big", WHOLE_GPU), running)
    assert (fates(advice), advice.is_doable) == ([("holder", "needs_drain")], False)
    assert words(advice).command.startswith("nomad-gpu drain ")


def test_a_job_ahead_that_would_take_the_room_is_found():
    cluster = spread([("a", "10GB", SERVICE)], [("b", "10GB", SERVICE)])
    cluster.submit("big", "gpu@big")
    cluster.submit("rival", "gpu@rival")
    cluster.submit("pair", sized("gpu@pair", count=2))
    draft = Draft(cluster.nodes())
    running = Running(
        {a.key[:2]: a.job.terms for a in cluster.jobs.values()},
        {a.key: a for a in cluster.jobs.values()},
    )
    advice = advice_on(draft.nodes, cluster.jobs["big"], running)
    assert first_to_take(draft, advice, [cluster.jobs["pair"]]) is None
    assert first_to_take(draft, advice, [cluster.jobs["pair"], cluster.jobs["rival"]]).id == "rival"


@pytest.mark.parametrize("seed", range(12))
def test_the_planner_carries_out_what_is_called_doable_and_moves_nothing_else(seed):
    rng, names = random.Random(seed), iter("abcdefghijkl")
    sizes = [["10GB"], ["20GB"], ["10GB", "20GB"], ["40GB"], ["10GB", "10GB"]]
    cluster = spread(*([(next(names), s, SERVICE) for s in rng.choice(sizes)] for _ in range(4)))
    cluster.submit("big", "gpu@big", rng.choice([1, 2, 3]))
    advice = advice_for(cluster, "big")
    planned = {each.allocation.id for each in advice.with_fate(Fate.MOVES)}
    assert advice.is_doable
    cluster.requests = [RoomRequest("default", "big", tuple(planned))]
    cluster.step(10)
    assert {victim.id for victim, _ in cluster.evicted} <= planned
    assert len(cluster.of("big")) >= len(advice.ways)
    assert all(cluster.of(name) for name in cluster.jobs)


@pytest.mark.parametrize(
    ("limit", "count", "meta", "allowed", "said"),
    [
        (0.5, 1, {}, 0, "more than"),
        (1, 1, {}, 0, "is taken up"),
        (2.5, 3, {}, 2, "only 2 of its 3"),
        (2.5, 3, WHOLLY, 0, "needs 3 GPUs"),
        (4, 3, WHOLLY, None, ""),
    ],
)
def test_what_a_limit_allows(limit, count, meta, allowed, said):
    cluster = spread([("a", "10GB", {})])
    cluster.submit("big", "gpu@big", count, meta=meta)
    over = limits_on([cluster.jobs["big"]], Team(limit=limit), cluster.nodes()).get("main")
    assert ((over and over.allowed), said in str(over)) == (allowed, True)


def half_placed_pair(count, **more):
    cluster = SmallCluster(1, 1)
    for name in "ab":
        cluster.start(name, WHOLE_GPU, **more)
    asks = [
        replace(a, count=count - 1, group=replace(a.group, count=count))
        for a in cluster.jobs.values()
    ]
    return asks, cluster.nodes()


@pytest.mark.parametrize(("count", "is_advised"), [(2, True), (40, False)])
def test_two_half_placed_jobs_are_told_of_the_key_but_sweeps_are_not(count, is_advised):
    asks, nodes = half_placed_pair(count)
    found = rivals.half_placed(asks, nodes)
    assert [len(each.running) for each in found.values()] == [1, 1]
    problem = rivals.holding_each_other_up(list(found.values()), Draft(nodes))
    assert ("gpu_all_or_nothing" in str(problem)) == is_advised


def test_an_update_is_not_half_placed():
    asks, nodes = half_placed_pair(2, **SERVICE)
    updates = [replace(ask, job=replace(ask.job, version=1)) for ask in asks]
    assert rivals.half_placed(with_replaced(updates, nodes), nodes) == {}


@pytest.mark.parametrize(
    ("label", "more", "said"),
    [
        ("x", {"team": "ml"}, "shares and limits cannot steer"),
        ("x", {"meta": WHOLLY}, "only some of its parts"),
        ("x", {}, "None"),
        ("y", {"team": "ml"}, "None"),
    ],
)
def test_rivals_for_one_name(label, more, said):
    cluster = SmallCluster(1)
    cluster.submit("a", "gpu@x", meta=WHOLLY)
    cluster.submit("b", f"gpu@{label}", **more)
    assert said in str(rivals.left_to_nomad(list(cluster.jobs.values())))


@pytest.mark.parametrize(
    ("level", "meta", "name", "said"),
    [
        ("job", {"gpu_movable": "nope"}, "gpu", 'counts as "false"'),
        ("job", {"gpu_all_or_nothing": "2"}, "gpu@a", 'counts as "true"'),
        ("job", WHOLLY, "gpu", "no group's devices all have a label"),
        ("group", PINNED, "gpu", "job's own meta"),
        ("task", WHOLLY, "gpu@a", "job's own meta"),
        ("group", {"gpu_time_limit": "1h"}, "gpu", "job's own meta"),
        ("job", {"gpu_moveable": "false"}, "gpu", "spell it gpu_movable"),
        ("job", {"gpu_limit": "4"}, "gpu", "the namespace's meta"),
        ("job", {"gpu_model": "h100", "gpu_mem_limit": "1", "gpu_run_by": "ann"}, "gpu", None),
        ("job", WHOLLY | PINNED, "gpu@a", None),
    ],
)
def test_keys_that_do_not_do_what_was_meant(level, meta, name, said):
    task = {"Name": "t", "Driver": "exec", "Resources": {"Devices": [{"Name": f"nvidia/{name}"}]}}
    group = {"Name": "g", "Tasks": [task]}
    spec = {"ID": "j", "Namespace": "default", "TaskGroups": [group]}
    {"job": spec, "group": group, "task": task}[level]["Meta"] = meta
    found = [str(each) for each in meta_problems(translated(spec))]
    assert [said in each for each in found] == ([True] if said else [])


def test_explain_promises_no_part_to_a_job_that_cannot_have_all():
    cluster = SmallCluster(1, 1)
    cluster.submit("three", "gpu@three", 3, meta=WHOLLY)
    ask = cluster.jobs["three"]
    job = replace(ask.job, groups=(replace(ask.group, count=3),))
    (verdict,) = explain(job, cluster.nodes(), {ask.group.name: 3})
    assert verdict.on_demand.state is State.NO_ROOM
    assert "all its 3 parts at once" in verdict.on_demand.status
    assert "The rest start" not in str(verdict) and "count = 2" in str(verdict)
