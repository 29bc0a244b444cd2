"""MIG layouts that are asked for in node meta, with mig_from_meta."""

import os
import signal

from support.cluster import A100, HALVES, device, job, quick, rule

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store


def state_of(cluster, node):
    return cluster.meta(node).get("gpu.mig.state", "")


def outcome_of(cluster, node, value):
    """Waits until the state speaks of that value, and is no longer pending."""

    def outcome():
        meta = cluster.meta(node)
        is_final = meta.get("gpu.mig.state_for") == value and meta["gpu.mig.state"] != "pending"
        return meta["gpu.mig.state"] if is_final else None

    return wait_until(f"the outcome of {value}", outcome)


def test_layouts_are_taken_from_the_client_block_and_from_the_api(cluster):
    node = cluster.node("h100", "h100", "l4", start=False, mig_from_meta=True)
    (node.config_dir / "meta.hcl").write_text('client { meta { gpu.mig.layout = "1g.10gb:max" } }')
    cluster.start_client(node)
    wait_until("pending", lambda: state_of(cluster, node) == "pending")
    wait_until("applied", lambda: state_of(cluster, node) == "applied")
    assert [len(node.gpus.mig_uuids(index)) for index in range(3)] == [7, 7, 0]

    cluster.set_meta(node, "gpu.mig.layout.gpu1=9g.1gb")
    wait_until("the refusal", lambda: "failed: GPU 1" in state_of(cluster, node))
    cluster.set_meta(node, "gpu.mig.layout.gpu1=off")
    wait_until("applied", lambda: state_of(cluster, node) == "applied")
    gpus = node.gpus
    cluster.wait_for_healthy(node, [*gpus.mig_uuids(0), gpus.uuid(1), gpus.uuid(2)])
    assert len(cluster.history(node, "layout")) == 3


def test_meta_works_on_a_node_that_offers_nothing_yet(cluster):
    node = cluster.node("a100", mig={0: {}}, mig_from_meta=True)
    cluster.set_meta(node, "gpu.mig.layout=7g.40gb")
    wait_until("the instance", lambda: list(cluster.groups(node)) == [f"{A100} MIG 7g.40gb"])


def test_a_meta_run_stops_no_service_that_has_nowhere_to_go_until_it_has(cluster):
    node = cluster.node("a100", mig={0: HALVES}, mig_from_meta=True)
    old = cluster.run(job("web", device(rule("mig_profile", "=", "3g.20gb")), 2, group=quick()))
    cluster.set_meta(node, "gpu.mig.layout=off")
    assert "has nowhere to go" in outcome_of(cluster, node, "off")
    assert all(map(cluster.untouched, old))
    assert node.gpus.read().writes == 0

    spare = cluster.node("a100", mig={0: HALVES})
    cluster.set_meta(node, "gpu.mig.state=pending")
    assert outcome_of(cluster, node, "off") == "applied"
    assert {each["NodeID"] for each in cluster.running("web", 2, besides=old)} == {spare.node_id}


def test_a_meta_run_stops_when_the_place_that_it_counted_on_is_taken(cluster):
    node = cluster.node("a100", mig={0: {0: "3g.20gb"}}, mig_from_meta=True)
    half = device(rule("mig_profile", "=", "3g.20gb"))
    (web,) = cluster.run(job("web", half))
    spare = cluster.node("a100", mig={0: {0: "3g.20gb"}})
    plugin = cluster.plugin_pid(node)
    cluster.set_meta(node, "gpu.mig.layout=off")
    wait_until("the run", lambda: "servers" in cluster.meta(node).get("gpu.mig.waiting_for", ""))
    os.kill(plugin, signal.SIGSTOP)
    assert cluster.run(job("rival", half))[0]["NodeID"] == spare.node_id
    os.kill(plugin, signal.SIGCONT)
    assert "has nowhere to go" in outcome_of(cluster, node, "off")
    assert cluster.untouched(web)


def test_a_meta_run_fails_at_the_deadline_rather_than_kill_a_batch_job(cluster):
    node = cluster.node(
        "h100", mig={0: {0: "3g.40gb", 4: "3g.40gb"}}, mig_from_meta=True, drain_deadline="15s"
    )
    old = cluster.run(job("train", device(), Type="batch")) + cluster.run(job("web", device()))
    cluster.set_meta(node, "gpu.mig.layout=2g.20gb:3")
    wait_until("the wait", lambda: "train" in cluster.meta(node).get("gpu.mig.waiting_for", ""))
    assert "had not finished by the deadline" in outcome_of(cluster, node, "2g.20gb:3")
    assert all(map(cluster.untouched, old))
    cluster.wait_for_healthy(node, node.gpus.mig_uuids(0))


def test_a_meta_run_gives_no_service_s_place_to_a_job_that_waits(cluster):
    node = cluster.node("h100", mig_from_meta=True)
    (web,) = cluster.run(job("web", device()))
    cluster.submit(job("train", device(), 2, Type="batch"))
    cluster.wait_until_blocked("train")
    cluster.set_meta(node, "gpu.mig.layout=3g.40gb:2")
    assert 'job "train" could take its place' in outcome_of(cluster, node, "3g.40gb:2")
    assert cluster.untouched(web)

    cluster.set_meta(node, "gpu.mig.layout=2g.20gb:3")
    assert outcome_of(cluster, node, "2g.20gb:3") == "applied"
    cluster.running("web", besides=[web])


def test_a_meta_run_counts_on_no_layout_that_may_need_a_reboot(cluster):
    node = cluster.node("a100", start=False, mig_from_meta=True)
    node.gpus.change(0, passthrough=True)
    cluster.start_client(node)
    (web,) = cluster.run(job("web", device()))
    cluster.set_meta(node, "gpu.mig.layout=7g.40gb")
    assert "may need a reboot" in outcome_of(cluster, node, "7g.40gb")
    assert cluster.untouched(web)


def test_a_batch_job_that_arrives_on_an_index_that_is_to_shift_is_given_uuids(cluster, tmp_path):
    layout = {0: {0: "2g.10gb", 4: "3g.20gb"}}
    node = cluster.node("a100", mig=layout, mig_from_meta=True, device_id_strategy="index")
    script = f"until [ -e {tmp_path}/done ]; do sleep 0.2; done"
    cluster.run(
        job("first", device(rule("mig_profile", "=", "3g.20gb")), script=script, Type="batch")
    )
    cluster.set_meta(node, "gpu.mig.layout=2g.10gb")
    wait_until("the wait", lambda: "first" in cluster.meta(node).get("gpu.mig.waiting_for", ""))
    (late,) = cluster.run(job("late", device(), Type="batch"))
    (tmp_path / "done").touch()
    assert outcome_of(cluster, node, "2g.10gb") == "applied"
    env, (uuid,) = cluster.environment(late), node.gpus.mig_uuids(0)
    assert env["NVIDIA_VISIBLE_DEVICES"] == uuid
    assert env["NOMAD_GPU_DOCKER_DEVICE"] == f"device={uuid}"
    assert cluster.untouched(late)


def test_a_whole_fleet_can_be_given_a_layout_at_once(cluster):
    nodes = [cluster.node("h100", mig_from_meta=True) for _ in range(3)]
    old = cluster.run(job("web", device(), 3, group=quick()))
    for node in nodes:
        cluster.set_meta(node, "gpu.mig.layout=7g.80gb")
    running = []

    def are_all_applied():
        up = [each for each in cluster.allocations("web") if each["DesiredStatus"] == "run"]
        running.append(sum(each["ClientStatus"] == "running" for each in up))
        return all(state_of(cluster, node) == "applied" for node in nodes)

    wait_until("every node", are_all_applied, seconds=180)
    cluster.running("web", 3, besides=old)
    assert min(running) == 2


def test_the_state_follows_the_gpus_and_not_only_the_runs(cluster):
    node = cluster.node("h100", "h100", mig_from_meta=True)
    cluster.set_meta(node, "gpu.mig.layout=7g.80gb")
    assert outcome_of(cluster, node, "7g.80gb") == "applied"
    cluster.command(node, "mig", "apply", "--gpu", "0", "--layout", "off")
    wait_until(
        "the drift", lambda: "GPU 0 has since been changed to off" in state_of(cluster, node)
    )

    cluster.set_meta(node, "gpu.mig.layout.gpu1=3g.40gb:2")
    assert "GPU 0 has since" in outcome_of(cluster, node, "7g.80gb gpu1=3g.40gb:2")
    assert [len(node.gpus.mig_uuids(index)) for index in range(2)] == [0, 2]


def test_a_replacement_card_is_partitioned(cluster):
    node = cluster.node("h100", mig_from_meta=True)
    cluster.set_meta(node, "gpu.mig.layout=3g.40gb:2")
    assert outcome_of(cluster, node, "3g.40gb:2") == "applied"
    node.stop()
    wait_until("the driver to be free", lambda: not node.gpus.is_open("driver"))
    node.gpus.reboot()
    with node.gpus.edit() as machine:
        machine.cards[0].uuid = "GPU-00000000-1111-2222-3333-444444444444"
    cluster.start_client(node)
    wait_until("both halves", lambda: len(node.gpus.mig_uuids(0)) == 2)
    wait_until("applied", lambda: state_of(cluster, node) == "applied")


def test_what_an_earlier_release_took_up_is_checked_and_not_run_again(cluster):
    node = cluster.node("h100", "h100", mig={0: {0: "7g.80gb"}}, start=False, mig_from_meta=True)
    (node.config_dir / "meta.hcl").write_text('client { meta { gpu.mig.layout = "7g.80gb" } }')
    with Store(node.folder / "state").edit_intent() as intent:
        intent.meta_layouts = {"gpu.mig.layout": "7g.80gb"}
    cluster.start_client(node)
    assert outcome_of(cluster, node, "7g.80gb").startswith("failed: GPU 1 has the layout off")
    assert node.gpus.read().writes == 0


def test_a_meta_run_is_called_off_by_reverting_and_outlives_a_kill(cluster):
    node = cluster.node("h100", mig_from_meta=True)
    (batch,) = cluster.run(job("batch", device(), Type="batch"))
    for killed in (False, True):
        cluster.set_meta(node, "gpu.mig.layout=3g.40gb:2")
        cluster.wait_for_healthy(node, [])
        plugin = cluster.plugin_pid(node)
        os.kill(plugin, signal.SIGSTOP)
        cluster.set_meta(node, "gpu.mig.layout=off")
        os.kill(plugin, signal.SIGKILL if killed else signal.SIGCONT)
        cluster.wait_for_healthy(node, [node.gpus.uuid(0)])
        wait_until("applied", lambda: state_of(cluster, node) == "applied")
    assert cluster.untouched(batch)
    assert node.gpus.read().writes == 0


def test_a_meta_run_finishes_after_the_reboot_that_it_asked_for(cluster):
    node = cluster.node("a100", mig_from_meta=True)
    with node.gpus.edit() as machine:
        machine.cards[0].passthrough = True
    cluster.set_meta(node, "gpu.mig.layout=3g.20gb:2")
    wait_until("the request", lambda: "reboot" in state_of(cluster, node))
    node.stop()
    wait_until("the driver to be free", lambda: not node.gpus.is_open("driver"))
    node.gpus.reboot()
    cluster.start_client(node)
    wait_until("both halves", lambda: len(cluster.healthy(node)) == 2)
