"""The statistics that Nomad shows: for a device once for each holder, and once for its free part.

A statistic names the figures that it shows, and does not contain them. It therefore stays the same
from one sample to the next.

Nomad logs a warning at every sample for each id of a running task that has no entry. So the other
ids of a holder have an empty one, and every id has one while the holders are not all known.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nomad_gpu.core import readings
from nomad_gpu.core.allocations import SHARE_SEPARATOR
from nomad_gpu.core.offers.inventory import Inventory, Offer
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import EXCLUSIVE, name_in, unit_mib_in, unoffered_mib, usable_mib
from nomad_gpu.core.usage.activity import Holding
from nomad_gpu.model import Readings

SUMMARY = ""  # the name of a device's line in `nomad node status`
_BUDGET, _FREE = "Memory budget", "Free"
# These are read back from Nomad, by this and other releases.
ALLOCATION, BUSY, IDLE, TIME_USED = "Allocation", "Allocation utilization", "Idle", "GPU time used"
# A card's clocks and counters are shown once, with its first MIG instance.
_OF_A_LATER_INSTANCE = [row for row in readings.READINGS if row.is_hashicorps or not row.is_of_card]


class HolderUse(NamedTuple):
    """What one allocation does with one device. None is not known."""

    used_mib: int | None = None  # only for shares, as is the next
    budget_mib: int | None = None
    percent: int | None = None
    idle_seconds: int | None = None
    used_seconds: int | None = None
    measured_seconds: int | None = None


class Holder(NamedTuple):
    """An allocation's id, and its ids of one device."""

    allocation: str
    ids: tuple[str, ...]


@dataclass(frozen=True)
class Outline:
    """What decides which statistics there are, besides the inventory and the figures."""

    holders: Sequence[Holder] = ()
    are_all: bool = False  # the plugin can see every allocation
    reserved: frozenset[str] = frozenset()  # given to tasks that may not be among the holders yet
    xids: Mapping[str, Mapping[int, int]] = field(default_factory=dict)  # by GPU


# One sample's numbers: Readings by a device's UUID, and HolderUse by a Holder.
Key = str | Holder
Figures = Mapping[Key, Readings | HolderUse]
# The name of one of those numbers: its key there, and its field.
Figure = tuple[Key, str]


class Stat(NamedTuple):
    """One line of a device's statistics. A value of None is shown as N/A."""

    value: Figure | int | str | None
    unit: str
    description: str
    total: Figure | int | None = None


Stats = dict[str, Stat]  # by name


def uses_of(holdings: Iterable[Holding], shares: Iterable[Usage]) -> dict[Holder, HolderUse]:
    """The figures of each holder. `shares` has the memory use of those that have budgets."""
    memory = {Holder(each.allocation.id, each.ids): each.used_mib for each in shares}
    uses = {}
    for holding in holdings:
        usage, tally = holding.usage, holding.tally
        holder, is_measured = Holder(usage.allocation.id, usage.ids), tally.measured_seconds >= 1
        uses[holder] = HolderUse(
            memory.get(holder),
            usage.budget_mib,
            None if tally.percent is None else round(tally.percent),
            None if tally.idle_seconds is None else round(tally.idle_seconds),
            round(tally.used_seconds) if is_measured else None,
            round(tally.measured_seconds) if is_measured else None,
        )
    return uses


def stats_by_id(inventory: Inventory, outline: Outline, known: Figures) -> dict[str, Stats]:
    """The statistics of each id that has any. They refer only to figures that are `known`."""
    by_device = defaultdict(list)
    for offer in inventory.offers.values():
        by_device[offer.device.uuid].append(offer)
    holders = {id_: holder for holder in outline.holders for id_ in holder.ids}
    return {
        id_: stats
        for offers in by_device.values()
        for id_, stats in _of_device(offers, holders, outline, known)
    }


def _of_device(
    offers: Sequence[Offer], holders: Mapping[str, Holder], outline: Outline, known: Figures
) -> Iterator[tuple[str, Stats]]:
    """The entries of one device's ids."""
    offer = offers[0]
    free: list[str] = []
    held: dict[Holder, list[str]] = defaultdict(list)
    for id_ in sorted((each.id for each in offers), key=_as_nomad_sorts):
        (held[holders[id_]] if id_ in holders else free).append(id_)

    own: dict[str, Stats] = {}  # by each id that shows the device: what it adds to the readings
    if offer.share_mode.type != EXCLUSIVE and outline.are_all:
        yield from ((id_, _note("reserved")) for id_ in free if id_ in outline.reserved)
        free = [id_ for id_ in free if id_ not in outline.reserved]
        own = {id_: _spare_share(id_) for id_ in free if name_in(id_)}
        if free := [id_ for id_ in free if id_ not in own]:
            own[free[0]] = _free_part(offer, len(free))
    else:
        own = {id_: {} for id_ in free}
    for holder, (first, *others) in held.items():
        own[first] = _of_holder(holder, known)
        pointer = _note(f"counted in {first.partition(SHARE_SEPARATOR)[2]}")
        yield from ((id_, pointer) for id_ in others)

    if offer.device.uuid == offer.device.gpu.devices[0].uuid:
        of_device = _readings(offer, readings.READINGS, known) | _xids(offer, outline)
    else:
        of_device = _readings(offer, _OF_A_LATER_INSTANCE, known)
    if mib := unoffered_mib([each.id for each in offers], usable_mib(offer.device) or 0):
        of_device["Not offered"] = Stat(
            mib, "MiB", "Left beside the sized shares, for more of them"
        )
    for id_, stats in own.items():
        yield id_, _with_summary(of_device | stats, offer)
        if offer.share_mode.unit_mib:  # it can have dozens of holders, so only one has them all
            of_device = _readings(offer, (readings.MEMORY, readings.BUSY), known)


def _with_summary(stats: Stats, offer: Offer) -> Stats:
    summary = stats.get(_BUDGET) or stats.get(_FREE) or stats[readings.MEMORY.stat]
    if offer.unavailable:
        # Nomad shows health nowhere else. Its CLI splits its columns at "|".
        summary = Stat(offer.unavailable.replace("|", "/"), "", "Why it takes no new work")
    return stats | {SUMMARY: summary}


def _as_nomad_sorts(device_id: str) -> str:
    """The key by which Nomad's CLI sorts ids, so that a holder's figures are on its first line."""
    return f"{device_id}]"


def _note(text: str) -> Stats:
    return {SUMMARY: Stat(text, "", "Where this id is reported")}


def _readings(offer: Offer, rows: Iterable[readings.Reading], known: Figures) -> Stats:
    device = offer.device
    totals = {
        readings.MEMORY.name: device.memory_mib,
        readings.POWER.name: device.gpu.power_limit_w,
        readings.BAR1.name: _if_known((device.uuid, "bar1_mib"), known),
    }
    stats = {}
    for row in rows:
        figure = _if_known((device.uuid, row.name), known)
        if figure or row.is_hashicorps:
            stats[row.stat] = Stat(figure, row.unit, row.description, totals.get(row.name))
    return stats


def _xids(offer: Offer, outline: Outline) -> Stats:
    if counts := outline.xids.get(offer.device.gpu.uuid):
        return {
            "Xids": Stat(readings.xids_in_brief(counts), "", "The errors that the card reported")
        }
    return {}


def _spare_share(device_id: str) -> Stats:
    text = f"{unit_mib_in(device_id)} MiB spare, for this type only"
    return {_FREE: Stat(text, "", "A sized share that no allocation holds")}


def _free_part(offer: Offer, free: int) -> Stats:
    in_all = max(offer.share_mode.count(offer.device), free)
    noun = "units" if offer.share_mode.unit_mib else "replicas"
    text = f"{free} of {in_all} {noun} free"
    if worth := offer.share_mode.worth_mib(offer.device):
        text += f" ({free * worth} MiB)"
    return {_FREE: Stat(text, "", "The part of the device that no allocation holds")}


def _of_holder(holder: Holder, known: Figures) -> Stats:
    def figure(name: str) -> Figure | None:
        return _if_known((holder, name), known)

    stats = {
        ALLOCATION: Stat(holder.allocation[:8], "", "The allocation that holds it"),
        _BUDGET: Stat(
            figure("used_mib"), "MiB", "Used by the allocation / its budget", figure("budget_mib")
        ),
        BUSY: Stat(figure("percent"), "%", "Time for which the allocation kept the device busy"),
        IDLE: Stat(figure("idle_seconds"), "s", "Since the allocation was last seen to work"),
        TIME_USED: Stat(
            figure("used_seconds"),
            "GPU-s",
            "Used / held while measured",
            figure("measured_seconds"),
        ),
    }
    return {name: stat for name, stat in stats.items() if stat.value is not None}


def _if_known(figure: Figure, known: Figures) -> Figure | None:
    key, name = figure
    return figure if key in known and getattr(known[key], name) is not None else None
