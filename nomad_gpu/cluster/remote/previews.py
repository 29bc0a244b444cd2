"""The plain values for what a command would do on one node, and for what it did.

The views draw these, wherever the node is. So they are a format that other releases read: give each
new field a default, and rename none.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from nomad_gpu.cluster.scheduling.forecast import Destination, Forecast
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.model import Gpu, Layout, Profile


@dataclass(frozen=True)
class GpuName:
    """A GPU that a command is for. Its field names are JSON output."""

    index: int
    uuid: str


@dataclass(frozen=True)
class Move:
    """An allocation that a command would stop, and what would become of it."""

    id: str
    namespace: str
    job: str
    name: str
    shown: str  # as messages name it
    destination: Destination | None = None  # None if it is already being stopped
    node: str | None = None
    why: str | None = None
    verdict: str = ""
    warning: str = ""
    timing: str = ""  # when it would be stopped

    @property
    def has_place(self) -> bool:
        return self.destination is not None and self.destination.is_a_place


def move_of(allocation: Allocation, forecast: Forecast | None) -> Move:
    names = allocation.id, allocation.namespace, allocation.job, allocation.name, str(allocation)
    if forecast is None:
        return Move(*names)
    node = forecast.node.name if forecast.node else None
    words = forecast.verdict, forecast.warning, forecast.timing
    return Move(*names, forecast.destination, node, forecast.why or None, *words)


def moves_of(forecasts: Mapping[str, Forecast]) -> list[Move]:
    return [move_of(each.allocation, each) for each in forecasts.values()]


@dataclass(frozen=True)
class LayoutChange:
    """What a re-partition would do to one GPU."""

    gpu: GpuName
    model: str
    before: Layout
    after: Layout
    units: int  # how many placement units the card has
    changes: bool
    kept: list[str]
    moves: list[Move]
    may_move: list[Move]  # those of `moves` whose instance stays, but may get another index
    in_the_way: list[str]


@dataclass(frozen=True)
class MigTable:
    """A GPU as it is now, with the profiles that it has."""

    gpu: Gpu
    profiles: list[Profile]


@dataclass(frozen=True)
class Preview:
    """What a command would do. Making one changes nothing."""

    gpus: list[GpuName]
    is_done: bool = False  # there is nothing left for it to do
    moves: list[Move] = field(default_factory=list)  # all that it may stop
    nomad_problem: str = ""  # why some allocations may be unknown
    obstacle: str = ""  # why it would be refused
    layouts: list[LayoutChange] = field(default_factory=list)
    tables: list[MigTable] = field(default_factory=list)
    # False from 0.2.0, which stops what is left at any deadline, and reads no deployment.
    spares_work: bool = False


@dataclass
class Outcome:
    """What a command did. It is filled in as the command goes, so a failure has one too."""

    changed: bool = False
    gpus: list[GpuName] = field(default_factory=list)
