"""The `topology` command, which draws this node's NVLinks and NUMA nodes."""

from typing import Any

import click

from nomad_gpu.cli.context import Context, json_option, pass_context
from nomad_gpu.cli.views.output import print_json, say, say_all, say_wrapped, warn
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.core.topology.sets import Topology
from nomad_gpu.core.topology.warnings import link_problems
from nomad_gpu.model import SWITCH, Device, Gpu
from nomad_gpu.nvidia.driver_files import cpus_of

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
    observed, config = context.local.current_gpus(), context.local.config
    gpus, known = observed.listed, observed.topology
    if as_json:
        described = [_describe(gpu, gpus, known) for gpu in gpus]
        print_json({"group_by": config.group_by, "gpus": described})
        return
    if not gpus:
        warn("the driver lists no usable GPU")
        return
    rows = [_row(gpu, gpus, known) for gpu in gpus]
    say_all(table(rows, to_spill=[name for name in ("CLIQUE", "CPUS") if name in rows[0].cells]))
    say("")
    say_wrapped(f'{_LEGEND} This node has group_by = "{config.group_by}".', 0, 0)
    for problem in link_problems(observed, config):
        warn(str(problem))


def _link(gpu: Gpu, other: Gpu, known: Topology) -> dict[str, Any] | None:
    if gpu == other or not (path := known.path(gpu.uuid, other.uuid)):
        return None
    return {
        "index": other.index,
        "links": min(wire.links for wire in path),
        "switched": SWITCH in path[0].ends,
        "up": not (gpu.mig_enabled or other.mig_enabled or any(wire.is_down for wire in path)),
    }


def _describe(gpu: Gpu, gpus: list[Gpu], known: Topology) -> dict[str, Any]:
    return {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "name": Device(gpu).name,
        "pci_bus_id": gpu.pci_bus_id,
        "mig": gpu.mig_enabled,
        "numa_node": gpu.numa_node,
        "cpus": cpus_of(gpu.numa_node),
        "island": known.islands.get(gpu.uuid),
        "clique": gpu.clique or None,
        "peers": [link for other in gpus if (link := _link(gpu, other, known))],
    }


def _cell(gpu: Gpu, other: Gpu, known: Topology) -> str:
    if gpu == other:
        return "."
    if link := _link(gpu, other, known):
        text = f"{'SW' if link['switched'] else 'NV'}{link['links']}"
        return text if link["up"] else f"({text})"
    if gpu.numa_node is None or other.numa_node is None:
        return "PCIe"
    return "NODE" if gpu.numa_node == other.numa_node else "SYS"


def _row(gpu: Gpu, gpus: list[Gpu], known: Topology) -> Row:
    facts = _describe(gpu, gpus, known)
    cells = {"GPU": str(gpu.index)} | {str(each.index): _cell(gpu, each, known) for each in gpus}
    columns = {"ISLAND": "island", "NUMA": "numa_node", "CPUS": "cpus"}
    if any(each.clique for each in gpus):
        columns["CLIQUE"] = "clique"
    for heading, key in columns.items():
        cells[heading] = "-" if facts[key] is None else str(facts[key])
    return Row(cells | {"MODEL": facts["name"] + (", in MIG mode" if gpu.mig_enabled else "")})
