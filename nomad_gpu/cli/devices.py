"""The `devices` command, which shows a node's GPUs or the cluster's capacity."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing

import click
from rich.cells import cell_len
from rich.text import Text

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.options import target_options
from nomad_gpu.cli.views.gpus import full, node_lines
from nomad_gpu.cli.views.idle import idle_jobs
from nomad_gpu.cli.views.output import prose, show, warn
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.cluster.fleet.room import Capacity
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.sized_types import sized_type
from nomad_gpu.workflows.cluster.fleet import survey
from nomad_gpu.workflows.overview import Observer
from nomad_gpu.workflows.reports.fleet import capacity_report, read_gpus
from nomad_gpu.workflows.reports.gpus import local_gpus

_SPARE = "SPARE is not held. A job that asks for another name gets it once it is remade."
_ASIDE = "ASIDE is in good order, and is being reshaped or kept for a job that waits."
_OUT = (
    "OUT is cordoned, faulty, or on a node that takes no work, and is also USED while a job holds "
    "it. `nomad-gpu health --cluster` says why."
)


@click.command()
@click.option("--cluster", is_flag=True, help="Sum free and used capacity over all nodes.")
@target_options
@json_option
@pass_context
def devices(context: Context, cluster: bool, targets: Targets, as_json: bool) -> None:
    """Show each GPU: its slices, memory, health, ids, and who holds it.

    \b
    Examples:
      nomad-gpu devices
      nomad-gpu devices --node gpu-07
      nomad-gpu devices --cluster
      nomad-gpu devices --json | jq -r '.gpus[].devices[].uuid'
    """
    if cluster:
        found = survey(context.viewer, targets)
        summed = capacity_report(found)
        lines = _capacity_lines(summed.capacity, idle_jobs(found.nodes))
        show(summed, as_json, lines, summed.warnings)
    elif targets:
        report = read_gpus(context.viewer, targets)
        lines = (line for node in report.nodes for line in node_lines(node))
        show(report, as_json, lines, report.warnings)
    else:
        show_once(context, as_json, with_ids=True)


def show_once(context: Context, as_json: bool, with_ids: bool) -> None:
    """Prints this node's GPUs as they are now. Exits 1 if one cannot be read."""
    with closing(Observer(context.local)) as observer:
        report = local_gpus(observer.look())
    show(report, as_json, full(report.gpus, with_ids), report.warnings)
    if not (report.gpus or as_json):
        warn("the driver lists no usable GPU. For other nodes, run `nomad-gpu nodes`")
    if not report.all_read:
        raise SystemExit(1)


def _capacity_lines(sums: Sequence[Capacity], idle: str) -> Iterator[Text]:
    """A table for each type of device, and what its columns mean."""
    width, tables = max([28, *(len(each.name) for each in sums)]), defaultdict(list)
    for each in sums:
        tables[f"{VENDOR}/{each.type}, in {each.unit.replace('MiB', 'GiB')}"].append(each)
    for title, members in tables.items():
        rows, heading_of_names = [], title
        if cell_len(title) > width + 2:  # it has a long label
            yield from prose(title, "bold")
            heading_of_names = ""
        for each in members:
            amounts = {"TOTAL": each.total, "USED": each.used, "FREE": each.free}
            if any(other.spare for other in sums):
                amounts["SPARE"] = each.spare
            amounts |= {"ASIDE": each.set_aside, "OUT": each.out_of_service}
            if any(other.unknown for other in sums):
                amounts["UNKNOWN"] = each.unknown
            cells = {heading_of_names: f"  {each.name:<{width}}", "NODES": str(each.nodes)}
            cells |= {heading: _amount(each, amount) for heading, amount in amounts.items()}
            rows.append(Row(cells))
        yield from table(rows)
    for each in sums:
        if held := each.out_of_service_in_use:
            amount = _amount(each, held) + (" GiB" if each.unit == "MiB" else "")
            yield from prose(f"{_name(each)}: jobs still hold {amount} of what is OUT.", "yellow")
    if any(each.spare for each in sums):
        yield from prose(_SPARE)
    if any(each.set_aside for each in sums):
        yield from prose(_ASIDE)
    if any(each.out_of_service for each in sums):
        yield from prose(_OUT)
    if idle:
        note = f"USED includes what these jobs hold idle: {idle}. `nomad-gpu nodes` says where."
        yield from prose(note, "yellow")


def _name(row: Capacity) -> str:
    return f"{row.type} on {row.name}" if sized_type(row.type) else row.name


def _amount(row: Capacity, amount: int) -> str:
    """A cell, with memory in GiB."""
    return f"{round(amount / 1024, 1):g}" if row.unit == "MiB" else str(amount)
