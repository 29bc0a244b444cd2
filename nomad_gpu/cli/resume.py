"""The `resume` command."""

import click

from nomad_gpu.cli.context import Context, pass_context
from nomad_gpu.cli.options import DrainFlags, drain_options
from nomad_gpu.cli.views.output import say
from nomad_gpu.workflows import runner
from nomad_gpu.workflows.execution import names_of


@click.command()
@drain_options
@pass_context
def resume(context: Context, deadline: float | None, force: bool, yes: bool) -> None:
    """Finish each drain, reset or re-partition that was interrupted on this node.

    It carries out the stored request, whoever made it, so you need not know the original command.
    To abandon one instead, uncordon its GPU.

    \b
    Example:
      nomad-gpu resume
    """
    flags, local = DrainFlags(deadline, force, yes), context.local
    requests = runner.unfinished(local.store)
    if not requests:
        say("No interrupted request is stored.")
    for request in requests:
        observed = local.current_gpus()
        gpus = names_of([gpu for gpu in observed.gpus if gpu.uuid in request.gpus])
        say(f"Resuming the {request.operation.value} of {gpus} (asked by: {request.source.value})")
        flags.run(local, request, observed)
        say(f"Finished the {request.operation.value} of {gpus}.")
