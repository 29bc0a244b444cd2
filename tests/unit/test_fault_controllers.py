"""The timers and error branches of `on_fault = "evict"` and `"repair"`."""

from dataclasses import replace

from support.controllers import WHOLE, Bench, allocation
from support.stand_in import DENIED, NO_LEADER, TIMEOUT

from nomad_gpu.core.requests import Source
from nomad_gpu.daemon.controllers.fault_drain import FaultDrainController
from nomad_gpu.daemon.controllers.repair import RepairController
from nomad_gpu.errors import BusyError
from nomad_gpu.model import Event, EventType, Vitals
from nomad_gpu.workflows import runner

XID = Event("GPU-0", EventType.XID, 119)


def faulty(folder, kind, *allocations, **config):
    bench = Bench(folder, kind, health={"on_fault": "repair"}, **config)
    bench.nomad.running = list(allocations)
    bench.sees(WHOLE)
    assert bench.step() is None
    bench.sees(WHOLE, events=[XID], servers_know=False)
    return bench


def test_nothing_is_stopped_while_the_servers_still_offer_the_device(tmp_path, caplog):
    caplog.set_level("WARNING")
    bench = faulty(tmp_path, FaultDrainController, allocation("web"))
    bench.run(62)
    assert bench.nomad.stopped == []
    assert "the servers still offer the GPU" in caplog.text
    bench.nomad.offered = frozenset()
    bench.run(6)
    assert bench.nomad.stopped == ["web"]


def test_batch_work_is_left_until_the_deadline(tmp_path):
    batch = allocation("train", kind="batch")
    bench = faulty(tmp_path, FaultDrainController, batch, drain_deadline="10m")
    bench.nomad.offered = frozenset()
    bench.run(599)
    assert bench.nomad.stopped == []
    bench.run(2)
    assert "at the deadline" in bench.history("stop")[0].reason


def test_a_fault_that_clears_calls_the_drain_off(tmp_path):
    bench = Bench(tmp_path, FaultDrainController, health={"on_fault": "evict"})
    bench.nomad.running = [allocation("train", kind="batch")]
    bench.sees(replace(WHOLE, vitals=Vitals(recovery_action=1)))
    assert bench.run(10) is not None
    bench.sees(replace(WHOLE, vitals=Vitals(recovery_action=0)))
    assert bench.run(10**5) is None
    assert bench.nomad.stopped == []


def test_a_drain_outlasts_errors_from_nomad(tmp_path):
    bench = faulty(tmp_path, FaultDrainController, allocation("web"))
    bench.nomad.offered = frozenset()
    bench.nomad.fail(bench.nomad.VIEW, NO_LEADER)
    bench.nomad.fail(bench.nomad.ALLOCATIONS, *[TIMEOUT] * 3)
    bench.nomad.fail(bench.nomad.STOP, DENIED)
    bench.run(30)
    assert bench.nomad.stopped == ["web"]


def requests_of(monkeypatch, bench, outcome):
    """The times and requests of the runs that are asked for. `outcome` is given their hooks."""
    asked = []

    def run(local, request, observed, hooks):
        asked.append((bench.now, request))
        outcome(hooks)

    monkeypatch.setattr(runner, "run", run)
    return asked


def test_a_repair_waits_for_the_jobs_and_for_a_full_view(tmp_path, monkeypatch):
    bench = faulty(tmp_path, RepairController, allocation("web"))
    asked = requests_of(monkeypatch, bench, lambda hooks: hooks.before_touching())
    bench.run(60)
    bench.nomad.running, bench.problem = [], "the token cannot read every namespace"
    bench.run(60)
    assert asked == []
    bench.problem = ""
    bench.run(60)
    ((_, request),) = asked
    assert (request.source, request.may_stop) == (Source.REPAIR, False)


def test_a_repair_that_touched_nothing_is_not_counted_and_is_tried_again(tmp_path, monkeypatch):
    def refuse(hooks):
        raise BusyError("another run has the GPUs")

    bench = faulty(tmp_path, RepairController)
    asked = requests_of(monkeypatch, bench, refuse)
    bench.run(65)
    assert [at - 1000 for at, _ in asked] == [0, 30, 60]
    assert bench.local.store.read_intent().repairs == {}


def test_a_repair_that_failed_is_counted_and_written_down(tmp_path, monkeypatch):
    def fail(hooks):
        hooks.before_touching()
        raise runner.GpusFailedError({"GPU 0": "the reset did not help"})

    bench = faulty(tmp_path, RepairController)
    requests_of(monkeypatch, bench, fail)
    bench.step()
    assert [each.reason for each in bench.history("repair-failed")] == ["the reset did not help"]
    assert len(bench.local.store.read_intent().repairs["GPU-0"].times) == 1


def test_a_fault_that_an_operator_has_just_cleared_stops_nothing(tmp_path):
    bench = faulty(tmp_path, FaultDrainController, allocation("web"))
    bench.nomad.offered = frozenset()
    bench.step()
    with bench.local.store.edit_intent() as intent:
        intent.cleared |= {each.key: each.since for each in bench.observed.health.faults}
    bench.run(60)
    assert bench.nomad.stopped == []


def test_a_long_shutdown_delay_is_waited_out_and_only_that(tmp_path, caplog):
    caplog.set_level("WARNING")
    web = allocation("web", exit_seconds=3600)
    bench = faulty(tmp_path, FaultDrainController, web, drain_deadline="1m")
    bench.nomad.offered = frozenset()
    bench.run(3800)
    assert (bench.nomad.stopped, caplog.text) == (["web"], "")
    assert len(bench.nomad.asked(bench.nomad.ALLOCATIONS)) == 1
    bench.run(200)
    assert "would not end" in caplog.text
