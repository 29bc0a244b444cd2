"""The `usage` command, which reports GPU-hours held and used, by namespace or job."""

import re
import time
from contextlib import suppress
from datetime import datetime, timezone

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views import hours
from nomad_gpu.cli.views.output import show
from nomad_gpu.cluster.usage.hours import USUAL_PERIOD, Period
from nomad_gpu.text import parse_duration
from nomad_gpu.workflows.usage import from_nomad, from_prometheus
from nomad_gpu.workflows.usage.prometheus import Prometheus

_DAY = 86400
_MOST_DAYS = 400
_DAYS_OR_WEEKS = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([dw])")


@click.command()
@click.option("--prometheus", metavar="URL", help="The server that scrapes the plugin's metrics.")
@click.option("--since", metavar="AGE_OR_DATE", help="The start.  [default: 30 days earlier]")
@click.option("--until", metavar="AGE_OR_DATE", help="The end.  [default: now]")
@click.option(
    "--by",
    type=click.Choice(["namespace", "job", "model", "request"], case_sensitive=False),
    default="namespace",
    show_default=True,
    help="What each row is for. A model has its capacity, and a request its hours waited.",
)
@json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV, and any gaps as warnings.")
@pass_context
def usage(
    context: Context,
    prometheus: str | None,
    since: str | None,
    until: str | None,
    by: str,
    as_json: bool,
    as_csv: bool,
) -> None:
    """Show the GPU-hours that each namespace or job held, and how many of those it used.

    It also shows the capacity of each model, and the hours waited for each request. A MIG instance
    or a share counts as its part of a card. Without --prometheus, this covers only the allocations
    that Nomad still knows. A date is in UTC unless it says otherwise.

    \b
    Examples:
      nomad-gpu usage --by job
      nomad-gpu usage --by request --csv
      nomad-gpu usage --prometheus http://prometheus:9090 --since 30d
      nomad-gpu usage --prometheus "$URL" --since 2026-11-01 --until 2026-12-01 --csv
    """
    if as_json and as_csv:
        raise click.UsageError("give only one of --json and --csv")
    period = _period(since, until)
    holder = "job" if by == "job" else "namespace"
    if prometheus is None:
        account = from_nomad.read_account(context.viewer, period, holder)
    else:
        account = from_prometheus.read_account(Prometheus(prometheus), period, holder)
    if as_csv:
        hours.show_csv(account, by)
    else:
        show(account, as_json, hours.table_lines(account, by), account.warnings)


def _period(since: str | None, until: str | None) -> Period:
    now = time.time()
    end = now if until is None else min(_moment(until, "--until", now), now)
    start = end - USUAL_PERIOD if since is None else _moment(since, "--since", now)
    if start + 1 > end:
        raise click.UsageError("--since must be at least a second before now, and before --until")
    if end - start > _MOST_DAYS * _DAY or start < _DAY:
        raise click.UsageError(f"give a period of at most {_MOST_DAYS} days, after 1970")
    return Period(start, end)


def _moment(text: str, option: str, now: float) -> float:
    """The time that an age such as `1w2d` or a date such as `2026-11-01` stands for."""
    text = text.strip()
    if text.endswith("M"):  # a month to Grafana, and a minute to Nomad
        raise click.BadParameter('give a month as "30d", or a minute as "1m"', param_hint=option)
    with suppress(ValueError):
        in_hours = _DAYS_OR_WEEKS.sub(_as_hours, text.lower().replace(" ", ""))
        return now - parse_duration(in_hours)
    with suppress(ValueError, OverflowError):
        moment = datetime.fromisoformat(text.upper().replace("Z", "+00:00"))
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()
    advice = 'give an age such as "30d" or "12h", or a date such as "2026-11-01"'
    raise click.BadParameter(advice, param_hint=option)


def _as_hours(match: re.Match[str]) -> str:
    return f"{float(match[1]) * (24 if match[2] == 'd' else 168):.4f}h"
