"""Shows the fleet with a row for each node, as `nodes` and `top --cluster` do."""

from collections.abc import Iterator, Mapping, Sequence

from rich.text import Text

from nomad_gpu.cli.views.idle import idle_jobs, jobs_on
from nomad_gpu.cli.views.output import prose
from nomad_gpu.cli.views.table import Row, table
from nomad_gpu.cluster.devices import OfferedDevice
from nomad_gpu.cluster.fleet import room
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.text import gib, plural, short_model
from nomad_gpu.workflows.reports.cluster import totals_of
from nomad_gpu.workflows.reports.fleet import NodeRow

LEGEND = "[ ] GPU: # used  + partly  . free  s spare  z idle  ~ aside  x out  X used, out"
_RARE_AMOUNTS = ["SPARE", "ASIDE", "OUT", "UNKNOWN"]

ShownNodes = Sequence[tuple[Node, NodeRow]]


def nodes_table(shown: ShownNodes) -> Iterator[Text]:
    """The table of `nodes`, and under it what is being done to any GPU."""
    rows = []
    for node, row in shown:
        models = [f"{n} x {short_model(name)}" for name, n in row.models.items()]
        layouts = [f"{count} x {name}" for name, count in row.layouts.items() if name != "off"]
        release = " (behind)" if row.behind else " (newer)" if row.too_new else ""
        cells = {
            "GPUS": ", ".join(models) or "-",
            "DRIVER": row.driver or "-",
            "PLUGIN": (row.plugin or "?") + release,
            "REMOTE": "yes" if row.remote_control else "no",
            "LAYOUTS": "; ".join(layouts) or "-",
            **_amounts(row),
            "LARGEST FIT": "?" if any(row.unknown.values()) else _fit(row.largest_fit),
            "IDLE": idle_jobs([node]) or "-",
        }
        rows.append(_row(row, cells))
    to_spill = ["IDLE", "LAYOUTS", "REMOTE", "DRIVER", "PLUGIN", "LARGEST FIT", "GPUS"]
    yield from table(rows, [*to_spill, *_RARE_AMOUNTS], optional=[*_RARE_AMOUNTS, "IDLE"])
    for _, row in shown:
        yield from (line for each in row.activity for line in prose(f"{row.name}: {each}"))


def top_table(shown: ShownNodes, with_jobs: bool) -> Iterator[Text]:
    """The table of `top --cluster`, which has a mark for each device."""
    rows = []
    for node, row in shown:
        marks = (
            f"[{''.join(_mark(d, card) for d in card.devices)}]" for card in node.offered_cards
        )
        jobs = jobs_on(node) if with_jobs else "-"
        rows.append(_row(row, {"GPUS": "".join(marks), **_amounts(row), "JOBS": jobs}))
    optional = ["JOBS", *_RARE_AMOUNTS]
    return table(rows, [*optional, "USED", "FREE", "GPUS"], optional)


def totals(nodes: Sequence[Node]) -> str:
    """The first line of `top --cluster`."""
    found = totals_of(nodes)
    text = f"{plural(found.nodes, 'node')}, {plural(found.gpus, 'GPU')}, {found.in_use} in use"
    if found.idle:
        text += f", {found.idle} idle (z)"
    if found.nodes_down:
        text += f", {plural(found.nodes_down, 'node')} down"
    return ", ".join([text, *(f"{count} {status}" for status, count in found.troubled.items())])


def _row(row: NodeRow, cells: dict[str, str]) -> Row:
    cells = {"NODE": row.name, **cells, "TROUBLE": "; ".join(row.trouble)}
    return Row(cells, "red" if row.faulty else "yellow")


def _amounts(row: NodeRow) -> dict[str, str]:
    cells = {"USED": row.used, "FREE": row.free, "SPARE": row.spare, "ASIDE": row.set_aside}
    cells |= {"OUT": row.out_of_service, "UNKNOWN": row.unknown}
    return {heading: _amount(by_unit) for heading, by_unit in cells.items()}


def _amount(by_unit: Mapping[str, int]) -> str:
    words = {
        room.GPUS: plural(by_unit[room.GPUS], "GPU"),
        room.INSTANCES: f"{by_unit[room.INSTANCES]} MIG",
        room.REPLICAS: plural(by_unit[room.REPLICAS], "replica"),
        room.MEMORY_MIB: gib(by_unit[room.MEMORY_MIB]),
    }
    return " + ".join(words[unit] for unit in room.UNITS if by_unit[unit]) or "-"


def _fit(fit: room.LargestFit | None) -> str:
    if fit is None:
        return "none"
    if fit.on_demand:
        return f"{gib(fit.memory_mib)} on demand"
    if fit.counted_as == room.INSTANCES:
        return str(fit.mig_profile)
    if fit.counted_as == room.MEMORY_MIB:
        return f"a {gib(fit.memory_mib)} share"
    each = f"{fit.count} x {gib(fit.memory_mib // fit.count)}"
    return each if fit.counted_as == room.GPUS else f"{each} share"


def _mark(device: OfferedDevice, card: Card) -> str:
    gpu, closed = card.gpu, card.node.closed
    counts = room.memory_of(device.ids, device.unoffered_mib(gpu), gpu, closed)
    counts = counts or room.counts_of(device.ids, gpu, closed)
    if counts.out_of_service:
        return "X" if counts.used else "x"
    if counts.unknown and not counts.used:
        return "?"
    if not counts.used:
        return "." if counts.free else "s" if counts.spare else "~"
    if all(each.idle for each in card.node.holders[device.uuid]):
        return "z"
    return "#" if counts.used == counts.total else "+"
