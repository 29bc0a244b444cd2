import gc
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from click.testing import CliRunner

from nomad_gpu.cli.main import main
from nomad_gpu.nomad import transport
from nomad_gpu.processes import all_pids, read_proc, stat_fields

REPOSITORY = Path(__file__).parents[2]


def nomad_gpu(*arguments, env=None, status=0, stdin=""):
    """Runs the CLI, and checks its exit status.

    It runs in this process, which saves starting Python, unless the test is marked `own_process`.
    From a thread it never does, since the environment and stdout are the whole process's.
    """
    is_alone = threading.current_thread() is threading.main_thread()
    run = run_cli if is_alone else run_cli_in_own_process
    result = run(list(map(str, arguments)), env or {}, stdin)
    assert "Traceback" not in result.stderr, result.stderr
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result


def run_cli_in_own_process(arguments, env, stdin):
    command = [sys.executable, "-m", "nomad_gpu.cli", *arguments]
    return subprocess.run(
        command, env={**os.environ, **env}, input=stdin, capture_output=True, text=True
    )


def run_cli(arguments, env, stdin):
    """The same result, from this process."""
    env = {name: str(value) for name, value in env.items()}
    with _like_a_new_process() as warned, _closing_connections():
        result = CliRunner().invoke(
            main, arguments, stdin, env, catch_exceptions=False, prog_name="nomad-gpu"
        )
    stderr = result.stderr + "".join(f"{each.message}\n" for each in warned)
    return subprocess.CompletedProcess(arguments, result.exit_code, result.stdout, stderr)


@contextmanager
def _like_a_new_process():
    """Keeps logs and warnings from pytest, and undoes what a command does for its short life."""
    root, thresholds = logging.getLogger(), gc.get_threshold()
    handlers, level, on_sigterm = root.handlers, root.level, signal.getsignal(signal.SIGTERM)
    root.handlers = []  # so a warning goes to stderr
    root.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings(record=True) as warned:
            for hidden in (DeprecationWarning, PendingDeprecationWarning, ResourceWarning):
                warnings.simplefilter("ignore", hidden)
            yield warned
    finally:
        root.handlers = handlers
        root.setLevel(level)
        signal.signal(signal.SIGTERM, on_sigterm)
        gc.unfreeze()
        gc.set_threshold(*thresholds)


@contextmanager
def _closing_connections():
    """Closes what a command's exit would. Nomad allows only 100 connections from one address."""
    pool_for, pools = transport._pool_for, []

    def remembered(route):
        pools.append(pool := pool_for(route))
        return pool

    with patch.object(transport, "_pool_for", remembered):
        yield
    for manager in pools:
        of_hosts = [manager.pools[key] for key in manager.pools.keys()]  # noqa: SIM118
        manager.clear()  # which alone closes nothing that an exception still refers to
        for pool in of_hosts:
            pool.close()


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
