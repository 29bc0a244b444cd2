"""The timers and error branches of the budget and MPS controllers."""

from dataclasses import replace

import pytest
from support.controllers import WHOLE, Bench, allocation
from support.stand_in import TIMEOUT

from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.records import MpsStatus, Observed, Offence
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.daemon.controllers import budgets
from nomad_gpu.daemon.controllers.mps import MpsController
from nomad_gpu.daemon.facts import OffencesChanged
from nomad_gpu.errors import DriverError, RefusedError
from nomad_gpu.model import Process
from nomad_gpu.workflows import mps

HALF = Grant("gpu-shared", "A100 replica 1 of 2", "GPU-0::1-of-2")


@pytest.fixture
def hog(tmp_path, monkeypatch):
    monkeypatch.setattr(budgets, "allocation_of", {7: "hog"}.get)

    def make(stored=None):
        share = [{"replicas": 2, "over_budget": "stop"}]
        bench = Bench(tmp_path, budgets.BudgetController, stored, share=share)
        bench.nomad.running = [allocation("hog", HALF)]
        bench.sees(WHOLE)
        return bench

    return make


def use(bench, mib, seconds):
    for _ in range(seconds):
        bench.now += 1
        processes = [Process(pid=7, device="GPU-0", memory_mib=mib)]
        bench.snapshot = replace(bench.snapshot, processes=processes, listed_at=bench.now)
        assert bench.step() is not None


def test_only_staying_over_budget_for_the_whole_grace_counts(hog):
    bench = hog()
    use(bench, 30000, 10)
    use(bench, 100, 1)
    use(bench, 30000, 9)
    bench.now += 60  # with no readings, nothing is known of this time
    use(bench, 30000, 10)
    assert bench.nomad.stopped == []
    use(bench, 30000, 1)
    assert bench.nomad.stopped == ["hog"]
    assert OffencesChanged({"default/hog.g[0]": Offence(1, bench.now)}) in bench.facts


def test_an_offence_from_before_a_restart_still_gives_its_respite(hog):
    bench = hog(Observed(offences={"default/hog.g[0]": Offence(1, 1000.0)}))
    use(bench, 30000, 59)
    assert (bench.nomad.stopped, len(bench.history("over-budget"))) == ([], 1)
    use(bench, 30000, 1)
    assert bench.nomad.stopped == ["hog"]


def test_a_stop_that_fails_is_no_offence_and_is_tried_again(hog):
    bench = hog()
    bench.nomad.fail(bench.nomad.STOP, TIMEOUT)
    use(bench, 30000, 11)
    assert not [fact for fact in bench.facts if isinstance(fact, OffencesChanged)]
    use(bench, 30000, 1)
    assert bench.nomad.stopped == ["hog"]


def test_a_daemon_that_cannot_start_is_reported_and_tried_every_five_seconds(tmp_path, monkeypatch):
    bench, tries = Bench(tmp_path, MpsController, share=[{"replicas": 2, "mps": True}]), []

    def start(*_):
        tries.append(bench.now - 1000)
        raise DriverError("no control program")

    monkeypatch.setattr(mps, "start", start)
    bench.sees(WHOLE)
    bench.run(12)
    assert tries == [0, 5, 10]
    problems = [fact.mps["GPU-0"].problem for fact in bench.facts]
    assert problems == ["MPS is starting", "MPS cannot start: no control program"]


def test_a_daemon_with_clients_is_asked_to_stop_until_it_does(tmp_path, monkeypatch):
    shared, tries = ShareMode(replicas=2, mps=True), []
    bench = Bench(tmp_path, MpsController, Observed(mps={"GPU-0": MpsStatus("GPU-0", shared)}))

    def stop(*_):
        tries.append(bench.now - 1000)
        if len(tries) < 3:
            raise RefusedError("it still has clients")

    record = mps.Record("GPU-0", WHOLE, shared, None, "")
    monkeypatch.setattr(mps, "records", lambda state_dir: {"GPU-0": record})
    monkeypatch.setattr(mps, "stop", stop)
    bench.sees(WHOLE)
    assert bench.run(60) is None
    assert (tries, bench.facts[-1].mps) == ([0, 5, 10], {})
