"""What Reserve does when Nomad has given one device to two allocations."""

from dataclasses import replace

import msgspec
import pytest
from support.stand_in import DENIED, NO_LEADER, NomadStandIn, answers

from nomad_gpu.core.allocations import Allocation, Grant, Newcomer
from nomad_gpu.core.offers.tasks import DeviceTask
from nomad_gpu.errors import Problem
from nomad_gpu.nomad.allocation_answer import AllocationAnswer, newest_task_with
from nomad_gpu.state.history import History
from nomad_gpu.workflows import booked_twice
from nomad_gpu.workflows.send_back import loses_nothing


def new(name, ids=("a",), kind="batch", **more):
    grants = tuple(Grant("gpu", "L4", each) for each in ids)
    pending = {"newcomer": Newcomer(50, 1)} | more
    return Allocation(name, "default", name, "g", name, kind, grants, **pending)


class Node:
    """Two allocations, and what becomes of them at each pause of a Reserve that waits."""

    def __init__(self, tmp_path, monkeypatch):
        self.nomad, self.history, self.later = NomadStandIn(), History(tmp_path / "history"), []
        self.bookings = booked_twice.DoubleBookings(self.history)
        self.nomad.serve(self.nomad.STATUS, self._status)
        monkeypatch.setattr(booked_twice.time, "sleep", self._pause)

    def _status(self, request):
        (own,) = (each for each in self.nomad.running if each.id == request.query["prefix"])
        return [answers.listed(replace(own, wanted=not own.moved))]

    def _pause(self, seconds):
        name, change = self.later.pop(0)
        self.nomad.change(name, **change)

    def turns_away(self, *ids, is_suspect=True):
        task = DeviceTask([ids], allocation="second", may_be_booked_twice=is_suspect)
        return self.bookings.turns_away(ids, task, self.nomad.node)


@pytest.fixture
def node(tmp_path, monkeypatch):
    return Node(tmp_path, monkeypatch)


@pytest.mark.parametrize("kind", ["batch", "service"])
@pytest.mark.parametrize(("starts", "leaves"), [("first", "second"), ("second", "first")])
def test_the_first_call_passes_and_the_one_that_does_not_start_is_stopped(
    node, kind, starts, leaves
):
    node.nomad.running = [new("first", kind=kind), new("second", kind=kind)]
    node.later = [(starts, {}), (starts, {"newcomer": None})]
    assert [node.turns_away("a"), node.turns_away("a")] == [False, True]
    assert (node.nomad.stopped, node.later) == ([leaves], [])
    assert [entry.action for entry in node.history.entries()] == ["turned-away"]


def test_a_new_plugin_knows_the_first_task_by_its_start(node):
    node.nomad.running = [new("first", newcomer=None), new("second")]
    assert node.turns_away("a")
    assert node.nomad.stopped == ["second"]


def test_one_id_in_common_is_enough(node):
    node.nomad.running = [new("first", "ab", newcomer=None), new("second", "cb")]
    assert node.turns_away("c", "b")
    assert node.nomad.stopped == ["second"]


@pytest.mark.parametrize("gone", [{"alive": False}, {"wanted": False}, {"has_failed": True}])
def test_the_successor_of_a_short_task_starts(node, gone):
    node.nomad.running = [new("first", newcomer=None, **gone), new("second")]
    assert (node.turns_away("a"), node.nomad.stopped) == (False, [])


@pytest.mark.parametrize("trouble", ["sysbatch", "service", "old client", "no right"])
def test_a_task_that_might_be_lost_waits_for_the_other_to_end(node, trouble):
    kind = trouble if trouble in ("sysbatch", "service") else "batch"
    node.nomad.deployments["second"] = "paused"
    node.nomad.running = [new("first", newcomer=None), new("second", kind=kind)]
    if trouble == "old client":
        node.nomad.node.lost_batch_problem = Problem("it may not be replaced")
    if trouble == "no right":
        node.nomad.fail(node.nomad.STOP, DENIED)
    node.later = [("first", {}), ("first", {"alive": False})]
    assert (node.turns_away("a"), node.nomad.stopped, node.later) == (False, [], [])


def test_nomad_is_asked_only_on_suspicion_and_its_refusal_holds_up_no_task(node):
    assert not node.turns_away("a", is_suspect=False)
    assert not node.nomad.requests
    node.nomad.fail(node.nomad.ALLOCATIONS, DENIED)
    assert not node.turns_away("a")


def test_an_election_lets_no_second_task_in(node):
    node.nomad.running, node.later = [new("first", newcomer=None), new("second")], [("first", {})]
    node.nomad.fail(node.nomad.ALLOCATIONS, NO_LEADER)
    assert node.turns_away("a")


def test_no_task_is_stopped_for_an_allocation_that_is_being_stopped(node):
    node.nomad.running = [new("second", "a", wanted=False)]
    assert not node.turns_away("a")
    node.nomad.running.append(new("third", "ab"))
    node.later = [("second", {"alive": False})]
    assert (node.turns_away("a", "b"), node.nomad.stopped, node.later) == (False, [], [])


def test_two_tasks_that_wait_for_each_other_are_both_queued_again(node, monkeypatch):
    monkeypatch.setattr(booked_twice, "_LONGEST_START", -1)
    node.nomad.running = [new("first", "ab"), new("second", "ba")]
    assert [node.turns_away("a"), node.turns_away("b"), node.turns_away("b")] == [
        False,
        False,
        True,
    ]
    assert node.nomad.stopped == ["first", "second"]


@pytest.mark.parametrize("state", [{"newcomer": None}, {"kind": "service", "changed_at": 3600}])
def test_an_allocation_whose_other_tasks_have_work_is_not_stopped(node, state):
    assert not loses_nothing(new("second", **state), node.nomad.node)


@pytest.mark.parametrize(("gap", "is_suspect"), [(0.05, True), (60, False)])
def test_a_task_is_suspect_if_another_was_placed_on_its_device_at_that_time(gap, is_suspect):
    pair = new("first", "ab", created_at=1), new("second", "cb", created_at=1 + gap)
    stored = [answers.with_resources(a) | {"Job": answers.job_of([a], len)} for a in pair]
    task = newest_task_with(["a", "b"], msgspec.convert(stored, list[AllocationAnswer]))
    assert (task.allocation, task.may_be_booked_twice) == ("first", is_suspect)
