"""What on_mig_change does when another tool changes MIG under running jobs.

Tests that move a job also check that nothing was placed where it fails.
"""

import os
import signal

from support.cluster import A100, HALVES, device, granted, job, only, rule
from support.processes import is_running

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nvml.codes import Code
from nomad_gpu.state.store import Store

WHOLE = device(rule("mig", "=", "false"))
INSTANCE = device(rule("mig", "=", "true"))


def test_the_moved_job_lands_on_the_other_node_and_its_neighbour_keeps_its_pid(cluster):
    first = cluster.node("a100", "a100")
    (moved,) = cluster.run(job("moved", WHOLE))
    (neighbour,) = cluster.run(job("neighbour", WHOLE))
    pid = cluster.on_gpu(neighbour)
    second = cluster.node("a100")

    index = [first.gpus.uuid(0), first.gpus.uuid(1)].index(granted(moved)[0])
    first.gpus.partition(index, HALVES)
    (replacement,) = cluster.running("moved", besides=[moved])
    assert replacement["NodeID"] == second.node_id
    assert is_running(pid)
    assert cluster.untouched(neighbour)
    assert not cluster.failures()
    (entry,) = cluster.history(first, "stop")
    assert entry.evidence["allocation"] == moved["ID"]
    assert "is now in MIG mode" in cluster.command(first, "history").stdout


def test_every_kind_of_job_in_every_namespace_is_replaced(cluster):
    node = cluster.node("a100", mig={0: dict.fromkeys(range(4), "1g.5gb")})
    cluster.api.write("/v1/namespace/research", {"Name": "research"})
    kinds = ("service", "batch", "system", "sysbatch")
    specs = [job(kind, INSTANCE, Type=kind, Namespace="research") for kind in kinds]
    for spec in specs:
        cluster.submit(spec)
    old = {kind: cluster.running(kind) for kind in kinds}

    node.gpus.partition(0, dict.fromkeys((0, 2, 4, 6), "1g.10gb"))
    for kind in kinds[:3]:
        (replacement,) = cluster.running(kind, besides=old[kind])
        assert granted(replacement)[0] in node.gpus.mig_uuids(0)
    assert cluster.refreshed(old["sysbatch"][0])["ClientStatus"] == "complete"
    assert "submit the job again" in cluster.command(node, "history").stdout
    assert not cluster.failures()


def test_a_job_moves_if_its_uuid_becomes_another_profile_while_the_agent_is_down(cluster):
    node = cluster.node("a100", mig={0: HALVES})
    halves = node.gpus.mig_uuids(0)
    (changed,) = cluster.run(job("changed", device(only(halves[0]))))
    (same,) = cluster.run(job("same", device(only(halves[1]))))
    node.stop()
    node.gpus.partition(0, {0: "4g.20gb", 4: "3g.20gb"})
    assert node.gpus.mig_uuids(0) == halves
    cluster.start_client(node)

    cluster.running("changed", besides=[changed])
    (entry,) = cluster.history(node, "stop")
    assert "was 3g.20gb and is now 4g.20gb" in entry.reason
    assert cluster.untouched(same)


def test_a_shifted_index_counts_as_gone_even_after_a_plugin_restart(cluster):
    layout = dict.fromkeys(range(3), "1g.5gb")
    node = cluster.node("a100", mig={0: layout}, device_id_strategy="index")
    first, _, last = node.gpus.mig_uuids(0)
    (steady,) = cluster.run(job("steady", device(only(first))))
    (shifted,) = cluster.run(job("shifted", device(only(last))))
    store = Store(node.folder / "state")

    def stored_indexes():
        return [each.selector for each in store.read_observed().handovers.values()]

    wait_until("it to be stored", lambda: "0:2" in stored_indexes())
    os.kill(cluster.plugin_pid(node), signal.SIGKILL)

    node.gpus.partition(0, {0: "1g.5gb", 2: "1g.5gb"})
    (replacement,) = cluster.running("shifted", besides=[shifted])
    assert cluster.environment(replacement)["NVIDIA_VISIBLE_DEVICES"] == "0:1"
    assert cluster.untouched(steady)
    assert len(cluster.history(node, "stop")) == 1


def test_drain_node_then_restores_eligibility(cluster):
    node = cluster.node("a100", "l4", on_mig_change="drain_node")
    (stranded,) = cluster.run(job("stranded", device(only(node.gpus.uuid(0)))))
    (bystander,) = cluster.run(job("bystander", WHOLE))
    node.gpus.partition(0, HALVES)

    cluster.running("bystander", besides=[bystander])
    assert cluster.refreshed(stranded)["ClientStatus"] == "complete"
    assert len(cluster.history(node, "drain-node")) == len(cluster.history(node, "eligible")) == 1


def test_drain_node_leaves_an_ineligible_node_ineligible(cluster):
    node = cluster.node("a100", on_mig_change="drain_node")
    (stranded,) = cluster.run(job("stranded", WHOLE))
    cluster.cli("node", "eligibility", "-disable", node.node_id)
    node.gpus.partition(0, HALVES)

    wait_until("the drain", lambda: cluster.refreshed(stranded)["ClientStatus"] == "complete")
    store = Store(node.folder / "state")
    assert store.read_observed().cards  # with nothing stored, the wait would end at once
    wait_until("its end", lambda: store.read_observed().eligible_before_drain is None)
    assert (
        cluster.api.get(f"/v1/node/{node.node_id}", dict)["SchedulingEligibility"] == "ineligible"
    )


def test_ignore_reports_the_stranded_job_and_leaves_it_running(cluster):
    node = cluster.node("a100", on_mig_change="ignore")
    (stranded,) = cluster.run(job("stranded", WHOLE))
    node.gpus.partition(0, HALVES)
    wait_until("the report", lambda: cluster.history(node, "stranded"))
    assert cluster.untouched(stranded)


def test_outages_failed_scans_restarts_and_ignoring_stop_nothing(cluster):
    node = cluster.node("a100", "a100", "a100", mig={1: HALVES}, fingerprint_period="1s")
    gpus = node.gpus
    everything = [gpus.uuid(0), *gpus.mig_uuids(1), gpus.uuid(2)]
    safe = []
    for number, device_id in enumerate(everything[:3]):
        safe += cluster.run(job(f"safe-{number}", device(only(device_id))))
    (canary,) = cluster.run(job("canary", WHOLE))

    with gpus.edit() as machine:
        machine.start_error = Code.LIB_RM_VERSION_MISMATCH
    os.kill(cluster.plugin_pid(node), signal.SIGKILL)
    cluster.wait_for_healthy(node, [])
    assert set(cluster.instances(node)) == set(everything)

    with gpus.edit() as machine:
        machine.start_error = 0
        machine.cards[1].errors["nvmlDeviceGetMigDeviceHandleByIndex"] = Code.UNKNOWN
    node.stop()
    node.configure_plugin({"ignored_gpu_ids": [gpus.uuid(0)]})
    cluster.start_client(node)
    cluster.wait_for_healthy(node, [gpus.uuid(2)])

    # The canary's stop shows that the plugin has judged every allocation in this state.
    gpus.partition(2, HALVES)
    (entry,) = wait_until("the canary's stop", lambda: cluster.history(node, "stop"))
    assert entry.evidence["allocation"] == canary["ID"]
    assert all(map(cluster.untouched, safe))


def test_an_address_that_leads_to_another_node_stops_nothing(cluster):
    other = cluster.node("a100", mig={0: HALVES})
    (theirs,) = cluster.run(job("theirs", INSTANCE))
    node = cluster.node("a100", nomad={"address": other.address})
    (ours,) = cluster.run(job("ours", device(name=f"nvidia/gpu/{A100}")))
    node.gpus.partition(0, HALVES)

    cluster.wait_for_log(node, "which has none of this machine's GPUs")
    wait_until(
        "devices to say so", lambda: "set nomad.address" in cluster.command(node, "devices").stderr
    )
    assert "none of this machine's" in cluster.command(node, "drain", "0", "--yes", status=1).stderr
    assert cluster.untouched(theirs)
    assert cluster.untouched(ours)


def test_drain_node_counts_the_room_on_nodes_without_gpus(cluster):
    node = cluster.node("a100", on_mig_change="drain_node")
    (stranded,) = cluster.run(job("stranded", device()))
    plain = job("plain", None)
    plain["TaskGroups"][0]["Tasks"][0]["Resources"]["Devices"] = None
    (bystander,) = cluster.run(plain)
    cluster.run(plain | {"ID": "slow", "Type": "batch"})
    other = cluster.node()
    node.gpus.partition(0, HALVES)

    (moved,) = cluster.running("plain", besides=[bystander])
    assert moved["NodeID"] == other.node_id
    wait_until("the stop", lambda: not cluster.untouched(stranded))
    assert not cluster.history(node, "drain-node-skipped")
