"""A device is kept for as long as its allocation has tasks, and no longer."""

from support.cluster import device, job
from support.on_demand import ON_DEMAND, batch, instance, layouts, planner, wait_for_state
from support.prometheus import values

from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.sim.nomad.agent import free_port, wait_until

NO_RETRY = {
    "RestartPolicy": {"Attempts": 0, "Mode": "fail"},
    "ReschedulePolicy": {"Attempts": 0, "Unlimited": False},
}


def test_a_poststop_task_keeps_its_instance_after_the_main_task_has_failed(cluster, tmp_path):
    node, done = cluster.node("h100", **ON_DEMAND), tmp_path / "done"
    planner(cluster)
    script = f"echo SAVING; until [ -e {done} ]; do sleep 0.2; done"
    spec = batch("train", instance("1g.10gb"), script=script, group=NO_RETRY)
    (task,) = spec["TaskGroups"][0]["Tasks"]
    fails = {"Config": {"command": "/bin/false"}, "Resources": {"CPU": 20, "MemoryMB": 64}}
    save = {"Name": "save", "Lifecycle": {"Hook": "poststop"}}
    spec["TaskGroups"][0]["Tasks"] = [task | fails, task | save]
    cluster.submit(spec)
    wait_until("the main task to fail", cluster.failures)
    (failed,) = cluster.allocations("train")
    cluster.output(failed, "SAVING")

    own = NomadNode(cluster.api_of(node))
    for seen in (*own.allocations(), own.status_of(failed["ID"], "default")):
        assert (seen.alive, seen.stoppable) == (True, False)
    cluster.submit(job("whole", device()))
    wait_for_state(cluster, node, "whole", "no_room")
    assert layouts(node) == [["1g.10gb"]]

    done.touch()
    cluster.running("whole")
    assert not own.status_of(failed["ID"], "default").alive
    assert cluster.refreshed(failed)["TaskStates"]["save"]["Failed"] is False
    assert cluster.history(node, "on-demand-dropped") == cluster.history(node, "stop") == []


def test_a_card_is_used_again_soon_after_its_job_was_purged(cluster):
    port = free_port()
    cluster.node("h100", "l4", "t4", metrics_address=f"127.0.0.1:{port}", **ON_DEMAND)
    # While another allocation remains, a purge wakes no blocking query on the node's list.
    cluster.run(batch("stays", device(name="nvidia/gpu/Tesla T4")))
    # The planner soon removes its instance, but only the plugin's own view lets go of its L4.
    spec = batch("purged", instance("1g.10gb"))
    (task,) = spec["TaskGroups"][0]["Tasks"]
    task["Resources"]["Devices"].append(device(name="nvidia/gpu/NVIDIA L4"))
    cluster.run(spec)
    # By the time that its use has been measured, the plugin has had the last news of it.
    wait_until("its use", lambda: values(port, "allocation_utilization_ratio", job_id="purged"))
    cluster.cli("job", "stop", "-purge", "-detach", "purged")
    wait_until("it to be forgotten", lambda: not values(port, "allocation_ids", job_id="purged"))
    cluster.run(job("next", instance("7g.80gb")))
