"""The `mig` commands: plan, apply, profiles and export."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import yaml

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.inputs import read_bytes
from nomad_gpu.cli.options import DrainFlags, F, complete_gpu, drain_options, operator_request
from nomad_gpu.cli.views.output import print_json, print_table, say, warn
from nomad_gpu.cli.views.plan import plan_as_json, show_plan
from nomad_gpu.core.mig import parted
from nomad_gpu.core.mig.layout import (
    LayoutRequest,
    device_counts,
    most_that_fit,
    parse_request,
    room_beside,
)
from nomad_gpu.core.requests import Operation
from nomad_gpu.core.selection import ALL, select
from nomad_gpu.errors import ConfigError, RefusedError
from nomad_gpu.model import Gpu
from nomad_gpu.text import printable
from nomad_gpu.workflows import patience
from nomad_gpu.workflows.mig_plan import Chooser, MigGpu, by_selection, make_plan, read_tables

_gpu_option = click.option(
    "--gpu",
    "gpus",
    multiple=True,
    metavar="GPU",
    shell_complete=complete_gpu,
    help="An index, a UUID or all. Repeatable.",
)


@click.group()
def mig() -> None:
    """Switch GPUs between whole and MIG, or to another layout."""


def _layout_options(command: F) -> F:
    options: list[Callable[[F], F]] = [
        _gpu_option,
        click.option(
            "--layout", help="off, or PROFILE[:COUNT] joined by commas. COUNT may be max."
        ),
        click.option("--file", type=click.Path(path_type=Path), help="A mig-parted YAML file."),
        click.option("--name", help="Which of the file's configs."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _chooser(
    context: Context, gpus: tuple[str, ...], layout: str | None, file: Path | None, name: str | None
) -> Chooser:
    if file is None:
        if layout is None or not gpus or name:
            raise click.UsageError("give --gpu and --layout, or --file and --name")
        try:
            request = parse_request(layout)
        except RefusedError as error:
            raise click.UsageError(printable(str(error))) from None
        return by_selection(context.local, gpus, request)
    if layout is not None:
        raise click.UsageError("give --layout or --file, not both")
    return _from_file(context, file, name, gpus or (ALL,))


def _from_file(context: Context, file: Path, name: str | None, words: Sequence[str]) -> Chooser:
    text = read_bytes(file, parted.LARGEST_FILE)

    def choose(gpus: Sequence[Gpu]) -> dict[str, LayoutRequest]:
        usable = [
            gpu for gpu in select(gpus, words) if gpu.uuid not in context.config.ignored_gpu_ids
        ]
        try:
            requests = parted.read_requests(text, name, usable)
        except ConfigError as error:
            raise error.within(str(file)) from None
        if left := [str(g.index) for g in usable if g.mig_capable and g.uuid not in requests]:
            warn(f"no entry in {file} matches GPU {', '.join(left)}, which is left as it is")
        return requests

    return choose


@mig.command()
@_layout_options
@json_option
@pass_context
def plan(context: Context, /, as_json: bool, **layout: Any) -> None:
    """Show what `apply` would do, which allocations would move, and where to.

    \b
    Example:
      nomad-gpu mig plan --gpu 0 --layout 3g.20gb,1g.5gb:3
    """
    result = make_plan(context.local, _chooser(context, **layout), patience.SHORT)
    if as_json:
        print_json(plan_as_json(result))
    else:
        show_plan(result)
    if result.nomad.problem or any(each.obstacles or each.open_by for each in result.gpus):
        raise SystemExit(1)


@mig.command()
@_layout_options
@drain_options
@pass_context
def apply(
    context: Context, /, deadline: float | None, force: bool, yes: bool, **layout: Any
) -> None:
    """Re-partition, moving only the allocations on instances that go.

    If this is interrupted, running it again finishes the job.

    \b
    Examples:
      nomad-gpu mig apply --gpu all --layout 1g.10gb:max --yes
      nomad-gpu mig apply --gpu 0,1 --layout off
      nomad-gpu mig apply --file config.yaml --name all-balanced
    """
    flags = DrainFlags(deadline, force, yes)
    choose = _chooser(context, **layout)
    observed = context.local.current_gpus()
    layouts = dict(choose(observed.listed))
    request = replace(operator_request(Operation.REPARTITION, layouts), layouts=layouts)
    flags.run(context.local, request, observed)


def _tables(context: Context, gpus: tuple[str, ...]) -> list[MigGpu]:
    _, tables = read_tables(context.local, by_selection(context.local, gpus or (ALL,), ()))
    return [table for table, _ in tables]


@mig.command()
@_gpu_option
@json_option
@pass_context
def profiles(context: Context, gpus: tuple[str, ...], as_json: bool) -> None:
    """List each GPU's profiles: how many fit, and how many more beside its present instances.

    \b
    Example:
      nomad-gpu mig profiles --gpu 0
    """
    described: list[dict[str, Any]] = [
        {
            "index": table.gpu.index,
            "uuid": table.gpu.uuid,
            "name": table.gpu.name,
            "profiles": [
                {
                    "name": profile.name,
                    "memory_mib": profile.memory_mib,
                    "present": device_counts(table.gpu.partitions)[profile.name],
                    "free": room_beside(table.gpu.partitions, table.profiles, profile),
                    "max": most_that_fit(table.profiles, Counter(), profile.name),
                }
                for profile in table.profiles
            ],
        }
        for table in _tables(context, gpus)
    ]
    if as_json:
        print_json({"gpus": described})
        return
    for gpu in described:
        say(f"GPU {gpu['index']}  {gpu['name']}", "bold")
        rows = [[f"  {row['name']}", *map(str, list(row.values())[1:])] for row in gpu["profiles"]]
        print_table(("  PROFILE", "MIB", "PRESENT", "FREE", "MAX"), rows)


@mig.command()
@_gpu_option
@click.option("--name", default="current", show_default=True, help="The config's name in the file.")
@json_option
@pass_context
def export(context: Context, gpus: tuple[str, ...], name: str, as_json: bool) -> None:
    """Print the present layouts as a mig-parted file.

    \b
    Example:
      nomad-gpu mig export --name today > layouts.yaml
    """
    document = parted.export([table.gpu for table in _tables(context, gpus)], name)
    if as_json:
        print_json(document)
    else:
        click.echo(yaml.safe_dump(document, sort_keys=False, default_flow_style=None), nl=False)
