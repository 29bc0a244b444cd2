"""Options that several commands have in common."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any

import click

from nomad_gpu.cli.context import Context, json_option
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.cluster.remote.commands import LONGEST_DEADLINE, LONGEST_REASON
from nomad_gpu.core.selection import ALL
from nomad_gpu.errors import NomadGpuError
from nomad_gpu.text import parse_duration, printable

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]


def checked_reason(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    text = None if text is None else printable(text.strip())
    if text and len(text) > LONGEST_REASON:
        raise click.BadParameter(f"keep it to {LONGEST_REASON} characters")
    return text


def _duration(ctx: click.Context, parameter: click.Parameter, text: str | None) -> float | None:
    try:
        return None if text is None else min(parse_duration(text), LONGEST_DEADLINE)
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


@dataclass(frozen=True)
class DrainFlags:
    """The values of --deadline, --force and --yes."""

    deadline: float | None
    force: bool
    yes: bool

    def __post_init__(self) -> None:
        if self.force and self.deadline is not None:
            raise click.UsageError("--force means a deadline of now; give only one of the two")


@dataclass(frozen=True)
class Invocation:
    """Where a command is to run, and how to answer. With no targets, it runs on this machine."""

    context: Context
    targets: Targets
    as_json: bool
    max_parallel: int
    skip_unavailable: bool


def _targets(node: tuple[str, ...], node_pool: tuple[str, ...]) -> Targets:
    return Targets(_names(node), _names(node_pool))


def _names(arguments: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(name.strip() for each in arguments for name in each.split(","))
    if "" in names:  # as from a variable that is not set, which must not mean this node
        raise click.UsageError("--node or --node-pool has an empty name")
    return names


def _invocation(
    node: tuple[str, ...],
    node_pool: tuple[str, ...],
    as_json: bool,
    max_parallel: int | None = None,
    skip_unavailable: bool = False,
) -> Invocation:
    targets = _targets(node, node_pool)
    if not targets and (max_parallel or skip_unavailable):
        raise click.UsageError("--max-parallel and --skip-unavailable need --node or --node-pool")
    context = click.get_current_context().obj
    return Invocation(context, targets, as_json, max_parallel or 1, skip_unavailable)


def _as_one(name: str, make: Callable[..., object], *options: Decorator) -> Decorator:
    """Options that reach a command as the one argument `name`, which `make` builds from them."""

    def decorate(command: Callback) -> Callback:
        @wraps(command)
        def with_value(*arguments: object, **values: object) -> object:
            keys = values.keys() & inspect.signature(make).parameters
            own = {key: values.pop(key) for key in keys}
            return command(*arguments, **values, **{name: make(**own)})

        decorated: Callback = with_value
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


drain_options = _as_one(
    "flags",
    DrainFlags,
    click.option(
        "--deadline",
        callback=_duration,
        metavar="DURATION",
        help="When to stop whatever is left, and leave to stop services that have nowhere to go. "
        "Without this or a drain_deadline, those and batch jobs are left running, and the command "
        "fails within 10m.",
    ),
    click.option(
        "--force",
        is_flag=True,
        help="Stop everything now, with no shutdown_delay, and go on even if Nomad cannot say "
        "what is running.",
    ),
    click.option("--yes", "-y", is_flag=True, help="Do not ask before moving allocations."),
)
_TARGET_OPTIONS = (
    click.option(
        "--node",
        multiple=True,
        metavar="NAME_ID_OR_GLOB",
        help="That node, and not this machine. Repeatable.",
    ),
    click.option(
        "--node-pool",
        multiple=True,
        metavar="POOL",
        help="The GPU nodes of that pool, or of all. Repeatable.",
    ),
)
target_options = _as_one("targets", _targets, *_TARGET_OPTIONS)
preview_options = _as_one("call", _invocation, *_TARGET_OPTIONS, json_option)
acting_options = _as_one(
    "call",
    _invocation,
    *_TARGET_OPTIONS,
    click.option(
        "--max-parallel",
        type=click.IntRange(min=1),
        metavar="N",
        help="How many nodes to change at a time.  [default: 1]",
    ),
    click.option(
        "--skip-unavailable",
        is_flag=True,
        help="Leave out nodes that are down, too old or not opted in.",
    ),
    json_option,
)
