"""A private Docker engine, which shares nothing with one that the machine may have."""

import json
import os
import platform
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from nomad_gpu.sim.nomad.agent import wait_until
from support.debian_packages import unpacked
from support.drivers import shell_archive
from support.processes import children

# The pattern matches nothing, and is no error, where docker.io itself has the CLI.
_PACKAGES = ("docker.io", "?exact-name(docker-cli)", "containerd", "runc")
_LIBRARIES = ("libdevmapper1.02.1", "libseccomp2")

# In the machine's /run the engine would find another's containerd, and it writes to /etc and /opt.
_OWN_FOLDERS = """
mount -t tmpfs tmpfs /run
for each in /etc /opt; do
  mkdir -p /run$each/new /run$each/work
  mount -t overlay overlay -o lowerdir=$each,upperdir=/run$each/new,workdir=/run$each/work $each
done
exec "$@"
"""
# It has namespaces of its own, so its mounts and processes end with it, and it ends with the tests.
# In the machine's network it would remove docker0.
_APART = (
    *("setpriv", "--pdeathsig=KILL"),
    *("unshare", "--mount", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-ec", _OWN_FOLDERS, "sh"),
)


def _finding_docker():
    """The variables that lead to Docker on PATH, or else to the distribution's."""
    if shutil.which("dockerd"):
        return {"PATH": os.environ["PATH"]}
    root = unpacked("dockerd", *_PACKAGES, *_LIBRARIES)
    libraries = f"lib/{platform.machine()}-linux-gnu"
    return {
        "PATH": f"{root}/usr/sbin:{root}/usr/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{root}/{libraries}:{root}/usr/{libraries}",
    }


class Docker:
    """An engine with one image, which has a shell. Its `nvidia` runtime is plain runc.

    It does not see what is mounted after it starts, so a task's /secrets is empty.
    """

    image = "nomad-gpu-test:1"

    def __init__(self, folder):
        self.host = f"unix://{folder}/docker.sock"
        self.env = {**_finding_docker(), "DOCKER_HOST": self.host, "DOCKER_CONFIG": str(folder)}
        config = {
            "endpoint": self.host,
            "gc": {"image": False, "dangling_containers": {"enabled": False}},
        }
        # For `cluster.node(settings=...)`.
        self.settings = {
            "client": {"options": {"driver.allowlist": "docker"}},
            "plugin": {"docker": {"config": config}},
        }

    def run(self, *arguments, stdin=b""):
        """What a `docker` command prints."""
        command = ["docker", *arguments]
        result = subprocess.run(command, env=self.env, input=stdin, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode()

    def answers(self):
        command = ["docker", "version"]
        return subprocess.run(command, env=self.env, capture_output=True).returncode == 0


def _daemon_config(folder, docker):
    return {
        "hosts": [docker.host],
        "data-root": f"{folder}/data",
        "exec-root": f"{folder}/exec",
        "pidfile": f"{folder}/pid",
        "storage-driver": "vfs",
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "bridge": "none",
        "iptables": False,
        "ip6tables": False,
        "ip-forward": False,
        "ip-masq": False,
        "userland-proxy": False,
        # NVIDIA's own runtime would reject simulated UUIDs.
        "runtimes": {"nvidia": {"path": shutil.which("runc", path=docker.env["PATH"])}},
    }


@contextmanager
def docker_engine(settings=None):
    """A running `Docker`. The settings replace those of the same name in its daemon.json."""
    if os.geteuid() != 0:
        pytest.skip("a Docker engine needs root")
    with tempfile.TemporaryDirectory(prefix="nomad-gpu-docker-") as name:
        folder = Path(name)
        docker = Docker(folder)
        config, log = folder / "daemon.json", folder / "log"
        config.write_text(json.dumps(_daemon_config(folder, docker) | (settings or {})))
        with log.open("w") as output:
            command = [*_APART, "dockerd", f"--config-file={config}"]
            daemon = subprocess.Popen(command, env=docker.env, stdout=output, stderr=output)

        def is_ready():
            assert daemon.poll() is None, log.read_text()
            return docker.answers()

        try:
            wait_until("Docker", is_ready)
            docker.run("import", "-", docker.image, stdin=shell_archive())
            yield docker
            if containers := docker.run("ps", "--all", "--quiet").split():
                docker.run("rm", "--force", *containers)  # or their cgroups would stay
        finally:
            for pid in children(daemon.pid):  # unshare returns once all that it holds has ended
                os.kill(pid, signal.SIGKILL)
            daemon.wait()
