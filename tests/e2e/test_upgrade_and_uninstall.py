"""An offline install, an upgrade under running jobs, and the way back."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from support.cluster import HALVES, device, job
from support.processes import REPOSITORY, children, is_running

from nomad_gpu import __version__
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store
from nomad_gpu.workflows import mps


def pip(python, *arguments):
    subprocess.run([python, "-m", "pip", "--quiet", *map(str, arguments)], check=True)


def install_offline(source, venv):
    """By pip, from a folder of wheels."""
    wheels = venv.with_name("wheels")
    pip(sys.executable, "wheel", *["--no-deps"] * wheels.exists(), "--wheel-dir", wheels, source)
    if not venv.exists():
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    offline = ["--no-index", "--find-links", wheels, "--upgrade"]
    pip(venv / "bin/python", "install", *offline, "nomad-gpu")
    return [venv / "bin/nomad-gpu"]


def install_by_copying(source, venv):
    """Into an environment that borrows our libraries, which is far quicker."""
    if not venv.exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    shutil.rmtree(packages / "nomad_gpu", ignore_errors=True)
    shutil.copytree(source / "nomad_gpu", packages / "nomad_gpu")
    return [venv / "bin/python", "-I", "-m", "nomad_gpu.cli"]


@pytest.mark.long
@pytest.mark.parametrize(
    "install", [install_by_copying, pytest.param(install_offline, marks=pytest.mark.package)]
)
def test_install_and_upgrade_under_a_running_job(cluster, tmp_path, install):
    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(REPOSITORY / "nomad_gpu", source / "nomad_gpu")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / name, source)
    command = install(source, venv)
    node = cluster.node("l4", "a100", start=False, fingerprint_period="1s")
    subprocess.run([*command, "--config", node.config_dir, "install"], check=True)
    cluster.start_client(node)
    (allocation,) = cluster.run(job("steady", device(name="nvidia/gpu/NVIDIA L4")))
    task, store = cluster.on_gpu(allocation), Store(node.folder / "state")
    cluster.command(node, "cordon", "0")

    mark = source / "nomad_gpu/__init__.py"
    mark.write_text(mark.read_text().replace(__version__, "99.0.0"))
    install(source, venv)
    wait_until("the new version", lambda: getattr(store.read_status(), "version", "") == "99.0.0")
    cluster.wait_for_healthy(node, [node.gpus.uuid(1)])

    # An install whose plugin cannot load: the old one stays, and starts none of its processes.
    plugin, (package,) = cluster.plugin_pid(node), venv.glob("lib/*/site-packages/nomad_gpu")
    (package / "plugin/messages.py").rename(tmp_path / "aside.py")
    (package / "__init__.py").touch()
    cluster.wait_for_log(node, "newly installed files do not load")
    node.gpus.partition(1, HALVES)
    cluster.wait_for_log(node, "upgraded or removed under this process")
    assert is_running(plugin)
    wait_until("its last child to end", lambda: not children(plugin, "nvidia.child"))

    (tmp_path / "aside.py").rename(package / "plugin/messages.py")
    cluster.wait_for_healthy(node, node.gpus.mig_uuids(1))
    assert not is_running(plugin)
    assert is_running(task)
    assert cluster.untouched(allocation)


def test_uninstall_warns_stops_mps_and_puts_the_binary_back(cluster, open_folder):
    share = [{"match": ["0"], "replicas": 2, "mps": True}]
    node = cluster.node("l4", "l4", "l4", start=False, share=share, state_dir=str(open_folder))
    theirs = node.plugin_dir / "nomad-gpu"
    theirs.write_bytes(b"\x7fELF")
    theirs.chmod(0o750)
    cluster.command(node, "install", "--force")
    cluster.start_client(node)
    (allocation,) = cluster.run(job("sharer", device(name="nvidia/gpu-shared")))
    cluster.command(node, "cordon", "1", "--reason", "loud fan")
    node.gpus.xid(2, 151)
    cluster.wait_for_status(node, "Xid 151")

    said = " ".join(cluster.command(node, "uninstall", status=1).stdout.split())
    assert f"cordoned (loud fan), and would be offered as healthy; add {node.gpus.uuid(1)}" in said
    assert "GPU 2 is faulty (Xid 151" in said
    assert f"sharer.main[0] ({allocation['ID'][:8]}) holds a share" in said
    assert "does not know state_dir, nomad, share" in said

    task = cluster.on_gpu(allocation, mps=True)
    assert "would kill its clients" in cluster.command(node, "uninstall", "--yes", status=1).stderr
    cluster.stop("sharer")
    wait_until("the task to end", lambda: not is_running(task))
    assert node.gpus.read().cards[0].compute_mode == 3

    assert "Stopped 1 MPS daemon" in cluster.command(node, "uninstall", "--yes").stdout
    assert (theirs.read_bytes(), theirs.stat().st_mode & 0o777) == (b"\x7fELF", 0o750)
    cluster.wait_for_healthy(node, [])
    assert (mps.records(str(open_folder)), node.gpus.read().cards[0].compute_mode) == ({}, 0)
    assert "Nothing to do" in cluster.command(node, "uninstall").stdout

    cluster.command(node, "install", "--force")
    cluster.restart(node, share=share, state_dir=str(open_folder))
    wait_until("MPS to be back", lambda: len(cluster.healthy(node)) == 2)
