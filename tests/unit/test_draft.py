"""The draft, and that `explain`, a drain's forecast and the planner agree because of it.

tests/e2e/test_draft_and_nomad.py checks it against Nomad's own scheduler.
"""

import random
from collections import Counter
from dataclasses import replace

import msgspec
import pytest
from support.planning import WHOLE_GPU, at_least, demand, gpu, instance, offering
from support.pools import ask

from nomad_gpu.cluster.explain.verdicts import explain
from nomad_gpu.cluster.job import Phase
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.scheduling import future
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.forecast import forecast
from nomad_gpu.cluster.scheduling.node_draft import Lack
from nomad_gpu.core.allocations import Allocation, Amounts, Grant
from nomad_gpu.core.on_demand.messages import State
from nomad_gpu.nomad.allocation_answer import AllocationAnswer

SMALL, HALF = instance("1g.10gb"), instance("3g.40gb")
HALVES = {0: "3g.40gb", 4: "3g.40gb"}
PORT = {"ports": frozenset([80])}


def node(name, *layouts, **more):
    return offering(
        name, [gpu(f"GPU-{name}{n}", n, layout=x) for n, x in enumerate(layouts)], **more
    )


def proposed(name, *requests, **more):
    return demand(name, *requests, phase=Phase.PROPOSED, **more)


def holding(before, *jobs, **more):
    """The node with a service of each of those jobs on its next free id."""
    free = [(g, i) for g in before.device_groups for i in g.ids if i.is_free]
    new = [
        Allocation(i.id, "default", job, "main", f"{job}.main[{n}]", node=before.id, **more)
        for n, (job, (_, i)) in enumerate(zip(jobs, free, strict=False))
    ]
    grants = ((Grant(g.type, g.name, i.id),) for g, i in free)
    new = [replace(each, grants=own) for each, own in zip(new, grants, strict=False)]
    return before.running([*before.allocations, *new])


@pytest.mark.parametrize("on_demand", [False, True])
def test_a_fork_can_remove_and_place_and_leaves_the_draft_as_it_was(on_demand):
    busy = holding(node("a", None, on_demand=on_demand), "old")
    draft, wanted = Draft([busy]), proposed("new", SMALL if on_demand else WHOLE_GPU)
    assert draft.place(wanted).refusal.lack is Lack.DEVICE
    trial = draft.fork()
    trial.remove(busy.allocations[0])
    (placement,) = trial.place(wanted).found
    assert placement.is_on_offer is not on_demand
    assert not trial.place(proposed("third", WHOLE_GPU)).found
    assert not draft.place(wanted).found
    draft.remove(busy.allocations[0])
    assert draft.place(proposed("third", WHOLE_GPU)).found


def test_a_device_is_given_once_whether_as_it_is_or_made_into_others():
    for first, second in ((WHOLE_GPU, SMALL), (SMALL, WHOLE_GPU)):
        draft = Draft([node("a", None)])
        assert draft.place(proposed("first", first)).found
        assert not draft.place(proposed("second", second)).found


def test_a_removal_frees_room_on_a_card_that_already_has_plans():
    busy = holding(node("a", HALVES), "old")
    draft = Draft([busy])
    assert len(draft.place(proposed("first", SMALL, queued=9)).found) == 3
    draft.remove(busy.allocations[0])
    assert len(draft.place(proposed("second", SMALL, queued=9)).found) == 4


def test_an_update_may_reuse_its_device_but_not_have_it_made_into_another():
    busy = holding(node("a", None), "web")
    same, smaller = (proposed("web", each) for each in (WHOLE_GPU, SMALL))
    assert Draft([busy]).place(replace(same, replaces=busy.allocations)).found[0].is_on_offer
    assert not Draft([busy]).place(replace(smaller, replaces=busy.allocations)).found


@pytest.mark.parametrize(
    ("needs", "has", "lack"),
    [
        (PORT, PORT, Lack.PORT),
        ({"apart_from": frozenset(["main"])}, {}, Lack.DISTINCT_HOSTS),
        ({"amounts": Amounts(0, 600_000, 0)}, {"amounts": Amounts(0, 600_000, 0)}, Lack.AMOUNTS),
    ],
)
def test_a_rolling_update_is_not_in_its_own_way_but_a_canary_is(needs, has, lack):
    busy = holding(node("a", None, None), "web", **has)

    def state(**more):
        update = demand("web", SMALL, version=1, **needs | more)
        return plan([busy], [update], PlannerMemory(), 0).notes[0].state

    assert Draft([busy]).place(proposed("web", SMALL, **needs)).refusal.lack is lack
    assert state() is State.MAKING
    assert state(canaries=1) is State.NO_ROOM
    assert state(count=2) is State.NO_ROOM  # what waits is one more, and replaces nothing


def test_an_update_s_device_is_made_beside_the_allocation_that_nomad_replaces_first():
    nodes = [holding(node(name, None, None), "web", **PORT) for name in "ab"]
    (second,) = nodes[0].allocations
    nodes[0] = nodes[0].running([replace(second, name="web.main[10]")])
    update = demand("web", SMALL, version=1, count=2, **PORT)
    assert list(plan(nodes, [update], PlannerMemory(), 0).orders) == ["b"]


def test_a_pending_job_takes_what_is_free_and_comes_after_those_that_are_blocked():
    fixed, idle = node("a", HALVES, on_demand=False), node("b", None)
    pending = demand("pending", HALF, queued=2, phase=Phase.PENDING, priority=90)
    planned = plan([fixed, idle], [pending], PlannerMemory(), 0)
    assert (planned.orders, planned.notes[0].served) == ({}, 2)
    notes = plan([idle], [pending, demand("head", instance("7g.80gb"))], PlannerMemory(), 0).notes
    assert [(each.job, each.served) for each in notes] == [("head", 1), ("pending", 0)]


def test_a_running_allocation_takes_what_its_largest_phase_does():
    def task(memory, cpu=0, cores=None):
        return {"Cpu": {"CpuShares": cpu, "ReservedCores": cores}, "Memory": {"MemoryMB": memory}}

    tasks = {"get": task(24, 1000, [0]), "main": task(20, 1000, [1]), "log": task(1, 5)}
    hooks = {
        "get": {"Hook": "prestart"},
        "main": None,
        "log": {"Hook": "prestart", "Sidecar": True},
    }
    fields = dict.fromkeys(("ID", "Namespace", "JobID", "Name", "TaskGroup"), "a")
    fields |= {"DesiredStatus": "run", "ClientStatus": "running", "CreateTime": 0}
    fields["AllocatedResources"] = {"Tasks": tasks, "TaskLifecycles": hooks}
    assert msgspec.convert(fields, AllocationAnswer).translated().amounts == Amounts(2005, 25, 0)


def random_cluster(chance):
    layouts = [None, None, {}, HALVES, {0: "4g.40gb", 6: "1g.10gb"}, {0: "1g.10gb", 1: "1g.10gb"}]
    nodes = []
    for name in "abc"[: chance.randint(1, 3)]:
        cards = chance.choices(layouts, k=chance.randint(1, 3))
        own = node(name, *cards, on_demand=chance.random() < 0.6, amounts=Amounts(99, 100, 99))
        for _ in range(chance.randint(0, 3)):
            has = {"amounts": Amounts(0, chance.choice([0, 20, 30]), 0)}
            own = holding(own, "other", **has | (PORT if chance.random() < 0.15 else {}))
        nodes.append(replace(own, closed="is draining") if chance.random() < 0.1 else own)
    return nodes


def test_explain_a_drain_and_the_planner_agree():
    """A job that is proposed, moved off another node or pending gets the same from each."""
    chance, seen = random.Random(28), Counter()
    requests = [WHOLE_GPU, ask(count=2), SMALL, HALF, instance("2g.20gb", 2), at_least(15)]
    drained = node("drained", None, on_demand=False)
    drained = future.without(drained, drained.on_offer)
    for _ in range(300):
        nodes, count = random_cluster(chance), chance.randint(1, 4)
        needs = chance.choice([{}, {}, PORT, {"apart_from": frozenset(["main"])}])
        blocks = chance.choices(requests, k=chance.choice([1, 1, 2]))
        amounts = Amounts(1, chance.choice([10, 30, 60]), 1)
        wanted = proposed("j", *blocks, queued=count, kind="service", amounts=amounts, **needs)

        old = [
            Allocation(str(n), "default", "j", "main", "j", node="drained") for n in range(count)
        ]
        moves = [replace(wanted, count=1, replaces=(each,)) for each in old]
        moved = [each for each in forecast(moves, [*nodes, drained], None) if each.has_place]
        made = sum(each.needs_making for each in moved)

        for needed in range(1, count + 1):
            (verdict,) = explain(wanted.job, nodes, {"main": needed})
            assert (verdict.lacks is None) == (needed <= len(moved))
            is_making = bool(verdict.on_demand and verdict.on_demand.state is State.MAKING)
            assert is_making == any(each.needs_making for each in moved[:needed])

        planned = plan(nodes, [replace(wanted, phase=Phase.PENDING)], PlannerMemory(), 0)
        assert planned.notes[0].served == len(moved)
        making = {n for n, own in planned.orders.items() for c in own.cards.values() if c.made_for}
        assert making == {each.node.id for each in moved if each.needs_making}
        if made == len(moved):  # so Nomad would block it
            blocked = plan(nodes, [replace(wanted, phase=Phase.BLOCKED)], PlannerMemory(), 0)
            assert (blocked.notes[0].served, blocked.orders) == (made, planned.orders)
        seen[made < len(moved), bool(made), len(moved) < count] += 1
    assert len(seen) == 7  # every mix of free, made and refused
