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
from nomad_gpu.nvidia.watcher import Watcher
from nomad_gpu.ops.keeper import Keeper
from nomad_gpu.ops.medic import Medic
from nomad_gpu.ops.mps_supervisor import MpsSupervisor
from nomad_gpu.ops.notices import Notices
from nomad_gpu.ops.restorer import Restorer
from nomad_gpu.ops.snapshot import Snapshot
from nomad_gpu.text import plural

log = logging.getLogger(__name__)

_TICK = 0.25
_SHORTEST_PERIOD = 1.0
_LONGEST_RETRY = 30.0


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
        self.changed = threading.Condition()
        self._watcher = Watcher()
        self._restorer = Restorer(config, self.keeper.store)
        self._medic = Medic(config.health, self.keeper)
        self._scan = Scan()
        self._released: frozenset[int] = frozenset()
        self._scanned_at = self._scan_due = self._sample_due = 0.0
        self._retry = _SHORTEST_PERIOD
        self._boot = host.epoch().boot

    @property
    def _cards(self) -> tuple[Card, ...]:
        return self.keeper.memory.cards

    def run(self) -> NoReturn:
        self.keeper.load()
        with self.notices.attempt("cannot look for MPS daemons"):
            self.mps.adopt()
        while True:
            with self.notices.attempt("cannot watch the GPUs"):
                self.step()
                self._watcher.wait(_TICK)
                continue
            self._watcher.stale = True
            time.sleep(_SHORTEST_PERIOD)

    def step(self) -> None:
        if self.ready.is_set():
            self._publish_faults()
        before = self.keeper.state
        self.keeper.follow_state()
        # A layout, or a request to clear a fault, is judged only against a newer scan.
        if self.keeper.state.cleared != before.cleared:
            self._watcher.unpark()
            self._watcher.stale = True
        if self._needs_scan() or self.keeper.state.layouts != before.layouts:
            self._rescan()
        self._tend_layouts()
        self._medic.step(self._watcher.take_events())
        self._publish_devices()
        held = {gpu.uuid for gpu in self._watcher.held}
        held |= still_held(self.keeper.memory, self.keeper.state)
        self.keeper.save(sorted(held), self._scan.failures)
        self.ready.set()
        if time.monotonic() >= self.processes[0] + _SHORTEST_PERIOD - _TICK / 2:
            self._list_processes()
            self._park_what_others_need()
        if self.stats_interval and time.monotonic() >= self._sample_due:
            self._sample_due = time.monotonic() + self.stats_interval - _TICK / 2
            self._sample()

    def _publish_faults(self) -> None:
        """Ahead of a rescan, which a driver in trouble can hold up."""
        if self._watcher.failure:  # some came while the call hung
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

    def _needs_scan(self) -> bool:
        watcher, now, release = self._watcher, time.monotonic(), self._to_release()
        if any(card.withheld_until and card.withheld_until <= time.time() for card in self._cards):
            watcher.unpark()
        return (
            (now >= self._scan_due and not installation.is_replaced())
            or watcher.stale
            or (watcher.failure is not None and now >= self._scanned_at + self._retry)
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
        self._schedule_scan(troubled=bool(scan.outage or unprobed or failure))
        self.notices.update("call", *([f"a driver call failed: {failure}"] if failure else []))
        self.notices.update("hardware", *_troubles(scan), *remarks(cards, self.config))
        if self.config.device_delivery != "runtime" and scan.gpus:
            host.create_missing_nodes(device for gpu in scan.gpus for device in gpu.devices)

    def _schedule_scan(self, troubled: bool) -> None:
        wait = max(self.config.fingerprint_period, _SHORTEST_PERIOD)
        if troubled:
            wait = min(wait, self._retry)
        self._retry = min(self._retry * 2, _LONGEST_RETRY) if troubled else _SHORTEST_PERIOD
        self._scanned_at = time.monotonic()
        self._scan_due = self._scanned_at + wait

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
            if gpu.uuid in withheld or (
                gpu.uuid in to_reset and self._watcher.processes(gpu) == []
            ):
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
        self._publish(
            replace(old, inventory=inventory, memory=memory, state=state, complete=complete)
        )

    def _settle_schemes(self) -> Memory:
        memory, state, config = self.keeper.memory, self.keeper.state, self.config
        new = {d.uuid for d in memory.devices if config.share and d.uuid not in memory.schemes}
        busy = {each.device for each in self._watcher.processes_on(new) if allocation_of(each.pid)}
        return self.keeper.remember(lambda now: with_config(now, state, config, time.time(), busy))

    def _list_processes(self) -> None:
        schemes = self.keeper.memory.schemes
        shared = {uuid for uuid, known in schemes.items() if known.scheme.type != EXCLUSIVE}
        found = self._watcher.processes_on(shared)
        self.processes = time.monotonic(), found

    def _sample(self) -> None:
        samples = [self._watcher.sample(gpu) for gpu in self._watcher.held]
        readings = {uuid: each for sample in samples for uuid, each in sample.items()}
        self._publish(
            replace(self.snapshot, readings=readings, usages=self.usages, sampled_at=time.time())
        )

    def _publish(self, snapshot: Snapshot) -> None:
        with self.changed:
            self.snapshot = snapshot
            self.changed.notify_all()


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
