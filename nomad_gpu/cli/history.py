"""The `history` command, which lists what was stopped or changed on this node, or on others."""

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import target_options
from nomad_gpu.cli.views.history import history_lines
from nomad_gpu.cli.views.output import say, show, warn
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.text import plural
from nomad_gpu.workflows.cluster.fleet import find_nodes
from nomad_gpu.workflows.reports.history import history_row, read_fleet_history, rows_for_table


@click.command()
@click.option(
    "--last", type=click.IntRange(min=1), metavar="N", help="Only N of the newest entries."
)
@target_options
@json_option
@pass_context
def history(context: Context, last: int | None, targets: Targets, as_json: bool) -> None:
    """Show what was stopped, cordoned or changed, and why. --json adds the evidence.

    The table skips older routine entries of on-demand GPUs and MPS, so that they bury no others.

    \b
    Examples:
      nomad-gpu history --last 20
      nomad-gpu history --node gpu-07
    """
    if targets:
        nodes = find_nodes(context.viewer, targets)
        rows, warnings = read_fleet_history(context.viewer, nodes)
    else:
        nodes, store = [], context.local.store
        rows, warnings = list(map(history_row, store.whole_history())), []
        if not (rows or store.read_observed().cards or context.block):
            warnings.append(
                "nomad-gpu has not run on this machine, so it has no history. For another node's, "
                "run `nomad-gpu history --node NAME`"
            )
    in_table, skipped = rows_for_table(rows, last)
    lines = history_lines(in_table, with_nodes=len(nodes) > 1)
    show(rows[-last if last else 0 :], as_json, lines, ())
    if skipped and not as_json:
        say(f"This skips {plural(skipped, 'routine line')}. A large --last shows more.")
    if not (as_json or rows or warnings):
        say("Nothing has been stopped or changed.")
    for warning in warnings:  # the JSON is a list, and has no place for them
        warn(warning)
