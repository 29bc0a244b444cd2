"""The `reset` command."""

import click

from nomad_gpu.cli.context import Context, pass_context
from nomad_gpu.cli.options import DrainFlags, drain_options, gpus_argument, operator_request
from nomad_gpu.cli.views.output import warn
from nomad_gpu.core.requests import Operation
from nomad_gpu.core.selection import ALL, select_known, words_of


@click.command()
@gpus_argument
@drain_options
@pass_context
def reset(
    context: Context, gpus: tuple[str, ...], deadline: float | None, force: bool, yes: bool
) -> None:
    """Drain a GPU (index, UUID or all), reset it, and put it back in service.

    It checks that the GPU answers cleanly afterwards, restores its MIG layout, and clears its
    faults. If this fails or is interrupted, running it again finishes the job.

    \b
    Example:
      nomad-gpu reset 2
    """
    flags = DrainFlags(deadline, force, yes)
    observed = context.local.current_gpus()
    chosen = select_known(observed, gpus)
    if ALL in words_of(gpus):
        usable = [gpu for gpu in observed.listed if gpu.uuid not in context.config.ignored_gpu_ids]
        chosen = usable or chosen
    request = operator_request(Operation.RESET, (gpu.uuid for gpu in chosen))
    flags.run(context.local, request, observed)
    after = context.local.current_gpus()
    left = [(gpu, fault) for gpu in chosen for fault in after.health.of(gpu)]
    for gpu, fault in left:
        warn(f"GPU {gpu.index} still has this: {fault}")
    if left:
        raise SystemExit(1)
