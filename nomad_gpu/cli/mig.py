"""The `mig` commands: plan, apply, profiles and export."""

from pathlib import Path
from typing import Any

import click
import yaml
from msgspec.structs import replace

from nomad_gpu.cli.acting import act, one_preview, show_previews
from nomad_gpu.cli.options import (
    Callback,
    Decorator,
    DrainFlags,
    Invocation,
    acting_options,
    complete_gpu,
    drain_options,
    preview_options,
)
from nomad_gpu.cli.views.output import print_json, say, say_all
from nomad_gpu.cli.views.plan import show_plan
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.previews import Preview
from nomad_gpu.core.mig import parted, parted_file
from nomad_gpu.core.mig.layout import parse_request
from nomad_gpu.core.selection import ALL
from nomad_gpu.errors import ConfigError, RefusedError
from nomad_gpu.text import printable
from nomad_gpu.user_files import read_bytes
from nomad_gpu.workflows.reports.commands import OutcomeReport, gpu_profiles, rollout_report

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


def _layout_options(command: Callback) -> Callback:
    options: list[Decorator] = [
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


def _command(
    gpus: tuple[str, ...], layout: str | None, file: Path | None, name: str | None
) -> Command:
    if file is None:
        if layout is None or not gpus or name:
            raise click.UsageError("give --gpu and --layout, or --file and --name")
        try:
            parse_request(layout)
        except RefusedError as error:
            raise click.UsageError(printable(str(error))) from None
        return Command(Action.APPLY, gpus, layout=layout)
    if layout is not None:
        raise click.UsageError("give --layout or --file, not both")
    text = read_bytes(file, parted_file.LARGEST_FILE)
    try:
        entries = parted_file.read_entries(text, name)
    except ConfigError as error:
        raise error.within(str(file)) from None
    return Command(Action.APPLY, gpus or (ALL,), file=printable(str(file)), entries=entries)


@mig.command()
@_layout_options
@preview_options
def plan(call: Invocation, **layout: Any) -> None:
    """Show what `apply` would do, which allocations would move, and where to.

    \b
    Examples:
      nomad-gpu mig plan --gpu 0 --layout 3g.20gb,1g.5gb:3
      nomad-gpu mig plan --node-pool inference --gpu all --layout 1g.10gb:max
    """
    for each in show_previews(call, _command(**layout), show_plan):
        if each.nomad_problem or any(change.in_the_way for change in each.layouts):
            raise SystemExit(1)


@mig.command()
@_layout_options
@drain_options
@acting_options
def apply(call: Invocation, flags: DrainFlags, **layout: Any) -> None:
    """Re-partition, moving only the allocations on instances that go.

    If this is interrupted, running it again finishes the job.

    \b
    Examples:
      nomad-gpu mig apply --gpu all --layout 1g.10gb:max --yes
      nomad-gpu mig apply --gpu 0,1 --layout off
      nomad-gpu mig apply --file config.yaml --name all-balanced --node 'gpu-*' --max-parallel 4
    """
    try:
        command = replace(_command(**layout), deadline=flags.deadline, force=flags.force)
    except ConfigError as error:
        if call.as_json:
            here = OutcomeReport(False, str(error), gpus=[])
            print_json(rollout_report([], str(error)) if call.targets else here)
        raise
    act(call, command, flags.yes)


@mig.command()
@_gpu_option
@preview_options
def profiles(call: Invocation, gpus: tuple[str, ...]) -> None:
    """List each GPU's profiles: how many fit, and how many more beside its present instances.

    \b
    Example:
      nomad-gpu mig profiles --gpu 0
    """
    show_previews(call, Command(Action.PROFILES, gpus or (ALL,)), _show_profiles)


def _show_profiles(found: Preview) -> None:
    for gpu in map(gpu_profiles, found.tables):
        say(f"GPU {gpu.index}  {gpu.name}", "bold")
        headings, rows = ("  PROFILE", "MIB", "PRESENT", "FREE", "MAX"), []
        for each in gpu.profiles:
            cells = f"  {each.name}", each.memory_mib, each.present, each.free, each.max
            rows.append(Row(dict(zip(headings, map(str, cells), strict=True))))
        say_all(table(rows))
        if any(each.memory_is_estimate for each in gpu.profiles):
            say("  Each has at least that memory. This driver tells how much only with MIG on.")


@mig.command()
@_gpu_option
@click.option("--name", default="current", show_default=True, help="The config's name in the file.")
@preview_options
def export(call: Invocation, gpus: tuple[str, ...], name: str) -> None:
    """Print one node's present layouts as a mig-parted file.

    \b
    Example:
      nomad-gpu mig export --name today > layouts.yaml
    """
    tables = one_preview(call, Command(Action.PROFILES, gpus or (ALL,))).tables
    document = parted.export([table.gpu for table in tables], name)
    if call.as_json:
        print_json(document)
    else:
        click.echo(yaml.safe_dump(document, sort_keys=False, default_flow_style=None), nl=False)
