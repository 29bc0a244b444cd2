"""The stats message. Building it costs far more than sending it, so it is kept and amended."""

from collections import defaultdict
from typing import Any

from nomad_gpu.core.offers.inventory import VENDOR, Inventory, Offer
from nomad_gpu.core.offers.stats import SUMMARY, Stat, stats_of
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.model import Readings
from nomad_gpu.plugin.wire import device_pb2, values_pb2

_UNREAD = Readings()
_MOST_REWRITES = 600  # protobuf frees what was overwritten only with the whole message


class _Entry:
    """One id's stats. Every id has some: Nomad's CLI panics on one without."""

    def __init__(self, offer: Offer, message: device_pb2.DeviceStats) -> None:
        self.uuid, self.id, self.timestamp = offer.device.uuid, offer.id, message.timestamp
        self.readings: Readings | None = None
        self.budget: object = None
        self._offer, self._message = offer, message
        self._numbers: dict[str, list[Any]] = {}  # where each reading is in the message

    def write(self, now: Readings, usage: Usage | None, budgets_known: bool) -> None:
        self._numbers = defaultdict(list)
        self._message.ClearField("stats")
        for name, stat in stats_of(self._offer, now, usage, budgets_known).items():
            place = (
                self._message.summary if name == SUMMARY else self._message.stats.attributes[name]
            )
            _write_stat(place, stat)
            if stat.reading and stat.value is not None:
                self._numbers[stat.reading].append(place.int_numerator_val)

    def amend(self, before: Readings, now: Readings) -> bool:
        """False if more than a number has changed."""
        for field, old, new in zip(Readings._fields, before, now, strict=True):
            if old != new:
                if old is None or new is None or field == "bar1_mib":
                    return False
                for number in self._numbers[field]:
                    number.value = new
        return True


class StatsMessage:
    def __init__(self) -> None:
        self._inventory: Inventory | None = None
        self._response = device_pb2.StatsResponse()
        self._entries: list[_Entry] = []
        self._rewrites = 0

    def of(self, snapshot: Snapshot) -> device_pb2.StatsResponse:
        """Valid until the next call."""
        if snapshot.inventory is not self._inventory or self._rewrites > _MOST_REWRITES + len(
            self._entries
        ):
            self._start_afresh(snapshot.inventory)
        usages = {id_: usage for usage in snapshot.usages or () for id_ in usage.ids}
        known, readings = snapshot.usages is not None, snapshot.readings
        seconds, nanos = divmod(int(snapshot.sampled_at * 1000) * 10**6, 10**9)
        for entry in self._entries:
            before, now = entry.readings, readings.get(entry.uuid, _UNREAD)
            usage = usages.get(entry.id)
            budget = (usage.used_mib, usage.budget_mib) if usage else known
            if (
                before is None
                or budget != entry.budget
                or not (before == now or entry.amend(before, now))
            ):
                entry.write(now, usage, known)
                self._rewrites += 1
            entry.readings, entry.budget = now, budget
            entry.timestamp.seconds, entry.timestamp.nanos = seconds, nanos
        return self._response

    def _start_afresh(self, inventory: Inventory) -> None:
        self._inventory, self._response = inventory, device_pb2.StatsResponse()
        self._entries, self._rewrites = [], 0
        for group in inventory.groups:
            entries = self._response.groups.add(vendor=VENDOR, type=group.type, name=group.name)
            self._entries += [
                _Entry(each, entries.instance_stats[each.id]) for each in group.offers
            ]
        if not inventory.groups:
            self._response.groups.add(vendor=VENDOR)  # with no group, Nomad keeps the old stats


def _write_stat(message: values_pb2.StatValue, stat: Stat) -> None:
    message.Clear()
    message.unit, message.desc = stat.unit, stat.description
    if isinstance(stat.value, int):
        message.int_numerator_val.value = stat.value
        if stat.total is not None:
            message.int_denominator_val.value = stat.total
    else:
        message.string_val.value = "N/A" if stat.value is None else stat.value
