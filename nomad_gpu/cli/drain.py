"""The `drain` command."""

import click

from nomad_gpu.cli.acting import act, show_previews
from nomad_gpu.cli.options import (
    DrainFlags,
    Invocation,
    acting_options,
    drain_options,
    gpus_argument,
    reason_option,
)
from nomad_gpu.cli.views.output import say
from nomad_gpu.cli.views.plan import show_moves, warn_of_unknown
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.previews import Preview
from nomad_gpu.text import plural
from nomad_gpu.workflows.execution import names_of


@click.command()
@gpus_argument
@reason_option
@drain_options
@click.option("--dry-run", is_flag=True, help="Only say where each allocation would go.")
@acting_options
def drain(
    call: Invocation, gpus: tuple[str, ...], reason: str | None, flags: DrainFlags, dry_run: bool
) -> None:
    """Cordon a GPU (index, UUID or all), move its allocations, and let go of it.

    A service moves max_parallel at a time, once there is room for it, and batch jobs are left to
    finish. If this fails or is interrupted the cordon stays: run it again, or uncordon.

    \b
    Examples:
      nomad-gpu drain 2 --dry-run
      nomad-gpu drain 2 --reason "to be reset"
      nomad-gpu drain all --node gpu-07 --deadline 1h --yes     # before a driver upgrade
    """
    command = Command(Action.DRAIN, gpus, reason or None, flags.deadline, flags.force)
    if not dry_run:
        act(call, command, flags.yes)
        return
    plans = show_previews(call, command, _show_dry_run)
    for plan in plans if call.as_json else ():
        warn_of_unknown(plan)
    if any(plan.nomad_problem for plan in plans):
        raise SystemExit(1)


def _show_dry_run(plan: Preview) -> None:
    if plan.moves or not plan.nomad_problem:
        say(f"Draining {names_of(plan.gpus)} would move {plural(len(plan.moves), 'allocation')}.")
        show_moves(plan.moves)
    warn_of_unknown(plan)
