"""Where kept room goes, how long it may stand idle, and who may borrow it."""

from dataclasses import replace

import msgspec
import pytest
from support.planning import demand, sized
from support.sized_planning import Machine

from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.core.job_terms import JobTerms
from nomad_gpu.core.on_demand.following import set_aside
from nomad_gpu.core.on_demand.messages import State

DUE, HOUR = 300.0, 3600.0
WHOLE, HALF = sized("80GB"), sized("40GB")
PAIR = demand("pair", sized("gpu@pair", count=2), index=1)


def machine_with(*requests, cards=2, name="n"):
    """Its batch jobs are named after it, with a number from 0."""
    machine = Machine(*["h100"] * cards, name=name)
    for number, request in enumerate(requests):
        assert machine.run(f"{name}{number}", request)
    return machine


def later(name, request, limit="", index=9, meta=None, **more):
    ask = demand(name, request, since=index, index=index, **more)
    meta = (meta or {}) | ({"gpu_time_limit": limit} if limit else {})
    return replace(ask, job=replace(ask.job, meta=meta))


def passed(machine, *asks, now=DUE, terms=None, make_room="wait"):
    """The plan of a pass, which the machine has then followed. `terms` are those of its job n0."""
    node = machine.look()
    report = msgspec.structs.replace(node.report, make_room=make_room, min_run_time=DUE)
    held = [replace(each, node=node.id) for each in node.allocations]
    running = Running({("default", "n0"): terms} if terms else {})
    nodes = [replace(node, report=report).running(held)]
    planned = plan(nodes, asks, machine.memory, now, running=running)
    machine.memory = planned.memory
    machine.follow(planned)
    return planned


def states(planned):
    return {note.job: note.state for note in planned.notes}


def aside(machine, planned):
    """The indexes of the cards that have a device which takes no new work."""
    orders = planned.orders[machine.name].cards if planned.orders else {}
    cards = (card for card in machine.look().report.cards if card.uuid in orders)
    return [card.index for card in cards if set_aside(card, orders[card.uuid])]


def test_room_for_several_cards_goes_to_the_node_with_the_fewest_jobs_and_stays_there():
    crowded = machine_with(*[sized("10GB")] * 5, name="a")  # it has the only idle card
    other = machine_with(WHOLE, HALF, HALF, name="b")
    first = plan([crowded.look(), other.look()], [PAIR], PlannerMemory(), DUE)
    assert set(first.memory.kept) == {"GPU-b0", "GPU-b1"}
    crowded.held = {"a0": crowded.held["a0"]}
    second = plan([crowded.look(), other.look()], [PAIR], first.memory, DUE + 1)
    assert second.memory.kept == first.memory.kept


def test_no_card_is_emptied_for_a_line_of_jobs_that_held_cards_will_be_handed_to():
    first, second, small = demand("first", WHOLE), later("second", WHOLE), later("small", HALF)

    def emptied(*asks):
        machine = machine_with(WHOLE, HALF, HALF)
        return aside(machine, passed(machine, *asks))

    assert emptied(first, second, small) == []
    assert emptied(first, small) == [1]
    assert emptied(first, second, later("lesser", HALF, priority=49)) == [1]


def test_a_card_is_emptied_for_such_a_line_once_the_held_ones_have_not_come_free_for_hours():
    machine, line = machine_with(WHOLE, HALF, HALF), demand("line", WHOLE, queued=2)
    times = DUE, DUE + 4 * HOUR - 1, DUE + 4 * HOUR, DUE + 4 * HOUR + 1
    assert [aside(machine, passed(machine, line, now=now)) for now in times] == [[], [], [], [1]]


@pytest.mark.parametrize(("priority", "state"), [(50, State.MAKING), (49, State.NO_ROOM)])
def test_room_stands_idle_for_four_hours_unless_its_job_is_ahead_of_all_that_wait(priority, state):
    machine, small = machine_with(WHOLE), later("small", HALF, priority=priority)
    for now in DUE, DUE + 4 * HOUR - 1, DUE + 4 * HOUR:
        assert states(passed(machine, PAIR, small, now=now))["small"] is State.NO_ROOM
    assert states(passed(machine, PAIR, small, now=5 * HOUR))["small"] is state


def test_a_job_whose_room_was_given_up_gets_it_again_for_as_long_as_it_has_waited():
    machine, small = machine_with(WHOLE), later("small", HALF, queued=9)
    for now in DUE, 5 * HOUR, 6 * HOUR:
        planned = passed(machine, PAIR, small, now=now)
    assert states(planned)["pair"] is State.NO_ROOM and machine.place("next", HALF)
    urgent = later("urgent", sized("gpu@urgent", count=2), priority=51)
    assert states(passed(machine, urgent, PAIR, now=7 * HOUR))["urgent"] is State.KEEPING_ROOM
    machine.memory = planned.memory
    del machine.held["n0"]
    for now in 50 * HOUR, 99 * HOUR, 99.5 * HOUR:
        assert states(passed(machine, PAIR, small, now=now))["pair"] is State.KEEPING_ROOM


SHORT = sized("40GB@short")
AN_HOUR = JobTerms(time_limit=HOUR)


@pytest.mark.parametrize(
    ("asks", "terms", "may_borrow"),
    [
        ([later("j", SHORT, "50m")], AN_HOUR, True),
        ([later("j", SHORT, "54m")], AN_HOUR, False),  # it could not also start in that time
        ([later("j", SHORT)], AN_HOUR, False),
        ([later("j", SHORT, "1m", kind="service")], AN_HOUR, False),
        ([later("j", HALF, "1m")], AN_HOUR, False),
        ([later("j", SHORT, "1m"), later("rival", SHORT, "2h", 10)], AN_HOUR, False),
        ([later("j", SHORT, "1m")], JobTerms(), False),
        ([later("j", SHORT, "1m")], None, False),
    ],
)
def test_room_is_lent_to_labelled_work_that_will_end_in_time(asks, terms, may_borrow):
    machine = machine_with(WHOLE)
    found = states(passed(machine, PAIR, *asks, terms=terms))
    assert found["pair"] is State.KEEPING_ROOM
    assert (found["j"] is State.MAKING) == bool(machine.place("j", SHORT)) == may_borrow


@pytest.mark.parametrize(
    ("make_room", "holder", "more", "may_borrow"),
    [
        ("preempt", 50, {"priority": 40}, True),
        ("move", 50, {"priority": 40}, False),
        ("preempt", 50, {"priority": 41}, False),
        ("preempt", 50, {"priority": 40, "meta": {"gpu_movable": "false"}}, False),
        ("preempt", 50, {"priority": 40, "kind": "service"}, False),
        ("preempt", 40, {"priority": 40}, False),  # its holder is only too young to be stopped
    ],
)
def test_room_is_lent_to_work_that_its_job_may_preempt(make_room, holder, more, may_borrow):
    machine, borrower = machine_with(WHOLE), later("j", SHORT, **more)
    machine.held["n0"] = replace(machine.held["n0"], created_at=DUE - 1)
    planned = passed(machine, PAIR, borrower, terms=JobTerms(holder), make_room=make_room)
    assert (states(planned)["j"] is State.MAKING) == may_borrow


def test_a_lent_device_is_on_offer_to_its_borrower_alone_and_is_then_kept_again():
    machine, borrower = machine_with(WHOLE), later("j", SHORT, "10m")
    passed(machine, PAIR, borrower, terms=AN_HOUR)
    planned = passed(machine, PAIR, borrower, now=DUE + 9, terms=AN_HOUR)
    (room,) = planned.orders["n"].cards["GPU-n1"].keep
    assert (room.job_index, room.is_ready, aside(machine, planned)) == (9, True, [0])
    assert machine.place("j", SHORT)
    assert aside(machine, passed(machine, PAIR, now=DUE + 70, terms=AN_HOUR)) == [0]
    assert aside(machine, passed(machine, PAIR, now=DUE + 90, terms=AN_HOUR)) == [0, 1]


def test_a_card_that_a_line_of_jobs_waits_for_still_goes_to_a_job_that_is_ahead():
    machine, line = machine_with(WHOLE, cards=1), demand("line", WHOLE, queued=2)
    urgent = replace(later("urgent", HALF, priority=60), since=DUE)
    (room,) = passed(machine, line, urgent).orders["n"].cards["GPU-n0"].keep
    assert room.job == "urgent"
