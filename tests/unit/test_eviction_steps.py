"""The steps of an eviction on its node, and what happens when Nomad does not play its part."""

import time
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest
from support.controllers import Bench, allocation
from support.planning import gpu, limits_of
from support.stand_in import DENIED, NO_LEADER, UNANSWERED, answers

from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.offers.availability import withdrawal
from nomad_gpu.core.on_demand.messages import (
    ROOM_REQUESTS,
    Eviction,
    Grounds,
    Orders,
    RoomRequest,
)
from nomad_gpu.daemon.controllers.on_demand import OnDemandController
from nomad_gpu.daemon.facts import WithdrawalsChanged
from nomad_gpu.daemon.on_demand import evictions
from nomad_gpu.daemon.on_demand.withdrawals import Withdrawals
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.variables import ROOT, Variables

GPUS = gpu("GPU-0"), gpu("GPU-1", 1)
FIRST, SECOND = (Grant("gpu", each.name, each.uuid) for each in GPUS)
WAITING = "default", "urgent", "g"


def at_once(call):
    future = Future()
    try:
        future.set_result(call())
    except NomadError as error:
        future.set_exception(error)
    return future


class Node(Bench):
    """Two cards, of which `low` has the first, and a job that waits."""

    def __init__(self, folder, kind="batch", make_room="preempt"):
        super().__init__(folder, OnDemandController, mig_on_demand=[{}], make_room=make_room)
        self.orders, self.queued, controller = Orders(), 1, self.controller
        controller._local = self.local
        controller._orders = SimpleNamespace(follow=id, in_force=lambda edition: self.orders)
        controller._trials.limits = lambda *_: limits_of(GPUS)
        self.sees(*GPUS)
        self.nomad.running = [allocation("low", FIRST, kind=kind)]
        urgent = answers.job_of([allocation("urgent", FIRST)], lambda group: 1) | {"Priority": 90}
        self.nomad.serve("GET /v1/job/urgent", urgent)
        summary = lambda request: {"Summary": {"g": {"Queued": self.queued}}}  # noqa: E731
        self.nomad.serve("GET /v1/job/urgent/summary", summary)

    def order(self, *names, grounds=Grounds.PRIORITY):
        self.orders = Orders(evictions=tuple(Eviction(each, grounds, WAITING) for each in names))
        self.run(3)

    @property
    def withdrawn(self):
        changes = [each for each in self.facts if isinstance(each, WithdrawalsChanged)]
        return dict(*vars(changes[-1]).values()) if changes else {}

    def servers_hear(self):
        marks = self.withdrawn
        self.nomad.withdrawn = {
            g: withdrawal(marks[g.id]) for g in (FIRST, SECOND) if g.id in marks
        }
        self.run(3)

    @property
    def declined(self):
        return self.controller._reported[1].declined


@pytest.fixture(autouse=True)
def without_threads(monkeypatch):
    monkeypatch.setattr(evictions, "in_a_thread", at_once)
    monkeypatch.setattr("nomad_gpu.workflows.stops._SCHEDULER_WAIT", 0)


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_victims_are_withdrawn_first_stopped_together_and_stay_withdrawn_while_they_exit(node):
    node.nomad.running.append(allocation("lower", SECOND, kind="batch"))
    node.order("low", "lower")
    marks = node.withdrawn
    assert (set(marks), node.nomad.stopped) == ({"GPU-0", "GPU-1"}, [])
    node.nomad.withdrawn = {FIRST: withdrawal(marks["GPU-0"])}
    node.run(10)
    assert node.nomad.stopped == []
    node.servers_hear()
    assert node.nomad.stopped == ["low", "lower"]
    assert {each.query["no_shutdown_delay"] for each in node.nomad.asked(node.nomad.STOP)} == {
        "false"
    }
    node.order("lower")
    node.run(300)
    assert node.withdrawn == marks
    node.nomad.running = []
    node.run(10)
    assert node.withdrawn == {"GPU-1": marks["GPU-1"]}
    node.order()
    assert (node.withdrawn, node.declined) == ({}, ())


@pytest.mark.parametrize("what", ["the order", "the waiting job", "the API"])
def test_the_ids_return_at_once_if_something_goes_away(node, what):
    node.order("low")
    if what == "the order":
        node.orders = Orders()
        node.step()
    elif what == "the API":  # as the order watch does when the report's edition changes
        node.problem, node.orders = "it does not answer", Orders()
        node.step()
    else:
        node.queued = 0
        node.servers_hear()
    assert (node.withdrawn, node.nomad.stopped) == ({}, [])


def test_an_order_that_goes_during_a_slow_check_stops_nothing(node, monkeypatch):
    node.order("low")
    rounds = []
    monkeypatch.setattr(evictions, "in_a_thread", lambda call: rounds.append(call) or Future())
    node.servers_hear()
    node.order()
    assert node.withdrawn == {}
    (slow,) = rounds
    assert (slow().stopped, node.nomad.stopped) == (set(), [])


def test_a_withdrawal_that_the_servers_never_show_is_given_up(node):
    node.order("low")
    node.run(65)
    assert (node.withdrawn, node.declined, node.nomad.stopped) == ({}, ("low",), [])


def test_a_refusal_is_reported_for_some_minutes_and_recorded_once(tmp_path):
    node = Node(tmp_path, make_room="wait")
    node.order("low", "unknown")
    node.run(170)
    (entry,) = node.history("eviction-declined")
    assert 'for urgent, as it is on a node with make_room = "wait"' in entry.reason
    assert (node.declined, node.facts, node.nomad.stopped) == (("low",), [], [])
    node.order()
    node.run(30)
    assert node.declined == ()


@pytest.mark.parametrize("trouble", [NO_LEADER, UNANSWERED])
def test_a_stop_is_made_once_through_an_outage(node, trouble):
    node.nomad.fail(node.nomad.STOP, trouble)
    node.order("low")
    node.servers_hear()
    assert (node.nomad.stopped, set(node.withdrawn), node.declined) == (["low"], {"GPU-0"}, ())


def test_a_token_that_may_not_stop_declines(node):
    node.nomad.fail(node.nomad.STOP, DENIED)
    node.order("low")
    node.servers_hear()
    assert (node.withdrawn, node.declined) == ({}, ("low",))


def test_what_nomad_might_not_run_again_is_declined(tmp_path):
    old, deploying = Node(tmp_path / "old"), Node(tmp_path / "deploying", kind="service")
    old.node.lost_batch_problem = SimpleNamespace(cause="it is old")
    deploying.nomad.deployments["low"] = "paused"
    for node in (old, deploying):
        node.order("low")
        assert (node.withdrawn, node.declined) == ({}, ("low",))


@pytest.mark.parametrize("trouble", ["", "lapsed", "forbidden", "no place", "locked"])
def test_a_move_needs_a_live_request_a_place_and_the_lock(tmp_path, trouble):
    node = Node(tmp_path, kind="service", make_room="wait")
    variables = Variables(node.nomad.http)
    variables.write(ROOM_REQUESTS + "id", RoomRequest("default", "urgent", ("low",)))
    if trouble == "lapsed":
        stored = node.nomad.variables.by_path[f"{ROOT}{ROOM_REQUESTS}id"]
        stored["ModifyTime"] = time.time_ns() - 31 * 10**9
    elif trouble == "forbidden":
        node.nomad.fail("GET /v1/vars", *[DENIED] * 20)
    elif trouble == "no place":
        node.nomad.running.append(replace(allocation("other", SECOND)))
    elif trouble == "locked":
        variables.lock("drain", "another node")
    node.order("low", grounds=Grounds.REQUEST)
    assert bool(node.withdrawn) == (trouble in ("", "locked"))
    node.servers_hear()
    assert node.nomad.stopped == ([] if trouble else ["low"])


def test_a_share_needs_no_second_withdrawal_after_that_of_its_device(node):
    withdrawals = Withdrawals(node.controller._tools)
    withdrawals.set({"GPU-0"})
    node.nomad.withdrawn = {FIRST: withdrawal(node.withdrawn["GPU-0"])}
    withdrawals.ask_servers(node.node)
    withdrawals.set({"GPU-0::1", "GPU-1::1"})
    assert (withdrawals.are_heard(["GPU-0::1"]), withdrawals.are_heard(["GPU-1::1"])) == (
        True,
        False,
    )
