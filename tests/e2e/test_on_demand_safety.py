"""GPUs that follow the queue harm no job, whatever lands, whoever is killed or has other ideas."""

import json
import os
import signal

import pytest
from support.cluster import HALVES, device, granted, job, only, rule
from support.gpus import kept_open, set_machine
from support.on_demand import (
    ON_DEMAND,
    assert_no_harm,
    instance,
    layouts,
    on_node,
    planner,
    queue,
    wait_for_state,
    withdrawn_here,
)
from support.secured import printed_block, token

from nomad_gpu.sim.nomad.agent import wait_until


def findings(cluster, node, status=0):
    checks = json.loads(cluster.command(node, "doctor", "--json", status=status).stdout)["checks"]
    return "\n".join(each["finding"] for each in checks if each["name"] == "demand")


def test_a_job_that_lands_during_a_withdrawal_stays_and_the_change_goes_elsewhere(cluster):
    nodes = [cluster.node("h100", **ON_DEMAND) for _ in range(2)]
    planner(cluster)
    cluster.submit(job("small", instance("1g.10gb")))
    (card,) = wait_until("a card to be withdrawn", lambda: withdrawn_here(nodes[0]))
    (landed,) = cluster.run(job("landed", device(only(card))))
    (small,) = cluster.running("small")
    assert small["NodeID"] == nodes[1].node_id
    assert layouts(nodes[0]) == [None]
    assert cluster.untouched(landed)
    cluster.wait_for_healthy(nodes[0], [card])
    assert_no_harm(cluster)


@pytest.mark.long
def test_a_plugin_the_planner_s_node_and_the_server_are_killed_in_turn(private_cluster):
    cluster = private_cluster
    for _ in range(2):
        cluster.node("h100", **ON_DEMAND)
    first = planner(cluster)
    (other,) = (each for each in cluster.clients if each is not first)
    (witness,) = cluster.run(job("witness", instance("1g.10gb"), Constraints=on_node(other)))
    cluster.on_gpu(witness)

    # The plugin dies between making a GPU instance and making the compute instance in it.
    hangs = other.gpus.read().writes + 2
    set_machine(other.gpus, hanging_write=hangs)
    cluster.submit(job("second", instance("2g.20gb"), Constraints=on_node(other)))
    wait_until("the change to hang", lambda: other.gpus.read().writes == hangs)
    os.kill(cluster.plugin_pid(other), signal.SIGKILL)
    first.stop(signal.SIGKILL)
    wait_until("the tidying", lambda: "tidied" in cluster.history(other, "on-demand")[-1].reason)
    cluster.running("second")
    assert queue(cluster, other)["planner"] == other.name

    cluster.submit(job("third", instance("1g.10gb"), Constraints=on_node(other)))
    wait_until("the next change", lambda: len(layouts(other)[0]) == 3)
    cluster.server.stop(signal.SIGKILL)
    cluster.start()
    cluster.running("third")
    cluster.run(job("fourth", instance("1g.10gb"), Constraints=on_node(other)))
    assert layouts(other) == [["1g.10gb"] * 3 + ["2g.20gb"]]
    assert cluster.untouched(witness)
    assert_no_harm(cluster)


@pytest.mark.long
def test_operators_and_stuck_modes_outrank_the_planner_and_a_reboot_leaves_cards_whole(cluster):
    vm = cluster.node("a100", "a100", mig={1: {}}, start=False, **ON_DEMAND)
    for index in range(2):
        vm.gpus.change(index, passthrough=True)
    cluster.start_client(vm)
    metal = cluster.node("a100", "a100", "h100", "h100", **ON_DEMAND)
    cluster.command(metal, "cordon", "2")
    cluster.submit(job("in-vm", instance("3g.20gb"), 3, Constraints=on_node(vm)))
    cluster.submit(job("ampere", instance("7g.40gb"), Constraints=on_node(metal)))
    cluster.submit(job("hopper", instance("7g.80gb"), 2))
    cluster.running("in-vm", 2)
    cluster.running("ampere")
    cluster.running("hopper")
    cluster.command(metal, "mig", "apply", "--gpu", "1", "--layout", "3g.20gb:2")
    assert layouts(vm) == [None, ["3g.20gb"] * 2]
    assert layouts(metal) == [["7g.40gb"], ["3g.20gb"] * 2, None, ["7g.80gb"]]
    assert (
        "GPU 0 of gpu-node-1 cannot turn MIG on"
        in wait_for_state(cluster, vm, "in-vm", "no_room")["status"]
    )
    assert (
        "GPU 2 of gpu-node-2 is cordoned"
        in wait_for_state(cluster, vm, "hopper", "no_room")["status"]
    )
    assert "GPU 1 cannot turn MIG off (in a VM" in findings(cluster, vm)
    assert "GPU 1 has an operator's layout" in findings(cluster, metal)

    for name in ("ampere", "hopper"):
        cluster.stop(name)
    wait_until(
        "the jobs to end",
        lambda: all(
            each["ClientStatus"] == "complete"
            for name in ("ampere", "hopper")
            for each in cluster.allocations(name)
        ),
    )
    metal.stop()
    wait_until("the driver to be free", lambda: not metal.gpus.is_open("driver"))
    metal.gpus.reboot()
    cluster.start_client(metal)
    whole = [metal.gpus.uuid(0), metal.gpus.uuid(3)]
    wait_until(
        "the operator's layout", lambda: layouts(metal) == [None, ["3g.20gb"] * 2, None, None]
    )
    cluster.wait_for_healthy(metal, [*whole, *metal.gpus.mig_uuids(1)])
    assert_no_harm(cluster)


def test_a_card_that_cannot_be_changed_goes_on_serving_whole(cluster, sleeper):
    node = cluster.node("a100", "h100", "h100", **ON_DEMAND)
    node.gpus.start_process(1, sleeper.pid, 100)
    with kept_open(node.gpus, 0):
        cluster.submit(job("ampere", instance("7g.40gb")))
        cluster.submit(job("hopper", instance("7g.80gb"), 2))
        cluster.running("hopper")
        assert layouts(node) == [None, None, ["7g.80gb"]]
        said = wait_for_state(cluster, node, "ampere", "unsuited")["status"]
    assert "cannot turn MIG on (it is in use by" in said
    cluster.running("ampere")  # it is tried again soon, and the card has been closed
    said = wait_for_state(cluster, node, "hopper", "no_room")["status"]
    assert "GPU 1 of gpu-node-1 failed to change (GPU 1 is in use by" in said
    made = [*node.gpus.mig_uuids(0), *node.gpus.mig_uuids(2)]
    cluster.wait_for_healthy(node, [node.gpus.uuid(1), *made])
    assert_no_harm(cluster)


@pytest.mark.long
def test_with_the_old_policy_what_exists_serves_and_doctor_says_why(secured, tmp_path):
    cluster, token_file = secured, tmp_path / "token"
    node = cluster.node("h100", "h100", start=False)
    policy = cluster.command(node, "policy").stdout
    old = policy.replace("nomad-gpu/on-demand/*", "nomad-gpu/nothing")
    token_file.write_text(token(cluster, node=old))
    node.configure_plugin({"nomad": printed_block(cluster, node, token_file), **ON_DEMAND})
    cluster.start_client(node)
    cluster.submit(job("small", instance("1g.10gb"), Namespace="secret"))
    cluster.run(job("whole", device()))
    assert "nothing changes: the token lacks the variables" in findings(cluster, node, status=1)
    assert layouts(node) == [None, None]

    cluster.cli("acl", "policy", "apply", "node", "-", stdin=policy)
    viewer = token(cluster, viewer=cluster.command(node, "policy", "viewer").stdout)
    env = {**cluster.env, "NOMAD_TOKEN": viewer}
    assert wait_for_state(cluster, node, "small", "making", env=env)["namespace"] == "secret"
    cluster.running("small")
    assert "the planner runs on gpu-node-1" in findings(cluster, node)
    assert_no_harm(cluster)


def test_a_new_device_type_or_sharing_on_demand_books_nothing_twice(cluster):
    replicas = {"match": ["NVIDIA L4"], "replicas": 2}
    node = cluster.node("a100", "l4", mig={0: HALVES}, share=[replicas])
    (old,) = cluster.run(job("old", device(rule("mig", "=", "true"))))
    (sharer,) = cluster.run(job("sharer", device(name="nvidia/gpu-shared")))
    (free,) = set(node.gpus.mig_uuids(0)) - set(granted(old))
    shares = [f"{node.gpus.uuid(1)}::{number}-of-2" for number in (1, 2)]

    cluster.restart(node, mig_device_type="gpu-mig", share=[replicas | {"on_demand": True}])
    cluster.submit(job("new", device(name="nvidia/gpu-mig"), 2))
    assert granted(cluster.running("new")[0]) == [free]
    cluster.wait_for_healthy(node, [free, *shares])
    assert (
        "mig_device_type changed" in cluster.instances(node)[granted(old)[0]]["HealthDescription"]
    )
    assert not cluster.can_place(job("plain", device()))
    wrong = json.dumps({"Job": job("slice", device(rule("mig_profile", "=", "3g.20gb")))})
    advice = cluster.command(node, "explain", "-", stdin=wrong, status=1).stdout
    assert 'to device "nvidia/gpu-mig"' in " ".join(advice.split())
    assert cluster.untouched(old) and cluster.untouched(sharer)

    cluster.stop("old")
    cluster.running("new", 2)
    assert_no_harm(cluster)
