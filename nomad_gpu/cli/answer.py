"""The confirmation and the `--json` output that all commands which change something share."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout

import click

from nomad_gpu.cli.views.output import print_json
from nomad_gpu.cluster.remote.previews import Move, Outcome
from nomad_gpu.errors import RefusedError
from nomad_gpu.text import plural
from nomad_gpu.workflows.reports.commands import OutcomeReport

_MOST_NAMED = 20


@contextmanager
def answered(as_json: bool, report: Callable[[str | None], object]) -> Iterator[None]:
    """A context in which --json sends progress to standard error, and always prints the report."""
    if not as_json:
        yield
        return
    error = None
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (click.Abort, KeyboardInterrupt):
        error = "it was called off"
        raise
    except Exception as failure:
        error = str(failure)
        raise
    finally:
        print_json(report(error))


@contextmanager
def with_outcome(as_json: bool) -> Iterator[Outcome]:
    """`answered` for a command on this machine, which fills the outcome in."""
    outcome = Outcome()
    with answered(as_json, lambda error: OutcomeReport(outcome.changed, error, outcome.gpus)):
        yield outcome


def agrees_to_stop(moves: Sequence[Move]) -> bool:
    """Whether the operator agrees to those moves. Raises if there is no terminal."""
    return agrees_to("stop", [each.shown for each in moves])


def agrees_to(verb: str, allocations: Sequence[str]) -> bool:
    """Whether the operator agrees to do that to those allocations. Raises with no terminal."""
    count = plural(len(allocations), "allocation")
    if not sys.stdin.isatty():
        names = ", ".join(allocations[:_MOST_NAMED])
        if len(allocations) > _MOST_NAMED:
            names += ", ..."
        fix = "there is no terminal to ask on. Add --yes to go ahead"
        raise RefusedError(f"this would {verb} {count}: {names}", fix=fix)
    return click.confirm(f"{verb.capitalize()} {count}, as shown above?")
