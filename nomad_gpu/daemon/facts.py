"""The facts that other threads post to the monitor, since it alone writes Observed."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.core.offers.inventory import Offer, one_for_each_device
from nomad_gpu.core.on_demand.kept_room import Rooms
from nomad_gpu.core.on_demand.messages import Note
from nomad_gpu.core.records import LastReservation, MpsStatus, Observed, Offence
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.usage.activity import Holding
from nomad_gpu.daemon.snapshot import Snapshot


class StoredFact:
    """A fact that changes Observed. By default, its fields replace those of the same names."""

    def applied_to(self, observed: Observed) -> Observed:
        return replace(observed, **vars(self))


class PassingFact:
    """A fact that changes the Snapshot in the same way, and is not stored."""

    def shown_in(self, snapshot: Snapshot) -> Snapshot:
        return replace(snapshot, **vars(self))


@dataclass(frozen=True)
class Reserved(StoredFact):
    """A task was given these ids."""

    offers: Sequence[Offer]
    at: float  # by the wall clock
    by_index: bool  # whether NVIDIA_VISIBLE_DEVICES has indexes
    by_docker_index: Collection[str] = ()  # the devices that it may pass to Docker by their index
    needed_path: str = ""
    agent: str = ""

    def applied_to(self, observed: Observed) -> Observed:
        reservations, names = dict(observed.handovers), dict(observed.names)
        for offer in one_for_each_device(self.offers):
            device = offer.device
            reservations = observed.on_demand.without_lost_names(reservations, device.uuid)
            reservations[offer.id] = LastReservation(
                self.at,
                device.profile,
                selector=device.selector if self.by_index else None,
                ignores_docker_index=device.uuid not in self.by_docker_index,
                needed_path=self.needed_path,
                agent=self.agent,
            )
            names[device.uuid] = device.name
        return replace(observed, handovers=reservations, names=names)


@dataclass(frozen=True)
class MpsChanged(StoredFact):
    """The MPS daemons are now like this, by device."""

    mps: dict[str, MpsStatus]


@dataclass(frozen=True)
class OffencesChanged(StoredFact):
    """An allocation was stopped for being over budget, and these are all the offences now."""

    offences: dict[str, Offence]


@dataclass(frozen=True)
class NodeDrainChanged(StoredFact):
    """The plugin begins a node drain on a node that was eligible or not, or (None) it is over."""

    eligible_before_drain: bool | None


@dataclass(frozen=True)
class SystemJobEnded(StoredFact):
    """An allocation that was stopped has ended, and Nomad will not replace it unless prompted."""

    evaluation_asked: float  # by the wall clock


@dataclass(frozen=True)
class WithdrawalsChanged(StoredFact):
    """These devices are now withdrawn on demand, each with its mark."""

    marks: dict[str, str]

    def applied_to(self, observed: Observed) -> Observed:
        return replace(observed, on_demand=replace(observed.on_demand, withdrawn=self.marks))


@dataclass(frozen=True)
class IdleHoldersChanged(StoredFact):
    """These holders have now been idle for `idle_after`, each since that time."""

    idle: dict[str, int]


@dataclass(frozen=True)
class HeldReported(StoredFact):
    """The variable that tells teams what is held here is now kept current, or no longer is."""

    reports_held: bool


@dataclass(frozen=True)
class QueuePlanned(PassingFact):
    """This node, as the planner, has made a pass."""

    queue: Sequence[Note] | None  # None once it is no longer the planner
    planned_at: float = 0.0  # by the servers' clock, as the notes' own times are
    waiting_by_request: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class RoomsKept(PassingFact):
    """These devices are now being emptied, for big jobs or under `queue_only`."""

    rooms: Rooms


@dataclass(frozen=True)
class MetaJudged(PassingFact):
    """The layouts in the node's meta have failed, or have not."""

    has_failed_meta: bool


@dataclass(frozen=True)
class UsageMeasured(PassingFact):
    """The holders of shares use this much memory."""

    usages: Sequence[Usage] | None  # None without Nomad's API


@dataclass(frozen=True)
class HoldingsMeasured(PassingFact):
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


Fact = StoredFact | PassingFact | ReadingsWanted
Inbox = deque[Fact]  # the facts that wait for the monitor, to which any thread may append
