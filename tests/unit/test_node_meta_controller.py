"""What the `mig_from_meta` controller asks for and reports, also when it is refused."""

from dataclasses import replace

import pytest
from support.controllers import WHOLE, Bench, allocation
from support.stand_in import DENIED, TIMEOUT

from nomad_gpu.core.mig.meta import LAYOUT_KEY, RETRY, STATE_FOR_KEY, STATE_KEY, WAITING_KEY
from nomad_gpu.core.records import Repartition
from nomad_gpu.core.requests import Operation, Request, Run, Source
from nomad_gpu.daemon.controllers.node_meta import NodeMetaController
from nomad_gpu.errors import BusyError, NomadError, RefusedError
from nomad_gpu.workflows import runner

SECOND = replace(WHOLE, uuid="GPU-1", index=1)


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Its runs change nothing, which is right for the layout "off"."""
    bench = Bench(tmp_path, NodeMetaController, mig_from_meta=True)
    bench.requests, bench.run_errors = [], []

    def run(local, request, observed, hooks):
        bench.requests.append(request)
        if bench.run_errors:
            raise bench.run_errors.pop(0)

    monkeypatch.setattr(runner, "run", run)
    bench.sees(WHOLE)
    bench.nomad.metadata[LAYOUT_KEY] = "off"
    return bench


def state(bench):
    bench.run(60)
    return bench.nomad.metadata.get(STATE_KEY)


def touched(bench):
    bench.run(60)
    requests, bench.requests = bench.requests, []
    return [uuid for request in requests for uuid in request.gpus]


def test_a_layout_is_asked_for_once_and_the_meta_is_written_only_when_it_changes(bench):
    assert state(bench) == "applied"
    (request,) = bench.requests
    assert (request.source, request.gpus) == (Source.NODE_META, ("GPU-0",))
    assert bench.nomad.metadata == {LAYOUT_KEY: "off", STATE_KEY: "applied", STATE_FOR_KEY: "off"}
    assert len(bench.nomad.asked(bench.nomad.SET_META)) == 2


def test_news_of_other_things_does_not_make_it_poll_sooner(bench):
    assert [bench.step(), bench.step()] == [2, 2]
    assert bench.nomad.metadata[STATE_KEY] == "pending"


def test_nothing_changes_without_the_right_to_report(bench):
    bench.nomad.fail(bench.nomad.SET_META, *[DENIED] * 100)
    assert touched(bench) == []


@pytest.mark.parametrize("error", [BusyError("away"), NomadError("away", 500, is_transient=True)])
def test_what_may_pass_stays_pending_and_a_failure_is_final(bench, error):
    bench.run_errors = [error, RefusedError("it does\nnot fit")]
    bench.step()
    assert bench.nomad.metadata[STATE_KEY] == "pending"
    assert "away" in bench.nomad.metadata[WAITING_KEY]
    assert (state(bench), len(bench.requests)) == (f"failed: it does; not fit; {RETRY}", 2)
    assert WAITING_KEY not in bench.nomad.metadata
    assert len(bench.history("layout-failed")) == 1


def test_setting_the_state_to_pending_tries_only_the_failed_gpus_again(bench):
    bench.sees(WHOLE, SECOND)
    bench.run_errors = [runner.GpusFailedError({"GPU 1": "it is in use"})]
    assert (state(bench), touched(bench)) == ("failed: GPU 1: it is in use", ["GPU-0", "GPU-1"])
    bench.nomad.metadata[STATE_KEY] = "pending"
    assert (touched(bench), state(bench)) == (["GPU-1"], "applied")


def test_a_report_that_is_lost_is_sent_again_without_another_run(bench):
    bench.step()
    bench.nomad.fail(bench.nomad.SET_META, *[TIMEOUT] * 3)
    assert (state(bench), len(bench.requests)) == ("applied", 1)


def test_a_key_for_one_gpu_touches_only_that_gpu(bench):
    bench.sees(WHOLE, SECOND)
    assert touched(bench) == ["GPU-0", "GPU-1"]
    bench.nomad.metadata[f"{LAYOUT_KEY}.gpu1"] = "OFF"
    assert touched(bench) == ["GPU-1"]
    assert bench.nomad.metadata[STATE_FOR_KEY] == "off gpu1=OFF"
    bench.nomad.metadata[LAYOUT_KEY] = "Off"
    assert touched(bench) == ["GPU-0"]


def test_gpus_that_failed_together_are_tried_again_when_the_bad_key_is_mended(bench):
    bench.sees(WHOLE, SECOND)
    bench.nomad.metadata[f"{LAYOUT_KEY}.gpu1"] = "9g.1gb"
    bench.run_errors = [RefusedError("GPU 1 has no profile 9g.1gb")]
    assert touched(bench) == ["GPU-0", "GPU-1"]
    bench.nomad.metadata[f"{LAYOUT_KEY}.gpu1"] = "off"
    assert (touched(bench), state(bench)) == (["GPU-0", "GPU-1"], "applied")


@pytest.mark.parametrize("gpu", [WHOLE, replace(WHOLE, mig_capable=False)])
@pytest.mark.parametrize(("key", "value"), [("", "banana"), (".gpu7", "off"), (".0", "off")])
def test_a_value_or_key_that_means_nothing_fails_and_touches_nothing(tmp_path, gpu, key, value):
    bench = Bench(tmp_path, NodeMetaController, mig_from_meta=True)
    bench.sees(gpu)
    bench.nomad.metadata[LAYOUT_KEY + key] = value
    assert state(bench).startswith(f"failed: {LAYOUT_KEY}{key}")


def test_a_typo_that_is_taken_back_changes_nothing(bench):
    assert touched(bench) == ["GPU-0"]
    bench.nomad.metadata[LAYOUT_KEY] = "of"
    assert state(bench).startswith("failed")
    bench.nomad.metadata[LAYOUT_KEY] = "off"
    assert (touched(bench), state(bench)) == ([], "applied")


def test_a_gpu_that_cannot_be_read_is_not_called_applied(bench):
    bench.sees(WHOLE, SECOND)
    assert state(bench) == "applied"
    bench.sees(WHOLE)
    assert state(bench) == "pending"
    assert "GPU-1 to answer" in bench.nomad.metadata[WAITING_KEY]


def test_renumbered_gpus_are_reported_and_not_repartitioned(bench):
    bench.sees(WHOLE, SECOND)
    bench.nomad.metadata[f"{LAYOUT_KEY}.gpu1"] = "OFF"
    assert touched(bench) == ["GPU-0", "GPU-1"]
    bench.sees(replace(SECOND, index=0), replace(WHOLE, index=1))
    assert touched(bench) == []
    assert "had another index" in state(bench)


def test_removing_the_key_drops_a_stalled_record_but_not_that_of_a_live_run(bench):
    store, request = bench.local.store, Request(Operation.REPARTITION, (), Source.NODE_META, True)
    bench.run(60)
    with store.runs.new_run() as alive:
        with store.edit_intent() as intent:
            for name, run_id in (("live", alive), ("stalled", "ended")):
                intent.changes[name] = Repartition(
                    None, None, frozenset(), 1, "", unattended=True, run=Run(run_id, request)
                )
        bench.sees(WHOLE, intent=store.read_intent())
        del bench.nomad.metadata[LAYOUT_KEY]
        bench.run(60)
        assert list(store.read_intent().changes) == ["live"]
    assert bench.nomad.metadata == {}


def test_a_run_that_cannot_start_is_tried_less_and_less_often(bench):
    bench.run_errors = [BusyError("away")] * 1000
    bench.run(600)
    assert 10 <= len(bench.requests) <= 25


@pytest.mark.parametrize("job", ["rival", "rival" * 200])
@pytest.mark.parametrize("has_acls", [True, False])
def test_under_acls_the_meta_names_no_job(bench, has_acls, job):
    if has_acls:
        bench.nomad.serve("GET /v1/acl/token/self", {"AccessorID": "a", "Type": "client"})
    held = replace(allocation(job), id="0123abcd-rest", namespace="secret")
    bench.run_errors = [BusyError(f"{held} was placed there"), RefusedError(f"{held} is stuck")]
    bench.step()
    waiting, failure = bench.nomad.metadata[WAITING_KEY], state(bench)
    for text in (waiting, failure):
        assert ("secret/rival" in text) != has_acls
        assert "0123abcd" in text or job != "rival"
    assert failure.startswith("failed: ")
    (entry,) = bench.history("layout-failed")
    assert "secret/rival" in entry.reason
