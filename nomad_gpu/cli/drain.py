"""The `drain` command."""

from dataclasses import replace

import click

from nomad_gpu.cli.context import Context, pass_context
from nomad_gpu.cli.options import (
    DrainFlags,
    drain_options,
    gpus_argument,
    operator_request,
    reason_option,
)
from nomad_gpu.cli.views.output import say
from nomad_gpu.core.requests import Operation
from nomad_gpu.core.selection import select_known


@click.command()
@gpus_argument
@reason_option
@drain_options
@pass_context
def drain(
    context: Context,
    gpus: tuple[str, ...],
    reason: str | None,
    deadline: float | None,
    force: bool,
    yes: bool,
) -> None:
    """Cordon a GPU (index, UUID or all), move its allocations, and let go of it.

    If this is interrupted the cordon stays: run it again, or uncordon.

    \b
    Examples:
      nomad-gpu drain 2 --reason "to be reset"
      nomad-gpu drain all --deadline 1h --yes     # before a driver upgrade
    """
    flags = DrainFlags(deadline, force, yes)
    observed = context.local.current_gpus()
    chosen = select_known(observed, gpus)
    request = operator_request(Operation.DRAIN, (gpu.uuid for gpu in chosen))
    flags.run(context.local, replace(request, reason=reason), observed)
    what = "the driver" if all(gpu in chosen for gpu in observed.listed) else "it"
    indexes = " ".join(str(gpu.index) for gpu in chosen)
    say(f"Drained GPU {indexes}; the plugin no longer holds {what}.")
    say(f"To put it back in service: nomad-gpu uncordon {indexes}")
