"""A cloud VM that is stopped and started has the same models, with new UUIDs."""

import json
import os
import shutil
import signal

from support.cluster import device, granted, job

from nomad_gpu.sim.nomad.agent import wait_until


def move(cluster, node, allocations):
    """Powers the node off, with its tasks, and gives it new cards."""
    pids = [int(cluster.environment(each)["PID"]) for each in allocations]
    node.stop()
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_until("the driver to be free", lambda: not node.gpus.is_open("driver"))
    node.gpus.replace_cards(*range(len(node.gpus.read().cards)))


def service(name, model):
    restarts = {"Attempts": 10, "Delay": 10**9, "Interval": 600 * 10**9, "Mode": "delay"}
    group = {"RestartPolicy": restarts, "Update": {"MaxParallel": 0}}
    return job(name, device(name=f"nvidia/gpu/{model}"), group=group)


def test_work_moves_to_the_new_cards_and_a_dead_one_is_named(cluster):
    node = cluster.node("l4", "h100", "l40s", start=False, health={"on_fault": "report"})
    node.gpus.change(2, fails_to_start=True)
    cluster.start_client(node)
    fleet = wait_until(
        "the fleet to show the dead card",
        lambda: json.loads(
            cluster.command(node, "health", "--cluster", "--json", status=None).stdout
        )["gpus"],
    )
    assert [(gpu["pci_bus_id"], gpu["faulty"]) for gpu in fleet] == [("0000:09:00.0", True)]
    assert "0000:09:00.0" in cluster.command(node, "health", "--cluster", status=1).stdout
    cluster.wait_for_log(node, "the GPU at 0000:09:00.0 is not offered")

    cluster.command(node, "mig", "apply", "--gpu", "1", "--layout", "3g.40gb:2", "--yes")
    (whole,) = cluster.run(service("whole", "NVIDIA L4"))
    (half,) = cluster.run(service("half", "NVIDIA H100 80GB HBM3 MIG 3g.40gb"))
    move(cluster, node, [whole, half])
    cluster.start_client(node)
    (new_whole,) = cluster.running("whole", besides=[whole])
    (new_half,) = cluster.running("half", besides=[half])
    assert cluster.environment(new_whole)["CUDA_VISIBLE_DEVICES"] == node.gpus.uuid(0)
    assert granted(new_half)[0] in node.gpus.mig_uuids(1)
    offered = {node.gpus.uuid(0), *node.gpus.mig_uuids(1), node.gpus.uuid(2)}
    assert set(cluster.instances(node)) == cluster.healthy(node) == offered
    assert ["no longer in this machine" in e.reason for e in cluster.history(node, "stop")] == [
        True,
        True,
    ]
    cluster.command(node, "health")
    cluster.command(node, "health", "--cluster")


def test_with_no_record_of_the_old_card_doctor_names_the_job_and_the_plugin_moves_it(cluster):
    node = cluster.node("l4", on_mig_change="ignore")
    (old,) = cluster.run(service("web", "NVIDIA L4"))
    move(cluster, node, [old])
    shutil.rmtree(node.folder / "state")
    cluster.start_client(node)
    wait_until("the report", lambda: cluster.history(node, "stranded"))
    checks = json.loads(cluster.command(node, "doctor", "--json", status=1).stdout)["checks"]
    (failed,) = (each for each in checks if each["name"] == "jobs")
    assert f"nomad alloc stop {old['ID']}" in failed["fix"]

    cluster.restart(node)
    (new,) = cluster.running("web", besides=[old])
    assert granted(new) == [node.gpus.uuid(0)]
