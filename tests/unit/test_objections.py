"""What a node finds against the evictions that it is ordered to make."""

import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nomad_gpu.cluster.job import Job
from nomad_gpu.cluster.room.objections import (
    Claim,
    Evidence,
    Shares,
    Victim,
    objections_to,
    reason_for,
)
from nomad_gpu.cluster.scheduling.forecast import Destination, Forecast
from nomad_gpu.config import parse_config
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.drain_pace import Service
from nomad_gpu.core.job_terms import JobTerms
from nomad_gpu.core.on_demand.messages import Eviction, Grounds, RoomRequest, Standing

MOVE, REQUEST, PRIORITY, SHARE = Grounds.MOVE, Grounds.REQUEST, Grounds.PRIORITY, Grounds.SHARE
URGENT = Job("urgent", "ml", "batch", ("*",), "default", (), priority=60)
KEY, NOW, USUAL = ("ml", "urgent", "main"), 1000.0, JobTerms()


def holder(name, kind="service", terms=USUAL, **more):
    usual = {"grants": (Grant("gpu", "H100", "GPU-0"),), "started_at": 0.0, "is_healthy": True}
    names = name, "web", name.rstrip("0123"), "main", name
    return Allocation(*names, kind, terms=terms, **usual | more)


def victim(grounds, name="a0", fellows=("a3",), max_parallel=1, own=None, waiting=KEY, **more):
    allocation = holder(name, **own or {})
    group = [allocation, *(holder(each) if isinstance(each, str) else each for each in fellows)]
    usual = {"terms": USUAL, "service": Service(group, len(group), max_parallel)}
    return Victim(Eviction(name, grounds, waiting), allocation, **usual | more)


def shares(web=4.0, ml=0.0):
    standings = {name: Standing(name, held, 4, 2) for name, held in (("web", web), ("ml", ml))}
    return Shares(standings, dict.fromkeys(["a0", "a1", "a2", "b0"], 1.0), {KEY: 1.0})


def judge(*victims, make_room="preempt", **changes):
    ids = tuple(each.allocation.id for each in victims)
    places = {v.allocation.id: Forecast(v.allocation, Destination.ELSEWHERE) for v in victims}
    requests = [RoomRequest("ml", "urgent", ids)]
    evidence = Evidence(victims, {"GPU-0"}, {KEY: Claim(URGENT)}, requests, places, shares())
    return objections_to(replace(evidence, **changes), parse_config({"make_room": make_room}), NOW)


@pytest.mark.parametrize(
    ("make_room", "allowed"),
    [("wait", {REQUEST}), ("move", {REQUEST, MOVE}), ("preempt", set(Grounds))],
)
def test_the_config_consents(make_room, allowed):
    assert {each for each in Grounds if not judge(victim(each), make_room=make_room)} == allowed


@given(st.lists(st.tuples(st.sampled_from(Grounds), st.sampled_from([None, True])), max_size=3))
def test_by_default_and_with_no_request_nothing_passes(orders):
    terms = [JobTerms(1, movable) for _, movable in orders]
    victims = [
        victim(grounds, f"a{n}", own={"terms": terms[n]}, terms=terms[n])
        for n, (grounds, _) in enumerate(orders)
    ]
    assert len(judge(*victims, make_room=parse_config({}).make_room, requests=[])) == len(victims)


@pytest.mark.parametrize("grounds", Grounds)
@pytest.mark.parametrize(
    ("how", "changes", "why"),
    [
        ({}, {"claims": {}}, "no job that waits"),
        ({}, {"claims": {KEY: Claim(URGENT, waits=False)}}, "no job that waits"),
        ({}, {"claims": {KEY: Claim(URGENT, may_run_here=False)}}, "no on-demand GPU"),
        ({}, {"on_demand": ()}, "no on-demand GPU"),
        ({"terms": None}, {}, "could not be read"),
        ({"terms": JobTerms(movable=False)}, {}, 'gpu_movable = "false"'),
        ({"own": {"terms": JobTerms(movable=False)}}, {}, 'gpu_movable = "false"'),
        ({"own": {"kind": "system"}}, {}, "system job"),
        ({"own": {"kind": "sysbatch"}}, {}, "sysbatch job"),
        ({"rerun_problem": "its deployment is paused"}, {}, "might not run again"),
        ({"is_deploying": True}, {}, "being deployed"),
    ],
)
def test_some_things_rule_out_every_stop(grounds, how, changes, why):
    assert why in judge(victim(grounds, **how), **changes)["a0"].why


@pytest.mark.parametrize(
    "request_",
    [
        RoomRequest("ml", "other", ("a0",)),
        RoomRequest("web", "urgent", ("a0",)),
        RoomRequest("ml", "urgent", ("a3",)),
    ],
)
def test_a_request_must_name_both_the_job_and_the_allocation(request_):
    assert "no request" in judge(victim(REQUEST), requests=[request_])["a0"].why


@pytest.mark.parametrize(("grounds", "priority"), [(PRIORITY, 51), (SHARE, 61)])
def test_both_versions_of_the_job_must_rank_low_enough(grounds, priority):
    assert not judge(victim(grounds, terms=JobTerms(priority - 1)))
    assert judge(victim(grounds, terms=JobTerms(priority)))
    assert judge(victim(grounds, own={"terms": JobTerms(priority)}))


@pytest.mark.parametrize("started_at", [None, NOW - 299, NOW + 500])
def test_young_work_is_waited_for_and_so_are_the_others_in_the_way(started_at):
    young = {"started_at": started_at}
    found = judge(victim(PRIORITY, own=young), victim(PRIORITY, "b0"))
    assert [each.patience for each in found.values()] == [math.inf, math.inf]
    assert not judge(victim(MOVE, own=young))


def test_a_refusal_holds_back_only_those_for_the_same_job():
    other = ("ml", "urgent", "second")
    victims = victim(PRIORITY, terms=None), victim(MOVE, "b0"), victim(MOVE, "c0", waiting=other)
    assert set(judge(*victims, claims=dict.fromkeys([KEY, other], Claim(URGENT)))) == {"a0", "b0"}


@pytest.mark.parametrize("grounds", [PRIORITY, SHARE])
def test_a_job_that_needs_all_its_parts_goes_as_a_whole(grounds):
    part = victim(grounds, terms=JobTerms(all_or_nothing=True))
    assert not judge(part, on_demand=(), claims={KEY: Claim(URGENT, may_run_here=False)})
    served = {"claims": {KEY: Claim(URGENT, waits=False)}, "shares": None}
    assert judge(part, **served)
    assert not judge(replace(part, is_left_behind=True), **served)
    assert judge(replace(part, is_left_behind=True), make_room="move", **served)


def test_a_move_needs_a_place_that_is_on_offer():
    moving = victim(REQUEST)
    to_make = Forecast(moving.allocation, Destination.ELSEWHERE, needs_making=True)
    for places in ({}, {"a0": to_make}, {"a0": Forecast(moving.allocation, Destination.UNKNOWN)}):
        assert judge(moving, places=places)


def test_batch_work_is_not_moved():
    assert "batch work" in judge(victim(REQUEST, own={"kind": "batch"}))["a0"].why


@pytest.mark.parametrize("fellows", [[], [holder("a3", is_healthy=False)]])
def test_a_service_goes_down_only_by_its_own_or_an_operator_s_word(fellows):
    assert "would be down" in judge(victim(MOVE, fellows=fellows))["a0"].why
    assert not judge(victim(REQUEST, fellows=fellows))
    movable = {"terms": JobTerms(movable=True)}
    assert not judge(victim(MOVE, fellows=fellows, own=movable, **movable))


@pytest.mark.parametrize(
    ("grounds", "max_parallel", "waiting"),
    [(REQUEST, 1, {"a1", "a2"}), (REQUEST, 2, {"a2"}), (REQUEST, 3, set()), (MOVE, 3, {"a2"})],
)
def test_moves_keep_to_the_pace_and_leave_one_up(grounds, max_parallel, waiting):
    names = {"a0", "a1", "a2"}
    found = judge(*(victim(grounds, each, names - {each}, max_parallel) for each in names))
    assert set(found) == waiting


def test_a_move_waits_for_the_last_replacement_and_preemption_waits_for_the_move():
    moving = victim(MOVE, fellows=[holder("a3", judged=False, is_healthy=False)])
    found = judge(moving, victim(PRIORITY, "b0"))
    assert (found["a0"].is_pace, set(found)) == (True, {"a0", "b0"})


def test_a_fellow_that_is_to_be_preempted_does_not_keep_a_service_up():
    found = judge(victim(MOVE, "a0", ["a1"], 2), victim(PRIORITY, "a1", ["a0"], 2))
    assert "would be down" in found["a0"].why


def test_shares_count_all_the_victims_together():
    victims = [victim(SHARE, f"a{n}") for n in range(3)]
    assert not judge(*victims[:2])
    assert len(judge(*victims)) == 3
    assert judge(victims[0], victim(PRIORITY, "b0"), shares=shares(web=3))
    assert "more than its share" in judge(victims[0], shares=shares(ml=1.5))["a0"].why
    assert judge(victims[0], shares=None)


@pytest.mark.parametrize("grounds", Grounds)
def test_a_reason_names_only_a_job_of_the_same_namespace(grounds):
    assert not {"urgent", "ml"} & set(reason_for(victim(grounds), URGENT).replace('"', "").split())
    assert 'job "urgent"' in reason_for(victim(grounds), replace(URGENT, namespace="web"))


def test_a_service_that_the_operator_was_told_stays_up_moves_one_at_a_time():
    names = ("a0", "a1")
    both = [victim(REQUEST, each, set(names) - {each}, max_parallel=2) for each in names]
    found = judge(*both, requests=[RoomRequest("ml", "urgent", names, stay_up=names)])
    assert [(name, each.is_pace) for name, each in found.items()] == [("a1", True)]
