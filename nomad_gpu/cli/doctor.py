"""The `doctor` command, which prints the checks and can write a report of the driver's answers."""

from contextlib import suppress
from pathlib import Path

import click
from rich.text import Text

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import print_json, say, say_wrapped, wrapped
from nomad_gpu.errors import ConfigError, RefusedError, StateError
from nomad_gpu.sim.report import read_report
from nomad_gpu.text import printable
from nomad_gpu.workflows.doctor.check import Check, Result
from nomad_gpu.workflows.doctor.report import closed_minors, make_report
from nomad_gpu.workflows.doctor.run import examine
from nomad_gpu.workflows.reports.checks import DoctorReport

_LABELS = {
    Result.OK: ("ok", "green"),
    Result.SKIP: ("skip", "dim"),
    Result.WARN: ("warn", "yellow"),
    Result.FAIL: ("FAIL", "bold red"),
}
_INDENT = 15


@click.command()
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    is_flag=False,
    flag_value="nomad-gpu-report.json",
    help="Also write the driver's answers, with identifiers replaced, for a bug report.",
)
@json_option
@pass_context
def doctor(context: Context, report: Path | None, as_json: bool) -> None:
    """Find out why Nomad does not show a GPU. Exits 1 if a check fails.

    It changes nothing. With no agent running it fails, but still checks all the rest.

    \b
    Examples:
      nomad-gpu doctor
      nomad-gpu doctor --report my-gpus.json
    """
    checks = []
    for check in examine(lambda: context.agent):
        checks.append(check)
        if not as_json:
            _show(check)
    passed = all(check.result is not Result.FAIL for check in checks)
    if as_json:
        print_json(DoctorReport(passed, checks))
    if report:
        _write_report(context, report)
    if not passed:
        raise SystemExit(1)


def _write_report(context: Context, path: Path) -> None:
    if str(path) == "-":
        raise click.UsageError("--report needs a file name")
    if path.is_file() and path.stat().st_size:
        try:
            read_report(path)
        except ConfigError:
            raise RefusedError(
                f"{path} is some other file", fix="give --report a new name"
            ) from None
    closed: set[int] = set()
    with suppress(ConfigError, StateError):  # the checks have said so
        closed = closed_minors(context.local)
    contents = make_report(closed)
    try:
        path.write_bytes(contents + b"\n")
    except OSError as error:
        raise RefusedError(
            f"cannot write {path}: {error.strerror}", fix="give another path"
        ) from None
    click.echo(f"Wrote {printable(str(path))}, with UUIDs and process ids replaced.", err=True)


def _show(check: Check) -> None:
    label, style = _LABELS[check.result]
    first, *rest = wrapped(check.finding, _INDENT)
    say(Text.assemble((f"{label:<5}", style), f"{check.name:<10}", first.lstrip()))
    for line in rest:
        say(line)
    if check.fix:
        say_wrapped(f"Fix: {check.fix}", _INDENT, 5)
