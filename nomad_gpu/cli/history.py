"""The `history` command, which lists what was stopped or changed on this node, or on others."""

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import target_options
from nomad_gpu.cli.views.history import entry_as_json, entry_as_row
from nomad_gpu.cli.views.output import print_json, say, say_all, warn
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.workflows.cluster.fleet import find_nodes
from nomad_gpu.workflows.remote.history import read_histories


@click.command()
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Only the newest N entries.")
@target_options
@json_option
@pass_context
def history(context: Context, last: int | None, targets: Targets, as_json: bool) -> None:
    """Show what was stopped, cordoned or changed, and why. --json adds the evidence.

    \b
    Examples:
      nomad-gpu history --last 20
      nomad-gpu history --node gpu-07
    """
    if targets:
        _show_remote(context, targets, last, as_json)
        return
    store = context.local.store
    entries = store.whole_history()[-last if last else 0 :]
    has_gpus = entries or store.read_observed().cards or context.block
    if as_json:
        print_json([entry_as_json(entry) for entry in entries])
    elif has_gpus:
        _show([entry_as_row(entry) for entry in entries])
    if not has_gpus:
        warn(
            "nomad-gpu has not run on this machine, so it has no history. For another node's, "
            "run `nomad-gpu history --node NAME`"
        )


def _show_remote(context: Context, targets: Targets, last: int | None, as_json: bool) -> None:
    nodes = find_nodes(context.viewer, targets)
    histories = list(zip(nodes, read_histories(context.viewer, nodes), strict=True))
    found = [(entry, node) for node, known in histories for entry in known.entries]
    found = sorted(found, key=lambda each: each[0].time)[-last if last else 0 :]
    gaps: dict[str, list[str]] = {}
    for node, known in histories:
        if known.gap:
            gaps.setdefault(known.gap, []).append(node.name)
    if as_json:
        print_json(
            [entry_as_json(e) | {"node": node.name, "node_id": node.id} for e, node in found]
        )
    elif found or not gaps:
        _show([entry_as_row(e, node.name if len(nodes) > 1 else None) for e, node in found])
    for gap, names in gaps.items():
        warn(f"{', '.join(names)}: {gap}")


def _show(rows: list[Row]) -> None:
    if rows:
        say_all(table(rows, to_spill=["SUBJECT"]))
    else:
        say("Nothing has been stopped or changed.")
