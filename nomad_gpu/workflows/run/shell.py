"""Opens a shell in a running task through Nomad's own CLI, and keeps the task alive meanwhile."""

import shutil
import subprocess
import threading
from contextlib import suppress

from nomad_gpu.cluster.run import shell
from nomad_gpu.cluster.run.wish import TASK
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad.own_job import Attempt, OwnJob
from nomad_gpu.waiting import in_a_thread
from nomad_gpu.workflows.run.ending import BY_SIGNAL


def find_nomad() -> str:
    if path := shutil.which("nomad"):
        return path
    cause = "a shell needs the `nomad` program, which is not on PATH"
    raise RefusedError(cause, fix="install it, or give a command after --")


def open_shell(job: OwnJob, attempt: Attempt) -> int:
    """Returns the shell's exit status. Nomad's CLI has this process's terminal and variables."""
    closed = threading.Event()

    def send_heartbeats() -> None:
        while not closed.wait(shell.BETWEEN_HEARTBEATS):
            with suppress(NomadError):  # the keeper waits for several
                job.signal(attempt, shell.HEARTBEAT)

    in_a_thread(send_heartbeats)
    where = f"-namespace={job.namespace}", f"-task={TASK}", attempt.ID
    with subprocess.Popen([find_nomad(), "alloc", "exec", *where, *shell.SHELL]) as process:
        try:
            status = process.wait()
        finally:
            closed.set()
            process.terminate()  # on which it puts the terminal back as it was
    return status if status >= 0 else BY_SIGNAL - status
