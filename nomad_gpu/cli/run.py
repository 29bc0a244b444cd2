"""The `run` command, which runs a command on a GPU as an ordinary batch job."""

import errno
import os
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TextIO

import click

from nomad_gpu.cli import run_options
from nomad_gpu.cli.signals import ending_signals
from nomad_gpu.config import NomadAccess
from nomad_gpu.core.allocations import nomad_command
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.leader_wait import LONGEST_ELECTION
from nomad_gpu.nomad.own_job import OwnJob
from nomad_gpu.nomad.settings import variable
from nomad_gpu.text import printable
from nomad_gpu.waiting import Retry
from nomad_gpu.workflows.run import shell
from nomad_gpu.workflows.run.ending import BY_SIGNAL, ending_of
from nomad_gpu.workflows.run.follow import Follower
from nomad_gpu.workflows.run.output import Output
from nomad_gpu.workflows.run.parts import PartsFollower
from nomad_gpu.workflows.run.submit import Prepared, prepare

_COUNT = click.IntRange(1, 4096)


class _Interrupted(BaseException):
    """A signal has come, or the output has gone in a way that stands for one."""

    def __init__(self, number: int) -> None:
        self.number = number


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--memory",
    callback=run_options.checked_size,
    metavar="SIZE",
    help="At least this much memory of one GPU, such as 20GB.",
)
@click.option("--gpus", type=_COUNT, metavar="N", help="Whole GPUs of one node.  [default: 1]")
@click.option(
    "--nodes",
    type=click.IntRange(1, 1000),
    metavar="N",
    help="Run it on this many nodes at once, each with those GPUs.",
)
@click.option("--model", metavar="GLOB", help='Only on such cards, as in h100 or "a100*80gb".')
@click.option("--image", metavar="IMAGE", help="Run in a container of this image.")
@click.option(
    "--driver",
    type=click.Choice(["docker", "podman", "exec", "raw_exec"]),
    help="[default: docker with an image, and otherwise exec]",
)
@click.option(
    "--time",
    callback=run_options.checked_duration,
    metavar="DURATION",
    help="End it once it has run for this long.",
)
@click.option(
    "--idle-limit",
    callback=run_options.checked_duration,
    metavar="DURATION",
    help="End it once it has left its GPU idle for this long.",
)
@click.option("--priority", type=click.IntRange(1, 32766), metavar="N", help="[default: 50]")
@click.option("--cores", type=_COUNT, metavar="N", help="CPU cores, in place of its part.")
@click.option(
    "--ram",
    "ram_mib",
    callback=run_options.checked_ram,
    metavar="SIZE",
    help="The node's memory, in place of its part.",
)
@click.option(
    "--env",
    "-e",
    multiple=True,
    callback=run_options.checked_env,
    metavar="NAME[=VALUE]",
    help="A variable; with no value, as it is here. Repeatable.",
)
@click.option(
    "--volume",
    "-v",
    "volumes",
    multiple=True,
    callback=run_options.checked_volumes,
    metavar="SOURCE:PATH[:ro]",
    help="Mount a host volume, or a path on the node. Repeatable.",
)
@click.option(
    "--port",
    "-p",
    "ports",
    multiple=True,
    callback=run_options.checked_ports,
    metavar="[NODE_PORT:]PORT",
    help="A port that the command listens on. Repeatable.",
)
@click.option("--name", metavar="NAME", help="For the job's id, in place of the program's name.")
@click.option("--namespace", envvar="NOMAD_NAMESPACE", metavar="NAME", help="[default: default]")
@click.option("--node-pool", metavar="POOL", help="[default: the one with GPUs, or default]")
@click.option("--detach", "-d", is_flag=True, help="Print the job's id, and do not follow it.")
@click.option("--print", "only_print", is_flag=True, help="Print the job as HCL, and run nothing.")
@click.argument("command", nargs=-1)
def run(detach: bool, **flags: Any) -> None:
    """Run a command on a GPU, or with no command, open a shell there.

    It submits a batch job, says why that waits, copies its output, and exits with its status.
    Ctrl-C stops the job. The job gets CPU and memory in proportion to its part of the node's GPUs.
    It works wherever NOMAD_ADDR and NOMAD_TOKEN reach the cluster.

    \b
    Examples:
      nomad-gpu run --memory 10GB -- nvidia-smi
      nomad-gpu run --gpus 2 --model h100 --image my/trainer --time 8h -- python train.py
      nomad-gpu run --nodes 2 --gpus 8 --image my/trainer -- ./train.sh
      nomad-gpu run --memory 20GB --image pytorch/pytorch
      nomad-gpu run --memory 20GB --print -- ./serve > serve.nomad.hcl
    """
    wish = run_options.wish_of(flags)
    if not wish.command and (detach or wish.only_print):
        raise click.UsageError("--detach and --print need a command, after --")
    if not wish.command:
        shell.find_nomad()
    prepared = prepare(_api(wish.namespace), wish)
    for warning in prepared.warnings:
        _say(warning)
    if wish.only_print:
        click.echo(prepared.source.encode(), nl=False)
        return
    job = prepared.job
    try:
        with ending_signals(_interrupt):
            status = _submit_and_stay(prepared, detach)
    except _Interrupted as interruption:
        if interruption.number == signal.SIGHUP and wish.command:
            _say(f"the job carries on. {_how_to_follow(job)}")
        else:
            _stop(job)
        _die_by(interruption.number)
    sys.exit(status)


def _api(namespace: str) -> NomadHttp:
    """The API as Nomad's own CLI reaches it. No job is run with the token of a node's plugin."""
    policy = shlex.join(["nomad-gpu", "policy", "user", namespace])
    fix = f"check --namespace, and set NOMAD_TOKEN to one that has the policy from `{policy}`"
    http = NomadHttp(NomadAccess(), token_fix=fix).waiting_for_leader(LONGEST_ELECTION, _say)
    return http.in_region(variable(os.environ, "NOMAD_REGION"))


def _submit_and_stay(prepared: Prepared, detach: bool) -> int:
    job, wish = prepared.job, prepared.wish
    try:
        prepared.submit()
    except NomadError as error:
        if error.status is None:
            _say(f"Nomad did not answer, so it may have the job. {_how_to_follow(job)}")
        raise
    _say(f"job {job.id} asks for {prepared.choice.described(wish)}")
    if detach:
        _write(sys.stdout, f"{job.id}\n".encode())
        Follower(prepared, _say).settle()
        _say(_how_to_follow(job))
        return 0
    try:
        return _stay_with_parts(prepared) if wish.nodes else _stay(prepared)
    except (NomadError, OSError):
        _say(f"the job may still run. {_how_to_follow(job)}")
        raise


def _stay(prepared: Prepared) -> int:
    follower, status = Follower(prepared, _say), None
    while status is None:
        status = _stay_for_one_start(prepared, follower)
    return status


def _stay_for_one_start(prepared: Prepared, follower: Follower) -> int | None:
    """The exit status, or None if the command was preempted and is to run again."""
    job, wish = prepared.job, prepared.wish
    attempt = follower.await_start()
    _say(f"started on {attempt.NodeName}, as allocation {attempt.ID[:8]}")
    for port, address in job.addresses(attempt).items() if wish.ports else ():
        _say(f"port {port} is at {address}")
    if not wish.command:
        status = shell.open_shell(job, attempt, _writers()["stderr"])
        attempt = follower.refreshed(attempt, 0.5)
        if attempt.has_ended and (remark := ending_of(attempt, wish).remark):
            _say(remark)
        _stop(job)
        return status
    output = Output(job, attempt, _writers(), _say)
    try:
        attempt = follower.copy_output(attempt, output)
    except _Interrupted as interruption:
        if interruption.number not in (signal.SIGINT, signal.SIGTERM):
            raise
        if _stop(job):  # its last words may say where it has saved its work
            follower.copy_output(attempt, output)
        _die_by(interruption.number)
    if follower.runs_again(attempt):
        return None
    status, remark = ending_of(attempt, wish)
    if remark:
        _say(remark)
    return status if output.is_whole else status or 1


def _stay_with_parts(prepared: Prepared) -> int:
    follower = PartsFollower(prepared, _say, _writers())
    try:
        status, remark = follower.await_end()
    except _Interrupted as interruption:
        if interruption.number not in (signal.SIGINT, signal.SIGTERM):
            raise
        if _stop(prepared.job):
            follower.copy_last_output()
        _die_by(interruption.number)
    if remark:
        _say(remark)
    return status if follower.is_whole else status or 1


def _writers() -> dict[str, Callable[[bytes], None]]:
    return {"stdout": partial(_write, sys.stdout), "stderr": partial(_write, sys.stderr)}


def _stop(job: OwnJob) -> bool:
    """Stops the job, and returns whether Nomad has agreed to."""
    try:
        Retry(LONGEST_ELECTION, _say, has_answered=True).ask(job.stop)
    except NomadError as error:
        _say(f"the job could not be stopped: {error}. {_how_to_follow(job)}")
        return False
    _say(f"job {job.id} is stopped")
    return True


def _how_to_follow(job: OwnJob) -> str:
    logs = nomad_command("alloc logs", job.namespace, "-f", "-job", job.id)
    stop = nomad_command("job stop", job.namespace, job.id)
    return f"`nomad-gpu queue` shows it while it waits, `{logs}` follows it, and `{stop}` stops it"


def _say(text: str) -> None:
    with suppress(OSError):  # there may be no terminal any more
        click.echo(f"nomad-gpu: {printable(text)}", err=True)


def _write(stream: TextIO, data: bytes) -> None:
    try:
        stream.buffer.write(data)
        stream.buffer.flush()
    except BrokenPipeError:
        raise _Interrupted(signal.SIGPIPE) from None
    except OSError as error:
        if error.errno == errno.EIO:  # as from a terminal that has hung up
            raise _Interrupted(signal.SIGHUP) from None
        raise


def _interrupt(number: int, frame: object) -> None:
    raise _Interrupted(number)


def _die_by(number: int) -> NoReturn:
    """Ends as the signal would have, so that Ctrl-C also ends a shell's loop around this."""
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    sys.exit(BY_SIGNAL + number)
