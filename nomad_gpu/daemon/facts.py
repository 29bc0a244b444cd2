"""The facts that other threads post to the monitor, since it alone writes Observed."""

from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.core.offers.inventory import Offer, one_for_each_device
from nomad_gpu.core.on_demand.kept_room import Rooms
from nomad_gpu.core.on_demand.messages import Note
from nomad_gpu.core.records import LastReservation, MpsStatus, Observed, Offence
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.usage.activity import Holding
from nomad_gpu.daemon.snapshot import Snapshot


@dataclass(frozen=True)
class Reserved:
    """A task was given these ids."""

    offers: Sequence[Offer]
    at: float  # by the wall clock
    by_index: bool  # whether NVIDIA_VISIBLE_DEVICES has indexes
    by_docker_index: Collection[str] = ()  # the devices that it may pass to Docker by their index

    def applied_to(self, observed: Observed) -> Observed:
        reservations, names = dict(observed.handovers), dict(observed.names)
        for offer in one_for_each_device(self.offers):
            device = offer.device
            reservations[offer.id] = LastReservation(
                self.at,
                device.profile,
                selector=device.selector if self.by_index else None,
                ignores_docker_index=device.uuid not in self.by_docker_index,
            )
            names[device.uuid] = device.name
        return replace(observed, handovers=reservations, names=names)


@dataclass(frozen=True)
class MpsChanged:
    """The MPS daemons are now like this, by device."""

    statuses: Mapping[str, MpsStatus]

    def applied_to(self, observed: Observed) -> Observed:
        return replace(observed, mps=dict(self.statuses))


@dataclass(frozen=True)
class OffencesChanged:
    """An allocation was stopped for being over budget, and these are all the offences now."""

    offences: Mapping[str, Offence]

    def applied_to(self, observed: Observed) -> Observed:
        return replace(observed, offences=dict(self.offences))


@dataclass(frozen=True)
class NodeDrainChanged:
    """The plugin begins a node drain on a node that was eligible or not, or (None) it is over."""

    was_eligible: bool | None

    def applied_to(self, observed: Observed) -> Observed:
        return replace(observed, eligible_before_drain=self.was_eligible)


@dataclass(frozen=True)
class SystemJobEnded:
    """An allocation that was stopped has ended, and Nomad will not replace it unless prompted."""

    at: float  # by the wall clock

    def applied_to(self, observed: Observed) -> Observed:
        return replace(observed, evaluation_asked=self.at)


@dataclass(frozen=True)
class WithdrawalsChanged:
    """These devices are now withdrawn on demand, each with its mark."""

    marks: Mapping[str, str]

    def applied_to(self, observed: Observed) -> Observed:
        return replace(observed, on_demand=replace(observed.on_demand, withdrawn=dict(self.marks)))


@dataclass(frozen=True)
class IdleHoldersChanged:
    """These holders have now been idle for `idle_after`, each since that time."""

    since: Mapping[str, int]

    def applied_to(self, observed: Observed) -> Observed:
        return replace(observed, idle=dict(self.since))


@dataclass(frozen=True)
class QueuePlanned:
    """This node, as the planner, has made a pass."""

    notes: Sequence[Note] | None  # None once it is no longer the planner
    at: float = 0.0  # by the servers' clock, as the notes' own times are

    def shown_in(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, queue=self.notes, planned_at=self.at)


@dataclass(frozen=True)
class RoomsKept:
    """These devices are now being emptied for big jobs."""

    rooms: Rooms

    def shown_in(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, rooms=self.rooms)


@dataclass(frozen=True)
class MetaJudged:
    """The layouts in the node's meta have failed, or have not."""

    has_failed: bool

    def shown_in(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, has_failed_meta=self.has_failed)


@dataclass(frozen=True)
class UsageMeasured:
    """The holders of shares use this much memory."""

    usages: Sequence[Usage] | None  # None without Nomad's API

    def shown_in(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, usages=self.usages)


@dataclass(frozen=True)
class HoldingsMeasured:
    """These allocations hold devices, and have done this with them."""

    holdings: Sequence[Holding] | None  # None without Nomad's API
    are_all: bool

    def shown_in(self, snapshot: Snapshot) -> Snapshot:
        held = {id_ for each in self.holdings or () for id_ in each.usage.ids}
        reserved = {id_: at for id_, at in snapshot.reserved.items() if id_ not in held}
        return replace(
            snapshot, holdings=self.holdings, has_all_holdings=self.are_all, reserved=reserved
        )


@dataclass(frozen=True)
class ReadingsWanted:
    """Nomad wants readings this often. None are taken until it asks."""

    seconds: float


# These go into the snapshot, and are not stored.
PassingFact = QueuePlanned | RoomsKept | MetaJudged | UsageMeasured | HoldingsMeasured
Fact = (
    Reserved
    | MpsChanged
    | OffencesChanged
    | NodeDrainChanged
    | SystemJobEnded
    | WithdrawalsChanged
    | IdleHoldersChanged
    | PassingFact
    | ReadingsWanted
)


class Inbox:
    """The facts that wait for the monitor, in order. Posting is safe from any thread."""

    def __init__(self) -> None:
        self._facts: deque[Fact] = deque()

    def post(self, fact: Fact) -> None:
        self._facts.append(fact)

    def take(self) -> Iterator[Fact]:
        while self._facts:
            yield self._facts.popleft()
