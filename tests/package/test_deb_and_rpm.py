"""Installing, upgrading and removing the deb and the rpm, under a real Nomad client."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import urllib3
from support.browser import served
from support.cluster import device, job
from support.manual import PAGES, snippets
from support.processes import REPOSITORY, is_running

from nomad_gpu import __version__
from nomad_gpu.errors import RefusedError
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.state.store import Store

pytestmark = [pytest.mark.package, pytest.mark.timeout(1500)]

# Debian's rpm database does not know that glibc and sh are installed.
INSTALL = {"deb": ["dpkg", "--install"], "rpm": ["rpm", "--upgrade", "--nodeps"]}
REMOVE = {"deb": ["dpkg", "--remove"], "rpm": ["rpm", "--erase"]}
QUERY = {"deb": ["dpkg-query", "--show"], "rpm": ["rpm", "--query"]}
FIRST_RELEASE = "94a0af2"
ON_DEMAND_EXAMPLE = "example-jobs/raw-exec-on-demand.nomad.hcl"


def start_with_a_job(cluster, root, node):
    """Returns a check that the job has never been disturbed."""
    root.run("nomad-gpu", "install")
    cluster.start_client(node)
    (allocation,) = cluster.run(job("steady", device(name="nvidia/gpu/NVIDIA L4")))
    task = cluster.on_gpu(allocation)
    assert cluster.environment(allocation)["NOMAD_GPU_UUIDS"] == node.gpus.uuid(0)
    return lambda: is_running(task) and cluster.untouched(allocation)


def doctor(root):
    return " ".join(root.run("nomad-gpu", "doctor", status=None).split())


def wait_for_version(node, version):
    store = Store(node.folder / "state")
    wait_until(version, lambda: getattr(store.read_status(), "version", "") == version)


@pytest.mark.parametrize(("kind", "system"), [("deb", "bare"), ("rpm", "equipped")])
def test_install_upgrade_under_a_job_and_remove(cluster, built, newer, kind, system, request):
    root = request.getfixturevalue(system)
    node = cluster.node("l4", "a100", "t4", start=False)
    root.host(cluster, node)
    config = {path: path.read_bytes() for path in node.config_dir.iterdir()}
    root.run(*INSTALL[kind], built(kind))
    assert {path: path.read_bytes() for path in node.config_dir.iterdir()} == config
    assert list(node.plugin_dir.iterdir()) == []
    completing = (
        ". /usr/share/bash-completion/completions/nomad-gpu; COMP_WORDS=(nomad-gpu doc); "
        "COMP_CWORD=1; _nomad_gpu_completion nomad-gpu; echo $COMPREPLY"
    )
    assert root.run("bash", "-c", completing) == "doctor\n"

    job_is_undisturbed = start_with_a_job(cluster, root, node)
    assert f"starts version {__version__}" in doctor(root)
    env = cluster.env | {"PATH": root.env["PATH"]}
    with served(env, program=[root.wrapper("nomad-gpu")]) as ui:
        assert urllib3.request("GET", f"{ui.url}static/page.js").status == 200
        wait_until("the page", lambda: b"A100" in urllib3.request("GET", f"{ui.url}view").data)
    root.run("nomad-gpu", "cordon", "2")
    root.run(*INSTALL[kind], newer(kind))
    wait_for_version(node, "99.0.0")
    cluster.wait_for_healthy(node, [node.gpus.uuid(0), node.gpus.uuid(1)])
    cluster.run(job("later", device(name="nvidia/gpu/NVIDIA A100-SXM4-40GB")))
    assert job_is_undisturbed()
    assert "99.0.0-2" in root.run(*QUERY[kind], "nomad-gpu")
    assert "Unchanged" in root.run("nomad-gpu", "install")

    said = root.run(*REMOVE[kind], "nomad-gpu", status=1)
    assert f"{node.plugin_dir}/nomad-gpu starts the plugin from /opt/nomad-gpu" in said
    root.run(*re.search(r"^  (nomad-gpu uninstall .*)", said, re.MULTILINE)[1].split(), "--yes")
    assert "still running the plugin" in root.run(*REMOVE[kind], "nomad-gpu", status=1)
    (node.config_dir / "gpu.json").unlink()
    node.stop()
    cluster.start_client(node)
    root.run(*REMOVE[kind], "nomad-gpu")
    assert not (root / "opt/nomad-gpu").exists()
    assert not os.path.lexists(root / "usr/bin/nomad-gpu")
    assert job_is_undisturbed()


def test_removal_is_refused_for_a_launcher_anywhere_since_nomad_would_not_start(
    cluster, built, bare
):
    node = cluster.node("l4", start=False)
    bare.host(cluster, node)
    (bare / "etc/nomad.d").unlink()
    bare.run(*INSTALL["deb"], built("deb"))
    bare.run("nomad-gpu", "install", "--plugin-dir", node.plugin_dir)
    assert str(node.plugin_dir) in bare.run(*REMOVE["deb"], "nomad-gpu", status=1)
    assert __version__ in bare.run("nomad-gpu", "--version")

    (bare / "opt/nomad-gpu/runtime/bin/python3").unlink()
    with pytest.raises(RefusedError, match="the Nomad agent exited"):
        cluster.start_client(node)
    bare.run(*REMOVE["deb"], "nomad-gpu")  # a package that cannot run can always be removed


@pytest.fixture(scope="module")
def first_wheels(tmp_path_factory):
    """Release 0.1.0 and what it needs, for Debian 12's Python."""
    folder = tmp_path_factory.mktemp("first-release")
    source = folder / "source.tar.gz"
    subprocess.run(["git", "archive", "-o", source, FIRST_RELEASE], cwd=REPOSITORY, check=True)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, source], check=True)
    target = ["--python-version=3.11", "--only-binary=:all:", "--dest", folder]
    subprocess.run([*pip, "download", *target, *folder.glob("*.whl")], check=True)
    return folder


@pytest.mark.parametrize(("kind", "python"), [("deb", "python3"), ("rpm", "python3.11")])
def test_a_package_takes_over_from_the_first_release_s_virtual_environment(
    cluster, built, newer, equipped, first_wheels, kind, python
):
    root, node = equipped, cluster.node("l4", "a100", "t4", start=False)
    root.host(cluster, node)
    root.run(python, "-m", "venv", "/opt/nomad-gpu")
    root.run("/opt/nomad-gpu/bin/pip", "install", "--no-index", "-f", first_wheels, "nomad-gpu")
    root.run("ln", "-s", "/opt/nomad-gpu/bin/nomad-gpu", "/usr/local/bin/")
    job_is_undisturbed = start_with_a_job(cluster, root, node)
    root.run("nomad-gpu", "cordon", "2")
    wait_for_version(node, "0.1.0")
    launcher, agent = (node.plugin_dir / "nomad-gpu").read_text(), node.process.pid
    assert f"/opt/nomad-gpu/bin/{python} " in launcher

    assert "replaces the virtual environment" in root.run(*INSTALL[kind], built(kind))
    wait_for_version(node, __version__)
    cluster.wait_for_healthy(node, [node.gpus.uuid(0), node.gpus.uuid(1)])
    cluster.run(job("later", device(name="nvidia/gpu/NVIDIA A100-SXM4-40GB")))
    assert f"starts version {__version__}" in doctor(root)
    (saved,) = (root / "opt").glob("nomad-gpu.old-venv-*")
    assert (saved / "lib/python3.11/site-packages/nomad_gpu").is_dir()

    root.run(*INSTALL[kind], newer(kind))  # the old launcher goes on working
    wait_for_version(node, "99.0.0")
    assert ((node.plugin_dir / "nomad-gpu").read_text(), node.process.pid) == (launcher, agent)
    assert job_is_undisturbed()
    assert "nomad-gpu uninstall" in root.run(*REMOVE[kind], "nomad-gpu", status=1)


def test_the_demo_runs_from_the_deb(nomad, built, bare):
    bare.run(*INSTALL["deb"], built("deb"))
    shutil.copy(nomad, bare / "usr/local/bin/nomad")
    assert "GPU 1 was reset, and is back in service" in bare.run("nomad-gpu", "demo")
    assert (bare / "opt/nomad-gpu/runtime/launchers").read_text() == ""


INIT_SCRIPT = """#!/bin/sh
case $1 in
  start) start-stop-daemon --start --background --make-pidfile --pidfile /run/nomad.pid \\
    --exec /usr/bin/env -- {variables} /usr/local/bin/nomad agent -config=/etc/nomad.d/ ;;
  stop) start-stop-daemon --stop --oknodo --retry 20 --pidfile /run/nomad.pid ;;
  restart) $0 stop && $0 start ;;
  status) start-stop-daemon --status --pidfile /run/nomad.pid ;;
esac
"""


def test_the_walk_through_s_play_changes_nothing_the_second_time(
    cluster, dist, newer, equipped, tmp_path
):
    root, node = equipped, cluster.node("h100", start=False)
    root.host(cluster, node)
    (node.config_dir / "gpu.json").unlink()
    variables = " ".join(f"{name}={value}" for name, value in root.env.items())
    (root / "etc/init.d/nomad").write_text(INIT_SCRIPT.format(variables=variables))
    (root / "etc/init.d/nomad").chmod(0o755)
    page = PAGES[REPOSITORY / "docs/walkthrough.md"]
    own = f'state_dir = "{node.folder}/state"\n nomad {{ address = "{node.address}" }}'
    config = snippets(page, "hcl")[-1].replace("config {", f"config {{\n {own}")
    (tmp_path / "gpu.hcl").write_text(config)
    (tmp_path / "nomad-gpu.token").write_text(token := "a secret, unused without ACLs")
    (tmp_path / "dist").mkdir()
    for package in [*dist.glob("*.deb"), newer("deb")]:
        (tmp_path / "dist" / package.name).symlink_to(package)
    host = f"node ansible_connection=local ansible_python_interpreter={root.wrapper('python3')}"
    (tmp_path / "hosts").write_text(f"[gpu_nodes]\n{host} ansible_remote_tmp={tmp_path}/remote\n")

    def changes(*options):
        play = REPOSITORY / "ansible/nomad-gpu.yml"
        command = ["ansible-playbook", "--inventory", "hosts", play, "--diff", *options]
        env = root.env | {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "HOME": str(tmp_path)}
        env["PWD"] = str(tmp_path)
        result = subprocess.run(
            command, cwd=tmp_path, env=env, input="", capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert token not in result.stdout + result.stderr
        tasks = re.findall(r"\[(.*)\] \*+\n((?:.+\n|\n(?=changed:))*)", result.stdout)
        return [name for name, said in tasks if re.search("^changed:", said, re.MULTILINE)]

    assert changes()[-1] == "Restart Nomad"
    root.run("nomad", "job", "run", "-detach", "/opt/nomad-gpu/share/" + ON_DEMAND_EXAMPLE)
    wait_until("the example", lambda: "made 1g.10gb" in root.run("nomad-gpu", "history"))
    assert json.loads(root.run("nomad-gpu", "nodes", "--json"))["nodes"][0]["name"] == node.name
    assert changes() == []
    assert changes("--extra-vars", "version=99.0.0-2") == ["Copy the package", "Install the deb"]
    wait_for_version(node, "99.0.0")
    root.run("/etc/init.d/nomad", "stop")
