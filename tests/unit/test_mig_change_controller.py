"""When the `on_mig_change` controller acts, and what it does when Nomad refuses."""

import pytest
from support.controllers import PARTITIONED, WHOLE, Bench, allocation
from support.stand_in import DENIED, TIMEOUT

from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.records import Observed
from nomad_gpu.daemon.controllers.mig_change import MigChangeController
from nomad_gpu.daemon.facts import NodeDrainChanged
from nomad_gpu.daemon.snapshot import NomadView
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.node import DRAIN_MARK
from nomad_gpu.nomad.releases import lost_batch_problem


def stranding(folder, *allocations, **config):
    bench = Bench(folder, MigChangeController, **config)
    bench.nomad.running = list(allocations or [allocation("web")])
    bench.sees(WHOLE)
    assert bench.step() is None
    bench.sees(PARTITIONED)
    return bench


def test_it_stops_once_and_only_after_the_layout_has_settled(tmp_path):
    bench = stranding(tmp_path)
    bench.run(1.9)
    assert bench.nomad.stopped == []
    assert bench.run(10) is None
    assert bench.nomad.stopped == ["web"]


def test_it_waits_until_the_servers_have_the_new_devices(tmp_path):
    bench = stranding(tmp_path)
    bench.nomad.offered = frozenset(bench.nomad.running[0].grants)
    bench.run(60)
    assert bench.nomad.stopped == []
    bench.sees(PARTITIONED)
    bench.run(1)
    assert bench.nomad.stopped == ["web"]


def test_a_device_that_returns_while_nomad_is_answering_saves_its_job(tmp_path):
    bench = stranding(tmp_path)
    bench.step()
    bench.now += 3
    assert bench.step() == 0  # it has asked
    bench.sees(WHOLE)
    assert bench.run(10) is None
    assert bench.nomad.stopped == []


def test_it_does_nothing_without_nomad(tmp_path):
    bench = stranding(tmp_path)
    bench.step()
    bench.now += 60
    assert bench.controller.step(bench.snapshot, NomadView()) is None
    assert bench.nomad.stopped == []


def test_one_refusal_shields_nobody_and_is_tried_again_later(tmp_path, caplog):
    caplog.set_level("WARNING")
    bench = stranding(tmp_path, allocation("a"), allocation("b", kind="system"))
    bench.nomad.fail(bench.nomad.STOP, DENIED)
    bench.run(5)
    assert bench.nomad.stopped == ["b"]
    assert "cannot act on a MIG change: Nomad refused POST" in caplog.text
    assert "Permission denied" in caplog.text
    bench.run(5)
    assert bench.nomad.stopped == ["b", "a"]


def test_ignore_reports_once(tmp_path):
    bench = stranding(tmp_path, on_mig_change="ignore")
    assert bench.run(60) is None
    assert (len(bench.history("stranded")), bench.nomad.stopped) == (1, [])


def test_drain_node_never_takes_over_another_drain(tmp_path):
    bench = stranding(tmp_path, on_mig_change="drain_node")
    bench.nomad.draining = True
    bench.run(60)
    assert bench.nomad.drains == []
    bench.nomad.draining = False
    bench.run(60)
    assert (len(bench.nomad.drains), bench.facts) == (1, [NodeDrainChanged(True)])


@pytest.mark.parametrize(("status", "times"), [("complete", 1), ("canceled", 0)])
def test_a_node_drain_from_before_a_restart_is_followed_to_its_end(tmp_path, status, times):
    bench = Bench(tmp_path, MigChangeController, Observed(eligible_before_drain=True))
    bench.nomad.draining, bench.nomad.eligible = True, False
    assert bench.run(10) is not None
    bench.nomad.draining = False
    bench.nomad.last_drain = {"Status": status, "Meta": {DRAIN_MARK: "true"}}
    assert bench.run(10) is None
    made_eligible = len(bench.nomad.asked(bench.nomad.ELIGIBILITY))
    assert (made_eligible, bench.facts) == (times, [NodeDrainChanged(None)])


def test_drain_node_stops_stranded_batch_itself_and_gives_up_on_other_batch(tmp_path):
    other = allocation("other", Grant("fpga", "x", "x"), kind="batch")
    running = allocation("train", kind="batch"), allocation("web"), other
    bench = stranding(tmp_path, *running, on_mig_change="drain_node", drain_deadline="10m")
    bench.run(590)
    assert (bench.nomad.stopped, bench.nomad.draining) == (["train"], True)
    assert bench.run(60) is None
    assert bench.nomad.stopped == ["train", "web"]
    assert (bench.nomad.draining, bench.nomad.eligible, len(bench.nomad.drains)) == (False, True, 1)
    assert "other.g[0]" in bench.history("drain-node-failed")[0].reason


def test_a_node_drain_that_an_operator_cancels_is_not_started_again(tmp_path):
    bench = stranding(tmp_path, on_mig_change="drain_node")
    bench.run(10)
    bench.node.cancel_drain("by hand", make_eligible=False)
    assert bench.run(60) is None
    assert (len(bench.nomad.drains), bench.nomad.eligible) == (1, False)


def test_a_node_drain_is_in_the_history_once_however_often_it_is_asked_for(tmp_path):
    bench = stranding(tmp_path, on_mig_change="drain_node")
    bench.nomad.fail(bench.nomad.DRAIN, TIMEOUT)
    with pytest.raises(NomadError):
        bench.run(10)
    bench.run(10)
    assert (len(bench.nomad.drains), len(bench.history("drain-node"))) == (1, 1)
    assert bench.facts == [NodeDrainChanged(True)]


@pytest.mark.parametrize("deadline", [None, "1m"])
def test_an_old_client_s_batch_job_is_not_stopped_with_no_place_to_go(tmp_path, deadline):
    bench = stranding(tmp_path, allocation("train", kind="batch"), drain_deadline=deadline)
    bench.node.lost_batch_problem = lost_batch_problem("1.9.7")
    bench.nomad.eligible = False
    bench.run(50)
    assert bench.nomad.stopped == []
    bench.run(900)
    assert bench.nomad.stopped == (["train"] if deadline else [])
    assert len(bench.history("stranded")) == 1
    bench.nomad.eligible = True
    bench.run(20)
    assert bench.nomad.stopped == ["train"]
