"""The record of a stop, from before it is sent until it is settled."""

from dataclasses import replace

import pytest
from support.controllers import Bench, allocation
from support.stand_in import DENIED, TIMEOUT

from nomad_gpu.core.allocations import Cause
from nomad_gpu.daemon.controllers.open_stops import OpenStopsController
from nomad_gpu.daemon.facts import SystemJobEnded
from nomad_gpu.errors import CalledOffError, NomadError
from nomad_gpu.workflows import stops

ORDER = stops.Order(Cause.DRAIN, "draining GPU 0", lambda: True)


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path, OpenStopsController)
    bench.nomad.running = [allocation("agent", kind="system")]
    return bench


def stop(bench, error=None, order=ORDER):
    if error:
        bench.nomad.fail(bench.nomad.STOP, error)
    return stops.stop(bench.local.store, bench.node, allocation("agent", kind="system"), order)


def becomes(bench, **state):
    bench.nomad.running = [allocation("agent", kind="system", **state)]
    bench.run(10)


def test_a_lost_answer_is_made_good_and_the_system_job_comes_back_once_it_has_ended(bench):
    with pytest.raises(NomadError):
        stop(bench, TIMEOUT)
    becomes(bench)
    assert bench.history("stop") == []
    becomes(bench, moved=True)
    assert (len(bench.history("stop")), bench.facts) == (1, [])
    becomes(bench, moved=True, alive=False)
    assert [type(fact) for fact in bench.facts] == [SystemJobEnded]
    assert (len(bench.history("stop")), bench.local.store.stops.all()) == (1, [])


def test_a_stop_that_never_arrived_is_written_down_as_that(bench):
    with pytest.raises(NomadError):
        stop(bench, TIMEOUT)
    (record,) = bench.local.store.stops.all()
    bench.local.store.stops.put(replace(record, sent_at=record.sent_at - 61))
    becomes(bench)
    assert [entry.action for entry in bench.local.store.history.entries()] == ["stop-failed"]
    assert bench.local.store.stops.all() == []


def test_a_refusal_leaves_no_record_unless_an_earlier_try_may_have_worked(bench):
    for error, open_stops in ((DENIED, 0), (TIMEOUT, 1), (DENIED, 1)):
        with pytest.raises(NomadError):
            stop(bench, error)
        assert len(bench.local.store.stops.all()) == open_stops


def test_what_is_no_longer_wanted_or_no_longer_running_is_not_stopped(bench):
    with pytest.raises(CalledOffError):
        stop(bench, order=replace(ORDER, still_wanted=lambda: False))
    becomes(bench, alive=False)
    assert stop(bench) is False
    assert (bench.nomad.stopped, bench.local.store.stops.all()) == ([], [])


def test_a_damaged_record_hides_no_other_and_an_unwritable_folder_blocks_no_stop(
    bench, tmp_path, monkeypatch
):
    (tmp_path / "stops").write_text("a file where the folder should be")
    fallback = tmp_path / "run"
    fallback.mkdir()
    (fallback / "other.json").write_bytes(b"{")
    monkeypatch.setattr(bench.local.store.stops, "_folders", (tmp_path / "stops", fallback))
    assert stop(bench) is True
    assert [each.allocation for each in bench.local.store.stops.all()] == ["agent"]


def test_a_stop_that_this_token_may_not_ask_about_holds_nothing_up(bench):
    with pytest.raises(NomadError):
        stop(bench, TIMEOUT)
    bench.nomad.fail(bench.nomad.STATUS, *[DENIED] * 100)
    stops.settle(bench.local.store, bench.node)
    (record,) = bench.local.store.stops.unconfirmed()
    bench.local.store.stops.put(replace(record, sent_at=record.sent_at - 61))
    bench.run(10)
    assert "this token may not ask" in bench.history("stop")[0].reason
    assert (len(bench.facts), bench.local.store.stops.all()) == (1, [])
