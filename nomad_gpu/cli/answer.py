"""The confirmation and the `--json` output that all commands which change something share."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict

import click

from nomad_gpu.cli.views.output import print_json
from nomad_gpu.cluster.remote.previews import Move, Outcome
from nomad_gpu.errors import RefusedError
from nomad_gpu.text import plural

_MOST_NAMED = 20


@contextmanager
def answered(as_json: bool, fields: Callable[[], Mapping[str, object]]) -> Iterator[None]:
    """With --json, progress goes to standard error, and one object is printed, however it ends."""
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
        print_json({**fields(), "error": error})


@contextmanager
def with_outcome(as_json: bool) -> Iterator[Outcome]:
    """The same for a command on this machine, which fills the outcome in."""
    outcome = Outcome()
    with answered(as_json, lambda: asdict(outcome)):
        yield outcome


def agrees_to_stop(moves: Sequence[Move]) -> bool:
    """Asks the operator. Raises if there is no terminal."""
    count = plural(len(moves), "allocation")
    if not sys.stdin.isatty():
        names = ", ".join(each.shown for each in moves[:_MOST_NAMED])
        if len(moves) > _MOST_NAMED:
            names += ", ..."
        fix = "there is no terminal to ask on. Add --yes to go ahead"
        raise RefusedError(f"this would stop {count}: {names}", fix=fix)
    return click.confirm(f"Stop {count}, as shown above?")
