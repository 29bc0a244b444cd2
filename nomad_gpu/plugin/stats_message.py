"""The message that Nomad's Stats stream sends.

A busy GPU's readings change at every sample, and building the message costs many times more than
sending it. So it is built once, and each sample only writes the numbers that changed.
"""

from collections import defaultdict
from collections.abc import Mapping

from google.protobuf.timestamp_pb2 import Timestamp
from google.protobuf.wrappers_pb2 import Int64Value

from nomad_gpu.core.offers.inventory import VENDOR, Inventory
from nomad_gpu.core.offers.stats import (
    SUMMARY,
    Figure,
    Figures,
    Holder,
    HolderUse,
    Key,
    Outline,
    Stat,
    stats_by_id,
    uses_of,
)
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.plugin.wire import device_pb2, values_pb2


class StatsMessage:
    """One stream's message, which is built again only when more than its numbers change."""

    def __init__(self) -> None:
        self._template: _Template | None = None
        self._uses: dict[Holder, HolderUse] = {}
        self._outline = Outline()
        self._made_from: object = None  # what those two were

    def of(self, snapshot: Snapshot) -> device_pb2.StatsResponse:
        """The message for a snapshot. It is valid until the next call."""
        holdings, shares, are_all = snapshot.holdings, snapshot.usages, snapshot.has_all_holdings
        xids = snapshot.observed.xid_counts
        if (made_from := (holdings, shares, are_all, snapshot.reserved, xids)) != self._made_from:
            self._made_from, self._uses = made_from, uses_of(holdings or (), shares or ())
            self._outline = Outline(tuple(self._uses), are_all, frozenset(snapshot.reserved), xids)
        outline = self._outline
        figures: Figures = {**self._uses, **snapshot.readings}  # type: ignore[dict-item]
        if not (self._template and self._template.fits(snapshot.inventory, outline, figures)):
            self._template = _Template(snapshot.inventory, outline, figures)
        return self._template.filled(figures, snapshot.sampled_at)


class _Template:
    """A message with all its text, and a list of the blanks in it that each sample fills."""

    def __init__(self, inventory: Inventory, outline: Outline, figures: Figures) -> None:
        self._inventory, self._outline = inventory, outline
        self._figures = figures  # those that are in the message
        self._response = device_pb2.StatsResponse()
        # By the key of some figures: each place that shows one, and its field.
        self._blanks: defaultdict[Key, list[tuple[Int64Value, str]]] = defaultdict(list)
        self._timestamps: list[Timestamp] = []
        by_id = stats_by_id(inventory, outline, figures)
        for group in inventory.groups:
            entries = self._response.groups.add(vendor=VENDOR, type=group.type, name=group.name)
            for offer in (each for each in group.offers if each.id in by_id):
                self._add_entry(entries.instance_stats[offer.id], by_id[offer.id])
        if not inventory.groups:
            self._response.groups.add(vendor=VENDOR)  # with no group, Nomad keeps the old stats

    def fits(self, inventory: Inventory, outline: Outline, figures: Figures) -> bool:
        """Whether a sample needs just these blanks: no figure has appeared or gone."""
        if inventory is not self._inventory or outline != self._outline:
            return False
        return figures.keys() == self._figures.keys() and all(
            _gaps(figures[key]) == _gaps(self._figures[key]) for key in self._changed(figures)
        )

    def _changed(self, figures: Figures) -> list[Key]:
        if figures == self._figures:  # which is far quicker to find out
            return []
        return [key for key, before in self._figures.items() if figures[key] != before]

    def filled(self, figures: Figures, sampled_at: float) -> device_pb2.StatsResponse:
        for key in self._changed(figures):
            for blank, field in self._blanks[key]:
                blank.value = getattr(figures[key], field)
        self._figures = figures
        seconds, milliseconds = divmod(int(sampled_at * 1000), 1000)
        nanos = milliseconds * 10**6
        for timestamp in self._timestamps:
            timestamp.seconds = seconds
            timestamp.nanos = nanos
        return self._response

    def _add_entry(self, entry: device_pb2.DeviceStats, stats: Mapping[str, Stat]) -> None:
        self._timestamps.append(entry.timestamp)
        entry.stats.SetInParent()  # Nomad's CLI panics on an entry without this
        for name, stat in stats.items():
            place = entry.summary if name == SUMMARY else entry.stats.attributes[name]
            self._add_stat(place, stat)

    def _add_stat(self, place: values_pb2.StatValue, stat: Stat) -> None:
        place.unit = stat.unit
        place.desc = stat.description
        if stat.value is None:
            place.string_val.value = "N/A"
        elif isinstance(stat.value, str):
            place.string_val.value = stat.value
        else:
            self._add_number(place.int_numerator_val, stat.value)
            if stat.total is not None:
                self._add_number(place.int_denominator_val, stat.total)

    def _add_number(self, place: Int64Value, number: int | Figure) -> None:
        if isinstance(number, int):
            place.value = number
        else:
            key, field = number
            place.value = getattr(self._figures[key], field)
            self._blanks[key].append((place, field))


def _gaps(numbers: tuple[int | None, ...]) -> list[bool]:
    return [number is None for number in numbers]
