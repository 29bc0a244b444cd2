"""What a Docker container is given, for each device_delivery."""

import re

import pytest
from support.cluster import HALVES, device, job, only


@pytest.mark.parametrize("delivery", ["runtime", "nodes", "both"])
def test_container_gets_its_instance(docker, cluster, delivery):
    config = {"device_delivery": delivery, "device_id_strategy": "index"}
    node = cluster.node(*["a100"] * 4, mig={3: HALVES}, settings=docker.settings, **config)
    script = "ls /dev /dev/nvidia-caps; env; echo PID=$$; echo DONE=1; exec sleep 3600"
    container = {"image": docker.image, "network_mode": "none"}
    spec = job("docker", device(only(node.gpus.mig_uuids(3)[0])), 1, "docker", script, container)
    spec["TaskGroups"][0]["Tasks"][0]["KillTimeout"] = 1  # as process 1, sleep ignores SIGTERM
    (allocation,) = cluster.run(spec)

    env = cluster.environment(allocation)
    assert env["NOMAD_GPU_DOCKER_DEVICE"] == "device=3:0"
    assert env.get("NVIDIA_VISIBLE_DEVICES") == (None if delivery == "nodes" else "3:0")
    nodes = set(
        re.findall(r"^nvidia(?:-cap)?\d+$", cluster.output(allocation, "DONE"), re.MULTILINE)
    )
    labelled = f"label=com.hashicorp.nomad.alloc_id={allocation['ID']}"
    container_id = docker.run("ps", "--quiet", "--filter", labelled).strip()
    runtime = docker.run("inspect", "--format={{.HostConfig.Runtime}}", container_id).strip()
    assert runtime == ("runc" if delivery == "nodes" else "nvidia")
    assert nodes == (
        set() if delivery == "runtime" else {"nvidia0", "nvidia-cap12", "nvidia-cap13"}
    )
