"""Parts of a card, who worked, and who is idle."""

from collections import defaultdict
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.controllers import Bench, allocation

from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.core.usage.activity import Verdict, Window, conducts_in, holder_key
from nomad_gpu.core.usage.parts import parts_held
from nomad_gpu.daemon.controllers.activity import ActivityController
from nomad_gpu.daemon.facts import HoldingsMeasured, IdleHoldersChanged
from nomad_gpu.model import Device, Gpu, MigDevice, ProcessWork, Readings

L4 = Gpu("GPU-0", 0, "L4", memory_mib=23034, reserved_mib=470)
QUIET, UNREAD = Readings(gpu_percent=0, working=False), Readings(memory_used_mib=5)
BUSY = Readings(gpu_percent=60, working=True)
REPLICAS, MPS = ShareMode(replicas=4), ShareMode(replicas=4, mps=True)


def sliced(*profiles, slices=7):
    migs = (MigDevice(f"MIG-{n}", n, profile=p, memory_mib=9984) for n, p in enumerate(profiles))
    return replace(L4, mig_enabled=True, mig_devices=tuple(migs), slices=slices)


def holder(name, device, mode=ShareMode(), numbers=(1,)):
    return Usage(allocation(name), device, tuple(mode.id(device, n) for n in numbers), 0, None)


@pytest.mark.parametrize(
    ("gpu", "mode", "ids", "part"),
    [
        (L4, ShareMode(), 1, 1),
        (L4, REPLICAS, 1, 1 / 4),
        (L4, ShareMode(unit_mib=1024), 11, 1 / 2),
        (sliced("1g.10gb"), ShareMode(), 1, 1 / 7),
        (sliced("1g.20gb"), ShareMode(), 1, 1 / 7),
        (sliced("1c.3g.40gb"), ShareMode(), 1, 1 / 7),
        (sliced("7g.80gb"), ShareMode(), 1, 1),
        (sliced("2g.12gb+me", slices=4), REPLICAS, 1, 1 / 8),
    ],
)
def test_a_holder_s_part_of_its_card(gpu, mode, ids, part):
    usage = holder("a", gpu.devices[0], mode, range(1, ids + 1))
    assert parts_held([usage]) == [pytest.approx(part)]


modes = st.sampled_from([ShareMode(), ShareMode(replicas=20), REPLICAS, ShareMode(unit_mib=500)])
cards = st.just(L4) | st.builds(
    lambda profiles, slices: sliced(*profiles, slices=slices),
    st.lists(st.sampled_from(["1g.5gb", "3g.20gb", "2c.4g.20gb", None]), min_size=1, max_size=7),
    st.sampled_from([None, 4, 7]),
)


@given(cards, st.lists(st.tuples(st.integers(0, 6), modes, st.integers(1, 3)), max_size=40))
def test_the_parts_of_a_card_never_sum_above_one(gpu, holders):
    usages = [
        holder(str(n), gpu.devices[slot % len(gpu.devices)], mode, range(1, ids + 1))
        for n, (slot, mode, ids) in enumerate(holders)
    ]
    parts = parts_held(usages)
    assert sum(parts) <= 1 and all(part > 0 for part in parts)


WORKED, RESTED, PERHAPS, UNSEEN = Verdict


@pytest.mark.parametrize(
    ("mode", "sample", "work", "expected"),
    [
        (REPLICAS, QUIET, [], [RESTED, RESTED]),
        (REPLICAS, BUSY, [(1, 60)], [WORKED, RESTED]),
        (REPLICAS, QUIET, [(1, 2)], [WORKED, RESTED]),  # between two samples of the card
        (REPLICAS, BUSY, [(1, 60), (2, 0)], [WORKED, WORKED]),  # under one percent
        (REPLICAS, QUIET, [(1, 0)], [WORKED, RESTED]),
        (REPLICAS, BUSY, [(1, 30), (9, 30)], [WORKED, PERHAPS]),  # a process that has ended
        (REPLICAS, BUSY, [], [PERHAPS, PERHAPS]),  # NVIDIA's library says so when it has no samples
        (REPLICAS, UNREAD, [], [UNSEEN, UNSEEN]),
        (REPLICAS, BUSY, None, [PERHAPS, PERHAPS]),  # as on a MIG instance
        (REPLICAS, QUIET, None, [RESTED, RESTED]),
        (MPS, BUSY, [(9, 60)], [PERHAPS, PERHAPS]),
        (MPS, BUSY, [(1, 60)], [WORKED, PERHAPS]),
    ],
)
def test_what_two_holders_of_a_card_did(mode, sample, work, expected):
    usages = [holder(name, Device(L4), mode, [n]) for n, name in enumerate("ab", 1)]
    by_gpu = {} if work is None else {"GPU-0": [ProcessWork(*each) for each in work]}
    conducts = conducts_in(
        Window(0, 5, [{"GPU-0": sample}], by_gpu), usages, True, {1: "a", 2: "b"}
    )
    assert [each.verdict for each in conducts] == expected


def test_a_lone_holder_has_the_device_s_figures_unless_another_may_be_hidden():
    window, usages = Window(0, 5, [{"GPU-0": BUSY}]), [holder("a", Device(L4), MPS)]
    assert conducts_in(window, usages, True, {})[0].percent == 60
    assert conducts_in(window, usages, False, {})[0].percent is None


class Watching:
    """The controller, with one job that has a whole card."""

    def __init__(self, folder):
        self.bench = Bench(folder, ActivityController, idle_after="1m")
        self.bench.sees(L4)
        self.bench.nomad.running = [allocation("job", Grant("gpu", "L4", "GPU-0"))]
        self.bench.step()

    def passes(self, seconds, *samples):
        """Lets windows of 5 s pass, each with those samples. With none, the monitor is stuck."""
        bench = self.bench
        for _ in range(seconds // 5):
            bench.now += 5
            if samples:
                window = Window(bench.now - 5, bench.now, [{"GPU-0": each} for each in samples])
                bench.snapshot = replace(bench.snapshot, window=window)
            bench.step()
        facts = defaultdict(lambda: IdleHoldersChanged({}), {type(f): f for f in bench.facts})
        self.is_marked = holder_key("job", "GPU-0") in facts[IdleHoldersChanged].idle
        return facts[HoldingsMeasured].holdings[0].tally


def test_a_holder_is_marked_after_idle_after_until_it_works(tmp_path):
    watching = Watching(tmp_path)
    assert watching.passes(55, QUIET).idle_seconds == 55 and not watching.is_marked
    assert watching.passes(5, QUIET).idle_seconds == 60 and watching.is_marked
    watching.passes(600, QUIET)
    assert sum(isinstance(fact, IdleHoldersChanged) for fact in watching.bench.facts) == 1
    tally = watching.passes(5, QUIET, QUIET, BUSY)
    assert (tally.idle_seconds, tally.percent, watching.is_marked) == (0, 20, False)
    assert (tally.used_seconds, tally.measured_seconds) == (1, 665)
    assert watching.bench.nomad.stopped == []


@pytest.mark.parametrize("missing", [[UNREAD], []], ids=["no reading", "no window"])
def test_time_without_a_sample_is_never_idleness(tmp_path, missing):
    watching = Watching(tmp_path)
    assert watching.passes(120, *missing).idle_seconds is None
    assert watching.passes(50, QUIET).idle_seconds == 50
    assert watching.passes(20, *missing).idle_seconds == 50 and not watching.is_marked
    assert watching.passes(10, QUIET).idle_seconds == 60 and watching.is_marked
    tally = watching.passes(45, *missing)
    assert (tally.idle_seconds, tally.percent, watching.is_marked) == (None, None, False)
    tally = watching.passes(5, QUIET, UNREAD)
    assert (tally.idle_seconds, tally.measured_seconds) == (2.5, 65)


def test_a_video_engine_that_cannot_be_read_keeps_a_holder_from_being_idle(tmp_path):
    assert Watching(tmp_path).passes(120, Readings(gpu_percent=0)).idle_seconds is None


def test_work_in_a_window_that_was_held_up_ends_idleness(tmp_path):
    watching = Watching(tmp_path)
    watching.passes(120, QUIET)
    bench = watching.bench
    bench.now += 16
    bench.snapshot = replace(
        bench.snapshot, window=Window(bench.now - 16, bench.now, [{"GPU-0": BUSY}])
    )
    bench.step()
    assert watching.passes(5, QUIET).idle_seconds == 5 and not watching.is_marked


def test_holders_that_cannot_be_told_apart_can_be_idle_but_are_never_measured():
    halves = [MigDevice(f"MIG-{n}", n, gpu_instance_id=1) for n in range(2)]
    siblings = replace(L4, mig_enabled=True, mig_devices=tuple(halves)).devices
    usages = [holder(f"mps-{n}", Device(L4), MPS, [n]) for n in (1, 2)]
    usages += [holder(each.uuid, each) for each in siblings]
    window = Window(0, 5, [dict.fromkeys(["GPU-0", "MIG-0", "MIG-1"], QUIET)], {"GPU-0": []})
    assert {(c.verdict, c.percent) for c in conducts_in(window, usages, True, {})} == {
        (RESTED, None)
    }
