"""Under the default deadline, nothing is stopped that would lose its work or have no place."""

import pytest
from support.cluster import HALVES, device, granted, job, only, quick
from support.laptop import Laptop, read_until, wait_until_listening
from support.on_demand import ON_DEMAND, batch, instance

from nomad_gpu.config import Config, NomadAccess
from nomad_gpu.core.mig.layout import parse_request
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.errors import OverdueError
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.workflows import runner
from nomad_gpu.workflows.execution import Hooks
from nomad_gpu.workflows.local_node import LocalNode


def test_a_deadline_that_nobody_chose_fails_and_leaves_the_gpu_out_of_service(cluster, monkeypatch):
    node = cluster.node("a100", "l4")
    (train,) = cluster.run(job("train", device(only(node.gpus.uuid(0))), Type="batch"))
    (web,) = cluster.run(job("web", device(only(node.gpus.uuid(1)))))
    monkeypatch.setenv("NOMAD_GPU_SIMULATOR", str(node.gpus.folder))
    config = Config(state_dir=str(node.folder / "state"), nomad=NomadAccess(address=node.address))
    local = LocalNode(config, report=print)

    def run(operation, index):
        """What a command asks for by default, but with a second in place of ten minutes."""
        uuid = node.gpus.uuid(index)
        layouts = {uuid: parse_request("7g.40gb")}
        request = Request(operation, (uuid,), Source.OPERATOR, True, 1.0, layouts=layouts)
        runner.run(local, request, local.current_gpus(), Hooks())

    for operation in (Operation.REPARTITION, Operation.RESET, Operation.DRAIN):
        with pytest.raises(OverdueError, match=r"train\.main.* had not finished"):
            run(operation, 0)
        assert operation in [each.operation for each in runner.unfinished(local.store)]
    with pytest.raises(OverdueError, match=r"web\.main.* has nowhere to go.*--deadline"):
        run(Operation.DRAIN, 1)
    assert "left running" in cluster.command(node, "resume", "--yes", status=1).stderr
    assert cluster.healthy(node) == set()
    assert cluster.untouched(train)
    assert cluster.untouched(web)

    cluster.command(node, "resume", "--yes", "--deadline", "1s")
    assert len(cluster.history(node, "stop")) == 2


def test_a_drain_sees_the_job_on_an_instance_that_was_made_during_its_prompt(cluster, monkeypatch):
    node = cluster.node("a100", **ON_DEMAND)
    monkeypatch.setenv("NOMAD_GPU_SIMULATOR", str(node.gpus.folder))
    config = Config(state_dir=str(node.folder / "state"), nomad=NomadAccess(address=node.address))
    local = LocalNode(config, report=print)
    cluster.run(batch("first", instance("1g.5gb")))

    def while_asking(prospects):
        cluster.run(batch("late", instance("2g.10gb")))
        cluster.stop("first")

    request = Request(Operation.DRAIN, (node.gpus.uuid(0),), Source.OPERATOR, True, 1.0)
    with pytest.raises(OverdueError, match=r"late\.main.* had not finished"):
        runner.run(local, request, local.current_gpus(), Hooks(confirm=while_asking))


def test_yes_alone_stops_a_service_only_once_it_has_a_place_here_or_from_afar(cluster):
    node = cluster.node("a100", "l4", mig={0: HALVES}, remote_control=True)
    cluster.command(node, "cordon", "1")
    cluster.wait_for_healthy(node, node.gpus.mig_uuids(0))
    (web,) = cluster.run(job("web", device(name="nvidia/gpu"), group=quick()))
    (train,) = cluster.run(job("train", device(), Type="batch"))
    wait_until_listening(cluster, node)
    laptop, afar = Laptop(cluster), f"--node {node.name}"

    said = laptop.run(f"drain 0 {afar}", status=1).stdout
    assert "It is left running. If it gets no place, the command fails within 10m." in said
    assert "It is left to finish. If it still runs after 10m, the command fails." in said
    said = cluster.command(node, "drain", "0", "--deadline", "90m", status=1).stdout
    assert "with a place or not, and after 1h30m at the latest" in said
    assert "is stopped if it still runs after 1h30m" in said
    assert cluster.command(node, "drain", "0", "--force", status=1).stdout.count("at once") == 2

    for refusal in (
        cluster.command(node, "reset", "0", "--yes", status=1),
        laptop.run(f"reset 0 --yes {afar}", status=1),
    ):
        assert "has nowhere to go" in refusal.stderr
        assert "--deadline or --force" in refusal.stderr
    assert cluster.healthy(node) == set(node.gpus.mig_uuids(0))

    with laptop.spawn(f"drain 0 --yes {afar}") as drain:
        read_until(drain, "Waiting for a place for web.main[0]")
        assert cluster.untouched(web)
        cluster.command(node, "uncordon", "1")
        assert granted(cluster.running("web", besides=[web])[0]) == [node.gpus.uuid(1)]
        assert cluster.untouched(train)
        cluster.stop("train")
        said = drain.communicate()[0]
    assert drain.returncode == 0, said


def test_a_drain_deadline_in_the_config_or_a_fault_stops_what_has_no_place(cluster):
    node = cluster.node("l4", "l4")
    old = [cluster.run(job(f"web{n}", device(only(node.gpus.uuid(n)))))[0] for n in range(2)]
    node.gpus.xid(0, 119)
    wait_until("the fault", lambda: node.gpus.uuid(0) not in cluster.healthy(node))
    assert "with a place or not" in cluster.command(node, "reset", "0", "--yes").stdout
    cluster.running("web0", besides=old)

    node.configure_plugin({"drain_deadline": "10m"})
    assert "with a place or not" in cluster.command(node, "drain", "1", "--yes").stdout
    cluster.wait_until_blocked("web1")


def test_a_drain_names_the_poststop_task_that_it_waits_for(cluster, tmp_path):
    node, no_retry = cluster.node("l4"), {"Attempts": 0, "Mode": "fail"}
    script = f"until [ -e {tmp_path}/saved ]; do sleep 0.2; done"
    spec = batch("train", device(), script=script, group={"RestartPolicy": no_retry})
    (task,) = spec["TaskGroups"][0]["Tasks"]
    spec["TaskGroups"][0]["Tasks"] = [
        task | {"Config": {"command": "/bin/false"}, "Resources": {"CPU": 20, "MemoryMB": 64}},
        task | {"Name": "save", "Lifecycle": {"Hook": "poststop"}},
    ]
    spec["TaskGroups"][0]["ReschedulePolicy"] = {"Attempts": 0, "Unlimited": False}
    cluster.submit(spec)
    wait_until("the failure", cluster.failures)
    with cluster.spawn(node, "drain", "0", "--force") as drain:
        read_until(drain, "which has failed, to end")
        (tmp_path / "saved").touch()
        assert drain.wait() == 0
    assert not cluster.allocations("train")[0]["DesiredTransition"].get("Migrate")
