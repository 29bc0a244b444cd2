"""pip, with a git URL and on Pythons that are too old."""

import subprocess
import sys

import pytest
from support.processes import REPOSITORY

pytestmark = [pytest.mark.package, pytest.mark.timeout(600)]


@pytest.mark.parametrize("options", [[], ["--upgrade-deps"]], ids=["Python's pip", "newest pip"])
def test_a_git_url_installs(tmp_path, options):
    subprocess.run([sys.executable, "-m", "venv", *options, tmp_path], check=True)
    subprocess.run([tmp_path / "bin/pip", "install", f"git+{REPOSITORY.as_uri()}"], check=True)
    assert b"version" in subprocess.check_output([tmp_path / "bin/nomad-gpu", "--version"])


@pytest.mark.parametrize(
    ("python", "pip"),
    [("3.6", "9.0.3"), ("3.6", "21.3.1"), ("3.8", "20.0.2"), ("3.9", "21.2.3")],
    ids=["RHEL 8", "RHEL 8 with its newest pip", "Ubuntu 20.04", "RHEL 9"],
)
def test_an_old_python_is_told_what_to_use(tmp_path, python, pip):
    source, prefix = tmp_path / "source", tmp_path / "python"
    subprocess.run(["git", "clone", "--quiet", REPOSITORY, source], check=True)
    channel = ["--override-channels", "--channel", "conda-forge"]
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel]
    subprocess.run([*create, f"python={python}"], check=True)
    install = [prefix / "bin/python", "-m", "pip", "install"]
    subprocess.run([*install, f"pip=={pip}"], check=True)

    result = subprocess.run([*install, source], capture_output=True, text=True)
    said = result.stdout + result.stderr
    assert result.returncode == 1
    assert f"needs Python 3.10 or newer, and this is {python}." in said
    assert "deb, rpm or tarball" in said
    assert "Traceback" not in said
