"""One stream of the driver's events and the kernel log's Xids, in which each Xid comes once."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from nomad_gpu.core.health.assess import may_be_same_instance
from nomad_gpu.core.numbering import pci_address
from nomad_gpu.core.records import LogPosition, Observed
from nomad_gpu.model import Epoch, Event, EventType
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.kernel_log import KernelLog, LoggedXid

_SAME_XID = 30.0  # how far apart two sources can report it
_RECENT = 600.0  # a reset by hand leaves no trace, so an older Xid may have been dealt with
_MOST_KEPT = 256
_KERNEL_LOG = 0  # as a source, beside the types of event


@dataclass
class _Heard:
    """A recent Xid, and the sources that have reported it."""

    event: Event
    at: float
    sources: set[int]


class XidFeed:
    """The Xids from the driver and the kernel log. It reads on from where `stored` stopped."""

    def __init__(self, stored: Observed) -> None:
        self.log = KernelLog()
        self._boot = driver_files.epoch().boot
        self._heard: deque[_Heard] = deque(maxlen=_MOST_KEPT)
        self._unmatched: list[tuple[LoggedXid, Epoch]] = []
        self._waiting = self._unread(self.log.read(), stored)
        self._replayed_until = self.log.last_number

    def _unread(self, backlog: list[LoggedXid], stored: Observed) -> list[LoggedXid]:
        position = stored.kernel_log
        if position and position.boot == self._boot:
            return [each for each in backlog if each.number > position.number]
        if position:
            return backlog
        if any(card.epoch.boot == self._boot for card in stored.cards):
            return []  # it watched by events alone, and those faults may have been cleared
        # It was never installed before.
        return [each for each in backlog if each.at > time.monotonic() - _RECENT]

    def has_news(self) -> bool:
        self._waiting += self.log.read()
        return bool(self._waiting)

    def take(self, events: Sequence[Event], observed: Observed) -> list[Event]:
        """The driver's events and the log's new Xids, less the repeats that add nothing."""
        found = []
        for event in events:
            if event.type in (EventType.XID, EventType.UNAVAILABLE) and event.data:
                xid = replace(event, type=EventType.XID)
                if self._is_new(xid, event.type):
                    found.append(xid)
            else:
                found.append(event)
        for logged in self._logged(observed):
            if self._is_new(logged, _KERNEL_LOG):
                found.append(logged)
            elif logged.says_fatal:
                found.append(replace(logged, is_repeat=True))
        return found

    def position(self, stored: LogPosition | None, moved: bool) -> LogPosition | None:
        """What to store after `take`. Other lines do not move it, which spares the disk."""
        if self.log.problem or (stored and stored.boot == self._boot and not moved):
            return stored
        return LogPosition(self._boot, self.log.last_number)

    def _logged(self, observed: Observed) -> list[Event]:
        """The log's new Xids. One of an address that no known GPU has waits until one does."""
        if not (self.has_news() or self._unmatched):
            return []
        epoch = driver_files.epoch()
        waiting = [each for each, logged_in in self._unmatched if logged_in == epoch]
        waiting, self._waiting = waiting + self._waiting, []
        # Where two have had an address, the later in this order has it now.
        cards = sorted(observed.cards, key=lambda c: (not c.unlisted, c.epoch.boot == self._boot))
        uuids = {pci_address(c.gpu.pci_bus_id): c.gpu.uuid for c in cards if c.gpu.pci_bus_id}
        unmatched = [(each, epoch) for each in waiting if each.address not in uuids]
        self._unmatched = unmatched[-_MOST_KEPT:]
        return [
            Event(
                uuids[each.address],
                EventType.XID,
                each.xid,
                each.gpu_instance_id,
                epoch,
                each.number,
                replayed=each.number <= self._replayed_until,
                says_fatal=each.says_fatal,
            )
            for each in waiting
            if each.address in uuids
        ]

    def _is_new(self, event: Event, source: int) -> bool:
        now = time.monotonic()
        for heard in self._heard:
            same = (heard.event.gpu, heard.event.data) == (event.gpu, event.data)
            same &= may_be_same_instance(heard.event.gpu_instance_id, event.gpu_instance_id)
            if same and source not in heard.sources and now < heard.at + _SAME_XID:
                heard.sources.add(source)
                return False
        self._heard.append(_Heard(event, now, {source}))
        return True
