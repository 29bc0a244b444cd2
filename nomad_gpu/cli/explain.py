"""The `nomad-gpu explain` command."""

import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.job_variables import joined_variables
from nomad_gpu.cli.views.history import with_sender
from nomad_gpu.cli.views.output import print_json, say, say_all, say_wrapped, warn
from nomad_gpu.cli.views.room import in_the_way_lines
from nomad_gpu.cluster.explain.finding import Finding, quoted
from nomad_gpu.cluster.explain.report import Explanation, GroupVerdict
from nomad_gpu.core.allocations import with_namespace
from nomad_gpu.errors import RefusedError
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.job_spec import Spec, as_nomad_reads
from nomad_gpu.text import is_unicode, plural
from nomad_gpu.user_files import read_text
from nomad_gpu.workflows.cluster.explain import explain_job

_LARGEST_FILE = 1 << 20
_MOST_FITS, _MOST_HOLDERS = 8, 16


def _assignments(
    ctx: click.Context, parameter: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    if not all(re.match(r"[\w-]+=", each) for each in given):
        raise click.BadParameter("give NAME=VALUE")
    return dict(each.split("=", 1) for each in given)


@click.command()
@click.argument("job", type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--namespace", envvar="NOMAD_NAMESPACE", help="[default: NOMAD_NAMESPACE, or default]"
)
@click.option("--region", envvar="NOMAD_REGION", help="[default: NOMAD_REGION, or the agent's]")
@click.option(
    "--var", multiple=True, metavar="NAME=VALUE", callback=_assignments, help="Repeatable."
)
@click.option(
    "--var-file",
    multiple=True,
    type=click.Path(path_type=Path),
    help="An HCL or JSON file of variables. Repeatable.",
)
@json_option
@pass_context
def explain(
    context: Context,
    job: str,
    namespace: str | None,
    region: str | None,
    var: dict[str, str],
    var_file: tuple[Path, ...],
    as_json: bool,
) -> None:
    """Say where a job's devices fit, or why they do not. Exits 1 if it cannot be placed.

    JOB is a job's id, a job file in HCL or JSON, or - for standard input. This changes nothing,
    and works wherever NOMAD_ADDR and NOMAD_TOKEN reach the cluster. A job file's own namespace and
    region come before the options. For a job's id, it also says why allocations were stopped.

    \b
    Examples:
      nomad-gpu explain train
      nomad-gpu explain train.nomad.hcl --var size=large
      nomad job run -output train.nomad.hcl | nomad-gpu explain -
    """
    namespace = namespace or "default"
    http = context.cluster.in_region(region) if region else context.cluster
    path = Path(job)
    is_file = job == "-" or (os.path.exists(job) and not path.is_dir())  # noqa: PTH110 (any length)
    ignored_keys: list[str] = []
    if is_file:
        text = read_text(sys.stdin.buffer if job == "-" else path, _LARGEST_FILE)
        var_files = [(str(each), read_text(each, _LARGEST_FILE)) for each in var_file]
        if not text.strip():
            raise RefusedError("the job file is empty")
        if text.lstrip().startswith("{"):
            spec, ignored_keys = as_nomad_reads(_from_json(text))
        else:
            variables, undeclared = joined_variables(text, var_files, var, os.environ)
            spec = jobs.parse(http, text, variables, namespace)
            for name in undeclared:
                warn(f'the job declares no variable "{name}", so `nomad job run` would refuse it')
        spec["Namespace"] = spec.get("Namespace") or namespace
        spec["Region"] = spec.get("Region") or region
    else:
        spec = jobs.fetch(http, job, namespace)
    result = explain_job(http, spec, registered=not is_file)
    ignored = [f"{key} has no effect, as Nomad knows no such key there" for key in ignored_keys]
    result = replace(result, warnings=[*ignored, *result.warnings])
    if as_json:
        print_json(result)
    else:
        _show(result)
    if not result.placeable:
        raise SystemExit(1)


def _from_json(text: str) -> Spec:
    try:
        document = json.loads(text)
        if not is_unicode(json.dumps(document, ensure_ascii=False)):
            raise ValueError("a string in the job is not UTF-8 text")
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"the job is not valid JSON: {error}") from None
    return dict(document)


def _show(result: Explanation) -> None:
    if result.stops:
        say("Allocations that were stopped, for Nomad to replace:", "bold")
        for stop in result.stops:
            name = f"{with_namespace(result.namespace, stop.name)} ({stop.allocation[:8]})"
            say_wrapped(f"{name} on {stop.node}, at {stop.time}", 2, 4)
            say_wrapped(with_sender(stop.reason, stop.evidence or {}), 4, style="yellow")
        say()
    for group in result.groups:
        if group.devices or group.problems or group.warnings or group.scheduler:
            _show_group(group)
    if result.in_the_way:
        say_all(in_the_way_lines(f'job "{result.job}"', result.in_the_way, _MOST_HOLDERS))
        say()
    for warning in result.warnings:
        warn(warning)
    if not any(group.devices for group in result.groups):
        say("The job asks for no NVIDIA device.")
    say(result.summary, "bold green" if result.placeable else "bold red")


def _show_group(group: GroupVerdict) -> None:
    say(f'Group "{group.name}": {plural(group.to_place, "allocation")} to place', "bold")
    for block in group.devices:
        say(f'  Task "{block.task}": device {quoted(block.name)}, count = {block.count}')
        for fit in block.fits[:_MOST_FITS]:
            name = fit.group.split("/", 2)[2]
            free = f"{fit.free} of {fit.total} {'may be free' if fit.may_be_held else 'free'}"
            say_wrapped(f"Fits {name} on {fit.node}: {free}", 4, 2, "green")
        if len(block.fits) > _MOST_FITS:
            say(f"    and {plural(len(block.fits) - _MOST_FITS, 'more group')}", "green")
        for finding in block.problems:
            _show_finding(finding, 4, "red")
    for finding in group.problems:
        _show_finding(finding, 2, "red")
    if group.scheduler and group.room_for in (None, group.to_place):
        problem = "Nomad's scheduler says, of the nodes:"
        if group.devices and group.room_for and "devices" not in " ".join(group.scheduler):
            problem = f"Devices are not what it lacks. {problem}"
        _show_finding(Finding(problem, details=tuple(group.scheduler)), 2, "red")
    for each in group.warnings:
        prefix = f'Warning for task "{each.task}": ' if each.task else "Warning: "
        _show_finding(each, 2, "yellow", prefix)
    if plan := group.on_demand:
        label = "On demand, if it were to wait" if plan.is_forecast else "On demand"
        say_wrapped(f"{label}: {plan.status}.", 2, 2, "green" if plan.serves_all else "yellow")
    say()


def _show_finding(finding: Finding, indent: int, style: str, prefix: str = "") -> None:
    say_wrapped(prefix + finding.problem, indent, style=style)
    for line in finding.details:
        say_wrapped(line, indent + 2, 2)
    if finding.fix:
        say_wrapped(f"Fix: {finding.fix}", indent + 2, 5)
    if finding.changes:
        say_wrapped(f"But: {finding.changes}", indent + 2, 5, "yellow")
