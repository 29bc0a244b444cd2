"""What the `mig_from_meta` controller asks for and reports, also when it is refused."""

import pytest
from support.controllers import WHOLE, Bench

from nomad_gpu.core.records import Repartition
from nomad_gpu.core.requests import Operation, Request, Run, Source
from nomad_gpu.daemon.controllers.node_meta import LAYOUT_KEY, STATE_KEY, NodeMetaController
from nomad_gpu.errors import BusyError, NomadError, RefusedError
from nomad_gpu.workflows import runner


@pytest.fixture
def bench(tmp_path, monkeypatch):
    bench = Bench(tmp_path, NodeMetaController, mig_from_meta=True)
    bench.requests, bench.run_errors = [], []

    def run(local, request, observed, hooks):
        bench.requests.append(request)
        if bench.run_errors:
            raise bench.run_errors.pop(0)

    monkeypatch.setattr(runner, "run", run)
    bench.sees(WHOLE)
    bench.node.metadata[LAYOUT_KEY] = "7g.40gb"
    return bench


def test_a_layout_is_asked_for_once_in_the_meta_s_name(bench):
    bench.run(60)
    (request,) = bench.requests
    assert (request.source, request.gpus) == (Source.NODE_META, ("GPU-0",))
    assert bench.node.metadata[STATE_KEY] == "applied"


def test_news_of_other_things_does_not_make_it_poll_sooner(bench):
    assert [bench.step(), bench.step()] == [2, 2]
    assert bench.node.metadata[STATE_KEY] == "pending"


def test_nothing_changes_without_the_right_to_report(bench):
    bench.node.errors["set_meta"] = [NomadError("denied", 403)] * 100
    bench.run(60)
    assert bench.requests == []


def test_a_busy_node_stays_pending_and_a_failure_is_final(bench):
    bench.run_errors = [BusyError("another run"), RefusedError("it does\nnot fit")]
    bench.step()
    assert bench.node.metadata[STATE_KEY] == "pending"
    bench.run(60)
    assert (len(bench.requests), bench.node.metadata[STATE_KEY]) == (2, "failed: it does; not fit")


def test_a_report_that_is_lost_is_sent_again_without_another_run(bench):
    bench.step()
    bench.node.errors["set_meta"] = [NomadError("timed out")] * 3
    bench.run(60)
    assert (len(bench.requests), bench.node.metadata[STATE_KEY]) == (1, "applied")


def test_removing_the_key_drops_a_stalled_record_but_not_that_of_a_live_run(bench):
    store, request = bench.local.store, Request(Operation.REPARTITION, (), Source.NODE_META, True)
    bench.run(60)
    with store.runs.new_run() as alive:
        with store.edit_intent() as intent:
            for name, run_id in (("live", alive), ("stalled", "ended")):
                intent.changes[name] = Repartition(
                    None, None, frozenset(), 1, "", unattended=True, run=Run(run_id, request)
                )
        del bench.node.metadata[LAYOUT_KEY]
        bench.run(60)
        assert list(store.read_intent().changes) == ["live"]
