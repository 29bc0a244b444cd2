"""How many of a service's allocations a drain may stop."""

import random
from dataclasses import replace

import pytest

from nomad_gpu.core import drain_pace
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.drain_pace import Service

STATES = {
    "leaving": {"judged": False},
    "up": {},
    "starting": {"judged": False},
    "asked": {"moved": True},
    "stopping": {"moved": True, "wanted": False},
    "stopped": {"moved": True, "wanted": False, "alive": False},
    "stopped-there": {"moved": True, "wanted": False, "alive": False, "node": "there"},
    "failed": {"alive": False, "retrying": True},
}


def service(text, max_parallel=2):
    """Such as `0:stopped 0:starting 1:leaving`: each allocation's index and state."""
    pairs = [word.split(":") for word in text.split()]
    allocations = [
        Allocation(state, "ns", "j", "g", f"j.g[{n}]", **{"node": "here", **STATES[state]})
        for n, state in pairs
    ]
    return Service(allocations, len({n for n, _ in pairs}), max_parallel)


@pytest.mark.parametrize(
    ("allocations", "room", "off_a_fault"),
    [
        ("0:leaving 1:leaving", 2, 2),
        ("0:asked 1:leaving", 1, 1),
        ("0:stopping 0:starting 1:leaving", 1, 1),
        ("0:stopped 0:up 1:leaving", 2, 2),
        ("0:stopped 1:leaving", 1, 2),
        ("0:stopped 1:stopped 2:leaving 3:leaving", 0, 2),
        ("0:stopped 0:failed 1:starting 2:leaving", 0, 0),
    ],
)
def test_only_a_fault_does_not_wait_for_an_unplaced_replacement(allocations, room, off_a_fault):
    assert drain_pace.room(service(allocations), {"leaving"}) == room
    assert drain_pace.room_off_a_fault(service(allocations), {"leaving"}) == off_a_fault


def test_using_all_the_room_never_leaves_more_than_max_parallel_down():
    chance = random.Random(12)
    for _ in range(2000):
        states = chance.choices(list(STATES), k=chance.randint(1, 6))
        group = service(" ".join(f"{n}:{s}" for n, s in enumerate(states)), chance.randint(0, 3))
        going = min(drain_pace.room(group, {"leaving"}), states.count("leaving"))
        down = len(states) - states.count("up") - states.count("leaving")
        assert going <= 0 or down + going <= group.max_parallel


@pytest.mark.parametrize(
    ("allocations", "seconds_ago", "names"),
    [
        ("0:up 1:leaving", 1, []),
        ("0:stopped 1:leaving", 1, []),  # its replacement waits for this very node
        ("0:asked 1:leaving", 1, ["j.g[0]"]),
        ("0:stopped 0:starting 1:leaving", 600, ["j.g[0]"]),
        ("0:stopped 0:starting 1:leaving", 1000, []),
        ("0:stopped-there 1:leaving", 60, ["j.g[0]"]),
        ("0:stopped-there 1:leaving", 200, []),
        ("0:stopped-there 0:up 1:leaving", 1, []),
    ],
)
def test_a_move_counts_as_under_way_only_while_it_can_end_by_itself(
    allocations, seconds_ago, names
):
    assert drain_pace.on_their_way(service(allocations), {"leaving"}, "here", seconds_ago) == names


def test_a_replacement_is_owed_only_while_the_job_wants_it():
    group = service("0:stopped 1:leaving")
    moved = group.allocations[:1]
    assert drain_pace.unreplaced(group, moved) == moved
    assert drain_pace.unreplaced(service("0:stopped 0:starting 1:leaving"), moved) == []
    assert drain_pace.unreplaced(Service(group.allocations, 1, 1), moved) == []


def test_a_move_off_another_node_is_lost_until_the_group_gets_a_new_allocation():
    moved, leaving = service("3:stopped-there 0:leaving").allocations
    moved = replace(moved, changed_at=100)
    other_name = replace(leaving, name="j.g[1]", created_at=101)
    assert drain_pace.lost_elsewhere(Service([moved, leaving], 4, 1), "here") == [moved]
    assert drain_pace.lost_elsewhere(Service([moved, leaving], 4, 1), "there") == []
    assert drain_pace.lost_elsewhere(Service([moved, leaving, other_name], 4, 1), "here") == []
