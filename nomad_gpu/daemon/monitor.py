"""The loop that watches the hardware and the stored state, and publishes snapshots.

Everything else in the plugin reads the latest snapshot, and so never waits for NVML.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NoReturn

from nomad_gpu import installation
from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.closing import Closing, to_close, waiting_for_others
from nomad_gpu.core.health.cautions import xid_gaps
from nomad_gpu.core.health.faults import FOREIGN_PROCESS
from nomad_gpu.core.known_gpus import KnownGpu, with_silences
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.offers.inventory import Inventory, build_inventory
from nomad_gpu.core.offers.warnings import warnings_about
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import EXCLUSIVE, is_ignored
from nomad_gpu.core.sharing.transition import with_config
from nomad_gpu.daemon.controllers.mps import MpsController
from nomad_gpu.daemon.fault_log import FaultLog
from nomad_gpu.daemon.mig_restore import MigRestore
from nomad_gpu.daemon.persistence import StateCache
from nomad_gpu.daemon.schedule import SHORTEST_PERIOD, Schedule
from nomad_gpu.daemon.signal import Signal
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.model import Process, Scan
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.device_nodes import mend_nodes, node_problems
from nomad_gpu.nvidia.scan import silence_of
from nomad_gpu.nvidia.watcher import Watcher
from nomad_gpu.processes import allocation_of
from nomad_gpu.text import plural
from nomad_gpu.workflows import clock
from nomad_gpu.workflows.foreign import ForeignWatch

log = logging.getLogger(__name__)

_TICK = 0.5
_PROCESS_PERIOD = 1.0
_FOREIGN_PERIOD = 5.0
_LONGEST_QUIET = 60.0


class Monitor:
    _medic: FaultLog  # made once the stored memory is loaded

    def __init__(self, config: Config) -> None:
        self.config = config
        self.warning_log = WarningLog()
        self.keeper = StateCache(config, self.warning_log)
        self.snapshot = Snapshot()
        self.stats_interval: float | None = None  # no readings are taken until someone asks
        self.processes: tuple[float, list[Process]] = (0.0, [])  # on shared GPUs, and as of when
        self.usages: list[Usage] | None = None
        self.allocations: list[Allocation] | None = None  # None unless all of them are known
        self.mps = MpsController(config, self.keeper, self.warning_log)
        self.ready = threading.Event()
        self.changed = Signal()  # anything but the readings
        self.sampled = Signal()
        self._watcher = Watcher(self._while_the_driver_is_slow)
        self._restorer = MigRestore(config, self.keeper.store)
        self._scan = Scan()
        self._closing = Closing()  # of the latest scan
        self._under_mps: set[str] = set()  # the devices that were, at the latest scan
        self._foreign = ForeignWatch(config)
        self._schedule = Schedule(config.fingerprint_period)
        self._sample_due = self._foreign_due = self._quiet_until = 0.0

    @property
    def _cards(self) -> tuple[KnownGpu, ...]:
        return self.keeper.observed.cards

    @property
    def _now(self) -> float:
        return clock.now(self.keeper.observed)

    @property
    def _tick(self) -> float:
        return min(self.stats_interval or _TICK, _TICK)

    def run(self) -> NoReturn:
        self.keeper.load()
        self._medic = FaultLog(self.config, self.keeper)
        for card in self._cards:  # opening one that hangs could hang the first scan
            if card.hung and card.epoch == driver_files.epoch():
                self._watcher.probes.suspect(silence_of(card))
        with self.warning_log.attempt("cannot look for MPS daemons"):
            self.mps.adopt()
        while True:
            with self.warning_log.attempt("cannot watch the GPUs"):
                self.step()
                self._watcher.wait(self._tick)
                continue
            self._watcher.stale = True
            time.sleep(SHORTEST_PERIOD)

    def step(self) -> None:
        if not (quiet := self._is_quiet()):
            self._review()
        now, lead = time.monotonic(), self._tick / 2
        if now >= self.processes[0] + _PROCESS_PERIOD - lead:
            self._list_processes()
            if not quiet:
                self._park_what_others_need()
        if self.stats_interval and now >= self._sample_due - lead:
            self._sample_due = max(self._sample_due, now - lead) + self.stats_interval
            self._sample()
        if now >= self._foreign_due:
            self._foreign_due = now + _FOREIGN_PERIOD
            self._look_for_foreign_processes()
            self._warn_of_missed_xids()

    def _is_quiet(self) -> bool:
        """Most ticks of most nodes: there is no news, and nothing waits for the clock."""
        watcher = self._watcher
        news = self.keeper.has_news() or watcher.stale or watcher.failure or watcher.has_events
        observed, shown = (
            self.keeper.observed,
            self.snapshot.observed,
        )  # other threads change it too
        return (
            not (news or self._medic.xids.has_news())
            and (observed is shown or observed == shown)
            and time.monotonic() < self._quiet_until
        )

    def _review(self) -> None:
        self._quiet_until = 0.0
        self._publish_faults()
        before = self.keeper.intent
        self.keeper.follow_state()
        intent = self.keeper.intent
        # A layout, or the end of a fault, is judged only against a newer scan.
        asked = (intent.layouts, intent.changes, intent.cleared, intent.resets)
        if asked != (before.layouts, before.changes, before.cleared, before.resets):
            self._watcher.unpark()
            self._watcher.stale = True
        self._confirm_when_due()
        if self._needs_scan():
            self._rescan()
        self._medic.step(self._watcher.take_events(), intent)
        self._tend_layouts()
        self._check_nodes()
        self._publish_devices()
        observed, intent = self.keeper.observed, self.keeper.intent
        self.keeper.save(self._watcher.opened, self._scan)
        self.ready.set()
        offers = self.snapshot.inventory.offers.values()
        unsettled = any(card.awaits_mode_change for card in observed.cards)
        unsettled |= any(history.unregistered_since for history in observed.health.charts.values())
        unsettled |= bool(observed.health.faults or intent.changes) or any(
            o.out_of_service for o in offers
        )
        if not (unsettled or self._watcher.probes.has_parked):
            self._quiet_until = min(self._schedule.due, time.monotonic() + _LONGEST_QUIET)

    def _while_the_driver_is_slow(self) -> None:
        """One GPU's stall, or a slow start, must not hold up the faults of the others."""
        with self.warning_log.attempt("cannot take in the driver's events"):
            self._watcher.collect_events(0)
            self._publish_faults()

    def _publish_faults(self) -> None:
        """Adds new faults, and nothing else, to the snapshot. It asks nothing of the driver."""
        if not self.ready.is_set():
            return
        cards = with_silences(self._cards, self._watcher.probes.silences)
        if cards == self._cards and not (self._watcher.has_events or self._medic.xids.has_news()):
            return
        self.keeper.remember(lambda observed: observed.with_cards(cards))
        shown = self.snapshot
        self._medic.step(self._watcher.take_events(), self._medic.intent)
        cards = with_silences(shown.observed.cards, self._watcher.probes.silences)
        observed = replace(shown.observed, cards=cards, health=self.keeper.observed.health)
        self._publish(observed, shown.intent, shown.complete)

    def _to_close(self) -> Closing:
        return to_close(self._cards, self.keeper.intent, self.config, driver_files.epoch().boot)

    def _confirm_when_due(self) -> None:
        schedule, watcher = self._schedule, self._watcher
        if schedule.is_due and schedule.confirmations_left and not watcher.stale:
            if watcher.confirms_scan():
                schedule.confirmed()
            else:
                schedule.confirmations_left = 0

    def _needs_scan(self) -> bool:
        watcher, now, closing = self._watcher, self._now, self._to_close()
        expired = {c.gpu.uuid for c in self._cards if c.withheld_until and c.withheld_until <= now}
        watcher.unpark(lambda gpu: gpu.uuid in expired)
        return (
            (self._schedule.is_due and not installation.is_replaced())
            or watcher.stale
            or (watcher.failure is not None and self._schedule.may_retry)
            or closing.all != self._closing.all
            or bool(self._scan.hiding_problem and closing.may_look and not self._closing.may_look)
            or bool(self._under_mps - self.keeper.observed.mps.keys())  # its compute mode is back
        )

    def _rescan(self, also_close: Collection[str] = ()) -> None:
        intent, failure, closing = self.keeper.intent, self._watcher.failure, self._to_close()
        if also_close:
            closing = replace(closing, needed=closing.needed | set(also_close), busy=True)
        self._closing, self._under_mps = closing, set(self.keeper.observed.mps)
        scan = self._scan = self._watcher.rescan(self._cards, closing)
        before = self._cards
        cards = self.keeper.remember(lambda now: now.with_scan(scan, intent, self._now)).cards
        self._record_layout_changes(before, cards)
        self._schedule.scanned(scan, cards, call_failed=bool(failure))
        self.warning_log.update("call", *([f"a driver call failed: {failure}"] if failure else []))
        self.warning_log.update("hardware", *_troubles(scan), *warnings_about(cards, self.config))
        self.warning_log.update("hiding", *filter(None, [scan.hiding_problem]))
        if scan.gpus:
            by_nodes = scan.gpus if self.config.device_delivery != "runtime" else ()
            mend_nodes(device for gpu in by_nodes for device in gpu.devices)
        if not self.ready.is_set():
            self._take_large_processes(scan.large_processes)

    def _record_layout_changes(
        self, earlier: tuple[KnownGpu, ...], cards: tuple[KnownGpu, ...]
    ) -> None:
        gpus = {card.gpu.uuid: card.gpu for card in earlier if card.gpu.described}
        for gpu in (card.gpu for card in cards):
            before = gpus.get(gpu.uuid, gpu)
            if before.layout != gpu.layout and before.partitions_known and gpu.partitions_known:
                reason = f"it was {describe(before.layout)}, and is now {describe(gpu.layout)}"
                self.keeper.store.history.record(
                    "layout-seen", f"GPU {gpu.index}", reason, gpu=gpu.uuid
                )

    def _tend_layouts(self) -> None:
        def read_back(restored: Collection[str]) -> None:
            cards = (
                replace(c, outdated=True) if c.gpu.uuid in restored else c for c in self._cards
            )
            self.keeper.remember(lambda observed: observed.with_cards(tuple(cards)))
            self.keeper.follow_state()
            self._rescan()

        with self.warning_log.attempt("cannot keep track of the applied MIG layouts"):
            read_now = [card for card in self._cards if not card.closed]
            self._restorer.run(read_now, self.keeper.intent, self._rescan, read_back)

    def _check_nodes(self) -> None:
        """A device whose /dev nodes cannot be given to a task is out of service."""
        problems = {}
        if self.config.device_delivery != "runtime":
            devices = [device for c in self._cards if not c.problem for device in c.gpu.devices]
            problems = node_problems(d for d in devices if not is_ignored(d, self.config))
        self.keeper.remember(lambda observed: replace(observed, obstacles=problems))
        reasons = dict.fromkeys(problems.values())
        self.warning_log.update(
            "nodes", *(f"devices are out of service: {each}" for each in reasons)
        )

    def _look_for_foreign_processes(self) -> None:
        if FOREIGN_PROCESS in self.config.health.ignore_signals:
            return
        if (processes := self._watcher.large_processes()) is not None:
            self._take_large_processes(processes)

    def _take_large_processes(self, processes: Sequence[Process]) -> None:
        foreign = self._foreign.look(self.keeper.observed, processes, self.allocations)
        self.keeper.remember(lambda now: replace(now, foreign=foreign))

    def _warn_of_missed_xids(self) -> None:
        problem = self._medic.xids.log.problem
        gaps = xid_gaps(self._cards, problem, bool(problem) and self._watcher.events_are_failing())
        self.warning_log.update("xids", *gaps)

    def _park_what_others_need(self) -> None:
        """An open handle blocks the reset that a pending mode or a fault waits for."""
        watcher, waiting = self._watcher, waiting_for_others(self.keeper.observed, self.config)
        watcher.unpark(lambda gpu: gpu.uuid not in waiting)
        for uuid in waiting.keys() & watcher.opened - self._closing.all:
            if self.keeper.intent.is_changing(uuid):
                continue  # it is parked once its new layout has been read
            if waiting[uuid].withheld_until or watcher.is_idle(uuid):
                watcher.park(waiting[uuid])

    def _publish_devices(self) -> None:
        intent, complete = self.keeper.intent, not (self._scan.outage or self._scan.failures)
        if (
            not self.ready.is_set()
            or (self.keeper.observed, intent, complete) != self.snapshot.inputs
        ):
            self._publish(self._settle_schemes(), intent, complete)

    def _publish(self, observed: Observed, intent: Intent, complete: bool) -> None:
        old = self.snapshot
        inventory = replace(
            build_inventory(observed, self.config, intent),
            evaluation_asked=max(intent.evaluation_asked, observed.evaluation_asked),
        )
        if inventory == old.inventory:
            inventory = old.inventory
        elif inventory.health != old.inventory.health:
            log.info("offering %s", _described(inventory))
        self.snapshot = replace(
            old, inventory=inventory, observed=observed, intent=intent, complete=complete
        )
        self.changed.fire()
        if inventory is not old.inventory:
            self.sampled.fire()

    def _settle_schemes(self) -> Observed:
        observed, intent, config = self.keeper.observed, self.keeper.intent, self.config
        new = {d.uuid for d in observed.devices if config.share and d.uuid not in observed.schemes}
        busy = {each.device for each in self._watcher.processes_on(new) if allocation_of(each.pid)}
        return self.keeper.remember(lambda now: with_config(now, intent, config, time.time(), busy))

    def _list_processes(self) -> None:
        found = self._watcher.processes_on(self.keeper.observed.shared)
        self.processes = time.monotonic(), found

    def _sample(self) -> None:
        readings, now = self._watcher.sample(), time.time()
        self.snapshot = replace(
            self.snapshot, readings=readings, usages=self.usages, sampled_at=now
        )
        self.sampled.fire()


def _troubles(scan: Scan) -> list[str]:
    if scan.outage:
        return [f"no GPUs can be used until the driver answers: {scan.outage}"]
    return [f"GPU {failure.index} cannot be read: {failure.why}" for failure in scan.failures]


def _described(inventory: Inventory) -> str:
    kinds = {(o.device.uuid, o.device.name, o.share_mode) for o in inventory.offers.values()}
    counts = Counter(
        name + f" as {share_mode}" * (share_mode.type != EXCLUSIVE) for _, name, share_mode in kinds
    )
    parts = [f"{plural(count, 'device')} of {kind}" for kind, count in sorted(counts.items())]
    held = len({offer.device.uuid for offer in inventory.offers.values() if offer.out_of_service})
    return (", ".join(parts) or "no devices") + (f"; {held} out of service" if held else "")
