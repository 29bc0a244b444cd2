"""The messages that nodes and the planner exchange through Nomad's variables.

A node writes a NodeReport of its on-demand cards. The planner writes Orders for each node, and a
Board for people. Other releases read these: give each new field a default, and rename none.
"""

from enum import Enum
from typing import Annotated

import msgspec

from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.core.offers.groups import model_in
from nomad_gpu.core.offers.inventory import Attribute
from nomad_gpu.core.sharing.modes import ShareMode, own_mib
from nomad_gpu.core.sharing.naming import NO_NAMES, Naming
from nomad_gpu.model import Profile

FORMAT = 1

LOCK, BOARD = "on-demand/planner", "on-demand/board"
REPORTS, ORDERS = "on-demand/reports/", "on-demand/orders/"  # each is followed by a node's id
# For teams' tokens, under ACLs: a board with no notes, and one for each namespace that has some.
AT_WORK, BOARDS = "on-demand/at-work", "on-demand/boards/"
MOVES = "on-demand/moves/"  # followed by NODE/ALLOCATION, for one that a drain needs a place for
# Followed by an id, for a RoomRequest. It is outside on-demand/, where any node may write.
ROOM_REQUESTS = "make-room/"

# A whole GPU is treated as one more profile, which takes up every place on its card.
PLACES = 64
WHOLE = Profile("", id=-1, slices=PLACES, most=1, starts=(0,), size=PLACES, memory_mib=0)

ORDERS_LAST = 300.0  # seconds for which orders, or a move, count without being written again
REPORT_PERIOD = 600.0  # the longest that a working node leaves its report unwritten
ROOM_REQUEST_LASTS = 30.0
BOARD_PERIOD = 20.0  # the longest that a working planner leaves its board unwritten

_Place = Annotated[int, msgspec.Meta(ge=0, lt=PLACES)]
_Position = Annotated[int, msgspec.Meta(ge=0)]


def places(start: int, size: int) -> int:
    """A bit for each of the slices of a card that an instance takes."""
    return ((1 << size) - 1) << start


class DeviceKind(msgspec.Struct, frozen=True):
    """One way in which some of a card can be offered: a profile, shared or not."""

    profile: Profile
    name: str  # of the device
    type: str
    share_mode: ShareMode
    ids: int  # that one device has
    attributes: tuple[tuple[str, Attribute], ...]  # of its groups
    can_be_made: bool
    is_shared_on_demand: bool = False
    twin: _Position | None = None  # the same hardware, with sharing on demand turned on or off

    @property
    def is_whole(self) -> bool:
        return not self.profile.name

    @property
    def memory_mib(self) -> int:
        """The memory of one of its ids, or 0 if the driver does not say."""
        memory = dict(self.attributes).get("memory")
        return memory.value if memory and isinstance(memory.value, int) else 0

    @property
    def total_mib(self) -> int:
        """The memory of the whole device. Replicas all have the same, and memory units add up."""
        return self.ids * self.share_mode.unit_mib or self.memory_mib

    def can_have(self, naming: Naming) -> bool:
        """Whether such a device can be offered under those names."""
        if self.share_mode != ShareMode() and not self.is_shared_on_demand:
            return naming == NO_NAMES
        memory_mib = own_mib(self.profile.name, self.memory_mib)
        return self.share_mode.can_have(naming, self.ids, memory_mib, self.is_whole)

    def described(self, types: str) -> str:
        """Such a device in words, when it is offered under those sized types, if any."""
        if not types:
            return str(self)
        if self.share_mode.unit_mib:
            return f"part of {self.profile.name or 'a GPU'} as {types}"
        return f"{self.profile.name or 'a whole GPU'} as {types}"

    def __str__(self) -> str:
        name = self.profile.name or "a whole GPU"
        return f"{name} shared as {self.share_mode}" if self.ids > 1 else name


class CardModel(msgspec.Struct, frozen=True, cache_hash=True, rename={"kinds": "forms"}):
    """All the kinds of device that a card can have. It depends on its make and config."""

    kinds: tuple[DeviceKind, ...]
    renumbers: bool = False  # tasks know its instances by index, so it changes only when all idle
    takes_names: bool = False  # its node's release can offer sized and labelled devices
    queue_only: bool = False  # it offers no device but a labelled one

    @property
    def name(self) -> str:
        """The card's make, such as NVIDIA L4."""
        return model_in(self.kinds[0].name) if self.kinds else ""


class CardDevice(msgspec.Struct, frozen=True, array_like=True):
    """A device on a card."""

    kind: _Position  # in the card's model
    start: _Place
    uuid: str = ""  # nothing if it is still to be made
    naming: Naming = NO_NAMES

    @property
    def hardware(self) -> tuple[int, int, str]:
        """What it is, whatever its names are."""
        return self.kind, self.start, self.uuid


class Locality(msgspec.Struct, frozen=True, omit_defaults=True):
    """Where in its node a device is: its group's set, and attributes such as its NUMA node."""

    set_name: str = ""
    attributes: tuple[tuple[str, Attribute], ...] = ()


class CardReport(msgspec.Struct, frozen=True, omit_defaults=True, rename={"devices": "pieces"}):
    """One card as it is now."""

    uuid: str
    index: int
    model: _Position  # in the report
    devices: tuple[CardDevice, ...]
    withdrawn: tuple[str, ...] = ()  # the UUIDs of the devices that take no new work
    obstacle: str = ""  # why it must be left alone, such as "is cordoned"
    limit: str = ""  # why it cannot have every kind of device that the config allows
    whole: Locality = Locality()
    sliced: Locality = Locality()  # that of its instances

    def place_of(self, kind: DeviceKind) -> Locality:
        return self.whole if kind.is_whole else self.sliced


class NodeReport(msgspec.Struct, frozen=True):
    """One node's on-demand cards."""

    format: int
    edition: str  # changes with the models, and when the plugin starts or has lost the API
    make_room_after: float
    models: tuple[CardModel, ...]
    cards: tuple[CardReport, ...]
    make_room: str = ""  # as in its config; nothing if its release follows no evictions
    min_run_time: float = 0.0
    queue_only: bool = False
    declined: tuple[str, ...] = ()  # the allocations that it has lately refused to evict, by id

    @property
    def allows_moves(self) -> bool:
        """Whether its config lets the planner move services, as "preempt" does too."""
        return self.make_room not in ("", "wait")

    @property
    def uuids(self) -> set[str]:
        """The UUIDs of its cards, and of the devices on them that are on demand."""
        devices = {device.uuid for card in self.cards for device in card.devices}
        return devices | {card.uuid for card in self.cards}

    def __post_init__(self) -> None:
        """Refuses what would send the planner astray, since any node's token can write a report."""
        for card in self.cards:
            if card.model >= len(self.models):
                raise ValueError("no such model")
            if any(device.kind >= len(self.models[card.model].kinds) for device in card.devices):
                raise ValueError("no such kind of device")
        for model in self.models:
            for kind in model.kinds:
                places = (kind.profile.size, *kind.profile.starts)
                has_counts = all(0 <= n < 1 << 16 for n in (kind.ids, kind.share_mode.replicas))
                if not all(0 <= each <= PLACES for each in places):
                    raise ValueError("no such place")
                if (kind.twin or 0) >= len(model.kinds) or not has_counts:
                    raise ValueError("no such kind of device")


class Kept(msgspec.Struct, frozen=True):
    """The devices in a kept or closed room, from which new allocations are turned away."""

    job: str
    priority: int  # of the last job that is let in, like the next
    job_index: int  # Nomad's JobModifyIndex
    devices: tuple[str, ...]  # their UUIDs
    is_ready: bool = False  # the room is empty, so they are offered to the job and not withheld
    # If there are any, only the jobs with these indexes are turned away, as they need less.
    too_large_for: tuple[int, ...] = ()
    is_cleared: bool = False  # work was stopped for the job, so a service is turned away as well
    namespace: str = ""  # if given, other teams' jobs of the same priority are not let in
    for_labels: bool = False  # whoever was given a device under a label is let in


class CardOrder(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is to become of one card. The change in it does nothing once it has been made.

    To rename a device, or to change its sharing, is to remove it and to make it at the same start.
    """

    remove: tuple[CardDevice, ...] = ()
    make: tuple[CardDevice, ...] = ()
    withhold: tuple[CardDevice, ...] = ()  # offered later, whether there or still to be made
    made_for: tuple[str, ...] = ()  # the jobs that the change is for; none if it only tidies up
    room_for: str = ""  # the job that room is being kept for
    keep: tuple[Kept, ...] = ()


class Grounds(Enum):
    """Why an allocation is to give up its devices."""

    MOVE = "move"  # it is a service that stays up, and its replacement's devices are on offer
    REQUEST = "request"  # likewise, but a RoomRequest names it, and so it may be down meanwhile
    PRIORITY = "priority"
    SHARE = "share"  # its team is over its share, and the waiting job's team is under its own


class Eviction(msgspec.Struct, frozen=True):
    """An allocation that its node is asked to stop, for a task group that waits."""

    allocation: str
    grounds: Grounds
    waiting: GroupKey


class RoomRequest(msgspec.Struct, frozen=True):
    """An operator's consent to the move of some services, for a job that waits.

    `make-room` writes it again while it runs, and it counts for ROOM_REQUEST_LASTS after that.
    """

    namespace: str
    job: str
    allocations: tuple[str, ...]  # their ids
    stay_up: tuple[str, ...] = ()  # of those, the ones whose services may not be down meanwhile


class Orders(msgspec.Struct, frozen=True):
    """The orders for one node, by the cards' UUIDs."""

    format: int = FORMAT
    edition: str = ""  # of the report that they answer
    cards: dict[str, CardOrder] = {}
    evictions: tuple[Eviction, ...] = ()


class State(Enum):
    """What is being done for a waiting task group. The values are JSON output."""

    MAKING = "making"  # devices are being made, or are on their way to the servers
    KEEPING_ROOM = "keeping_room"
    NO_ROOM = "no_room"
    UNSUITED = "unsuited"  # no on-demand GPU could help it
    BACKED_OFF = "backed_off"
    UNPLANNED = "unplanned"  # no planner has looked at it


class Note(msgspec.Struct, frozen=True, array_like=True):
    """The planner's word on one waiting task group."""

    namespace: str
    job: str
    group: str
    queued: int
    since: float  # by the servers' clock
    state: State
    text: str
    served: int = 0  # how many of its allocations are getting devices
    fix: str = ""
    position: int = 0  # of its job in the whole queue, from 1; set when it is put on a board
    is_clearing: bool = False  # work is being moved or preempted for its job

    @property
    def key(self) -> tuple[str, str, str]:
        return self.namespace, self.job, self.group

    def __str__(self) -> str:
        return f"{self.text}; {self.fix}" if self.fix else self.text


class Standing(msgspec.Struct, frozen=True):
    """How one team stands, in cards. Its field names are JSON output."""

    namespace: str
    held: float
    waiting: float  # what its waiting jobs want
    share: float  # what it is due while the cluster is as busy as now
    weight: float = 1.0
    limit: float | None = None
    recent: float = 0.0  # what it has held on average, with the latest hours counting most


class Board(msgspec.Struct, frozen=True):
    """What the planner is doing."""

    format: int
    node: str  # the name of the one that it runs on
    notes: tuple[Note, ...]  # the first of each namespace, as many as fit in a variable
    revision: int = 0  # of the planner's formats; from 1, it makes places for moves
    teams: tuple[Standing, ...] = ()  # a namespace's own board has only its own
