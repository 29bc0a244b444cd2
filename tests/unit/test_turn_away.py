"""Who is turned away from kept room, and what happens when Nomad does not play its part."""

import time
from datetime import datetime, timezone

import msgspec
import pytest
from support.sized import machine, naming
from support.stand_in import DENIED, NO_LEADER, NomadStandIn, answers

from nomad_gpu.core.on_demand.kept_room import Rooms, free_parts
from nomad_gpu.core.on_demand.messages import Kept
from nomad_gpu.core.on_demand.queue_only import rooms_to_close
from nomad_gpu.nomad.allocation_answer import AllocationAnswer
from nomad_gpu.nomad.retries import Evaluation, RetryReader
from nomad_gpu.state.history import History
from nomad_gpu.workflows.on_demand.turn_away import turn_away

ROOM = Kept("big", priority=50, job_index=100, devices=("MIG-a",))
NOW = time.time()  # of the cases, which are made long before they run
ROOMS = Rooms().after([ROOM], [], {}, NOW - 100)
MAIN = {"Name": "main"}


def hooked(hook):
    return {"Name": "other", "Lifecycle": {"Hook": hook}}


def started(task, seconds_ago):
    """The states of tasks, of which this one has started."""
    at = datetime.fromtimestamp(NOW - seconds_ago, timezone.utc)
    return {task: {"StartedAt": at.isoformat(), **received(at.timestamp())}}


def received(at):
    return {"Events": [{"Type": "Received", "Time": int(at * 1e9)}]}


def allocation(tasks=(MAIN,), ids=("MIG-a",), job=None, group=None, with_gpu=("main",), **more):
    """A new batch allocation, as Nomad lists it for its node."""
    devices = [{"Vendor": "nvidia", "Type": "gpu-mig", "Name": "H100", "DeviceIDs": ids}]
    groups = [{"Name": "g", "Tasks": tasks, **(group or {})}]
    answer = {
        **dict.fromkeys(("ID", "Namespace", "JobID", "Name"), "x"),
        "TaskGroup": "g",
        "DesiredStatus": "run",
        "ClientStatus": "pending",
        "CreateTime": 0,
        "Job": {"Type": "batch", "Priority": 50, "JobModifyIndex": 101, "TaskGroups": groups}
        | (job or {}),
        "AllocatedResources": {"Tasks": {name: {"Devices": devices} for name in with_gpu}},
    }
    return msgspec.json.decode(
        msgspec.json.encode(answer | more), type=AllocationAnswer
    ).translated()


@pytest.mark.parametrize(
    "how",
    [
        {},
        {"job": {"Priority": 49, "JobModifyIndex": 1}},
        {"tasks": [MAIN, hooked("poststart")]},
        {"tasks": [MAIN, hooked("prestart")], "TaskStates": started("other", 5)},
    ],
)
def test_a_newcomer_that_is_behind_in_the_queue_is_turned_away(how):
    assert ROOMS.turning_away(allocation(**how), NOW) == ROOM


@pytest.mark.parametrize(
    "how",
    [
        {"ids": ["MIG-b"]},
        {"job": {"Priority": 51}},
        {"job": {"JobModifyIndex": 100}},
        {"job": {"Type": "service"}},
        {"job": {"Type": "sysbatch"}},
        {"TaskStates": started("main", 0)},
        {"tasks": [MAIN, {"Name": "other"}]},
        {"tasks": [MAIN, hooked("poststop")]},
        {"tasks": [MAIN, hooked("prestart")], "with_gpu": ["main", "other"]},
        {"tasks": [MAIN, hooked("prestart")], "TaskStates": started("other", 61)},
        {"group": {"EphemeralDisk": {"Sticky": True}}},
        {"RescheduleTracker": {"Events": [{}]}},
    ],
)
def test_one_that_is_ahead_or_has_anything_to_lose_is_let_in(how):
    assert ROOMS.turning_away(allocation(**how), NOW) is None


@pytest.mark.parametrize(
    ("how", "is_turned_away"),
    [
        ({}, True),
        ({"tasks": [MAIN, {"Name": "other"}], "TaskStates": started("other", 5)}, True),
        ({"DeploymentID": "under way"}, False),
        ({"TaskStates": started("main", 0)}, False),
        ({"group": {"EphemeralDisk": {"Migrate": True}}}, False),
    ],
)
def test_a_service_leaves_room_that_was_cleared_if_it_loses_nothing(how, is_turned_away):
    rooms = Rooms().after([msgspec.structs.replace(ROOM, is_cleared=True)], [], {}, NOW - 100)
    service = allocation(job={"Type": "service"}, **how)
    assert bool(rooms.turning_away(service, NOW)) == is_turned_away


def test_on_a_nomad_that_might_lose_a_batch_job_only_a_service_leaves():
    cleared = msgspec.structs.replace(ROOM, is_cleared=True)
    rooms = Rooms(spares_batch=True).after([cleared], [], {}, NOW - 100)
    batch, service = allocation(), allocation(job={"Type": "service"})
    assert rooms.going_on([batch, service], NOW) == [batch]


def test_one_that_came_before_the_room_was_kept_or_has_been_let_in_is_left_alone():
    early, late = (allocation(TaskStates={"main": received(at)}) for at in (99, 101))
    rooms = Rooms().after([ROOM], [], {}, 100)
    assert rooms.going_on([early, late], 102) == [early]
    assert rooms.after([ROOM], [late], {"MIG-a": 102}, 103).going_on([late], 103) == [late]


def test_a_room_outlasts_its_order_until_the_newcomer_and_its_replacement_have_left():
    rooms = Rooms().after([ROOM], [], {}, 100)
    rooms = rooms.after([], [], {}, 101).after([], [], {}, 102)
    assert rooms.being_cleared == set()
    assert rooms.turning_away(allocation(), 106) is None
    for now in (103, 107, 108):
        rooms = rooms.after([], [allocation()], {}, now)
        assert (rooms.being_cleared, rooms.going_on([allocation()], now)) == ({"MIG-a"}, [])
    assert rooms.after([], [], {}, 113) == Rooms()


def test_an_instance_that_is_too_large_turns_away_only_the_jobs_that_need_less():
    room = Kept("small", 50, 7, ("MIG-a",), too_large_for=(7, 9))
    rooms = Rooms().after([room], [], {}, 0)
    indexes = range(6, 11)
    leaving = [n for n in indexes if rooms.turning_away(allocation(job={"JobModifyIndex": n}), 1)]
    assert leaving == [7, 9]


def test_under_queue_only_a_late_placement_on_a_closed_card_leaves_unless_it_has_a_label():
    here, node = machine("n", ["h100"], {"mig_on_demand": [{}], "queue_only": True})
    assert here.observed.closed == {"GPU-n-0"}
    ordered = rooms_to_close(here.observed, node.report)
    rooms = Rooms().after(ordered, [], {}, 100).after(ordered, [], {}, 120)
    named, _ = machine("n", ["h100"], {"mig_on_demand": [{}]}, {0: naming("gpu@a")})
    late, labelled = allocation(ids=["GPU-n-0"]), allocation(ids=list(named.inventory.offers))
    assert rooms.going_on([late, labelled], 121) == [labelled]


def test_only_what_nobody_holds_is_withdrawn():
    ids = ["held", "idle", "other", "shared::1", "shared::2", "unused::1", "unused::2"]
    holders = [allocation(ids=["held", "shared::1"])]
    withdrawn = free_parts({"held", "idle", "shared", "unused"}, ids, holders)
    assert withdrawn == {"idle", "shared::2", "unused"}


@pytest.mark.parametrize(
    ("holder", "troubles", "withdrawn", "expected"),
    [
        (allocation(), [], [], True),
        (allocation(), [NO_LEADER], [], True),
        (allocation(), [DENIED], [], False),
        (allocation(PreviousAllocation="y"), [], ["MIG-a"], True),
        (allocation(PreviousAllocation="y"), [], [], False),
    ],
)
def test_reserve_fails_only_once_the_servers_have_stopped_it(
    tmp_path, holder, troubles, withdrawn, expected
):
    def status(request):
        """The scheduler takes one look's time."""
        (before,) = nomad.running
        nomad.change(before.id, wanted=not before.moved)
        return [answers.listed(before)]

    nomad = NomadStandIn()
    nomad.running = [holder]
    nomad.serve(nomad.STATUS, status)
    nomad.fail(nomad.STOP, *troubles)
    history = History(tmp_path / "history.jsonl")
    after_an_election = iter([None, nomad.node]).__next__
    assert turn_away(["MIG-a"], ROOMS, withdrawn, after_an_election, history) is expected
    assert nomad.running[0].wanted is not expected
    assert [entry.action for entry in history.entries()] == ["turned-away"] * expected


def test_a_long_delay_counts_as_a_demand_only_in_its_last_minute_by_our_own_clock():
    names = {"Namespace": "default", "JobID": "j"}
    due = datetime.fromtimestamp(1600, timezone.utc).isoformat()
    nomad = NomadStandIn()
    evaluation = {"ID": "e", "CreateTime": 1000 * 10**9, "WaitUntil": due, **names}
    failed = [{"TaskGroup": "g", "FollowupEvalID": id_, **names} for id_ in "eex"]
    nomad.serve("GET /v1/allocations", failed)
    now, pending = 7.0, msgspec.convert([evaluation], list[Evaluation])
    reader = RetryReader(nomad.http, lambda: now)
    assert not reader.due_soon(pending)
    now += 539
    assert not reader.has_news
    now += 1
    assert reader.has_news
    assert reader.due_soon(pending) == {(("default", "j", "g"), 0): 2}
    assert not reader.has_news
