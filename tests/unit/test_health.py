import time
from dataclasses import replace

import pytest

from nomad_gpu.config import Config
from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.core.health import xids
from nomad_gpu.core.health.assess import assess, to_evacuate
from nomad_gpu.core.health.faults import Health
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.model import Event, EventType, Gpu, MigDevice, Vitals
from nomad_gpu.workflows import clock

POLICY = HealthPolicy()


def card(silent=False, instances=(), persistence=True, **vitals):
    migs = tuple(MigDevice(f"MIG-{n}", n, gpu_instance_id=n) for n in instances)
    gpu = Gpu(
        "GPU-0",
        0,
        persistence=persistence,
        mig_enabled=bool(migs),
        mig_devices=migs,
        vitals=Vitals(**vitals),
    )
    return KnownGpu(gpu, "hung" if silent else None, silent=silent)


def after(health, card, *xids, now=0.0, instance=None):
    events = [Event("GPU-0", EventType.XID, xid, instance) for xid in xids]
    return assess(Observed((card,), health=health), events, Intent(), Config(), now).health


def test_the_xid_table_and_its_overrides():
    faults = {xid for xid in range(1000) if xids.judge(xid, POLICY)[0]}
    assert faults >= {48, 64, 74, 79, 95, 109, 119, 120}
    assert not faults & {13, 31, 43, 45, 63, 92, 94, 154, 999}
    policy = HealthPolicy(ignore_xids=(109,), fatal_xids=(13,))
    assert (bool(xids.judge(109, policy)[0]), bool(xids.judge(13, policy)[0])) == (False, True)


def test_flapping_is_held_out_longer_each_time_and_forgotten_after_an_hour():
    health, now, waits = Health(), 1.0, []
    for calm in (5, 5, 5, 5, 4000):
        now += calm
        health, back = after(health, card(silent=True), now=now), now
        while (health := after(health, card(), now=now)).faults:
            now += 1
        waits.append(now - back)
    assert waits == [0, 30, 60, 120, 0]


@pytest.mark.parametrize(
    ("during", "later", "cleared"),
    [
        (card(recovery_action=1), card(recovery_action=0), True),
        (card(recovery_action=1), card(), False),
        (card(recovery_action=3), card(recovery_action=0), False),
        (card(recovery_action=0), card(recovery_action=0), False),
        (card(uncorrectable_errors=2), card(uncorrectable_errors=0), True),
        (card(uncorrectable_errors=2), card(uncorrectable_errors=0, persistence=False), False),
        (card(silent=True), card(), False),
    ],
)
def test_what_counts_as_evidence_of_a_reset(during, later, cleared):
    health = after(after(Health(), during, 119), later, now=100)
    assert ("xid 119" not in [fault.signal for fault in health.faults]) == cleared


def test_a_gpu_that_fell_off_the_bus_returns_when_it_answers():
    assert not after(after(Health(), card(silent=True), 79), card()).faults


def test_an_instance_s_fault_stays_its_own_and_outlives_it():
    halves = card(instances=(1, 2), uncorrectable_errors=1)
    (fault,) = after(Health(), halves, 95, instance=1).faults
    assert [fault.covers(device) for device in halves.gpu.devices] == [True, False]
    later = card(instances=(3, 2))
    assert [fault.covers(device) for device in later.gpu.devices] == [True, False]
    assert not to_evacuate(Observed((later,), health=Health((fault,))), HealthPolicy("evict"), 99)


ECC_ON_1, ECC_ON_2 = (Event("GPU-0", EventType.UNCORRECTABLE_ERROR, 0, n) for n in (1, 2))
CONTAINED_ON_2 = Event("GPU-0", EventType.XID, 94, 2)


@pytest.mark.parametrize(
    ("events", "faulty"),
    [
        ([ECC_ON_1, ECC_ON_2], [1, 2]),
        ([ECC_ON_1, CONTAINED_ON_2], [1]),
        ([CONTAINED_ON_2, ECC_ON_1], [1]),
        ([ECC_ON_2, CONTAINED_ON_2], []),
    ],
)
def test_one_instance_s_event_does_not_explain_another_s(events, faulty):
    health = assess(Observed((card(instances=(1, 2)),)), events, Intent(), Config(), 0).health
    assert [fault.gpu_instance_id for fault in health.faults] == faulty


def test_a_short_stall_moves_nothing():
    hung = card(silent=True)
    observed, evict = Observed((hung,), health=after(Health(), hung)), HealthPolicy("evict")
    assert [bool(to_evacuate(observed, evict, now)) for now in (5, 31)] == [False, True]
    assert not to_evacuate(observed, POLICY, 31)


def test_a_hung_gpu_gets_as_long_as_the_driver_gives_its_firmware():
    hung = replace(card(silent=True), hung=True)
    observed, evict = Observed((hung,), health=after(Health(), hung)), HealthPolicy("evict")
    assert [bool(to_evacuate(observed, evict, now)) for now in (44, 46)] == [False, True]


def test_what_is_no_evidence_against_running_work_stops_none():
    unregistered = card(fabric_pending=True, cuda_start=802, compute_mode=2)
    health = after(Health(), unregistered, now=1)
    old_xid = Event("GPU-0", EventType.XID, 48, replayed=True)
    observed = Observed((unregistered,), health=health, foreign={"GPU-0": "python holds it"})
    observed = assess(observed, [old_xid], Intent(), Config(), 31).applied_to(observed)
    assert len(observed.health.faults) == 4
    assert not to_evacuate(observed, HealthPolicy("evict"), 999)

    observed = replace(observed, health=after(observed.health, unregistered, 48, now=40))
    assert to_evacuate(observed, HealthPolicy("evict"), 999)


def test_a_contained_error_on_a_closed_gpu_explains_its_count_much_later():
    before = card(uncorrectable_errors=0)
    health = after(after(Health(), before), replace(before, closed=True), 94, now=10)
    assert not after(health, card(uncorrectable_errors=1), now=3600).faults


@pytest.mark.parametrize("step", [-86400, 86400])
def test_a_step_of_the_wall_clock_moves_no_wait(monkeypatch, step):
    observed = clock.with_clock(Observed())
    before, wall = clock.now(observed), time.time
    monkeypatch.setattr(time, "time", lambda: wall() + step)
    observed = clock.with_clock(observed)  # as after a restart
    assert clock.now(observed) == pytest.approx(before, abs=60)
    assert clock.on_the_wall(observed, before) == pytest.approx(before + step, abs=60)
