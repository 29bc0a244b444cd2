"""Sized requests that a node could serve, at once or when batch work ends, are not left waiting."""

from dataclasses import replace

import pytest
from support.planning import demand, sized
from support.pools import ask
from support.sized_planning import H100, SMALL_CARDS, UNITS, Machine

from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.core.allocations import Amounts
from nomad_gpu.core.on_demand.messages import State

LATE = 400.0  # past make_room_after


def units(count):
    return ask(name="nvidia/gpu-memory", count=count)


def run_service(machine, job, request, **more):
    assert machine.run(job, request)
    machine.held[job] = replace(machine.held[job], kind="service", **more)


@pytest.mark.parametrize("text", ["10GB", "gpu@train"])
def test_a_count_is_met_by_another_model_where_the_best_has_too_few_cards(text):
    machine = Machine("l4", "h100", "h100", share=SMALL_CARDS)
    assert machine.run("pair", sized(text, count=2)).startswith(H100)


def test_each_of_several_blocks_finds_a_model_with_enough_cards():
    machine = Machine("l4", "h100", "h100", share=SMALL_CARDS)
    requests = sized("10GB", count=2), sized("20GB", count=2)
    machine.follow(plan([machine.look()], [demand("j", *requests)], PlannerMemory(), 0))
    assert all(machine.place(str(n), each) for n, each in enumerate(requests))


def test_room_for_a_count_is_kept_on_different_cards():
    machine = Machine("h100", "h100")
    for number in range(14):
        assert machine.run(f"small-{number}", sized("10GB@small"))
    del machine.held["small-0"], machine.held["small-1"]
    planned = plan([machine.look()], [demand("j", sized("10GB", count=2))], PlannerMemory(), LATE)
    assert len(planned.memory.kept) == 2


@pytest.mark.parametrize("lasting", [sized("2GiB"), units(2)])
@pytest.mark.parametrize("small", [sized("5GiB"), units(5)])
@pytest.mark.parametrize(
    ("big", "state"),
    [
        (sized("20GiB"), State.KEEPING_ROOM),
        (units(20), State.KEEPING_ROOM),
        (sized("21GiB"), State.NO_ROOM),
        (sized("gpu@all"), State.NO_ROOM),
    ],
)
def test_room_is_kept_in_the_memory_that_a_service_leaves(lasting, small, big, state):
    machine = Machine("l4", share=[UNITS])
    run_service(machine, "web", lasting)
    assert all(machine.run(job, small) for job in "abcd")
    planned = plan([machine.look()], [demand("big", big)], PlannerMemory(), LATE)
    assert planned.notes[0].state is state
    machine.held = {"web": machine.held["web"]}
    assert bool(machine.run("big", big)) == (state is State.KEEPING_ROOM)


def test_room_is_kept_for_a_name_that_only_a_service_has():
    machine = Machine("l4", share=[UNITS])
    run_service(machine, "web", sized("10GiB"))
    assert all(machine.run(job, sized("5GiB")) for job in "ab")
    planned = plan([machine.look()], [demand("j", sized("10GiB"))], PlannerMemory(), LATE)
    assert planned.notes[0].state is State.KEEPING_ROOM


def test_no_room_is_kept_beside_a_service_where_it_would_not_help_or_is_being_given_out():
    machine, cpu = Machine("l4", share=[UNITS]), Amounts(600_000, 0, 0)
    run_service(machine, "web", sized("2GiB"), amounts=cpu)
    assert all(machine.run(job, sized("5GiB")) for job in "abc")
    hungry = demand("hungry", sized("20GiB"), amounts=cpu)
    assert not plan([machine.look()], [hungry], PlannerMemory(), LATE).memory.kept
    waiting = [demand("urgent", units(1), priority=90), demand("big", sized("15GiB"))]
    assert not plan([machine.look()], waiting, PlannerMemory(), LATE).memory.kept


def test_a_count_is_met_by_larger_fixed_instances_where_the_smallest_has_no_fellow():
    machine = Machine("h100", "h100", mig_on_demand=[], share=[UNITS])
    machine.layouts = [{0: "1g.10gb", 4: "3g.40gb"}, {0: "2g.20gb", 4: "3g.40gb"}]
    assert machine.run("pair", sized("2GB", count=2)) == f"{H100} MIG 3g.40gb share 1"
