"""The `queue` command, which lists the jobs that wait for GPUs, and what is done about each."""

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import prose, show
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.core.allocations import with_namespace
from nomad_gpu.core.on_demand.messages import State
from nomad_gpu.text import age, cut_short
from nomad_gpu.workflows.reports.queue import WaitingGroup, read_queue

_STYLES = {State.MAKING: "green", State.UNSUITED: "red", State.BACKED_OFF: "red"}


@click.command()
@json_option
@pass_context
def queue(context: Context, as_json: bool) -> None:
    """List the task groups that wait for GPUs: what each needs, and what is being done about it.

    They are in the order in which on-demand GPUs serve them: by priority, and then by age. It
    works wherever NOMAD_ADDR and NOMAD_TOKEN reach the cluster.

    \b
    Examples:
      nomad-gpu queue
      nomad-gpu queue --json
    """
    report = read_queue(context.viewer)
    rows = [_row(group, report.now) for group in report.waiting]
    lines = list(table(rows, to_spill=["NEEDS", "GROUP", "JOB"]))
    if not (rows or report.unjudged):
        lines = prose("No job is waiting for a GPU.")
    show(report, as_json, lines, report.warnings)


def _row(group: WaitingGroup, now: float) -> Row:
    cells = {
        "JOB": with_namespace(group.namespace, group.job),
        "GROUP": group.group,
        "PRIORITY": str(group.priority),
        "QUEUED": str(group.queued),
        "WAITED": age(now - group.since),
        "NEEDS": cut_short(" + ".join(each.in_brief for each in group.devices)),
        "STATUS": group.status,
    }
    return Row(cells, _STYLES.get(group.state, "yellow"))
