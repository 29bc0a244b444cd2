"""The `nodes` command, which shows the fleet with a row for each node."""

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import target_options
from nomad_gpu.cli.views.nodes import nodes_table
from nomad_gpu.cli.views.output import show
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.workflows.cluster.fleet import survey
from nomad_gpu.workflows.reports.fleet import node_rows


@click.command()
@target_options
@json_option
@pass_context
def nodes(context: Context, targets: Targets, as_json: bool) -> None:
    """List the GPU nodes: their models, versions and layouts, what is free, and any trouble.

    It works wherever NOMAD_ADDR and NOMAD_TOKEN reach the cluster.

    \b
    Examples:
      nomad-gpu nodes
      nomad-gpu nodes --node-pool inference --json
    """
    found = survey(context.viewer, targets)
    report = node_rows(found)
    lines = nodes_table(list(zip(found.nodes, report.nodes, strict=True)))
    show(report, as_json, lines, report.warnings)
