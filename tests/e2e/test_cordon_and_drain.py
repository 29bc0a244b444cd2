"""`cordon`, `uncordon` and `drain` under running jobs."""

import os
import pty
import subprocess
import sys

from support.cluster import HALVES, device, granted, job, only, quick
from support.processes import is_running

from nomad_gpu.sim.nomad.agent import wait_until

SEVEN = dict.fromkeys(range(7), "1g.5gb")


def test_cordon_shows_in_node_status_and_uncordon_wakes_waiting_jobs(cluster):
    node = cluster.node("a100", mig={0: HALVES})
    (running,) = cluster.run(job("running", device()))
    cluster.command(node, "cordon", "0", "--reason", "fan is failing")
    node.stop()
    cluster.start_client(node)
    cluster.wait_for_status(node, "cordoned: fan is failing")
    cluster.wait_for_healthy(node, [])

    cluster.submit(job("waiting", device()))
    cluster.wait_until_blocked("waiting")
    cluster.command(node, "uncordon", "all")
    cluster.running("waiting")
    assert cluster.untouched(running)


def most_down_at_once(allocations):
    """From each task's stop to its replacement's being healthy."""
    by_id = {each["ID"]: each for each in allocations}
    spans = []
    for old in (each for each in allocations if each["NextAllocation"]):
        (killed,) = (
            e["Time"] for e in old["TaskStates"]["main"]["Events"] if e["Type"] == "Killing"
        )
        events = by_id[old["NextAllocation"]]["TaskStates"]["main"]["Events"]
        (started,) = (event["Time"] for event in events if event["Type"] == "Started")
        spans.append((killed, started + 10**9))
    return max(sum(start <= at < end for start, end in spans) for at, _ in spans)


def test_two_nodes_draining_at_once_keep_to_max_parallel_together(cluster):
    nodes = [cluster.node("a100", mig={0: dict.fromkeys((0, 2, 4), "2g.10gb")}) for _ in range(2)]
    old = cluster.run(job("web", device(), count=6, group=quick(max_parallel=2, healthy_after=2)))
    spare = cluster.node("a100", mig={0: SEVEN})

    # Cordoned first, or a replacement could land on the other of the two.
    for node in nodes:
        cluster.command(node, "cordon", "0")
    for node in nodes:
        cluster.wait_for_healthy(node, [])
    drains = [cluster.spawn(node, "drain", "0", "--yes") for node in nodes]
    outputs = [drain.communicate()[0] for drain in drains]
    assert [drain.returncode for drain in drains] == [0, 0], outputs
    assert all(output.count("Stopped web.main") == 3 for output in outputs)
    assert {each["NodeID"] for each in cluster.running("web", 6, besides=old)} == {spare.node_id}
    assert most_down_at_once(cluster.allocations("web")) == 2
    assert not any(node.gpus.is_open(0) for node in nodes)


def test_drain_waits_for_batch_and_stops_system_jobs_last(cluster, tmp_path):
    node = cluster.node("a100", mig={0: SEVEN})
    done = tmp_path / "done"
    script = f"echo DONE=1; until [ -e {done} ]; do sleep 0.2; done"
    (batch,) = cluster.run(job("batch", device(), script=script, Type="batch"))
    (system,) = cluster.run(job("system", device(), Type="system"))
    web = cluster.run(job("web", device(), count=2, group=quick(max_parallel=2)))
    assert "Add --yes" in cluster.command(node, "drain", "0", status=1).stderr

    flags = ["--yes", "--deadline", "1h", "--reason", "driver upgrade"]
    drain = cluster.spawn(node, "drain", "all", *flags)
    wait_until("the cordon", lambda: cluster.history(node, "cordon"))
    cluster.submit(job("late", device()))  # the servers have not heard of it yet
    wait_until(
        "web to stop", lambda: all(cluster.refreshed(a)["ClientStatus"] == "complete" for a in web)
    )
    assert cluster.untouched(batch)
    assert cluster.untouched(system)
    done.touch()
    output = drain.communicate()[0]
    assert drain.returncode == 0, output
    assert "Waiting for batch.main[0]" in output
    assert "no longer holds the driver" in output
    assert all(each["ClientStatus"] == "complete" for each in cluster.allocations("late"))

    node.gpus.reload_driver()  # refuses while anything holds the driver
    with node.gpus.edit() as machine:
        machine.driver_version = "590.44.01"
    node.gpus.partition(0, SEVEN)
    cluster.command(node, "uncordon", "all")
    cluster.running("web", 2)
    cluster.running("system", besides=[system])
    (group,) = cluster.groups(node).values()
    assert group["Attributes"]["driver_version"]["String"] == "590.44.01"
    assert not cluster.failures()


def test_the_deadline_stops_the_rest_and_a_system_job_moves_to_the_other_gpu(cluster):
    node = cluster.node("a100", "a100", mig={0: HALVES, 1: HALVES})
    cluster.command(node, "cordon", "1")
    cluster.wait_for_healthy(node, node.gpus.mig_uuids(0))
    old = [*cluster.run(job("batch", device(), Type="batch"))]
    old += cluster.run(job("system", device(), Type="system"))
    cluster.command(node, "uncordon", "1")

    cluster.command(node, "drain", "0", "--yes", "--deadline", "12s")
    assert (node.gpus.is_open(0), node.gpus.is_open(1)) == (False, True)
    for name in ("batch", "system"):
        assert granted(cluster.running(name, besides=old)[0])[0] in node.gpus.mig_uuids(1)
    assert all("at the deadline" in entry.reason for entry in cluster.history(node, "stop"))
    assert not cluster.failures()


def test_drain_asks_first_on_a_terminal(cluster):
    node = cluster.node("l4")
    (allocation,) = cluster.run(job("web", device(only(node.gpus.uuid(0)))))
    pid = cluster.on_gpu(allocation)

    def answer(text):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, text)
        command = [sys.executable, "-m", "nomad_gpu.cli", "--config", node.config_dir, "drain", "0"]
        env = {**os.environ, **node.gpus.env}
        result = subprocess.run([*command, "--force"], env=env, stdin=terminal, capture_output=True)
        os.close(keyboard), os.close(terminal)
        assert b"Stop 1 allocation" in result.stdout
        return result.returncode

    assert answer(b"n\n") == 1
    assert not cluster.history(node, "cordon")
    assert answer(b"y\n") == 0
    assert not is_running(pid)
