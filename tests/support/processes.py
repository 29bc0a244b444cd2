import gc
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from nomad_gpu.cli.main import main
from nomad_gpu.processes import all_pids, read_proc, stat_fields

REPOSITORY = Path(__file__).parents[2]


def nomad_gpu(*arguments, env=None, status=0, stdin=""):
    """Run the CLI, and check its exit status."""
    result = run_cli(list(map(str, arguments)), env or {}, stdin)
    assert "Traceback" not in result.stderr, result.stderr
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result


def run_cli(arguments, env, stdin):
    """The result of the CLI in a process of its own."""
    command = [sys.executable, "-m", "nomad_gpu.cli", *arguments]
    return subprocess.run(
        command, env={**os.environ, **env}, input=stdin, capture_output=True, text=True
    )


def run_cli_in_process(arguments, env, stdin):
    """The same result from this process, which saves starting Python. `--fast` uses this."""
    env = {name: str(value) for name, value in env.items()}
    thresholds = gc.get_threshold()
    try:
        result = CliRunner().invoke(main, arguments, stdin, env, catch_exceptions=False)
    finally:  # the CLI tunes the garbage collector for a short life
        gc.unfreeze()
        gc.set_threshold(*thresholds)
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, result.stderr)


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
