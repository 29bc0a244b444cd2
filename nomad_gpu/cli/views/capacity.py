"""Shows the cluster's sum for each kind of device, as `devices --cluster` does."""

from collections.abc import Sequence
from itertools import groupby

from nomad_gpu.cli.views.output import say, say_wrapped
from nomad_gpu.cluster.fleet.room import Capacity
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.text import printable


def show_capacity(rows: Sequence[Capacity]) -> None:
    width = max([30, *(len(row.name) + 2 for row in rows)])
    for (kind, unit), members in groupby(rows, lambda row: (row.type, row.unit)):
        title = f"{VENDOR}/{kind}, in {unit.replace('MiB', 'GiB')}"
        say(_line(title, width, "NODES", "TOTAL", "USED", "FREE", "OUT"), "bold")
        for row in members:
            parts = (row.used, row.free, row.out_of_service)
            amounts = [_amount(row, each) for each in (sum(parts), *parts)]
            say(_line(f"  {printable(row.name)}", width, row.nodes, *amounts))
            if row.out_of_service_in_use:
                in_use = _amount(row, row.out_of_service_in_use)
                say(f"    Jobs still hold {in_use} of those that are OUT.", "yellow")
    if any(row.out_of_service for row in rows):
        note = "OUT is cordoned, faulty, set aside on demand, or on a node that takes no work."
        say_wrapped(f"{note} `nomad-gpu health --cluster` says why.", 0)


def _amount(row: Capacity, amount: int) -> str:
    """A cell, with memory in GiB."""
    return f"{round(amount / 1024, 1):g}" if row.unit == "MiB" else str(amount)


def _line(name: str, width: int, *cells: object) -> str:
    gap = 7 if width <= 45 else 6
    return f"{name:<{width}}" + "".join(f" {cell:>{gap - 1}}" for cell in cells)
