"""Where the parts of a card go on the page, and how each team is told from the others."""

import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nomad_gpu.cluster.devices import DeviceHolder
from nomad_gpu.core.sharing.modes import unit_mib_in
from nomad_gpu.workflows.reports.gpus import DeviceReport

_COLOURS = 8  # in style.css
_UNHELD = ("spare", "set_aside", "unknown", "free")  # fields of IdCounts


class TeamMark(NamedTuple):
    """A team's colour, and a short tag for those who cannot tell the colours apart."""

    colour: int
    tag: str


class Piece(NamedTuple):
    """The part of a device that one allocation holds, or that is unheld for one reason."""

    state: str  # "held", or a field of IdCounts
    part: float  # of the device
    holder: DeviceHolder | None = None


def team_marks(namespaces: Iterable[str]) -> dict[str, TeamMark]:
    """A mark for each namespace. A colour follows from the name, unless another team has it."""
    marks: dict[str, TeamMark] = {}
    for name in sorted(set(namespaces) - {""}):
        colours, tags = {m.colour for m in marks.values()}, {m.tag for m in marks.values()}
        first = zlib.crc32(name.encode())
        choices = [(first + step) % _COLOURS for step in range(_COLOURS)]
        colour = next((each for each in choices if each not in colours), choices[0])
        pairs = (f"{name[0]}{second}".upper() for second in name[1:] or [""])
        tag = next((each for each in pairs if each not in tags), f"{name[0].upper()}{len(marks)}")
        marks[name] = TeamMark(colour, tag)
    return marks


def pieces_of(device: DeviceReport) -> Iterator[Piece]:
    """A device's holders in the order of their ids, and then what nobody holds."""
    counts = device.memory or device.counts
    total = counts.total or 1
    for holder in sorted(device.allocations or (), key=lambda each: sorted(each.device_ids)):
        ids = holder.device_ids
        amount = sum(map(unit_mib_in, ids)) if device.memory else len(ids)
        yield Piece("held", amount / total, holder)
    unheld = {state: getattr(counts, state) for state in _UNHELD}
    unheld["out_of_service"] = counts.out_of_service - counts.out_of_service_in_use
    yield from (Piece(state, amount / total) for state, amount in unheld.items() if amount)
