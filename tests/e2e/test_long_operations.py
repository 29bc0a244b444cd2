"""A request under real Nomad: another process finishes it, and it stops only what it may."""

import pytest
from support.cluster import device, job, only

from nomad_gpu.config import Config, NomadAccess
from nomad_gpu.core.mig.layout import parse_request
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.errors import BusyError
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store
from nomad_gpu.workflows import runner
from nomad_gpu.workflows.execution import Hooks
from nomad_gpu.workflows.local_node import LocalNode


def test_a_killed_drain_stops_nothing_more_until_it_is_resumed(cluster):
    node = cluster.node("l4")
    (batch,) = cluster.run(job("train", device(), Type="batch"))
    store = Store(node.folder / "state")
    with cluster.spawn(node, "drain", "0", "--yes", "--reason", "fan", "--deadline", "1h") as drain:
        wait_until("the cordon", lambda: store.read_intent().cordons)
        drain.kill()
    cluster.wait_for_healthy(node, [])
    assert "Add --yes" in cluster.command(node, "resume", status=1).stderr
    assert cluster.untouched(batch)

    said = cluster.command(node, "resume", "--yes", "--deadline", "0").stdout
    assert "Finished the drain of GPU 0" in said
    (stop,) = cluster.history(node, "stop")
    assert (stop.evidence["asked_by"], "(fan)" in stop.reason) == ("operator", True)
    assert not node.gpus.is_open(0)


def test_resume_keeps_the_stored_deadline_and_skips_what_is_abandoned_meanwhile(cluster):
    node = cluster.node("l4", "l4", drain_deadline="1s")
    (batch,) = cluster.run(job("train", device(only(node.gpus.uuid(0))), Type="batch"))
    (other,) = cluster.run(job("other", device(only(node.gpus.uuid(1))), Type="batch"))
    store = Store(node.folder / "state")
    for index in (0, 1):
        with cluster.spawn(node, "drain", str(index), "--yes", "--deadline", "24h") as drain:
            wait_until("the cordon", lambda count=index: len(store.read_intent().cordons) > count)
            drain.kill()

    with cluster.spawn(node, "resume", "--yes") as resume:
        next(line for line in resume.stdout if "Cordoned GPU 0" in line)
        assert store.read_intent().cordons[node.gpus.uuid(0)].drain.request.seconds == 24 * 3600
        cluster.command(node, "uncordon", "1")
        assert cluster.untouched(batch)
        cluster.stop("train")
        said = resume.stdout.read()
    assert (resume.returncode, "GPU 1" in said) == (0, False)
    assert cluster.history(node, "stop") == []
    assert cluster.untouched(other)


def test_a_request_that_may_not_stop_jobs_changes_only_idle_gpus(cluster, monkeypatch):
    node = cluster.node("a100", "a100")
    busy, idle = node.gpus.uuid(0), node.gpus.uuid(1)
    (web,) = cluster.run(job("web", device(only(busy))))
    monkeypatch.setenv("NOMAD_GPU_SIMULATOR", str(node.gpus.folder))
    config = Config(state_dir=str(node.folder / "state"), nomad=NomadAccess(address=node.address))
    local = LocalNode(config, report=print)

    def run(operation, uuid):
        layouts = {uuid: parse_request("7g.40gb")}
        request = Request(operation, (uuid,), Source.NODE_META, may_stop=False, layouts=layouts)
        runner.run(local, request, local.current_gpus(), Hooks())

    for operation in (Operation.DRAIN, Operation.REPARTITION, Operation.RESET):
        with pytest.raises(BusyError, match=r"web\.main"):
            run(operation, busy)
    run(Operation.REPARTITION, idle)
    cluster.wait_for_healthy(node, [busy, *node.gpus.mig_uuids(1)])
    assert len(node.gpus.mig_uuids(1)) == 1
    assert cluster.untouched(web)
