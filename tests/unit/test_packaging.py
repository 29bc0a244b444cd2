"""The parts of packaging that need no build. `scripts/test -m package` tests the packages."""

import re
import subprocess
import sys
from importlib.metadata import requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support.held_build import COMPLAINT, held_build, let_fail
from support.manual import PAGES
from support.processes import REPOSITORY

from nomad_gpu import __version__
from nomad_gpu.agent import launcher, removal

FILES = REPOSITORY / "packager/files"


@pytest.mark.parametrize("arch", ["x86_64", "aarch64"])
def test_the_locks_have_every_dependency_in_a_version_that_is_allowed(arch):
    lock = (REPOSITORY / f"packager/locks/wheels-{arch}.txt").read_text()
    pins = re.findall(r"^(\S+)==(\S+) --hash=sha256:\w{64}$", lock, re.MULTILINE)
    locked = {canonicalize_name(name): version for name, version in pins}
    needed = [each for each in map(Requirement, requires("nomad-gpu")) if not each.marker]
    assert len(needed) > 5
    for each in needed:
        assert locked[canonicalize_name(each.name)] in each.specifier, "run scripts/package --lock"


def test_the_manual_names_this_version_s_packages():
    text = "".join([*PAGES.values(), (REPOSITORY / "ansible/nomad-gpu.yml").read_text()])
    named = re.findall(r"(?:nomad-gpu-|version: )(\d+\.\d+\.\d+)", text)
    assert set(named) == {__version__}


def test_the_build_names_its_first_step_at_once_and_shows_why_it_failed(tmp_path):
    with held_build(tmp_path, at="*") as build:
        assert build.stderr.readline() == "Installing the Python that runs the build\n"
        assert build.poll() is None
        printed, said = let_fail(build, tmp_path)
    assert (build.returncode, printed) == (1, "")
    assert said.startswith(COMPLAINT)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A stand-in for /opt/nomad-gpu, whose bundled Python is the one that runs the tests."""
    home = tmp_path / "opt/nomad-gpu"
    (home / "runtime/bin").mkdir(parents=True)
    (home / "runtime/bin/python3").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (home / "runtime/bin/python3").chmod(0o755)
    monkeypatch.setattr(removal, "DEFAULT_CONFIG", tmp_path / "agent.hcl")
    monkeypatch.setattr(launcher, "_LIST", home / "runtime/launchers")
    return home


def run_script(name, home, *arguments):
    script = (FILES / name).read_text().replace("home=/opt/nomad-gpu", f"home={home}")
    return subprocess.run(["sh", "-c", script, name, *arguments], capture_output=True, text=True)


def test_a_virtual_environment_is_moved_aside_and_its_interpreters_lead_to_the_package(home):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    interpreters = list(home.glob("bin/python*"))
    assert run_script("after-install", home).returncode == 0
    assert run_script("after-install", home).stdout == ""
    assert sorted(path.name for path in home.iterdir()) == ["bin", "runtime"]
    (saved,) = home.parent.glob("nomad-gpu.old-venv-*")
    assert (saved / "bin/activate").exists()
    for python in interpreters:
        printed = subprocess.check_output([python, "-I", "-m", "nomad_gpu.cli", "--version"])
        assert __version__ in printed.decode()

    run_script("before-remove", home, "upgrade")
    assert all(python.exists() for python in interpreters)
    assert run_script("before-remove", home, "remove").returncode == 0
    assert list(home.glob("bin/*")) == []


def test_a_virtual_environment_stays_if_the_package_s_plugin_does_not_load(home):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    (home / "runtime/bin/python3").write_text("#!/bin/sh\nexit 1\n")
    result = run_script("after-install", home)
    assert (result.returncode, "stays in use" in result.stderr) == (1, True)
    assert (home / "pyvenv.cfg").exists()
    assert (home / "bin/python3").is_symlink()


def test_removal_is_refused_only_for_launchers_that_point_into_the_package(home, tmp_path):
    running_from = Path(sys.executable).parent
    configured = launcher.install(tmp_path / "configured").path
    (tmp_path / "agent.hcl").write_text(f'plugin_dir = "{configured.parent}"')
    (home / "runtime/launchers").touch()
    listed = launcher.install(tmp_path / "else where", "nomad-device-nvidia").path
    launcher.add_to_list(listed)
    assert removal.objection(home) == []

    said = "\n".join(removal.objection(running_from))
    assert f"nomad-gpu uninstall --plugin-dir {configured.parent} --name nomad-gpu\n" in said
    assert f"--plugin-dir '{listed.parent}' --name nomad-device-nvidia\n" in said
    (tmp_path / "link").symlink_to(running_from)
    assert str(listed) in "\n".join(removal.objection(tmp_path / "link"))
    launcher.uninstall(listed)
    assert str(listed) not in "\n".join(removal.objection(running_from))
