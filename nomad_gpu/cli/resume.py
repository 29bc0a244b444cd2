"""The `resume` command."""

from dataclasses import replace

import click

from nomad_gpu.cli.acting import hooks_for
from nomad_gpu.cli.answer import with_outcome
from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import DrainFlags, drain_options
from nomad_gpu.cli.views.output import say, warn
from nomad_gpu.cluster.remote.previews import Outcome
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.errors import NomadGpuError, RefusedError
from nomad_gpu.workflows import runner
from nomad_gpu.workflows.commands.perform import noting_changes
from nomad_gpu.workflows.execution import names_of
from nomad_gpu.workflows.local_node import LocalNode


@click.command()
@drain_options
@json_option
@pass_context
def resume(context: Context, flags: DrainFlags, as_json: bool) -> None:
    """Finish each drain, reset or re-partition that was interrupted on this node.

    It carries out the stored request, whoever made it, so you need not know the original command.
    The request's own deadline starts again, unless you give another.
    To abandon one instead, uncordon its GPU.

    \b
    Example:
      nomad-gpu resume
    """
    with with_outcome(as_json) as outcome:
        _resume_all(context.local, flags, outcome)


def _resume_all(local: LocalNode, flags: DrainFlags, outcome: Outcome) -> None:
    if not runner.unfinished(local.store):
        say("No interrupted request is stored.")
        if not local.store.read_observed().cards:
            warn(
                "this machine has no known GPU. On another node, run the command again with --node"
            )
    failures = []
    tried: set[tuple[Operation, str]] = set()
    # They are read afresh before each, since one can be abandoned while another runs.
    while left := [each for each in runner.unfinished(local.store) if _work_of(each) - tried]:
        tried |= _work_of(left[0])
        try:
            _resume(local, left[0], flags, outcome)
        except NomadGpuError as error:
            failures.append(str(error))
    if failures:
        raise RefusedError("\n".join(failures))


def _work_of(request: Request) -> set[tuple[Operation, str]]:
    return {(request.operation, uuid) for uuid in request.gpus}


def _resume(local: LocalNode, request: Request, flags: DrainFlags, outcome: Outcome) -> None:
    observed = local.current_gpus()
    gpus = [gpu for gpu in observed.gpus if gpu.uuid in request.gpus]
    work = f"the {request.operation.value} of {names_of(gpus) if gpus else request.gpus[0]}"
    if request.source is Source.NODE_META and local.config.mig_from_meta:
        warn(f"{work} is left to the plugin, which does what node meta asks for now")
        return
    say(f"Resuming {work} (asked by: {request.source.value})")
    request = replace(request, force=flags.force)
    if flags.force or flags.deadline is not None:
        request = replace(request, seconds=flags.deadline or 0.0, stops_at_deadline=True)
    hooks = hooks_for(flags.yes, shows_plan=request.operation is Operation.REPARTITION)
    with noting_changes(local, gpus, outcome):
        runner.run(local, request, observed, hooks)
    say(f"Finished {work}.")
