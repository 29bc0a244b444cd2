"""Options that the commands which take GPUs out of service have in common."""

import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import click

from nomad_gpu.cli.context import Context
from nomad_gpu.cli.views.plan import show_plan, show_prospects
from nomad_gpu.core.records import Observed
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.core.scheduling.outlook import Prospect
from nomad_gpu.core.selection import ALL
from nomad_gpu.errors import NomadGpuError, RefusedError
from nomad_gpu.text import parse_duration, plural, printable
from nomad_gpu.workflows import runner
from nomad_gpu.workflows.execution import Hooks
from nomad_gpu.workflows.local_node import LocalNode

F = TypeVar("F", bound=Callable[..., Any])

_LONGEST_REASON = 200


def checked_reason(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    if text and len(text) > _LONGEST_REASON:
        raise click.BadParameter(f"keep it to {_LONGEST_REASON} characters")
    return None if text is None else printable(text.strip())


def _duration(ctx: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else parse_duration(text)
    except ValueError:
        raise click.BadParameter('give a duration with a unit, such as "30s" or "5m"') from None


def complete_gpu(ctx: click.Context, parameter: click.Parameter, begun: str) -> list[str]:
    """The GPUs that Tab offers. They are the stored ones, since Tab must not wait."""
    words = [ALL]
    with suppress(NomadGpuError):
        gpus = Context(ctx.find_root().params.get("paths") or ()).local.store.read_observed().gpus
        words += [gpu.uuid if begun.startswith("G") else str(gpu.index) for gpu in gpus]
    return [word for word in words if word.startswith(begun)]


gpus_argument = click.argument(
    "gpus", metavar="GPU...", nargs=-1, required=True, shell_complete=complete_gpu
)
reason_option = click.option(
    "--reason", callback=checked_reason, help="Shown in `nomad node status`."
)


def drain_options(command: F) -> F:
    """Adds --deadline, --force and --yes."""
    options = [
        click.option(
            "--deadline",
            callback=_duration,
            metavar="DURATION",
            help="When to stop whatever is left.  [default: drain_deadline]",
        ),
        click.option(
            "--force",
            is_flag=True,
            help="Stop everything now, with no shutdown_delay, and go on even if Nomad cannot say "
            "what is running.",
        ),
        click.option("--yes", "-y", is_flag=True, help="Do not ask before stopping allocations."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@dataclass(frozen=True)
class DrainFlags:
    """The values of --deadline, --force and --yes, with which an operator runs a request."""

    deadline: float | None
    force: bool
    yes: bool

    def __post_init__(self) -> None:
        if self.force and self.deadline is not None:
            raise click.UsageError("--force means a deadline of now; give only one of the two")

    def run(
        self,
        local: LocalNode,
        request: Request,
        observed: Observed,
        usual_deadline: float | None = None,
    ) -> None:
        """Runs a request, and asks before it stops anything.

        The deadline is that of the flags, or else `usual_deadline`, or else the config's.
        """
        if self.force:
            seconds = 0.0
        elif self.deadline is not None:
            seconds = self.deadline
        elif usual_deadline is not None:
            seconds = usual_deadline
        else:
            seconds = local.config.drain_deadline
        request = replace(request, seconds=seconds, force=self.force)
        was_planned = request.operation is Operation.REPARTITION  # the plan has the prospects
        runner.run(local, request, observed, Hooks(show_plan, partial(self._confirm, was_planned)))

    def _confirm(self, were_shown: bool, prospects: Sequence[Prospect]) -> None:
        if not were_shown:
            show_prospects(prospects)
        if self.yes:
            return
        count = plural(len(prospects), "allocation")
        if not sys.stdin.isatty():
            names = ", ".join(str(each.allocation) for each in prospects)
            fix = "there is no terminal to ask on. Add --yes to go ahead"
            raise RefusedError(f"this would stop {count}: {names}", fix=fix)
        question = f"Stop {count}, for Nomad to replace?"
        if stranded := sum(not each.has_place for each in prospects):
            question = f"Stop {count}, of which {stranded} may have nowhere to go?"
        click.confirm(question, abort=True)


def operator_request(operation: Operation, gpus: Iterable[str]) -> Request:
    return Request(operation, tuple(gpus), Source.OPERATOR, may_stop=True)
