"""The `nodes` command, which shows the fleet with a row for each node."""

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import target_options
from nomad_gpu.cli.views.nodes import nodes_table, row_as_json
from nomad_gpu.cli.views.output import print_json, say_all, warn
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.workflows.cluster.fleet import survey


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
    if as_json:
        print_json({"nodes": list(map(row_as_json, found.nodes)), "warnings": found.warnings})
        return
    if found.nodes:
        say_all(nodes_table(found.nodes))
    for warning in found.warnings:
        warn(warning)
