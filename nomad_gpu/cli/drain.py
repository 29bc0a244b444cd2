"""The `drain` command."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import (
    DrainFlags,
    drain_options,
    gpus_argument,
    operator_request,
    reason_option,
)
from nomad_gpu.cli.views.output import print_json, say, warn
from nomad_gpu.cli.views.plan import outlook_as_json, show_prospects
from nomad_gpu.core.records import Observed
from nomad_gpu.core.requests import Operation
from nomad_gpu.core.selection import select_known
from nomad_gpu.model import Gpu
from nomad_gpu.text import plural
from nomad_gpu.workflows import lookout
from nomad_gpu.workflows.execution import names_of
from nomad_gpu.workflows.local_node import LocalNode


@click.command()
@gpus_argument
@reason_option
@drain_options
@click.option("--dry-run", is_flag=True, help="Only say where each allocation would go.")
@json_option
@pass_context
def drain(
    context: Context,
    gpus: tuple[str, ...],
    reason: str | None,
    deadline: float | None,
    force: bool,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Cordon a GPU (index, UUID or all), move its allocations, and let go of it.

    A service moves max_parallel at a time, and its replacements are waited for until the deadline.
    If this is interrupted the cordon stays: run it again, or uncordon.

    \b
    Examples:
      nomad-gpu drain 2 --dry-run
      nomad-gpu drain 2 --reason "to be reset"
      nomad-gpu drain all --deadline 1h --yes     # before a driver upgrade
    """
    flags = DrainFlags(deadline, force, yes)
    if as_json and not dry_run:
        raise click.UsageError("--json goes with --dry-run")
    observed = context.local.current_gpus()
    chosen = select_known(observed, gpus)
    if dry_run:
        _show_dry_run(context.local, observed, chosen, as_json)
        return
    request = operator_request(Operation.DRAIN, (gpu.uuid for gpu in chosen))
    earlier = context.local.store.read_intent().cordons
    flags.run(context.local, replace(request, reason=reason or None), observed)
    what = "the driver" if all(gpu in chosen for gpu in observed.listed) else "it"
    indexes = " ".join(str(gpu.index) for gpu in chosen)
    say(f"Drained GPU {indexes}; the plugin no longer holds {what}.")
    for gpu in chosen:
        reasons = earlier[gpu.uuid].reasons if gpu.uuid in earlier else []
        if others := "; ".join(each for each in reasons if each != reason):
            say(f"GPU {gpu.index} also keeps its earlier cordon ({others}).")
    only = f" --reason {shlex.quote(reason)}" if reason else ""
    say(f"To put it back in service: nomad-gpu uncordon {indexes}{only}")


def _show_dry_run(local: LocalNode, observed: Observed, gpus: Sequence[Gpu], as_json: bool) -> None:
    outlook, problem = lookout.of_a_drain(local, observed, gpus)
    if as_json:
        print_json(outlook_as_json(outlook, problem))
    elif outlook or not problem:
        say(f"Draining {names_of(gpus)} would move {plural(len(outlook), 'allocation')}.")
        show_prospects(list(outlook.values()))
    if problem:
        warn(f"some allocations may be unknown: {problem}")
        raise SystemExit(1)
