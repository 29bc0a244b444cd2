import pytest

from nomad_gpu.core import drain_pace
from nomad_gpu.core.allocations import Allocation

STATES = {
    "leaving": {"healthy": False},
    "healthy": {},
    "starting": {"healthy": False},
    "asked": {"moved": True},
    "stopping": {"moved": True, "wanted": False},
    "stopped": {"moved": True, "wanted": False, "alive": False},
    "failed": {"alive": False, "retrying": True},
}


def group(text):
    """Such as `0:stopped 0:starting 1:leaving`: each allocation's index and state."""
    pairs = [word.split(":") for word in text.split()]
    return [Allocation(state, "ns", "j", "g", f"j.g[{n}]", **STATES[state]) for n, state in pairs]


@pytest.mark.parametrize(
    ("allocations", "room"),
    [
        ("0:leaving 1:leaving", 2),
        ("0:asked 1:leaving", 1),
        ("0:stopping 0:starting 1:leaving", 1),
        ("0:stopped 0:healthy 1:leaving", 2),
        ("0:stopped 1:leaving", 2),
        ("0:stopped 0:failed 1:starting 2:leaving", 0),
    ],
)
def test_room_counts_moves_in_flight_but_not_unplaced_ones(allocations, room):
    assert drain_pace.service_room(group(allocations), {"leaving"}, max_parallel=2) == room


def test_unplaced_is_only_what_was_moved_and_is_still_wanted():
    assert drain_pace.unplaced(group("0:stopped 1:leaving"), 2) == ["j.g[0]"]
    assert drain_pace.unplaced(group("0:stopped 0:starting 1:leaving"), 3) == []
    assert drain_pace.unplaced(group("0:leaving 1:stopped"), 1) == []


def test_batch_waits_and_system_goes_last():
    batch, system = (Allocation(k, "ns", k, "g", k, kind=k) for k in ("batch", "system"))
    assert drain_pace.others_due([batch, system], overdue=False) == []
    assert drain_pace.others_due([system], overdue=False) == [system]
    assert drain_pace.others_due([batch, system], overdue=True) == [batch, system]
