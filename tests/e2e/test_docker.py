import io
import os
import re
import shutil
import subprocess
import tarfile
import uuid

import pytest
from support.cluster import HALVES, device, job, only
from support.processes import shell_files


@pytest.fixture
def image():
    """A shell made from this host's files, so that no registry is needed."""
    if (
        not shutil.which("docker")
        or subprocess.run(["docker", "info"], capture_output=True).returncode
    ):
        pytest.skip("no Docker engine is reachable")
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for source, inside in shell_files().items():
            tar.add(source, inside)
    name = f"nomad-gpu-test:{uuid.uuid4().hex[:8]}"
    subprocess.run(["docker", "import", "-", name], input=archive.getvalue(), check=True)
    yield name
    subprocess.run(["docker", "rmi", "--force", name], capture_output=True)


def with_docker():
    # The real nvidia runtime would reject simulated UUIDs, and other containers are not ours.
    config = {
        "nvidia_runtime": "runc",
        "gc": {"image": False, "dangling_containers": {"enabled": False}},
    }
    return {
        "client": {"options": {"driver.allowlist": "docker"}},
        "plugin": {"docker": {"config": config}},
    }


@pytest.mark.parametrize("delivery", ["runtime", "nodes", "both"])
def test_container_gets_its_instance(image, cluster, delivery):
    if delivery != "runtime" and os.geteuid() != 0:
        pytest.skip("only root can make the simulated /dev nodes")
    config = {"device_delivery": delivery, "device_id_strategy": "index"}
    node = cluster.node(*["a100"] * 4, mig={3: HALVES}, settings=with_docker(), **config)
    script = "ls /dev /dev/nvidia-caps; env; echo DONE=1; exec sleep 3600"
    container = {"image": image, "network_mode": "none"}
    spec = job("docker", device(only(node.gpus.mig_uuids(3)[0])), 1, "docker", script, container)
    spec["TaskGroups"][0]["Tasks"][0]["KillTimeout"] = 1  # as process 1, sleep ignores SIGTERM
    (allocation,) = cluster.run(spec)

    env = cluster.environment(allocation)
    assert env["NOMAD_GPU_DOCKER_DEVICE"] == "device=3:0"
    assert env.get("NVIDIA_VISIBLE_DEVICES") == (None if delivery == "nodes" else "3:0")
    nodes = set(
        re.findall(r"^nvidia(?:-cap)?\d+$", cluster.output(allocation, "DONE"), re.MULTILINE)
    )
    assert nodes == (
        set() if delivery == "runtime" else {"nvidia0", "nvidia-cap12", "nvidia-cap13"}
    )
