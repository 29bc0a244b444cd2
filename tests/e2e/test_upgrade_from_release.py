"""The last release, upgraded node by node under on-demand jobs. It needs the git history."""

import json
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support.cluster import job, quick
from support.on_demand import ON_DEMAND, assert_no_harm, batch, instance, on_node, planner
from support.processes import REPOSITORY, is_running

from nomad_gpu.model import DRAIN_AND_RESET
from nomad_gpu.sim.nomad.agent import wait_until

pytestmark = pytest.mark.package

RELEASE = "e35fee1"


def of_any_type(profile):
    """A request that suits both, though the release offers its instances as `nvidia/gpu`."""
    return instance(profile) | {"Name": "nvidia/"}


def install_release(cluster, folder):
    """A client whose plugin is the release, in an environment that borrows our libraries."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    archive = subprocess.check_output(["git", "archive", RELEASE, "nomad_gpu"], cwd=REPOSITORY)
    subprocess.run(["tar", "-xC", packages], input=archive, check=True)
    # The simulated cards outlast the upgrade, so both versions need the same simulator.
    shutil.copytree(REPOSITORY / "nomad_gpu/sim", packages / "nomad_gpu/sim", dirs_exist_ok=True)
    with (packages / "nomad_gpu/model.py").open("a") as values:  # that simulator imports this
        values.write(f"DRAIN_AND_RESET = {DRAIN_AND_RESET}\n")
    node = cluster.node("h100", "h100", start=False, **ON_DEMAND)
    launcher = node.plugin_dir / "nomad-gpu"
    launcher.write_text(launcher.read_text().replace(sys.executable, str(folder / "bin/python")))
    cluster.start_client(node)
    node.package = packages / "nomad_gpu"
    return node


def upgrade(cluster, node):
    old = cluster.plugin_pid(node)
    shutil.rmtree(node.package)
    shutil.copytree(REPOSITORY / "nomad_gpu", node.package)
    wait_until("the old plugin to leave", lambda: not is_running(old))


def test_no_job_is_stopped_and_jobs_are_served_throughout(cluster, tmp_path):
    nodes = [install_release(cluster, tmp_path / name) for name in "ab"]
    last = planner(cluster)
    (first,) = (node for node in nodes if node is not last)
    running = []

    def start_on_each(stage, profile):
        for node in nodes:
            cluster.submit(
                batch(f"{stage}-{node.name}", of_any_type(profile), Constraints=on_node(node))
            )
        running.extend(each for node in nodes for each in cluster.running(f"{stage}-{node.name}"))

    def behind():
        listed = json.loads(cluster.command(first, "nodes", "--json").stdout)["nodes"]
        return {each["name"] for each in listed if each["behind"]}

    start_on_each("before", "1g.10gb")
    running += cluster.run(
        job("web", of_any_type("4g.40gb"), group=quick(), Constraints=on_node(first))
    )
    tasks = list(map(cluster.on_gpu, running))
    assert behind() == {first.name, last.name}

    upgrade(cluster, first)
    wait_until("the servers to hear", lambda: behind() == {last.name})
    start_on_each("between", "2g.20gb")
    said = " ".join(cluster.command(first, "drain", "all", "--dry-run").stdout.split())
    assert f"the planner, on {last.name}, is behind" in said

    upgrade(cluster, last)
    wait_until("the servers to hear", lambda: not behind())
    start_on_each("after", "3g.40gb")
    assert all(map(cluster.untouched, running))
    assert all(map(is_running, tasks))
    assert_no_harm(cluster)
