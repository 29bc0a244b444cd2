"""The `queue` command, which lists the jobs that wait for GPUs, and what is done about each."""

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import prose, show
from nomad_gpu.cli.views.queue import holders_in_the_way, queue_table, teams_table
from nomad_gpu.text import cut_short
from nomad_gpu.workflows.reports.queue import QueueReport, read_queue
from nomad_gpu.workflows.reports.sweeps import folded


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
    lines = list(queue_table(folded(report.waiting), report.now))
    if not (report.waiting or report.unjudged):
        lines = prose(f"No job{_scope(report, only)} is waiting for a GPU.")
    lines += [*holders_in_the_way(report), *teams_table(report.teams)]
    show(report, as_json, lines, report.warnings)


def _scope(report: QueueReport, namespace: str | None) -> str:
    if namespace:
        return f' in namespace "{cut_short(namespace)}"'
    return "" if report.sees_every_namespace else " that this token can see"
