"""The records in state_dir: what was asked for, what was seen, and the plugin's acknowledgement.

These are a file format. A class can be renamed, but a field cannot. A new field needs a default,
and anything else a migration. GPUs and devices are keyed by UUID.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from nomad_gpu.core.allocations import uuid_in
from nomad_gpu.core.card_count import UncountedCard, uncounted_in
from nomad_gpu.core.health.faults import Health
from nomad_gpu.core.known_gpus import KnownGpu, merge_scan
from nomad_gpu.core.requests import Run, Source
from nomad_gpu.core.sharing.modes import EXCLUSIVE, ShareMode, name_in
from nomad_gpu.core.sharing.naming import NO_NAMES, Naming
from nomad_gpu.core.successors import with_successors
from nomad_gpu.core.topology.sets import Topology
from nomad_gpu.core.topology.wiring import Wire, wires_after
from nomad_gpu.errors import Problem
from nomad_gpu.model import Device, Epoch, Gpu, Layout, Scan

T = TypeVar("T")


@dataclass(frozen=True)
class PendingReset:
    """A reset that has begun. It outlives a run that fails or is killed."""

    layout: Layout  # the MIG instances to make again; None for none
    own_cordon: bool  # whether the cordon is only for the reset, and ends with it
    failed: bool = False
    run: Run | None = None


@dataclass(frozen=True)
class Cordon:
    """An order to place no new work on a GPU."""

    reason: str
    since: float  # by the wall clock
    released: bool = False  # drained: the plugin has the GPU closed
    reset: PendingReset | None = None
    drain: Run | None = None  # until it has moved the allocations
    other_reasons: tuple[str, ...] = ()  # each can be lifted by itself
    drained_for: tuple[str, ...] = ()  # the reasons that belong to drains

    @property
    def reasons(self) -> list[str]:
        return list(dict.fromkeys([self.reason, *self.other_reasons, *self.drained_for]))

    @property
    def why(self) -> str:
        return "; ".join(self.reasons)


@dataclass(frozen=True)
class LogPosition:
    """The last record that was read from one boot's kernel log."""

    boot: str
    number: int


@dataclass(frozen=True)
class Reset:
    """A reset after which the GPU answered cleanly. It ends every earlier fault and Xid."""

    at: float
    log: LogPosition


@dataclass(frozen=True)
class Repairs:
    """What `on_fault = "repair"` has tried on one GPU."""

    times: tuple[float, ...] = ()
    faults: dict[str, float] = field(default_factory=dict)  # when each began, by its key


@dataclass(frozen=True)
class Repartition:
    """A re-partition that has begun. It outlives a run that is killed."""

    target: Layout
    previous: Layout
    kept: frozenset[str]  # devices that stay in service throughout
    pid: int  # with `started`, the process that runs it. Neither is read
    started: str
    released: bool = False  # its allocations are gone, so the plugin is to let go
    note: str = ""  # why it stopped short
    unattended: bool = False  # node meta asked for it
    stalled: bool = False  # its run is over. Worked out on reading, and never trusted from disk
    keeps_open: bool = False  # only instances change, so the plugin goes on watching the GPU
    run: Run | None = None
    renumbered: frozenset[str] = frozenset()  # the instances that stay, but may get another index

    @property
    def is_on_demand(self) -> bool:
        return self.run is not None and self.run.request.source is Source.ON_DEMAND


@dataclass(frozen=True)
class AppliedLayout:
    """The layout that was last made on a GPU, and the epoch in which it was last seen."""

    layout: Layout
    epoch: Epoch
    is_inherited: bool = False  # from the slot's last card, and not yet tried on this one


@dataclass(frozen=True)
class MetaResult:
    """What came of the layout that node meta asked for on one GPU."""

    text: str  # the key's value
    layout: Layout  # what that made or, after a failure, what the GPU was last seen to have
    epoch: Epoch  # in which the GPU was last compared with it
    failure: str = ""
    failed_with: tuple[str, ...] = ()  # the GPUs of a run that failed as a whole


@dataclass(frozen=True)
class MadeToOrder:
    """The names that a device was given. They hold in that boot, and under that share mode."""

    naming: Naming
    share_mode: ShareMode
    boot: str
    revision: int = 0  # of the intent, which tells it from an earlier record with the same names


@dataclass
class Intent:
    """What was asked for, as state.json has it. It changes only in `Store.edit_intent`."""

    revision: int = 0
    cordons: dict[str, Cordon] = field(default_factory=dict)
    changes: dict[str, Repartition] = field(default_factory=dict)
    layouts: dict[str, AppliedLayout] = field(default_factory=dict)
    meta_layouts: dict[str, str] = field(default_factory=dict)  # the node meta last taken up
    # A GPU with no result is still to be done. None is from a release that kept no results.
    meta_results: dict[str, MetaResult] | None = None
    # The faults (by key) and waits for old holders (by device) that an operator has ended.
    # The value is when that one began, so that a later one is not ended with it.
    cleared: dict[str, float] = field(default_factory=dict)
    evaluation_asked: float = 0.0  # unused: Observed has it now
    retired: str = ""  # the running plugin's identity, once `uninstall` has removed its launcher
    lost: str = ""  # why the cordons are unknown, which keeps every GPU out of service
    resets: dict[str, Reset] = field(default_factory=dict)  # the latest of each GPU
    repairs: dict[str, Repairs] = field(default_factory=dict)
    # The devices that are shared on demand, each with the boot in which that began and ends.
    shared_on_demand: dict[str, str] = field(default_factory=dict)
    made_to_order: dict[str, MadeToOrder] = field(default_factory=dict)  # by device

    def is_cleared(self, key: str, since: float | None) -> bool:
        return since is not None and self.cleared.get(key) == since

    def applied_layout(self, uuid: str) -> Layout:
        """The layout that was last made on a GPU. None if there is none, as after MIG off."""
        return self.layouts[uuid].layout if uuid in self.layouts else None

    def has_records_of(self, uuid: str) -> bool:
        return any(uuid in records for records in self._by_gpu())

    def forget(self, uuid: str) -> None:
        """Drops all that was asked of a GPU that is gone for good."""
        for records in self._by_gpu():
            records.pop(uuid, None)

    def _by_gpu(self) -> list[dict[str, Any]]:
        return [self.cordons, self.changes, self.layouts, self.resets, self.repairs]

    def is_released(self, uuid: str) -> bool:
        """Whether a drain or a change of MIG mode needs the GPU closed."""
        if self.is_changing(uuid) and self.changes[uuid].released:
            return self.is_drained(uuid) or not self.changes[uuid].keeps_open
        return self.is_drained(uuid)

    def is_resetting(self, uuid: str) -> bool:
        """Whether a reset has drained the GPU, and has neither failed nor finished."""
        pending = self.cordons[uuid].reset if self.is_drained(uuid) else None
        return pending is not None and not pending.failed

    def is_drained(self, uuid: str) -> bool:
        return uuid in self.cordons and self.cordons[uuid].released

    def is_changing(self, uuid: str) -> bool:
        return uuid in self.changes and not self.changes[uuid].stalled

    @property
    def changing(self) -> frozenset[str]:
        """The GPUs that a live run is re-partitioning."""
        return frozenset(uuid for uuid in self.changes if self.is_changing(uuid))

    def runs(self) -> list[tuple[str, Run]]:
        """Each GPU that has unfinished work, with the run that began it.

        They are in the order to finish them in: a re-partition may be waiting for a reset.
        """
        found = [(uuid, cordon.drain) for uuid, cordon in self.cordons.items()]
        found += [(uuid, cordon.reset.run) for uuid, cordon in self.cordons.items() if cordon.reset]
        found += [(uuid, change.run) for uuid, change in self.changes.items()]
        return [(uuid, run) for uuid, run in found if run]


@dataclass(frozen=True)
class LastReservation:
    """What the latest task to reserve an id was told."""

    at: float
    profile: str | None
    selector: str | None  # only if NVIDIA_VISIBLE_DEVICES has the device's index
    # Its Docker string has UUIDs, or the task is known to be one that cannot use the string.
    ignores_docker_index: bool = False
    needed_path: str = ""  # one of the /dev nodes or mounts that the task cannot do without, if any
    agent: str = ""  # the identity of the agent's process, which alone remembers those


@dataclass(frozen=True)
class ActiveMode:
    """The share mode that a device's holders have, and whether that is still the one on offer."""

    scheme: ShareMode
    outdated_since: float | None = None  # from when they have had grants that are not offered
    renamed: bool = False  # the mode is the wanted one, but their group or device is another
    mig_switched: bool = False  # because they have the GPU from before its MIG mode changed
    has_mig_type: bool = False  # they have it as "gpu-mig"
    set_name: str = ""  # what `group_by` added to the name of their group
    is_named: bool = False  # they may have it under a sized or labelled type


@dataclass(frozen=True)
class MpsStatus:
    """How one device's MPS daemon is."""

    gpu: str
    scheme: ShareMode
    problem: str = ""
    holds_gpu: bool = True  # it has the GPU open
    fix: str = ""  # for the problem

    @property
    def explained(self) -> Problem:
        return Problem(self.problem, self.fix)


@dataclass(frozen=True)
class Offence:
    """How often an allocation and its replacements were stopped for being over budget."""

    count: int
    at: float


@dataclass(frozen=True)
class Clock:
    """What to add to one boot's monotonic clock to get the times in Observed.

    It is fixed for that boot, so a step of the wall clock neither ends a wait nor prolongs one.
    """

    boot: str
    offset: float


@dataclass(frozen=True)
class OnDemand:
    """How the GPUs that follow the queue stand."""

    gpus: frozenset[str] = frozenset()  # those whose MIG layout is the planner's to decide
    shared: frozenset[str] = frozenset()  # the devices that are shared on demand at present
    # What takes no new work, each with a mark that no other withdrawal has had. A key is a
    # device's UUID, one share's id, or the place key of an instance that is still to be made.
    withdrawn: dict[str, str] = field(default_factory=dict)
    left_alone: frozenset[str] = frozenset()  # the GPUs that match, but have someone else's layout
    # For each of `gpus` that has MIG on, the instances that were made on demand. None is from a
    # release that took every instance on those GPUs for its own.
    made: dict[str, AppliedLayout] | None = None
    named: dict[str, Naming] = field(default_factory=dict)  # the devices that were made to order
    # The stored names that have ceased to hold. They never hold again, as others may have come.
    lapsed: dict[str, MadeToOrder] = field(default_factory=dict)

    def naming_of(self, uuid: str) -> Naming:
        return self.named.get(uuid, NO_NAMES)

    def without_lost_names(self, by_id: Mapping[str, T], uuid: str) -> dict[str, T]:
        """Some records by id, less those of a device's earlier names, which would pile up."""
        kept = (None, *self.naming_of(uuid).names)
        return {i: each for i, each in by_id.items() if uuid_in(i) != uuid or name_in(i) in kept}


@dataclass(frozen=True)
class Observed:
    """What the plugin has seen, as memory.json has it.

    Only the monitor writes it, except that `health clear` does while no plugin runs.
    """

    cards: tuple[KnownGpu, ...] = ()
    # The GPU's UUID, by that of each MIG device that it has ever had.
    parents: dict[str, str] = field(default_factory=dict)
    handovers: dict[str, LastReservation] = field(default_factory=dict)  # by id
    evaluation_asked: float = 0.0  # when a stopped system job last ended, by the wall clock
    eligible_before_drain: bool | None = None  # set while our node drain runs
    schemes: dict[str, ActiveMode] = field(default_factory=dict)  # by device, as is the next
    mps: dict[str, MpsStatus] = field(default_factory=dict)
    health: Health = Health()
    offences: dict[str, Offence] = field(default_factory=dict)
    clock: Clock | None = None
    kernel_log: LogPosition | None = None
    # By device: the process of no allocation that fills it.
    foreign: dict[str, str] = field(default_factory=dict)
    # By device: what is wrong with its /dev nodes.
    node_problems: dict[str, Problem] = field(default_factory=dict)
    # By device: its name when a task was given it, so that a rename can be noticed.
    names: dict[str, str] = field(default_factory=dict)
    nomad_has_answered: bool = False  # at any time, so this node is meant to have API access
    on_demand: OnDemand = field(default_factory=OnDemand)
    wires: tuple[Wire, ...] = ()
    xid_counts: dict[str, dict[int, int]] = field(default_factory=dict)  # by GPU, and then by Xid
    # By `holder_key`: since when each holder has been idle, by the wall clock, once that is
    # `idle_after` ago. It holds only while the plugin that stored it runs.
    idle: dict[str, int] = field(default_factory=dict)
    uncounted: tuple[UncountedCard, ...] | None = None  # None if the kernel has not said
    finishing: frozenset[str] = frozenset()  # the faulty GPUs on which sound work goes on
    reports_held: bool = False  # the variable of core/held.py is kept current
    # Under `queue_only`, what has no label, by keys as in `OnDemand.withdrawn`: that which takes no
    # work, and that which work still has. The latter is None until Nomad has shown every holder.
    closed: frozenset[str] = frozenset()
    left_open: frozenset[str] | None = None

    def with_scan(self, scan: Scan, intent: Intent, now: float) -> Observed:
        drained = [uuid for uuid in intent.cordons if intent.is_drained(uuid)]
        cards = with_successors(merge_scan(self.cards, scan, now, intent.changing, drained), now)
        is_all_closed = scan.closed and not (scan.gpus or scan.outage)
        uncounted = self.uncounted if is_all_closed else uncounted_in(scan, cards)
        wires = wires_after(self.wires, cards, now)
        return replace(self.with_cards(cards), wires=wires, uncounted=uncounted)

    def with_cards(self, cards: tuple[KnownGpu, ...]) -> Observed:
        here = {card.gpu.uuid for card in cards} | {card.predecessor for card in cards}
        parents = {mig: parent for mig, parent in self.parents.items() if parent in here}
        parents |= {mig.uuid: card.gpu.uuid for card in cards for mig in card.gpu.mig_devices}
        return replace(self, cards=cards, parents=parents)

    @cached_property
    def topology(self) -> Topology:
        return Topology(self.cards, self.wires)

    def time_at(self, monotonic: float) -> float:
        """A reading of the monotonic clock, as the times in these records are counted."""
        return monotonic + (self.clock.offset if self.clock else 0.0)

    @property
    def successors(self) -> dict[str, KnownGpu]:
        """The cards that took another's place in this boot, by the UUID of that one."""
        return {card.predecessor: card for card in self.cards if card.predecessor}

    def gpu(self, uuid: str) -> Gpu:
        """The GPU with that UUID, which must be a known one."""
        (found,) = (gpu for gpu in self.gpus if gpu.uuid == uuid)
        return found

    def uuids_of(self, gpus: Iterable[Gpu]) -> set[str]:
        """The UUIDs of these cards, and of every MIG device that they have or had."""
        cards = {gpu.uuid for gpu in gpus}
        return cards | {mig for mig, parent in self.parents.items() if parent in cards}

    @property
    def shared(self) -> set[str]:
        """The devices whose holders have shares."""
        return {uuid for uuid, known in self.schemes.items() if known.scheme.type != EXCLUSIVE}

    @property
    def gpus(self) -> list[Gpu]:
        return [card.gpu for card in self.cards]

    @property
    def listed(self) -> list[Gpu]:
        """The GPUs that are still here, and so have an index of their own."""
        return [card.gpu for card in self.cards if not card.unlisted]

    @property
    def devices(self) -> list[Device]:
        return [device for card in self.cards for device in card.gpu.devices]


@dataclass(frozen=True)
class PluginStatus:
    """The running plugin's acknowledgement, as status.json has it. Only the monitor writes it."""

    pid: int
    started: str  # with the pid, this names one process for good
    revision: int  # of the Intent in force
    held: tuple[str, ...]  # the GPUs that it has open
    api_problem: str = ""
    unreadable: dict[int, str] = field(default_factory=dict)  # by index, known GPUs or not
    version: str = ""
    hiding_problem: str = ""
    under_mps: tuple[str, ...] = ()  # those whose daemon is in the way of a drain or change
    state_problem: Problem | None = None  # why it cannot write to state_dir
