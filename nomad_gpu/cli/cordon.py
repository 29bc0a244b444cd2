"""The `cordon` and `uncordon` commands."""

import click

from nomad_gpu.cli.acting import act
from nomad_gpu.cli.options import (
    Invocation,
    acting_options,
    checked_reason,
    gpus_argument,
    reason_option,
)
from nomad_gpu.cluster.remote.commands import Action, Command


@click.command()
@gpus_argument
@reason_option
@acting_options
def cordon(call: Invocation, gpus: tuple[str, ...], reason: str | None) -> None:
    """Place no new work on a GPU (index, UUID or all). What runs there is left alone.

    \b
    Examples:
      nomad-gpu cordon 2 --reason "fan is failing"
      nomad-gpu cordon 2 --node gpu-07
    """
    act(call, Command(Action.CORDON, gpus, reason or None))


@click.command()
@gpus_argument
@click.option("--reason", callback=checked_reason, help="Lift only what has exactly this reason.")
@acting_options
def uncordon(call: Invocation, gpus: tuple[str, ...], reason: str | None) -> None:
    """Put a cordoned or drained GPU (index, UUID or all) back in service.

    Where the plugin has no access to Nomad's API, this also opens shares that wait for the jobs
    from before a change of config, unless --reason is given.

    \b
    Examples:
      nomad-gpu uncordon 2
      nomad-gpu uncordon all --reason "driver upgrade" --node-pool inference
    """
    if reason == "":  # as from a variable that is not set, which must not lift everything
        raise click.UsageError("--reason is empty; give the cordon's reason, or leave it out")
    act(call, Command(Action.UNCORDON, gpus, reason))
