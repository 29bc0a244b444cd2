"""A long operation on GPUs as a value: what is to be done, who asked, and what it may do.

A request is stored with the records of its work, like records.py, so another process can finish it.
"""

from dataclasses import dataclass, field
from enum import Enum

from nomad_gpu.core.mig.layout import LayoutRequest
from nomad_gpu.core.on_demand.change import Change


class Operation(Enum):
    """What a request asks for."""

    DRAIN = "drain"
    REPARTITION = "re-partition"
    RESTORE = "restore"
    RESET = "reset"
    ON_DEMAND = "change on demand"


class Source(Enum):
    """Who asked: an operator with a command, or the plugin because of a config key."""

    OPERATOR = "operator"
    REMOTE = "remote"  # an operator on another machine
    NODE_META = "mig_from_meta"
    REPAIR = "on_fault"
    RESTORE = "mig_restore"
    ON_DEMAND = "on_demand"


@dataclass(frozen=True)
class Request:
    """One long operation on some GPUs."""

    operation: Operation
    gpus: tuple[str, ...]  # UUIDs
    source: Source
    may_stop: bool  # if not, an allocation in the way calls the work off
    seconds: float = 0.0  # from the first move until the deadline
    force: bool = False  # go on even if Nomad cannot say what is running
    reason: str | None = None  # for a drain's cordon
    layouts: dict[str, LayoutRequest] = field(default_factory=dict)  # for a re-partition, by UUID
    changes: tuple[Change, ...] = ()  # for a change on demand
    stops_at_deadline: bool = False  # someone chose the deadline. If not, the run fails there

    @property
    def unattended(self) -> bool:
        """Whether nobody is watching, who could put right a service that is left short."""
        return self.source not in (Source.OPERATOR, Source.REMOTE)


@dataclass(frozen=True)
class Run:
    """One attempt at a request. It is alive for as long as someone has the lock of its id."""

    id: str
    request: Request
