"""A run of `scripts/package` that stops in one step, so a test can read what it has said so far."""

import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager

from support.processes import REPOSITORY

COMPLAINT = "the channel is out of reach"
_MICROMAMBA = """#!/bin/sh
case "$*" in {at})
  until [ -e {gate} ]; do sleep 0.05; done
  echo {complaint} >&2
  exit 1
esac
exec {real} "$@"
"""


@contextmanager
def held_build(folder, at):
    """The build's process. Its micromamba waits when its arguments match the shell pattern `at`."""
    paths = {"gate": folder / "gate", "real": shutil.which("micromamba") or "false"}
    quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
    (folder / "micromamba").write_text(_MICROMAMBA.format(at=at, complaint=COMPLAINT, **quoted))
    (folder / "micromamba").chmod(0o755)
    options = ["--arch", "x86_64", "--format", "tar", "--output", folder / "dist"]
    with subprocess.Popen(
        [REPOSITORY / "scripts/package", *options],
        env=os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as build:
        try:
            yield build
        finally:
            paths["gate"].touch()


def let_fail(build, folder):
    """The rest of the build's stdout and stderr, once the waiting micromamba has failed."""
    (folder / "gate").touch()
    return build.communicate()
