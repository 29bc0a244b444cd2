"""The `reset` command."""

import click

from nomad_gpu.cli.acting import act
from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import (
    DrainFlags,
    RolloutOptions,
    drain_options,
    gpus_argument,
    rollout_options,
)
from nomad_gpu.cluster.remote.commands import Action, Command


@click.command()
@gpus_argument
@drain_options
@rollout_options
@json_option
@pass_context
def reset(
    context: Context,
    gpus: tuple[str, ...],
    flags: DrainFlags,
    options: RolloutOptions,
    as_json: bool,
) -> None:
    """Drain a GPU (index, UUID or all), reset it, and put it back in service.

    It checks that the GPU answers cleanly afterwards, restores its MIG layout, and clears its
    faults. If this fails or is interrupted, running it again finishes the job.

    \b
    Examples:
      nomad-gpu reset 2
      nomad-gpu reset 2 --node gpu-07
    """
    command = Command(Action.RESET, gpus, deadline=flags.deadline, force=flags.force)
    act(context, command, options, as_json, flags.yes)
