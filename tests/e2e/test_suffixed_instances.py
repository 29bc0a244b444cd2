"""An upgrade from a plugin that offered a `+me` instance under the driver's own name."""

from support.cluster import device, job, rule
from support.on_demand import H100, group_of

from nomad_gpu.sim.nvml.codes import Code


def test_a_job_under_the_old_name_keeps_its_instance_to_itself(cluster):
    # A plugin that cannot list the instances has only the driver's names, which lack the suffix.
    node = cluster.node("h100", mig={0: {0: "1g.10gb+me"}}, start=False)
    node.gpus.change(0, errors={"nvmlDeviceGetGpuInstances": Code.NO_PERMISSION})
    cluster.start_client(node)
    (old,) = cluster.run(job("old", device()))
    assert group_of(old) == [f"{H100} MIG 1g.10gb"]

    node.stop()
    node.gpus.change(0, errors={})
    cluster.start_client(node)
    cluster.wait_for_status(node, "under the old name to end")
    cluster.wait_for_healthy(node, [])
    cluster.submit(job("new", device(rule("mig_profile", "=", "1g.10gb+me"))))
    cluster.wait_until_blocked("new")
    assert cluster.untouched(old) and not cluster.history(node, "stop")

    cluster.stop("old")
    (new,) = cluster.running("new")
    assert group_of(new) == [f"{H100} MIG 1g.10gb+me"]
