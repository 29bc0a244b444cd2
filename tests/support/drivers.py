"""What the exec and Docker drivers need, without a registry or a full chroot."""

import io
import os
import shutil
import subprocess
import tarfile
import uuid
from contextlib import contextmanager

import pytest

from support.processes import shell_files


def shell_archive():
    """A shell made from this host's files, so that no registry is needed."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for source, inside in shell_files().items():
            tar.add(source, inside)
    return archive.getvalue()


@contextmanager
def shell_image():
    if (
        not shutil.which("docker")
        or subprocess.run(["docker", "info"], capture_output=True).returncode
    ):
        pytest.skip("no Docker engine is reachable")
    name = f"nomad-gpu-test:{uuid.uuid4().hex[:8]}"
    subprocess.run(["docker", "import", "-", name], input=shell_archive(), check=True)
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


def with_exec():
    options = {"driver.allowlist": "raw_exec,exec"}
    users = {"/etc/passwd": "/etc/passwd"}  # Nomad 1.7 looks "nobody" up inside
    return {"client": {"options": options, "chroot_env": shell_files() | users}}


needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="Nomad's exec driver needs root")
