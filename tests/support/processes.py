import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from nomad_gpu.processes import all_pids, read_proc, stat_fields

REPOSITORY = Path(__file__).parents[2]


def nomad_gpu(*arguments, env=None, status=0, stdin=""):
    """Run the CLI, and check its exit status."""
    command = [sys.executable, "-m", "nomad_gpu.cli", *map(str, arguments)]
    result = subprocess.run(
        command, env={**os.environ, **(env or {})}, input=stdin, capture_output=True, text=True
    )
    assert "Traceback" not in result.stderr, result.stderr
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result


def _live_parent(pid):
    """The parent of a process, or None if the process has ended."""
    fields = stat_fields(pid)
    if not fields or fields[0] == "Z":
        return None
    return int(fields[1])


def is_running(pid):
    return _live_parent(pid) is not None


def children(pid, running=""):
    """The live children of a process whose command line contains `running`."""
    family = [each for each in all_pids() if _live_parent(each) == pid]
    return [each for each in family if running in read_proc(each, "cmdline")]


def shell_files():
    """The files that a tiny root needs to run a shell, as {file on this host: path inside}."""
    files = {}
    for name in ("sh", "env", "ls", "sleep"):
        path = shutil.which(name, path="/bin:/usr/bin")
        files[os.path.realpath(path)] = f"/bin/{name}"
        libraries = subprocess.run(["ldd", path], capture_output=True, text=True).stdout
        files |= {os.path.realpath(lib): lib for lib in re.findall(r"/\S+", libraries)}
    return files


def processes_with(command, variable):
    named = [pid for pid in all_pids() if read_proc(pid, "cmdline").startswith(command)]
    return [pid for pid in named if variable in read_proc(pid, "environ")]
