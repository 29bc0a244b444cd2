"""Every path and type in the JSON output of each release is still there."""

import json
from functools import partial

import pytest
from support.cluster import A100, HALVES, device, job, only, rule
from support.laptop import wait_until_listening
from support.on_demand import instance, wait_for_state
from support.released import lost_shapes, shape_of

from nomad_gpu.sim.nomad.agent import wait_until

# Outside a device block it has no effect, so `explain` has a warning to show.
MISPLACED = {"Affinities": [rule("memory", ">", "1 GiB", Weight=5)]}


def shapes_on(cluster, node, *commands, stdin=""):
    """The shape of each command's JSON, by command. They run in this order."""
    shapes = {}
    for command in commands:
        run = cluster.command(node, *command.split(), "--json", status=None, stdin=stdin)
        assert run.stdout, run.stderr
        shapes[command] = shape_of(json.loads(run.stdout))
    return shapes


def shapes_of_one_node(cluster):
    """The shapes on a node that has some of everything that the first release had."""
    share = [{"match": ["1"], "replicas": 2}, {"match": ["9"], "memory_unit": "1GiB"}]
    node = cluster.node("a100", "l4", "l4", "t4", mig={0: HALVES}, share=share)
    cluster.run(job("sliced", device(only(node.gpus.mig_uuids(0)[0])), group=MISPLACED))
    (shared,) = cluster.run(job("shared", device(name="nvidia/gpu-shared")))
    cluster.on_gpu(shared)
    cluster.submit(job("stuck", device(rule("memory", ">=", "16384"))))
    cluster.wait_until_blocked("stuck")
    node.gpus.xid(2, 48)
    cluster.command(node, "cordon", "3", "--reason", "fan")
    cluster.wait_for_status(node, "Xid 48")
    shapes = shapes_on(
        cluster,
        node,
        "config check",
        "devices",
        "devices --cluster",
        "doctor",
        "explain sliced",
        "explain stuck",
        "health",
        "history",
        "mig export",
        "mig plan --gpu 0 --layout 3g.20gb,1g.5gb:3",
        "mig plan --gpu 0 --layout off",
        "mig profiles",
        "top",
    )
    node.configure_plugin({"no_such_key": True})
    shapes["config check, of a bad file"] = shapes_on(cluster, node, "config check")["config check"]
    return shapes


def add_second_node(cluster):
    """A node with links, remote control, an on-demand card, and jobs that are busy and idle."""
    node = cluster.node(
        *("a100", "a100", "l40s", "h100", "t4", "a100"),
        mig={0: HALVES},
        start=False,
        remote_control=True,
        idle_after="1s",
        device_id_strategy="index",
        ignored_gpu_ids=["GPU-of-another-node"],
        share=[{"match": ["2"], "memory_unit": "8GiB"}],
        mig_on_demand=[{"match": ["3"], "profiles": ["1g.10gb"]}],
        mig_device_type="gpu-mig",
        health={"ignore_xids": [13], "fatal_xids": [31], "ignore_signals": ["query_errors"]},
    )
    gpus = node.gpus
    for index, other in ((1, 5), (5, 1)):
        gpus.change(index, links=[gpus.uuid(other)] * 12, numa_node=0)
    gpus.change(3, cluster_uuid="8a5e0b1c-3f0e-4b8e-9d55-0c6f1f6f7a11", clique=1)
    with gpus.edit() as machine:
        machine.cpus = {0: "0-31"}
    cluster.command(node, "cordon", "5")  # so that "moved" starts on GPU 1
    cluster.start_client(node)
    wait_until_listening(cluster, node)

    cluster.submit(job("first", device(only(gpus.mig_uuids(0)[0]), name="nvidia/gpu-mig")))
    cluster.submit(job("second", device(only(gpus.mig_uuids(0)[1]), name="nvidia/gpu-mig")))
    cluster.submit(job("budgeted", device(name="nvidia/gpu-memory")))
    cluster.submit(job("faulted", device(only(gpus.uuid(4)))))
    cluster.submit(job("moved", device(name=f"nvidia/gpu/{A100}"), group=MISPLACED))
    cluster.submit(job("unsuited", instance("2g.5gb")))
    # The use of an allocation that has ended is unknown, so `usage` has a row without any.
    h100 = device(only(gpus.uuid(3)))
    cluster.submit(job("ended", h100, script="sleep 1", Type="batch"))
    for name in ("first", "second", "faulted", "moved"):
        cluster.running(name)
    cluster.wait_until_complete("ended", 1)
    cluster.on_gpu(cluster.running("budgeted")[0])
    gpus.xid(4, 48)
    cluster.command(node, "uncordon", "5")
    cluster.command(node, "cordon", "4", "--reason", "fan")
    wait_for_state(cluster, node, "unsuited", "unsuited")
    return node


def shapes_of_a_fleet(cluster, pid):
    """The shapes of every command, with a second node. `pid` is a process outside Nomad."""
    node = add_second_node(cluster)
    on_node = partial(shapes_on, cluster, node)
    there = f"--node {node.name}"

    def has_settled():
        shapes = on_node(f"devices {there}", "devices", "health --cluster", "drain 1 --dry-run")
        return set().union(*shapes.values()) >= {
            "/moves[]/node: str",
            "/nodes[]/gpus[]/devices[]/allocations[]/idle_since: str",
            "/nodes[]/gpus[]/devices[]/readings/power_w: int",
            "/gpus[]/devices[]/allocations[]/busy_percent: int",
            "/gpus[]/allocations[]: dict",
        }

    wait_until("the servers and the plugin to have all the news", has_settled)
    node.gpus.start_process(0, pid, 100, slot=0)
    shapes = on_node(
        "config check",
        "devices",
        "devices --cluster",
        f"devices {there}",
        "doctor",
        "explain unsuited",
        "health",
        "health --cluster",
        f"health {there}",
        "nodes",
        f"nodes {there}",
        "queue",
        "top",
        "top --cluster",
        f"top {there}",
        "topology",
        "usage",
        "usage --by job",
        "drain 0 1 --dry-run",
        f"drain 0 1 --dry-run {there}",
        "mig export",
        f"mig export {there}",
        "mig plan --gpu 0,1 --layout 3g.20gb,1g.5gb:3",
        f"mig plan --gpu 0,1 --layout 3g.20gb,1g.5gb:3 {there}",
        "mig profiles",
        f"mig profiles {there}",
    )
    shapes |= on_node("explain -", stdin=json.dumps({"Job": job_with_mistakes()}))
    for where in ("", f" {there}"):
        shapes |= on_node(
            f"cordon 2{where}",
            f"uncordon 2{where}",
            f"cordon 9{where}",
            f"health clear 4{where}",
            f"drain 1 --force --yes{where}",
            f"reset 1 --force --yes{where}",
            f"mig apply --gpu 1 --layout 7g.40gb --force --yes{where}",
            f"mig apply --file no-such-file.yaml{where}",
        )
    cluster.running("moved")
    shapes |= on_node("explain moved", "history", f"history {there}", "resume", "install")
    return shapes | on_node("uninstall --yes")


def job_with_mistakes():
    """It has a warning, and more allocations than fit."""
    return job("many", device(name="nvidia/gpu", affinities=[rule("memry", ">", "1", Weight=5)]), 9)


@pytest.mark.long
def test_json_output_only_gains_fields(cluster, sleeper):
    assert lost_shapes(shapes_of_one_node(cluster), "json-shapes.json") == {}
    assert lost_shapes(shapes_of_a_fleet(cluster, sleeper.pid), "0.2.0/json-shapes.json") == {}
