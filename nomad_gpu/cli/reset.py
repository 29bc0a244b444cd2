"""The `reset` command."""

import click

from nomad_gpu.cli.acting import act
from nomad_gpu.cli.options import (
    DrainFlags,
    Invocation,
    acting_options,
    drain_options,
    gpus_argument,
)
from nomad_gpu.cluster.remote.commands import Action, Command


@click.command()
@gpus_argument
@drain_options
@acting_options
def reset(call: Invocation, gpus: tuple[str, ...], flags: DrainFlags) -> None:
    """Drain a GPU (index, UUID or all), reset it, and put it back in service.

    It checks that the GPU answers cleanly afterwards, restores its MIG layout, and clears its
    faults. If this fails or is interrupted, running it again finishes the job.

    \b
    Examples:
      nomad-gpu reset 2
      nomad-gpu reset 2 --node gpu-07
    """
    act(call, Command(Action.RESET, gpus, deadline=flags.deadline, force=flags.force), flags.yes)
