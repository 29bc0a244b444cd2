"""What every step of the build shares: its targets, its progress lines, and running a program."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

PACKAGER = Path(__file__).resolve().parent
REPOSITORY = PACKAGER.parent
VERSION: str = runpy.run_path(str(REPOSITORY / "nomad_gpu/__init__.py"))["__version__"]

# By the name that `uname -m` gives: conda-forge's name, and nfpm's.
CONDA_PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
NFPM_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
ARCHITECTURES = list(CONDA_PLATFORMS)
OLDEST_GLIBC = "2.28"  # that of RHEL 8 and Debian 10


class BuildError(Exception):
    """A failure, whose message gives the cause and the fix."""


def announce(step: str) -> None:
    """Prints that a step begins. It goes to stderr, since stdout lists the files that are built."""
    print(step, file=sys.stderr, flush=True)


def run(*command: str | Path, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    """Runs a program with these extra variables, and returns what it printed."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=os.environ | (env or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        check=False,
    )
    if result.returncode:
        last_lines = (result.stdout + result.stderr).strip().splitlines()[-15:]
        raise BuildError("\n".join([f"`{' '.join(map(str, command))}` failed:", *last_lines]))
    return result.stdout


def micromamba_create(prefix: Path, arch: str, *arguments: str | Path) -> str:
    """Runs `micromamba create` for an architecture, with conda-forge as the only channel."""
    channel = ["--override-channels", "--channel", "conda-forge"]
    target = ["--prefix", str(prefix), "--platform", CONDA_PLATFORMS[arch]]
    env = {"CONDA_OVERRIDE_GLIBC": OLDEST_GLIBC}
    return run("micromamba", "create", "--yes", *channel, *target, *arguments, env=env)


def pip_install(folder: Path, arch: str, *arguments: str | Path) -> str:
    """Runs `pip install` into a folder, with wheels that need no newer glibc than the oldest."""
    newest_minor = int(OLDEST_GLIBC.partition(".")[2])
    tags = [f"manylinux_2_{minor}" for minor in range(newest_minor, 16, -1)] + ["manylinux2014"]
    platforms = [f"--platform={tag}_{arch}" for tag in tags]
    options = ["--quiet", "--only-binary=:all:", "--no-compile", f"--target={folder}", *platforms]
    return run(sys.executable, "-I", "-m", "pip", "install", *options, *arguments)
