"""The `resume` command."""

from collections.abc import Iterator

import click

from nomad_gpu.cli.context import Context, pass_context
from nomad_gpu.cli.options import DrainFlags, drain_options
from nomad_gpu.cli.views.output import say, warn
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.errors import NomadGpuError, RefusedError
from nomad_gpu.workflows import runner
from nomad_gpu.workflows.execution import names_of
from nomad_gpu.workflows.local_node import LocalNode


@click.command()
@drain_options
@pass_context
def resume(context: Context, deadline: float | None, force: bool, yes: bool) -> None:
    """Finish each drain, reset or re-partition that was interrupted on this node.

    It carries out the stored request, whoever made it, so you need not know the original command.
    The request's own deadline starts again, unless you give another.
    To abandon one instead, uncordon its GPU.

    \b
    Example:
      nomad-gpu resume
    """
    flags, local = DrainFlags(deadline, force, yes), context.local
    if not runner.unfinished(local.store):
        say("No interrupted request is stored.")
    failures = []
    for request in _each_unfinished(local):
        try:
            _resume(local, request, flags)
        except NomadGpuError as error:
            failures.append(str(error))
    if failures:
        raise RefusedError("\n".join(failures))


def _each_unfinished(local: LocalNode) -> Iterator[Request]:
    """Reads them afresh before each, since one can be abandoned while another runs."""
    tried: set[tuple[Operation, str]] = set()
    while True:
        for request in runner.unfinished(local.store):
            work = {(request.operation, uuid) for uuid in request.gpus}
            if not work <= tried:
                tried |= work
                yield request
                break
        else:
            return


def _resume(local: LocalNode, request: Request, flags: DrainFlags) -> None:
    observed = local.current_gpus()
    gpus = [gpu for gpu in observed.gpus if gpu.uuid in request.gpus]
    work = f"the {request.operation.value} of {names_of(gpus) if gpus else request.gpus[0]}"
    if request.source is Source.NODE_META and local.config.mig_from_meta:
        warn(f"{work} is left to the plugin, which does what node meta asks for now")
        return
    say(f"Resuming {work} (asked by: {request.source.value})")
    flags.run(local, request, observed, usual_deadline=request.seconds)
    say(f"Finished {work}.")
