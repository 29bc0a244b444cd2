"""pip, with a git URL."""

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
