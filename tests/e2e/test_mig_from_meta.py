"""MIG layouts that are asked for in node meta, with mig_from_meta."""

import os
import signal

from support.cluster import A100, HALVES, device, job, quick, rule

from nomad_gpu.sim.nomad.agent import wait_until


def state_of(cluster, node):
    return cluster.api.get("/v1/client/metadata", dict, node_id=node.node_id)["Meta"].get(
        "gpu.mig.state", ""
    )


def set_meta(cluster, node, pair):
    cluster.cli("node", "meta", "apply", "-node-id", node.node_id, pair)


def test_layouts_are_taken_from_the_client_block_and_from_the_api(cluster):
    node = cluster.node("h100", "h100", "l4", start=False, mig_from_meta=True)
    (node.config_dir / "meta.hcl").write_text('client { meta { gpu.mig.layout = "1g.10gb:max" } }')
    cluster.start_client(node)
    wait_until("pending", lambda: state_of(cluster, node) == "pending")
    wait_until("applied", lambda: state_of(cluster, node) == "applied")
    assert [len(node.gpus.mig_uuids(index)) for index in range(3)] == [7, 7, 0]

    set_meta(cluster, node, "gpu.mig.layout.gpu1=9g.1gb")
    wait_until("the refusal", lambda: "failed: GPU 1" in state_of(cluster, node))
    set_meta(cluster, node, "gpu.mig.layout.gpu1=off")
    wait_until("applied", lambda: state_of(cluster, node) == "applied")
    gpus = node.gpus
    cluster.wait_for_healthy(node, [*gpus.mig_uuids(0), gpus.uuid(1), gpus.uuid(2)])
    assert len(cluster.history(node, "layout")) == 3


def test_meta_works_on_a_node_that_offers_nothing_yet(cluster):
    node = cluster.node("a100", mig={0: {}}, mig_from_meta=True)
    set_meta(cluster, node, "gpu.mig.layout=7g.40gb")
    wait_until("the instance", lambda: list(cluster.groups(node)) == [f"{A100} MIG 7g.40gb"])


def test_a_meta_run_gives_up_rather_than_take_a_service_down(cluster):
    node = cluster.node("a100", mig={0: HALVES}, mig_from_meta=True, drain_deadline="15s")
    old = cluster.run(job("web", device(rule("mig_profile", "=", "3g.20gb")), 2, group=quick()))
    set_meta(cluster, node, "gpu.mig.layout=off")

    wait_until("the failure", lambda: "failed" in state_of(cluster, node))
    assert "cannot be placed" in state_of(cluster, node)
    assert sum(map(cluster.untouched, old)) == 1
    assert node.gpus.read().writes == 0
    cluster.running("web", 2)


def test_a_meta_run_is_called_off_by_reverting_and_outlives_a_kill(cluster):
    node = cluster.node("h100", mig_from_meta=True)
    (batch,) = cluster.run(job("batch", device(), Type="batch"))
    for killed in (False, True):
        set_meta(cluster, node, "gpu.mig.layout=3g.40gb:2")
        cluster.wait_for_healthy(node, [])
        plugin = cluster.plugin_pid(node)
        os.kill(plugin, signal.SIGSTOP)
        set_meta(cluster, node, "gpu.mig.layout=off")
        os.kill(plugin, signal.SIGKILL if killed else signal.SIGCONT)
        cluster.wait_for_healthy(node, [node.gpus.uuid(0)])
        wait_until("applied", lambda: state_of(cluster, node) == "applied")
    assert cluster.untouched(batch)
    assert node.gpus.read().writes == 0


def test_a_meta_run_finishes_after_the_reboot_that_it_asked_for(cluster):
    node = cluster.node("a100", mig_from_meta=True)
    with node.gpus.edit() as machine:
        machine.cards[0].passthrough = True
    set_meta(cluster, node, "gpu.mig.layout=3g.20gb:2")
    wait_until("the request", lambda: "reboot" in state_of(cluster, node))
    node.stop()
    wait_until("the driver to be free", lambda: not node.gpus.is_open("driver"))
    node.gpus.reboot()
    cluster.start_client(node)
    wait_until("both halves", lambda: len(cluster.healthy(node)) == 2)
