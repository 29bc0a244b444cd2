"""A private Podman service, and a spec such as the NVIDIA Container Toolkit makes."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
import yaml

from nomad_gpu.sim.nomad.agent import wait_until
from support.drivers import shell_archive

DRIVER = "nomad-driver-podman"
IMAGE = "localhost/nomad-gpu-test:1"
needs_podman = pytest.mark.skipif(
    os.geteuid() != 0 or not (shutil.which("podman") and shutil.which(DRIVER)),
    reason=f"it needs root, and podman and {DRIVER} on PATH",
)


def install_toolkit(gpus, version="580.95.05", folder="var/run/cdi", devices=None):
    """Returns the spec's path. `devices` has /dev paths by name, and is out of date by default."""
    library = gpus.root / f"usr/lib/libcuda.so.{version}"
    library.parent.mkdir(parents=True, exist_ok=True)
    library.touch()
    mount = {"hostPath": str(library), "containerPath": f"/driver/{library.name}"}
    spec = {
        "cdiVersion": "0.7.0",
        "kind": "nvidia.com/gpu",
        "devices": [
            {"name": name, "containerEdits": {"deviceNodes": [{"path": each} for each in paths]}}
            for name, paths in (devices or {"0": ["/dev/nvidia9"]}).items()
        ],
        "containerEdits": {
            "env": ["NVIDIA_VISIBLE_DEVICES=void"],
            "deviceNodes": [{"path": "/dev/nvidia-uvm", "major": 511, "minor": 0}],
            "additionalGids": [44],
            "hooks": [{"hookName": "createContainer", "path": "/bin/true", "args": ["true"]}],
            "mounts": [mount | {"options": ["ro", "nosuid", "nodev", "rbind"]}],
        },
    }
    path = gpus.root / folder / "nvidia.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(spec))
    return path


class Podman:
    """A Podman with its own storage and socket, which reads a simulated machine's CDI specs."""

    def __init__(self, folder, gpus):
        self.socket = folder / "podman.sock"
        engine = {
            "cdi_spec_dirs": [str(gpus.root / "var/run/cdi")],
            "cgroup_manager": "cgroupfs",
            "events_logger": "file",
            "lock_type": "file",
            "tmp_dir": str(folder / "tmp"),
        }
        lines = [f"{key} = {json.dumps(value)}" for key, value in engine.items()]
        limits = 'default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]'
        config = folder / "containers.conf"
        config.write_text("\n".join(["[engine]", *lines, "[containers]", limits]))
        policy = folder / ".config/containers/policy.json"  # the only image is made here
        policy.parent.mkdir(parents=True)
        policy.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
        self.env = {**os.environ, "HOME": str(folder), "CONTAINERS_CONF_OVERRIDE": str(config)}
        storage = [f"--root={folder}/root", f"--runroot={folder}/run", "--storage-driver=vfs"]
        self.command = ["podman", "--log-level=error", *storage]

    def run(self, *arguments, stdin=b""):
        subprocess.run([*self.command, *arguments], env=self.env, input=stdin, check=True)

    def remove_containers(self):
        self.run("rm", "--all", "--force", "--time=0")


@contextmanager
def podman_on(client, folder):
    """Gives a client that has not started the podman driver, and a service for it."""
    podman = Podman(folder, client.gpus)
    podman.run("import", "-", IMAGE, stdin=shell_archive())
    shutil.copy(shutil.which(DRIVER), client.plugin_dir)
    settings = {
        "client": {"options": {"driver.allowlist": "podman"}},
        "plugin": {DRIVER: {"config": {"socket_path": f"unix://{podman.socket}"}}},
    }
    client.configure("more", settings)
    serve = [*podman.command, "system", "service", "--time=0", f"unix://{podman.socket}"]
    with subprocess.Popen(serve, env=podman.env) as service:
        try:
            wait_until("Podman", podman.socket.exists)
            yield podman
        finally:
            client.stop()
            podman.remove_containers()
            service.terminate()
