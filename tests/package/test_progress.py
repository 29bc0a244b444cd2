"""What `scripts/package` says while it builds."""

import subprocess

import pytest
from support.held_build import COMPLAINT, held_build, let_fail
from support.processes import REPOSITORY

pytestmark = [pytest.mark.package, pytest.mark.timeout(600)]

STEPS = [
    "Installing the Python that runs the build",
    "Installing syft, which writes the SBOM",
    "Making the shell completions",
    "x86_64: installing Python and its libraries",
    "x86_64: installing nomad-gpu and its wheels",
    "x86_64: copying the manual and the licences",
    "x86_64: compiling the bytecode",
    "x86_64: writing the SBOM",
    "x86_64: packing the tar.gz",
    "Writing SHA256SUMS",
]


def test_each_step_has_one_plain_line_and_stdout_has_only_the_files(tmp_path):
    options = ["--arch", "x86_64", "--format", "tar", "--output", tmp_path]
    result = subprocess.run([REPOSITORY / "scripts/package", *options], capture_output=True)
    assert (result.returncode, result.stderr.decode()) == (0, "\n".join([*STEPS, ""]))
    assert sorted(result.stdout.splitlines()) == sorted(map(bytes, tmp_path.glob("nomad-gpu-*")))


def test_a_step_is_named_before_it_ends_and_its_tool_s_failure_is_shown(tmp_path):
    begun = STEPS[: STEPS.index("x86_64: installing Python and its libraries") + 1]
    with held_build(tmp_path, at="*--relocate-prefix*") as build:
        assert [build.stderr.readline().rstrip("\n") for _ in begun] == begun
        assert build.poll() is None
        printed, said = let_fail(build, tmp_path)
    assert (build.returncode, printed) == (1, "")
    assert said.startswith("Error: `micromamba create ")
    assert said.endswith(f"failed:\n{COMPLAINT}\n")
