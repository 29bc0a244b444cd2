"""`explain` where devices are made on demand."""

import json
import re

import pytest
from support.cluster import device, job
from support.explaining import explain
from support.on_demand import ON_DEMAND, assert_no_harm, instance, on_node, planner, wait_for_state

from nomad_gpu.sim.nomad.agent import wait_until

ROLLING = {"Update": {"MaxParallel": 1, "MinHealthyTime": 10**9, "HealthCheck": "task_states"}}


@pytest.mark.long
def test_a_service_goes_from_a_whole_card_to_its_instance_by_the_remedy_that_is_printed(cluster):
    node = cluster.node("h100", **ON_DEMAND)
    small = {"client": {"memory_total_mb": 500}}
    cluster.node("h100", mig={0: {0: "1g.10gb"}}, mig_device_type="gpu-mig", settings=small)
    planner(cluster)

    # The instance that is free is on a node with too little memory, and the other card is idle.
    hungry = job("hungry", instance("1g.10gb"))
    hungry["TaskGroups"][0]["Tasks"][0]["Resources"]["MemoryMB"] = 600
    said = explain(cluster, spec=hungry, status=0)
    assert f"making 1g.10gb on GPU 0 of {node.name}" in said
    assert "can be placed, once its devices have been made on demand" in said

    here = {"group": ROLLING, "Constraints": on_node(node)}
    (old,) = cluster.run(job("web", device(), **here))
    update = job("web", instance("1g.10gb"), **here)
    cause = f"can be made only where web.main[0] ({old['ID'][:8]}) runs"
    before = explain(cluster, spec=update)
    assert cause in before
    assert "cannot be placed" in before
    assert "mig apply" not in before
    assert "Wait" not in before

    cluster.submit(update)
    status = wait_for_state(cluster, node, "web", "no_room")["status"]
    (group,) = json.loads(explain(cluster, "web", "--json"))["groups"]
    (finding,) = group["devices"][0]["problems"]
    assert cause in status
    assert cause in finding["problem"]
    assert cluster.untouched(old)

    (remedy,) = {re.search("`nomad (.*?)`", text)[1] for text in (before, status, finding["fix"])}
    *command, target = remedy.split()
    cluster.cli(*command, "-detach", target)
    (new,) = cluster.running("web", besides=[old])
    assert cluster.environment(new)["NOMAD_GPU_UUIDS"] == node.gpus.mig_uuids(0)[0]
    path = "/v1/job/web/deployment"
    wait_until("the deployment", lambda: cluster.api.get(path, dict)["Status"] == "successful")
    assert_no_harm(cluster)
