"""The `queue` command, which lists the jobs that wait for GPUs, and what is done about each."""

from collections import defaultdict
from collections.abc import Sequence

import click
from rich.text import Text

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import prose, show
from nomad_gpu.cli.views.room import in_the_way_lines
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.core.allocations import with_namespace
from nomad_gpu.core.job_terms import ALL_OR_NOTHING
from nomad_gpu.core.on_demand.messages import State
from nomad_gpu.text import age, cut_short, plural
from nomad_gpu.workflows.cluster.teams import TeamReport
from nomad_gpu.workflows.reports.queue import QueueReport, WaitingGroup, folded, read_queue

_MOST_HOLDERS = 5
_STYLES = {State.MAKING: "green", State.UNSUITED: "red", State.BACKED_OFF: "red"}


@click.command()
@click.option("--namespace", metavar="NAME", help="Only this one's jobs.  [default: all]")
@json_option
@pass_context
def queue(context: Context, namespace: str | None, as_json: bool) -> None:
    """List the task groups that wait for GPUs: what each needs, and what is being done about it.

    They are in the order in which on-demand GPUs serve them: by priority, then by their teams'
    shares, and then by age. The children of one job that wait for the same thing share a row.
    Below are the holders in the way of the first few jobs, and what each team holds. It works
    wherever NOMAD_ADDR and NOMAD_TOKEN reach the cluster.

    \b
    Examples:
      nomad-gpu queue
      nomad-gpu queue --namespace research --json
    """
    only = None if namespace in ("", "*") else namespace
    report = read_queue(context.viewer, only, with_findings=True)
    rows = [_row(sweep, report.now) for sweep in folded(report.waiting)]
    lines = list(table(rows, to_spill=["NEEDS", "GROUP", "JOB"]))
    if not (rows or report.unjudged):
        lines = prose(f"No job{_scope(report, only)} is waiting for a GPU.")
    for each in report.waiting:
        if each.in_the_way:
            name = with_namespace(each.namespace, each.job)
            lines += [Text(), *in_the_way_lines(name, each.in_the_way, _MOST_HOLDERS)]
    if report.teams:
        lines += [Text(), *table(list(map(_team_row, report.teams)))]
    show(report, as_json, lines, report.warnings)


def _team_row(team: TeamReport) -> Row:
    def cards(amount: float) -> str:
        return f"{round(amount, 2):g}"

    return Row(
        {
            "TEAM": team.namespace,
            "GPUS HELD": cards(team.held),
            "WAITING FOR": cards(team.waiting),
            "SHARE": "?" if team.share is None else cards(team.share),
            "LIMIT": "-" if team.limit is None else f"{team.limit:g}",
            "WEIGHT": f"{team.weight:g}",
        }
    )


def _scope(report: QueueReport, namespace: str | None) -> str:
    if namespace:
        return f' in namespace "{cut_short(namespace)}"'
    return "" if report.sees_every_namespace else " that this token can see"


def _row(sweep: Sequence[WaitingGroup], now: float) -> Row:
    """The row of one group, or of the same group in several children of one job."""
    first = sweep[0]
    job = first.job if len(sweep) == 1 else f"{first.parent} ({len(sweep)} jobs)"
    cells = {
        "POS": _positions(sweep),
        "JOB": with_namespace(first.namespace, job),
        "GROUP": first.group,
        "PRIORITY": str(first.priority),
        "QUEUED": str(sum(each.queued for each in sweep)),
        "WAITED": age(now - min(each.since for each in sweep)),
        "NEEDS": cut_short(" + ".join(each.in_brief for each in first.devices)),
        "STATUS": _half_placed(sweep) + _status(sweep),
    }
    return Row(cells, _STYLES.get(first.state, "yellow"))


def _positions(sweep: Sequence[WaitingGroup]) -> str:
    """The first and the last place, as in `3-58`, with `?` for those that are not known."""
    places = [str(each.position) for each in sweep if each.position]
    if len(places) < len(sweep):
        places.append("?")
    return "-".join(dict.fromkeys([places[0], places[-1]]))


def _half_placed(sweep: Sequence[WaitingGroup]) -> str:
    """The flag before the status, if any of the jobs has only some of its GPUs."""
    half = [each for each in sweep if each.half_placed]
    if not half:
        return ""
    which = f"{len(half)} of them " if len(sweep) > 1 else ""
    text = f"{which}HALF PLACED, with {sum(each.running for each in half)} running"
    if half[0].all_or_nothing:
        text += f" in spite of {ALL_OR_NOTHING}, so those hold GPUs in vain until the rest start"
    return f"{text}; "


def _status(sweep: Sequence[WaitingGroup]) -> str:
    """The status of the first job in each state."""
    by_state = defaultdict(list)
    for each in sweep:
        by_state[each.state].append(each.status)
    if len(by_state) == 1:
        return sweep[0].status
    return ". ".join(f"{plural(len(some), 'job')}: {some[0]}" for some in by_state.values())
