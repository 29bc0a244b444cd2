"""When the `on_mig_change` controller acts, and what it does when Nomad refuses."""

from types import SimpleNamespace

import pytest
from support.controllers import PARTITIONED, WHOLE, Bench, allocation

from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.records import Observed
from nomad_gpu.daemon.controllers.mig_change import MigChangeController
from nomad_gpu.daemon.facts import NodeDrainChanged
from nomad_gpu.daemon.snapshot import NomadView
from nomad_gpu.errors import ForbiddenError, NomadError
from nomad_gpu.nomad.node import DRAIN_MARK


def stranding(folder, *allocations, **config):
    bench = Bench(folder, MigChangeController, **config)
    bench.node.running = list(allocations or [allocation("web")])
    bench.sees(WHOLE)
    assert bench.step() is None
    bench.sees(PARTITIONED)
    return bench


def test_it_stops_once_and_only_after_the_layout_has_settled(tmp_path):
    bench = stranding(tmp_path)
    bench.run(1.9)
    assert bench.node.stopped == []
    assert bench.run(10) is None
    assert bench.node.stopped == ["web"]


def test_it_waits_until_the_servers_have_the_new_devices(tmp_path):
    bench = stranding(tmp_path)
    bench.node.offered = frozenset(bench.node.running[0].grants)
    bench.run(60)
    assert bench.node.stopped == []
    bench.sees(PARTITIONED)
    bench.run(1)
    assert bench.node.stopped == ["web"]


def test_a_device_that_returns_while_nomad_is_answering_saves_its_job(tmp_path):
    bench = stranding(tmp_path)
    bench.step()
    bench.now += 3
    assert bench.step() == 0  # it has asked
    bench.sees(WHOLE)
    assert bench.run(10) is None
    assert bench.node.stopped == []


def test_it_does_nothing_without_nomad(tmp_path):
    bench = stranding(tmp_path)
    bench.step()
    bench.now += 60
    assert bench.controller.step(bench.snapshot, NomadView()) is None
    assert bench.node.stopped == []


def test_one_refusal_shields_nobody_and_is_tried_again_later(tmp_path, caplog):
    caplog.set_level("WARNING")
    bench = stranding(tmp_path, allocation("a"), allocation("b", kind="system"))
    bench.node.errors["stop"] = [ForbiddenError("denied", 403)]
    bench.run(5)
    assert bench.node.stopped == ["b"]
    assert "cannot act on a MIG change: denied" in caplog.text
    bench.run(5)
    assert bench.node.stopped == ["b", "a"]


def test_ignore_reports_once(tmp_path):
    bench = stranding(tmp_path, on_mig_change="ignore")
    assert bench.run(60) is None
    assert (len(bench.history("stranded")), bench.node.stopped) == (1, [])


def test_drain_node_never_takes_over_another_drain(tmp_path):
    bench = stranding(tmp_path, on_mig_change="drain_node")
    bench.node.draining = True
    bench.run(60)
    assert bench.node.drains == []
    bench.node.draining = False
    bench.run(60)
    assert (len(bench.node.drains), bench.facts) == (1, [NodeDrainChanged(True)])


@pytest.mark.parametrize(("status", "times"), [("complete", 1), ("canceled", 0)])
def test_a_node_drain_from_before_a_restart_is_followed_to_its_end(tmp_path, status, times):
    bench = Bench(tmp_path, MigChangeController, Observed(eligible_before_drain=True))
    bench.node.draining, bench.node.eligible = True, False
    assert bench.run(10) is not None
    bench.node.draining = False
    bench.node.last_drain = SimpleNamespace(Status=status, Meta={DRAIN_MARK: "true"})
    assert bench.run(10) is None
    assert (bench.node.made_eligible, bench.facts) == (times, [NodeDrainChanged(None)])


def test_drain_node_stops_stranded_batch_itself_and_gives_up_on_other_batch(tmp_path):
    other = allocation("other", Grant("fpga", "x", "x"), kind="batch")
    running = allocation("train", kind="batch"), allocation("web"), other
    bench = stranding(tmp_path, *running, on_mig_change="drain_node", drain_deadline="10m")
    bench.run(590)
    assert (bench.node.stopped, bench.node.draining) == (["train"], True)
    assert bench.run(60) is None
    assert bench.node.stopped == ["train", "web"]
    assert (bench.node.draining, bench.node.eligible, len(bench.node.drains)) == (False, True, 1)
    assert "other.g[0]" in bench.history("drain-node-failed")[0].reason


def test_a_node_drain_that_an_operator_cancels_is_not_started_again(tmp_path):
    bench = stranding(tmp_path, on_mig_change="drain_node")
    bench.run(10)
    bench.node.cancel_drain("by hand", make_eligible=False)
    assert bench.run(60) is None
    assert (len(bench.node.drains), bench.node.eligible) == (1, False)


def test_a_node_drain_is_in_the_history_once_however_often_it_is_asked_for(tmp_path):
    bench = stranding(tmp_path, on_mig_change="drain_node")
    bench.node.errors["start_drain"] = [NomadError("timed out", is_transient=True)]
    with pytest.raises(NomadError):
        bench.run(10)
    bench.run(10)
    assert (len(bench.node.drains), len(bench.history("drain-node"))) == (1, 1)
    assert bench.facts == [NodeDrainChanged(True)]
