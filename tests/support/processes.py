import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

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


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def children(pid, running=""):
    """The live children of a process whose command line contains `running`."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = stat.read_text().rpartition(")")[2].split()[:2]
            command = stat.with_name("cmdline").read_text()
            if int(parent) == pid and state != "Z" and running in command:
                found.append(int(stat.parent.name))
    return found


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
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, UnicodeDecodeError):
            running = (folder / "cmdline").read_text().startswith(command)
            if running and variable in (folder / "environ").read_text():
                found.append(int(folder.name))
    return found
