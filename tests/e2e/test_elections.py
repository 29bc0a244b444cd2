"""Commands wait out the election of Nomad's leader, and a change on demand, and act only once."""

import json
import signal

import pytest
from support.cluster import device, job, quick
from support.gpus import set_machine
from support.laptop import Laptop, read_until, wait_until_listening
from support.on_demand import assert_no_harm, instance, layouts

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store

WAITING = "for Nomad's leader"


def finished(process):
    said = process.communicate()[0]
    assert process.returncode == 0, said
    return said


@pytest.mark.long
def test_commands_outlast_a_leader_that_is_killed_or_falls_silent(three_servers, tmp_path):
    cluster = three_servers
    node = cluster.node("l4", "l4", remote_control=True)
    wait_until_listening(cluster, node)
    (web,) = cluster.run(job("web", device(), group=quick()))
    used = [node.gpus.uuid(0), node.gpus.uuid(1)].index(cluster.environment(web)["NOMAD_GPU_UUIDS"])
    (tmp_path / "job.json").write_text(json.dumps({"Job": job("other", device())}))
    laptop = Laptop(cluster, address=node.address)

    # With a second server away, the election lasts until each command has run into it.
    cluster.leader().stop(signal.SIGKILL)
    cluster.server.stop(signal.SIGKILL)
    cordon = laptop.spawn(f"cordon {used} --node {node.name}")
    explain = laptop.spawn(f"explain {tmp_path / 'job.json'}")
    for process in (cordon, explain):
        read_until(process, WAITING)
    cluster.start()
    assert f"Cordoned GPU {used}" in finished(cordon)
    finished(explain)
    # Or the plugin would take the next election for more of the same outage, and report it.
    store = Store(node.folder / "state")
    wait_until("the plugin to reach Nomad again", lambda: not store.read_status().api_problem)

    drain = laptop.spawn(f"drain {used} --yes --node {node.name}")
    read_until(drain, "Cordoned")
    cluster.leader().stop(signal.SIGKILL)
    cluster.command(node, "doctor")
    assert f"Drained GPU {used}" in finished(drain)
    cluster.running("web", besides=[web])
    cluster.start()

    with cluster.leader().frozen():
        assert f"Uncordoned GPU {used}" in laptop.run(f"uncordon {used} --node {node.name}").stdout
    assert len(cluster.history(node, "remote")) == len(cluster.history(node, "remote-done")) == 3
    assert [each.evidence["allocation"] for each in cluster.history(node, "stop")] == [web["ID"]]


def test_commands_wait_for_a_change_on_demand(cluster):
    node = cluster.node("h100", "a100", remote_control=True, mig_on_demand=[{"match": ["0"]}])
    wait_until_listening(cluster, node)
    set_machine(node.gpus, hanging_write=2)
    cluster.submit(job("small", instance("1g.10gb")))
    wait_until("the change to hang", lambda: node.gpus.read().writes == 2)

    laptop = Laptop(cluster)
    commands = [
        laptop.spawn(f"uncordon 0 --node {node.name}"),
        laptop.spawn(f"mig apply --gpu 1 --layout 3g.20gb:2 --node {node.name}"),
        cluster.spawn(node, "mig", "plan", "--gpu", "1", "--layout", "7g.40gb"),
    ]
    for process in commands:
        read_until(process, "Waiting for a change on demand")
    set_machine(node.gpus, hanging_write=None)
    for process in commands:
        finished(process)
    cluster.running("small")
    assert layouts(node) == [["1g.10gb"], ["3g.20gb"] * 2]
    assert_no_harm(cluster)
