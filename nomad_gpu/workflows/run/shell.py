"""Opens a shell in a running task through Nomad's own CLI, and keeps the task alive meanwhile."""

import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

from nomad_gpu.cluster.run import shell
from nomad_gpu.cluster.run.wish import TASK
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad.own_job import Attempt, OwnJob
from nomad_gpu.waiting import in_a_thread
from nomad_gpu.workflows.run.ending import BY_SIGNAL

_TRIES = 10
_STDIN = 0


def find_nomad() -> str:
    if path := shutil.which("nomad"):
        return path
    cause = "a shell needs the `nomad` program, which is not on PATH"
    raise RefusedError(cause, fix="install it, or give a command after --")


def open_shell(job: OwnJob, attempt: Attempt, write_error: Callable[[bytes], None]) -> int:
    """Returns the shell's exit status. Nomad's CLI has this process's terminal and variables."""
    closed = threading.Event()

    def send_heartbeats() -> None:
        while not closed.wait(shell.BETWEEN_HEARTBEATS):
            with suppress(NomadError):  # the keeper waits for several
                job.signal(attempt, shell.HEARTBEAT)

    in_a_thread(send_heartbeats)
    command = find_nomad(), "alloc", "exec", f"-namespace={job.namespace}", f"-task={TASK}"
    # Nomad's CLI would ask for a terminal even if its output were a pipe, and then fail.
    has_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
    try_once = _on_a_terminal if has_terminal else partial(_on_a_pipe, write_error)
    try:
        for _ in range(_TRIES):
            if (status := try_once((*command, attempt.ID))) is not None:
                return status if status >= 0 else BY_SIGNAL - status
    finally:
        closed.set()
    cause = f"Nomad closed the shell before it had opened, {_TRIES} times"
    raise RefusedError(cause, fix=f"try again when {attempt.NodeName} is less busy")


def _on_a_terminal(command: Sequence[str]) -> int | None:
    """The exit status, or None if Nomad did not wait for the shell to open."""
    with subprocess.Popen([*command, *shell.ON_A_TERMINAL]) as process:
        try:
            status = process.wait()
        finally:
            process.terminate()  # on which it puts the terminal back as it was
    if status == 0:
        return None
    return 0 if status == shell.ENDED_WELL else status


def _on_a_pipe(write_error: Callable[[bytes], None], command: Sequence[str]) -> int | None:
    """The same. The input is held back until the shell has opened, so that none of it is lost."""
    with subprocess.Popen(
        [*command, *shell.ON_A_PIPE], bufsize=0, stdin=subprocess.PIPE, stderr=subprocess.PIPE
    ) as process:
        try:
            has_opened = _relay(process, write_error)
            status = process.wait()
        finally:
            process.terminate()
    return status if status or has_opened else None


def _relay(process: "subprocess.Popen[bytes]", write_error: Callable[[bytes], None]) -> bool:
    """Copies standard error to its end, and returns whether the shell had opened."""
    errors, to_shell = process.stderr, process.stdin
    if errors is None or to_shell is None:
        return False
    for line in errors:
        if line.rstrip() == shell.OPENED.encode():
            in_a_thread(partial(_feed, to_shell))
            while data := errors.read(65536):
                write_error(data)
            return True
        write_error(line)
    return False


def _feed(to_shell: IO[bytes]) -> None:
    with suppress(OSError, ValueError), to_shell:  # the shell may end before its input does
        while data := os.read(_STDIN, 65536):
            to_shell.write(data)
