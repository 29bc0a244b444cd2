"""`idle_after`: follows what each allocation does with its devices, and marks the idle ones.

It stops nothing. Its counts begin again with the plugin, since what went before is not known.
"""

import time

from nomad_gpu.core.sharing import budgets
from nomad_gpu.core.usage import activity
from nomad_gpu.core.usage.activity import Holding, Tally, Window
from nomad_gpu.core.usage.parts import part_of_card, parts_held
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.facts import HoldingsMeasured, IdleHoldersChanged
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.processes import allocation_of

_SOON = 1.0  # for a window that is due, or for processes that may end before the next
_BETWEEN_WINDOWS = 5.6  # the monitor's round, and its tick
_LATE = 10.0  # after which the next window is overdue, as when the driver hangs
_OWNER_MEMORY = 15.0  # for which a process's owner is known after it has ended

Key = tuple[str, str]  # an allocation's id, and a device's UUID


class ActivityController:
    """Keeps a tally for each holder of a device, to which it adds each of the monitor's windows."""

    name = "activity"
    failure = "cannot follow what allocations do"

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._holdings: dict[Key, Holding] = {}
        self._made_from: tuple[object, object] = None, None
        self._held_since: dict[Key, float] = {}
        self._counted_until = tools.monotonic()
        self._owners: dict[int, tuple[str | None, float]] = {}  # with when each was last listed
        self._posted = HoldingsMeasured(None, are_all=False)
        self._idle: dict[str, int] = {}

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        now = self._tools.monotonic()
        if nomad.allocations is not None:  # a short outage costs no holder its tally
            self._follow_holders(snapshot, nomad, now)
        self._remember_owners(snapshot, now)
        window = snapshot.window
        if window and window.ended > self._counted_until:
            self._add_unseen(until=window.began)
            self._add(window, nomad.all_visible)
        elif now > self._counted_until + _LATE:
            self._add_unseen(until=now)
        self._post(nomad)
        if not self._holdings:
            return None
        if snapshot.processes:
            return _SOON
        return max(self._counted_until + _BETWEEN_WINDOWS - now, _SOON)

    def _follow_holders(self, snapshot: Snapshot, nomad: NomadView, now: float) -> None:
        if self._made_from == (nomad.allocations, snapshot.observed.cards):
            return
        self._made_from = nomad.allocations, snapshot.observed.cards
        usages = budgets.usages(nomad.allocations or (), snapshot.observed.devices, (), {})
        before, self._holdings = self._holdings, {}
        for usage, gpus in zip(usages, parts_held(usages), strict=True):
            key = usage.allocation.id, usage.device.uuid
            tally = before[key].tally if key in before else Tally()
            self._holdings[key] = Holding(usage, gpus, float(part_of_card(usage.device)), tally)
        self._held_since = {key: self._held_since.get(key, now) for key in self._holdings}

    def _remember_owners(self, snapshot: Snapshot, now: float) -> None:
        """Notes each process's allocation, as a sample can name a process that has left /proc."""
        owners = {pid: each for pid, each in self._owners.items() if now < each[1] + _OWNER_MEMORY}
        for process in snapshot.processes:
            owners[process.pid] = self._owner_of(process.pid), now
        self._owners = owners

    def _owner_of(self, pid: int) -> str | None:
        known = self._owners[pid][0] if pid in self._owners else None
        return known or allocation_of(pid)

    def _add_unseen(self, until: float) -> None:
        if (seconds := until - self._counted_until) > 0:
            for key, holding in self._holdings.items():
                tally = activity.tally_unseen(holding.tally, seconds)
                self._holdings[key] = holding._replace(tally=tally)
            self._counted_until = until

    def _add(self, window: Window, are_all: bool) -> None:
        usages = [holding.usage for holding in self._holdings.values()]
        shared = {usage.device.uuid for usage in usages if usage.is_share}
        work = [each for uuid in shared for each in window.work.get(uuid, ())]
        owners = {each.pid: self._owner_of(each.pid) for each in work}
        conducts = activity.conducts_in(window, usages, are_all, owners)
        for (key, holding), conduct in zip(self._holdings.items(), conducts, strict=True):
            if self._held_since[key] > window.began:  # some of the samples are from before its time
                conduct = conduct._replace(percent=None)
            if (seconds := window.ended - max(window.began, self._held_since[key])) > 0:
                tally = activity.tally_after(holding, conduct, seconds)
                self._holdings[key] = holding._replace(tally=tally)
        self._counted_until = window.ended

    def _post(self, nomad: NomadView) -> None:
        holdings = None if nomad.allocations is None else tuple(self._holdings.values())
        if (measured := HoldingsMeasured(holdings, nomad.all_visible)) != self._posted:
            self._posted = measured
            self._tools.post(measured)
        idle, limit = {}, self._tools.local.config.idle_after
        for key, holding in self._holdings.items():
            if (seconds := holding.tally.idle_seconds) and seconds >= limit:
                name = activity.holder_key(*key)
                idle[name] = self._idle.get(name) or round(time.time() - seconds)
        if idle != self._idle:
            self._idle = idle
            self._tools.post(IdleHoldersChanged(idle))
