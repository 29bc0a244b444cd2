"""The packages, built once, and the systems in which they are installed."""

import os
import platform
import shutil
import subprocess

import pytest
from support.debian_root import DebianRoot
from support.processes import REPOSITORY

from nomad_gpu import __version__

_TOOLS = ("ansible-playbook", "debootstrap", "micromamba", "qemu-aarch64-static")


@pytest.fixture(scope="session", autouse=True)
def _prerequisites():
    assert os.geteuid() == 0, "these tests enter a chroot, which needs root"
    assert platform.machine() == "x86_64", "these tests run on x86-64, and emulate aarch64"
    missing = [tool for tool in _TOOLS if not shutil.which(tool)]
    assert not missing, "install micromamba, ansible-core, debootstrap and qemu-user-static"


@pytest.fixture(scope="session")
def dist(tmp_path_factory, pytestconfig):
    """The folder with the packages: a new build, or a copy of what `--packages` names."""
    folder = tmp_path_factory.mktemp("dist")
    if given := pytestconfig.getoption("packages"):
        shutil.copytree(given, folder, dirs_exist_ok=True)  # to where the Debian systems see it
    else:
        subprocess.run([REPOSITORY / "scripts/package", "--output", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def built(dist):
    """Gives the path of one of this version's files."""
    return lambda ending, arch="x86_64": dist / f"nomad-gpu-{__version__}-linux-{arch}.{ending}"


@pytest.fixture(scope="session")
def newer(tmp_path_factory):
    """Gives the path of a deb or an rpm of version 99.0.0, in its second release."""
    source = tmp_path_factory.mktemp("newer") / "source"
    shutil.copytree(REPOSITORY, source, ignore=shutil.ignore_patterns(".*", "dist", "tests"))
    mark = source / "nomad_gpu/__init__.py"
    mark.write_text(mark.read_text().replace(__version__, "99.0.0"))
    options = ["--arch", "x86_64", "--format", "deb", "--format", "rpm", "--release", "2"]
    subprocess.run([source / "scripts/package", *options], check=True)
    return lambda ending: source / f"dist/nomad-gpu-99.0.0-2-linux-x86_64.{ending}"


@pytest.fixture(scope="session")
def roots(tmp_path_factory):
    """The folder for the Debian systems. They are large, so it goes when their agents have."""
    folder = tmp_path_factory.mktemp("roots")
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def bare(roots, tmp_path):
    """A Debian with no Python."""
    root = DebianRoot(roots / tmp_path.name)
    assert not list((root / "usr/bin").glob("python*"))
    return root


@pytest.fixture
def equipped(roots, tmp_path):
    """A Debian with rpm, and a Python for virtual environments and Ansible."""
    return DebianRoot(roots / tmp_path.name, ["python3-venv", "python3-apt", "rpm"])
