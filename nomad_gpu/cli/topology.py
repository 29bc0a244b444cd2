"""The `topology` command, which draws this node's NVLinks and NUMA nodes."""

from collections.abc import Iterator

import click
from rich.text import Text

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import prose, show
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.workflows.reports.topology import GpuTopology, TopologyReport, read_topology

_LEGEND = (
    "NV12 is 12 direct NVLinks, and SW18 is 18 through switches. Brackets mark links that are "
    "down, as in MIG mode. Other pairs use PCIe: NODE within a NUMA node, and SYS between two. "
    "An island is a set in which every pair is linked."
)


@click.command()
@json_option
@pass_context
def topology(context: Context, as_json: bool) -> None:
    """Show how this node's GPUs are linked, and which NUMA node each is on.

    \b
    Example:
      nomad-gpu topology
    """
    report = read_topology(context.local)
    show(report, as_json, _lines(report) if report.gpus else (), report.warnings)


def _lines(report: TopologyReport) -> Iterator[Text]:
    rows = []
    for gpu in report.gpus:
        cells = {"GPU": str(gpu.index)} | {str(o.index): _cell(gpu, o) for o in report.gpus}
        sets = {"ISLAND": gpu.island, "NUMA": gpu.numa_node, "CPUS": gpu.cpus, "CLIQUE": gpu.clique}
        cells |= {heading: "-" if value is None else str(value) for heading, value in sets.items()}
        rows.append(Row(cells | {"MODEL": gpu.name + (", in MIG mode" if gpu.mig else "")}))
    yield from table(rows, to_spill=["CLIQUE", "CPUS"], optional=["CLIQUE"])
    yield Text()
    yield from prose(f'{_LEGEND} This node has group_by = "{report.group_by}".', hang=0)


def _cell(gpu: GpuTopology, other: GpuTopology) -> str:
    if gpu is other:
        return "."
    if link := next((peer for peer in gpu.peers if peer.index == other.index), None):
        text = f"{'SW' if link.switched else 'NV'}{link.links}"
        return text if link.up else f"({text})"
    if gpu.numa_node is None or other.numa_node is None:
        return "PCIe"
    return "NODE" if gpu.numa_node == other.numa_node else "SYS"
