"""The two frozen values that everything in the plugin reads. Each has one writer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.offers.inventory import Inventory
from nomad_gpu.core.on_demand.kept_room import Rooms
from nomad_gpu.core.on_demand.messages import Note
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.usage.activity import Holding, Window
from nomad_gpu.model import Process, Readings
from nomad_gpu.nomad.node import NomadNode


@dataclass(frozen=True)
class Snapshot:
    """The node's GPUs, as the monitor publishes them. They were read under this intent."""

    inventory: Inventory = field(default_factory=Inventory)
    observed: Observed = field(default_factory=Observed)
    intent: Intent = field(default_factory=Intent)
    complete: bool = False  # the driver answered for every GPU that it lists
    readings: Mapping[str, Readings] = field(default_factory=dict)
    usages: Sequence[Usage] | None = None  # of shares; None without Nomad's API
    holdings: Sequence[Holding] | None = None  # of every device; None without Nomad's API
    has_all_holdings: bool = False  # no allocation is hidden from the plugin
    # When each share was given to a task, by the wall clock, until it is among the holdings.
    reserved: Mapping[str, float] = field(default_factory=dict)
    window: Window | None = None  # the latest, while any device is held
    sampled_at: float = 0.0  # by the wall clock
    processes: Sequence[Process] = ()  # those on shared GPUs
    listed_at: float = 0.0  # when `processes` was read, by the monotonic clock
    queue: Sequence[Note] | None = None  # the waiting jobs, while this node is the planner
    planned_at: float = 0.0  # when it last looked at them, by the servers' clock
    waiting_by_request: Mapping[str, int] = field(default_factory=dict)  # allocations, at that time
    rooms: Rooms = field(default_factory=Rooms)  # where new allocations are turned away
    has_failed_meta: bool = False  # the layouts in the node's meta could not be applied


@dataclass(frozen=True)
class NomadView:
    """This node's allocations, as the allocation watch publishes them.

    It is not part of the snapshot, since the monitor can be stuck in the driver for a long time.
    """

    node: NomadNode | None = None  # proven to be this machine
    allocations: Sequence[Allocation] | None = None  # None while they cannot be followed
    problem: str = ""  # why some or all of them cannot be seen
    may_signal: bool = True  # false if the token is known to lack alloc-lifecycle somewhere

    @property
    def keeps_limits(self) -> bool:
        """Whether every job can be held to the limits in its meta."""
        return self.may_signal and not self.problem

    @property
    def all_visible(self) -> bool:
        return self.allocations is not None and not self.problem

    @property
    def is_awaited(self) -> bool:
        """Whether Nomad has not answered, but for too short a time to call that a problem."""
        return self.allocations is None and not self.problem
