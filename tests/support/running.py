"""Someone who uses `nomad-gpu run` on a real cluster."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE


class User:
    """Someone at a machine with only Nomad's variables and its CLI."""

    def __init__(self, cluster, **env):
        programs = Path(tempfile.mkdtemp(dir=cluster.folder))
        (programs / "nomad").symlink_to(cluster.nomad)
        path = f"{programs}:{os.environ['PATH']}"
        own = {"PATH": path, "LOGNAME": "ann", "SUDO_USER": ""}
        self.env = {**os.environ, **cluster.env, **own, "NOMAD_GPU_CLUSTER": str(cluster.folder)}
        self.env |= env

    def start(self, flags, *command, **options):
        line = [sys.executable, "-m", "nomad_gpu.cli", "run", *flags.split(), *command]
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "bufsize": 0}
        return subprocess.Popen(line, env=self.env, **pipes | options)

    def run(self, flags, *command, status=0, stdin=b""):
        """Its standard output, and its standard error as text."""
        return finish(self.start(flags, *command), status, stdin)


def finish(process, status, stdin=b""):
    out, err = process.communicate(stdin, timeout=120)
    said = err.decode(errors="replace")
    assert (process.returncode, "Traceback" in said) == (status, False), said
    return out, said


def read_until(pipe, text):
    seen = ""
    while text not in seen:
        line = pipe.readline().decode()
        assert line, f"it ended without saying {text!r}:\n{seen}"
        seen += line
    return seen


def job_in(said):
    return re.search(r"job (\S+) asks for", said)[1]


def spec_of(cluster, name, namespace="default"):
    return cluster.api.get(f"/v1/job/{name}", dict, namespace=namespace)
