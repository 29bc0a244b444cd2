"""Each fault under real Nomad: out of service with its reason, the rest serving, and back."""

import json
import os
import signal

import pytest
from support.cluster import HALVES, device, granted, job, only, quick
from support.gpus import reset_by_hand
from support.processes import children

from nomad_gpu.sim.nvml.codes import Code

WELL = {"hung": False, "errors": {}, "fabric_error": 0, "remap_failed": False, "retired_pages": 0}


@pytest.mark.parametrize(
    ("model", "damage", "reason"),
    [
        ("h100", {"uncorrectable_errors": 1}, "uncorrectable ECC error (needs a reset)"),
        ("h100", {"recovery_action": 1}, "the driver asks for a reset"),
        ("h100", {"remap_failed": True}, "row remapping failed (needs replacing)"),
        ("t4", {"retired_pages": 62}, "page retirement is used up"),
        ("h100", {"fabric_error": 10}, "NVLink fabric registration failed"),
        ("h100", {"errors": {"*": Code.GPU_IS_LOST}}, "GPU is lost"),
        ("h100", {"hung": True}, "the driver does not answer"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_fault_takes_out_one_gpu_until_it_is_put_right(cluster, model, damage, reason):
    node = cluster.node(model, "l4")
    gpus = node.gpus
    gpus.change(0, **damage)
    cluster.wait_for_healthy(node, [gpus.uuid(1)])
    assert "/ 23034 MiB" in cluster.wait_for_status(node, reason)
    assert reason.partition(" (")[0] in node.log.read_text()
    assert "Remedy: " in cluster.command(node, "health", status=1).stdout
    (first,) = cluster.run(job("web", device(), count=2), count=1)
    assert granted(first) == [gpus.uuid(1)]

    if damage.keys() <= WELL.keys():
        gpus.change(0, **WELL)
    else:
        reset_by_hand(gpus)
    cluster.running("web", 2)
    assert cluster.untouched(first)
    assert "FAULTY" not in cluster.command(node, "health").stdout


def test_an_xid_covers_every_share_and_outlasts_restarts_until_cleared(cluster):
    config = {"share": [{"match": ["0"], "replicas": 3}, {"match": ["1"], "memory_unit": "4GiB"}]}
    node = cluster.node("l4", "l4", "l4", **config)
    (web,) = cluster.run(job("web", device(name="nvidia/gpu-shared")))
    everything = cluster.healthy(node)
    for xid in (13, 31, 43, 94, 777):
        node.gpus.xid(2, xid)
    node.gpus.xid(0, 119)
    node.gpus.xid(1, 79)
    cluster.wait_for_healthy(node, [node.gpus.uuid(2)])
    cluster.wait_for_log(node, "Xid 777 on GPU 2 takes nothing out of service")

    os.kill(cluster.plugin_pid(node), signal.SIGKILL)
    cluster.restart(node, **config)
    cluster.wait_for_status(node, "Xid 119: the GSP firmware timed out (needs a reset)")
    assert cluster.healthy(node) == {node.gpus.uuid(2)}
    assert "Cleared 1 fault of GPU 0" in cluster.command(node, "health", "clear", "all").stdout
    cluster.wait_for_healthy(node, everything)
    assert cluster.untouched(web)


def test_evict_moves_only_the_job_on_the_faulty_instance(cluster):
    node = cluster.node("a100", mig={0: HALVES}, health={"on_fault": "evict", "fatal_xids": [63]})
    bad, good = node.gpus.mig_uuids(0)
    (neighbour,) = cluster.run(job("neighbour", device(only(good))))
    (victim,) = cluster.run(job("victim", device(), group=quick()))
    spare = cluster.node("l4")
    node.gpus.xid(0, 63, slot=0)
    assert cluster.running("victim", besides=[victim])[0]["NodeID"] == spare.node_id
    assert cluster.healthy(node) == {good}
    assert cluster.untouched(neighbour)
    assert not cluster.failures()
    (gpu,) = json.loads(cluster.command(node, "health", "--json", status=1).stdout)["gpus"]
    assert gpu["faults"][0]["devices"] == ["0:0"]
    assert cluster.history(node, "stop")[0].evidence["devices"] == bad


def test_on_fault_report_logs_and_leaves_the_gpu_in_service(cluster):
    node = cluster.node("l4", health={"on_fault": "report"})
    node.gpus.xid(0, 48)
    cluster.wait_for_log(node, 'It stays in service, as on_fault = "report"')
    assert granted(cluster.run(job("web", device()))[0]) == [node.gpus.uuid(0)]


def test_an_outage_stops_nothing_even_with_evict_and_ends_unaided(cluster):
    node = cluster.node("l4", "t4", health={"on_fault": "evict"}, fingerprint_period="2s")
    (web,) = cluster.run(job("web", device()))
    with node.gpus.edit() as machine:
        machine.start_error = Code.LIB_RM_VERSION_MISMATCH
    cluster.wait_for_status(node, "library and kernel module differ")
    cluster.wait_for_healthy(node, [])
    with node.gpus.edit() as machine:
        machine.start_error = 0
    cluster.run(job("next", device()))
    assert cluster.untouched(web)


def test_gpus_that_are_lost_or_hung_at_the_first_start_block_no_other_and_return(cluster):
    node = cluster.node("l4", "l4", "l4", start=False)
    node.gpus.change(0, hung=True)
    node.gpus.change(1, errors={"*": Code.GPU_IS_LOST})
    cluster.start_client(node)
    assert granted(cluster.run(job("web", device()))[0]) == [node.gpus.uuid(2)]
    cluster.wait_for_status(node, "/ 23034 MiB")
    assert "GPU 1 cannot be read" in cluster.command(node, "health", status=1).stderr
    assert len(children(cluster.plugin_pid(node))) <= 4  # two sessions in a swap, and two probes
    for index in (0, 1):
        node.gpus.change(index, **WELL)
    cluster.wait_for_healthy(node, map(node.gpus.uuid, range(3)))
