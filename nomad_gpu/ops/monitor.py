"""The loop that watches the hardware and the stored state, and publishes snapshots.

Everything else in the plugin reads the latest snapshot, and so never waits for NVML.
"""

import logging
import threading
import time
from collections import Counter
from dataclasses import replace
from typing import NoReturn

from nomad_gpu import installation
from nomad_gpu.config import Config
from nomad_gpu.core.availability import awaits_reset
from nomad_gpu.core.budgets import Usage
from nomad_gpu.core.inventory import Inventory, build_inventory
from nomad_gpu.core.layout import describe
from nomad_gpu.core.mps import still_held
from nomad_gpu.core.records import Memory
from nomad_gpu.core.remarks import remarks
from nomad_gpu.core.schemes import EXCLUSIVE
from nomad_gpu.core.succession import with_config
from nomad_gpu.core.survey import Card, survey
from nomad_gpu.model import Process, Scan
from nomad_gpu.nomad.processes import allocation_of
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.device_nodes import create_missing_nodes
from nomad_gpu.nvidia.watcher import Watcher
from nomad_gpu.ops.keeper import Keeper
from nomad_gpu.ops.medic import Medic
from nomad_gpu.ops.mps_supervisor import MpsSupervisor
from nomad_gpu.ops.notices import Notices
from nomad_gpu.ops.restorer import Restorer
from nomad_gpu.ops.schedule import SHORTEST_PERIOD, Schedule
from nomad_gpu.ops.signal import Signal
from nomad_gpu.ops.snapshot import Snapshot
from nomad_gpu.text import plural

log = logging.getLogger(__name__)

_TICK = 0.5
_PROCESS_PERIOD = 1.0
_LONGEST_QUIET = 60.0


class Monitor:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.notices = Notices()
        self.keeper = Keeper(config, self.notices)
        self.snapshot = Snapshot()
        self.stats_interval: float | None = None  # no readings are taken until someone asks
        self.processes: tuple[float, list[Process]] = (0.0, [])  # on shared GPUs, and as of when
        self.usages: list[Usage] | None = None
        self.mps = MpsSupervisor(config, self.keeper, self.notices)
        self.ready = threading.Event()
        self.changed = Signal()  # anything but the readings
        self.sampled = Signal()
        self._watcher = Watcher()
        self._restorer = Restorer(config, self.keeper.store)
        self._medic = Medic(config.health, self.keeper)
        self._scan = Scan()
        self._released: frozenset[int] = frozenset()
        self._schedule = Schedule(config.fingerprint_period)
        self._sample_due = self._quiet_until = 0.0
        self._boot = host.epoch().boot

    @property
    def _cards(self) -> tuple[Card, ...]:
        return self.keeper.memory.cards

    @property
    def _tick(self) -> float:
        return min(self.stats_interval or _TICK, _TICK)

    def run(self) -> NoReturn:
        self.keeper.load()
        with self.notices.attempt("cannot look for MPS daemons"):
            self.mps.adopt()
        while True:
            with self.notices.attempt("cannot watch the GPUs"):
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

    def _is_quiet(self) -> bool:
        """Most ticks of most nodes: there is no news, and nothing waits for the clock."""
        watcher = self._watcher
        news = self.keeper.has_news() or watcher.stale or watcher.failure or watcher.has_events
        memory, shown = self.keeper.memory, self.snapshot.memory  # other threads change it too
        return (
            not news
            and (memory is shown or memory == shown)
            and time.monotonic() < self._quiet_until
        )

    def _review(self) -> None:
        self._quiet_until = 0.0
        if self.ready.is_set():
            self._publish_faults()
        before = self.keeper.state
        self.keeper.follow_state()
        # A layout, or a request to clear a fault, is judged only against a newer scan.
        if self.keeper.state.cleared != before.cleared:
            self._watcher.unpark()
            self._watcher.stale = True
        self._confirm_when_due()
        if self._needs_scan() or self.keeper.state.layouts != before.layouts:
            self._rescan()
        self._tend_layouts()
        self._medic.step(self._watcher.take_events())
        self._publish_devices()
        memory, state = self.keeper.memory, self.keeper.state
        held = {gpu.uuid for gpu in self._watcher.held} | still_held(memory, state)
        self.keeper.save(sorted(held), self._scan.failures)
        self.ready.set()
        offers = self.snapshot.inventory.offers.values()
        unsettled = any(card.withheld_until or card.gpu.mig_pending for card in memory.cards)
        unsettled |= bool(memory.health.faults or state.changes) or any(o.hold for o in offers)
        if not (unsettled or self._watcher.has_parked):
            self._quiet_until = min(self._schedule.due, time.monotonic() + _LONGEST_QUIET)

    def _publish_faults(self) -> None:
        """Ahead of a rescan, which a driver in trouble can hold up."""
        if self._watcher.failure:  # some may have come while the call hung
            self._watcher.collect_events(0)
        events, silences = self._watcher.take_events(), self._watcher.silences
        newly_silent = {
            g.uuid: silences[g.index] for g in self._watcher.held if g.index in silences
        }
        if events or newly_silent:
            cards = tuple(
                replace(card, problem=why, silent=True)
                if (why := newly_silent.get(card.gpu.uuid))
                else card
                for card in self._cards
            )
            self.keeper.remember(lambda memory: memory.with_cards(cards))
            self._medic.step(events)
            self._publish_devices()

    def _to_release(self) -> frozenset[int]:
        """After a reboot, a stored index may mean another card."""
        state, ignored = self.keeper.state, self.config.ignored_gpu_ids
        return frozenset(
            card.gpu.index
            for card in self._cards
            if card.epoch.boot == self._boot
            and (state.is_released(card.gpu.uuid) or card.gpu.uuid in ignored)
        )

    def _confirm_when_due(self) -> None:
        schedule, watcher = self._schedule, self._watcher
        if schedule.is_due and schedule.confirmations_left and not watcher.stale:
            if watcher.confirms_scan():
                schedule.confirmed()
            else:
                schedule.confirmations_left = 0

    def _needs_scan(self) -> bool:
        watcher, release = self._watcher, self._to_release()
        if any(card.withheld_until and card.withheld_until <= time.time() for card in self._cards):
            watcher.unpark()
        return (
            (self._schedule.is_due and not installation.is_replaced())
            or watcher.stale
            or (watcher.failure is not None and self._schedule.may_retry)
            or release != self._released
            or any(gpu.index in release for gpu in watcher.held)
        )

    def _rescan(self) -> None:
        state, failure = self.keeper.state, self._watcher.failure
        self._released = self._to_release()
        known = [card.gpu for card in self._cards]
        drained = any(state.is_released(gpu.uuid) for gpu in known)
        all_drained = drained and all(gpu.index in self._released for gpu in known)
        scan = self._scan = self._watcher.rescan(known, self._released, not all_drained)
        cards = survey(self._cards, scan, time.time())
        self._record_layout_changes(cards)
        self.keeper.remember(lambda memory: memory.with_cards(cards))
        unread = {card.gpu.index for card in cards if card.problem} | set(scan.failures)
        unprobed = unread - scan.silent - scan.left
        self._schedule.scanned(bool(scan.outage or unprobed or failure), not (unread or failure))
        self.notices.update("call", *([f"a driver call failed: {failure}"] if failure else []))
        self.notices.update("hardware", *_troubles(scan), *remarks(cards, self.config))
        if self.config.device_delivery != "runtime" and scan.gpus:
            create_missing_nodes(device for gpu in scan.gpus for device in gpu.devices)

    def _record_layout_changes(self, cards: tuple[Card, ...]) -> None:
        earlier = {card.gpu.uuid: card.gpu for card in self._cards}
        for gpu in (card.gpu for card in cards):
            before = earlier.get(gpu.uuid, gpu)
            if before.layout != gpu.layout and before.partitions_known and gpu.partitions_known:
                reason = f"it was {describe(before.layout)}, and is now {describe(gpu.layout)}"
                self.keeper.store.history.record(
                    "layout-seen", f"GPU {gpu.index}", reason, gpu=gpu.uuid
                )

    def _tend_layouts(self) -> None:
        with self.notices.attempt("cannot keep track of the applied MIG layouts"):
            read_now = [card for card in self._cards if card.gpu.index not in self._scan.left]
            if self._restorer.run(read_now, self.keeper.state, self._watcher.let_go):
                self.keeper.follow_state()
                self._rescan()

    def _park_what_others_need(self) -> None:
        """An open handle blocks the reset that a pending mode or a fault waits for."""
        withheld = {card.gpu.uuid for card in self._cards if card.withheld_until}
        to_reset = {
            card.gpu.uuid
            for card in self._cards
            if card.gpu.mig_pending or awaits_reset(card, self.keeper.memory, self.config)
        }
        self._watcher.unpark(lambda gpu: gpu.uuid not in withheld | to_reset)
        for gpu in self._watcher.held:
            if gpu.uuid in withheld or (gpu.uuid in to_reset and self._watcher.is_idle(gpu)):
                self._watcher.park(gpu)

    def _publish_devices(self) -> None:
        state, old = self.keeper.state, self.snapshot
        complete = not (self._scan.outage or self._scan.failures)
        if self.ready.is_set() and (self.keeper.memory, state, complete) == old.inputs:
            return
        memory = self._settle_schemes()
        inventory = replace(
            build_inventory(memory, self.config, state),
            evaluation_asked=max(state.evaluation_asked, memory.evaluation_asked),
        )
        if inventory == old.inventory:
            inventory = old.inventory
        elif inventory.groups != old.inventory.groups:
            log.info("offering %s", _described(inventory))
        self.snapshot = replace(
            old, inventory=inventory, memory=memory, state=state, complete=complete
        )
        self.changed.fire()
        if inventory is not old.inventory:
            self.sampled.fire()

    def _settle_schemes(self) -> Memory:
        memory, state, config = self.keeper.memory, self.keeper.state, self.config
        new = {d.uuid for d in memory.devices if config.share and d.uuid not in memory.schemes}
        busy = {each.device for each in self._watcher.processes_on(new) if allocation_of(each.pid)}
        return self.keeper.remember(lambda now: with_config(now, state, config, time.time(), busy))

    def _list_processes(self) -> None:
        found = self._watcher.processes_on(self.keeper.memory.shared)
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
    return [f"GPU {index} cannot be read: {why}" for index, why in scan.failures.items()]


def _described(inventory: Inventory) -> str:
    kinds = {(o.device.uuid, o.device.name, o.scheme) for o in inventory.offers.values()}
    counts = Counter(
        name + f" as {scheme}" * (scheme.type != EXCLUSIVE) for _, name, scheme in kinds
    )
    parts = [f"{plural(count, 'device')} of {kind}" for kind, count in sorted(counts.items())]
    held = len({offer.device.uuid for offer in inventory.offers.values() if offer.hold})
    return (", ".join(parts) or "no devices") + (f"; {held} out of service" if held else "")
