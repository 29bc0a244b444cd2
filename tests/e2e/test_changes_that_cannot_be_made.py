"""A change on demand that meets a bad disk or a process costs no device, and is made soon after."""

import json

import pytest
from support.disks import SmallDisk
from support.on_demand import ON_DEMAND, assert_no_harm, batch, instance, layouts, queue

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store


@pytest.mark.long
def test_a_read_only_disk_a_full_one_and_a_process_hold_a_change_up_only_while_they_last(
    cluster, sleeper, monkeypatch
):
    node = cluster.node("h100", start=False, **ON_DEMAND)
    disk = SmallDisk(node.folder / "state")
    cluster.start_client(node)
    monkeypatch.setenv("NOMAD_GPU_SIMULATOR", str(node.gpus.folder))  # whose /run has the fallback
    store = Store(node.folder / "state")

    def withdrawn():
        return store.read_observed().on_demand.withdrawn

    def check_that_it_serves_and_says(cause):
        wait_until("queue to say why", lambda: cause in str(queue(cluster, node)["waiting"]))
        wait_until("the card to return", lambda: not withdrawn())
        wait_until("the plugin to say why", lambda: cause in str(store.read_status()))
        (warning,) = json.loads(cluster.command(node, "health", "--json", status=1).stdout)[
            "warnings"
        ]
        checks = json.loads(cluster.command(node, "doctor", "--json", status=1).stdout)["checks"]
        (state,) = (each for each in checks if each["name"] == "state")
        assert state["result"] == "fail" and state["fix"]
        assert warning == f"{state['finding']}; {state['fix']}"
        assert f"changes no GPU: cannot write to {store.folder}: {cause}" in warning
        cluster.wait_for_healthy(node, [node.gpus.uuid(0)])
        assert layouts(node) == [None]

    node.gpus.start_process(0, sleeper.pid, 100)
    cluster.submit(batch("small", instance("1g.10gb")))
    for trouble in (disk.read_only, disk.full):
        wait_until("the card to be withdrawn", withdrawn)
        with trouble() as cause:
            check_that_it_serves_and_says(cause)

    (failure,) = wait_until("a try", lambda: cluster.history(node, "on-demand-failed"))
    assert "is in use by" in failure.reason
    sleeper.kill()
    sleeper.wait()
    cluster.running("small")
    cluster.command(node, "health")
    assert_no_harm(cluster)
