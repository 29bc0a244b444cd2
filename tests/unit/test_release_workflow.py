"""The release workflow and its lint, as far as they can be tried away from GitHub."""

import os
import re
import shutil
import subprocess

import pytest
import yaml
from support.processes import REPOSITORY

from nomad_gpu import __version__

WORKFLOW = yaml.safe_load((REPOSITORY / ".github/workflows/release.yml").read_text())
JOBS = WORKFLOW["jobs"]


def check_tag(tag, output):
    (step,) = [step for step in JOBS["build"]["steps"] if step.get("id") == "tag"]
    env = os.environ | {"GITHUB_REF_NAME": tag, "GITHUB_OUTPUT": str(output)}
    command = ["bash", "-ec", step["run"]]
    return subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)


def test_the_tag_of_this_version_is_accepted(tmp_path):
    assert check_tag(f"v{__version__}", tmp_path / "output").returncode == 0
    assert (tmp_path / "output").read_text() == f"version={__version__}\n"


@pytest.mark.parametrize("tag", ["v99.0.0", f"v{__version__}-rc1", f"v{__version__[:-2]}"])
def test_any_other_tag_is_refused(tmp_path, tag):
    result = check_tag(tag, tmp_path / "output")
    assert result.returncode == 1
    assert f"The tag is {tag}, but nomad_gpu/__init__.py has {__version__}." in result.stdout


def test_the_upload_that_passed_the_tests_is_the_one_attested():
    for job in ("test", "attest"):
        steps = JOBS[job]["steps"]
        (given,) = [step["with"] for step in steps if "download-artifact" in step.get("uses", "")]
        assert given == {"artifact-ids": "${{ needs.build.outputs.packages }}", "path": "dist"}
    assert JOBS["test"]["steps"][-1]["run"].endswith("scripts/test -m package --packages=dist")
    assert "test" in JOBS["attest"]["needs"]


def test_only_the_job_that_attests_may_write_and_every_action_is_pinned():
    assert WORKFLOW["permissions"] == {}
    assert [name for name in JOBS if "write" in JOBS[name]["permissions"].values()] == ["attest"]
    actions = [step["uses"] for job in JOBS.values() for step in job["steps"] if "uses" in step]
    assert [each for each in actions if not re.search("@[0-9a-f]{40}$", each)] == []


@pytest.mark.parametrize(("ci", "status"), [("", 0), ("true", 1)])
def test_with_no_way_to_get_actionlint_the_lint_says_so_and_fails_only_in_ci(tmp_path, ci, status):
    for program in ("dirname", "mkdir", "mktemp", "rm"):
        (tmp_path / program).symlink_to(shutil.which(program))
    env = {"PATH": str(tmp_path), "HOME": str(tmp_path), "CI": ci}
    script = REPOSITORY / "scripts/lint-workflows"
    result = subprocess.run([script], env=env, capture_output=True, text=True)
    assert result.returncode == status
    assert result.stderr.startswith("The workflows were not checked")
    assert list(tmp_path.glob(".cache/nomad-gpu/*")) == []
