"""The loop that watches the hardware and state_dir. It is the only writer of the Snapshot.

Everything else in the plugin reads the latest snapshot, and so never waits for NVML. The monitor
keeps one rule: a new intent comes into force only together with the scan that it asks for.
"""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import NoReturn

from nomad_gpu.agent.client_state import devices_of_live_tasks
from nomad_gpu.core.advance import News, advance, has_timers, needs_new_scan
from nomad_gpu.core.health.cautions import xid_gaps
from nomad_gpu.core.health.faults import FOREIGN_PROCESS
from nomad_gpu.core.known_gpus import with_silences
from nomad_gpu.core.mig.old_names import has_added_suffix, with_old_names
from nomad_gpu.core.offers.inventory import Inventory, build_inventory, one_for_each_device
from nomad_gpu.core.offers.summary import summarize
from nomad_gpu.core.offers.warnings import count_problems, warnings_about
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import EXCLUSIVE
from nomad_gpu.core.topology.warnings import links_down
from nomad_gpu.daemon.applied_layouts import AppliedLayouts
from nomad_gpu.daemon.facts import Inbox, PassingFact, ReadingsWanted, Reserved, StoredFact
from nomad_gpu.daemon.pass_log import PassLog
from nomad_gpu.daemon.persistence import StateCache
from nomad_gpu.daemon.sampling import Sampling
from nomad_gpu.daemon.scanner import Scanner
from nomad_gpu.daemon.schedule import SHORTEST_PERIOD
from nomad_gpu.daemon.signal import Signal
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.errors import StateError
from nomad_gpu.model import Device, Scan
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.extras import PREPARING_STEP
from nomad_gpu.nvidia.scan import silence_of
from nomad_gpu.nvidia.watcher import Watcher
from nomad_gpu.processes import allocation_of
from nomad_gpu.text import plural
from nomad_gpu.workflows import clock, mps
from nomad_gpu.workflows.host_watch import HostWatch
from nomad_gpu.workflows.local_node import LocalNode

log = logging.getLogger(__name__)

_TICK = 0.5
_PROCESS_PERIOD = 1.0
_ROUND_PERIOD = 5.0
_LONGEST_RESERVED = 150.0  # by when the allocation watch has seen any task that reserved a share
_LONGEST_QUIET = 30.0  # between passes when there is no news, so that no timer is late by more


class Monitor:
    """The loop that scans the GPUs. Other threads may read only its `snapshot` and `ready`."""

    _host: HostWatch  # made once the stored records are loaded

    def __init__(
        self,
        local: LocalNode,
        inbox: Inbox,
        nomad_view: Callable[[], NomadView],
        changed: Signal,
        sampled: Signal,
        prepare: Callable[[Observed], None] = lambda observed: None,
    ) -> None:
        """Sets the monitor up. It calls `prepare` before it offers devices, and every 5 s."""
        self.snapshot = Snapshot()
        self.ready = threading.Event()  # there has been a first snapshot
        self._config, self._inbox, self._nomad_view = local.config, inbox, nomad_view
        self._changed, self._sampled = changed, sampled
        self._prepare = prepare
        self._warning_log = WarningLog()
        self._cache = StateCache(local.store, self._warning_log)
        self._pass_log = PassLog(local.store.history, local.config.health)
        self._watcher = Watcher(self._while_the_driver_is_slow, gpm_wait=PREPARING_STEP)
        self._scanner = Scanner(local.config, self._watcher, self._warning_log)
        self._sampling = Sampling(self._watcher)
        self._layouts = AppliedLayouts(local, self._close_for_restore, self._read_back)
        # What the latest pass was given, and gave. Facts may have changed `_observed` since.
        self._intent, self._scan, self._nomad = Intent(), Scan(), NomadView()
        self._observed = self._last_result = Observed()
        self._round_due = self._review_due = 0.0
        self._is_unsettled = True
        self._had_api = True  # as the latest summary says

    def run(self) -> NoReturn:
        self._load()
        while True:
            with self._warning_log.attempt("cannot watch the GPUs"):
                self._step()
                self._watcher.wait(self._tick)
                continue
            self._watcher.stale = True
            time.sleep(SHORTEST_PERIOD)

    def _load(self) -> None:
        self._observed = self._cache.load_observed()
        self._host = HostWatch(self._observed, self._config, mends_dev_files=True)
        for card in self._observed.cards:  # opening one that hangs could hang the first scan
            if card.hung and card.epoch == driver_files.epoch():
                self._watcher.probes.suspect(silence_of(card))
        with self._warning_log.attempt("cannot look for MPS daemons"):
            self._observed = replace(self._observed, mps=mps.statuses(self._config.state_dir))

    @property
    def _tick(self) -> float:
        return min(self._sampling.interval or _TICK, _TICK)

    def _step(self) -> None:
        """One tick. On most ticks of most nodes there is no news, and it only takes readings."""
        self._take_facts()
        is_overdue = time.monotonic() >= self._review_due
        needs_review = is_overdue or self._is_unsettled or self._has_news()
        if needs_review:
            self._review()
        now, lead = time.monotonic(), self._tick / 2  # half a tick early is better than late
        if now >= self.snapshot.listed_at + _PROCESS_PERIOD - lead:
            self._list_processes()
            if needs_review:
                self._scanner.park_what_others_need(self._observed, self._intent)
        if (readings := self._sampling.take_if_due(now, lead)) is not None:
            self.snapshot = replace(self.snapshot, readings=readings, sampled_at=time.time())
            self._sampled.fire()
        if now >= self._round_due:
            self._round_due = now + _ROUND_PERIOD
            self._close_window()
            self._make_round()

    def _take_facts(self) -> None:
        while self._inbox:
            fact = self._inbox.popleft()
            if isinstance(fact, ReadingsWanted):
                self._sampling.interval = fact.seconds
            elif isinstance(fact, PassingFact):
                self.snapshot = fact.shown_in(self.snapshot)
            else:
                self._observed = fact.applied_to(self._observed)
            if isinstance(fact, Reserved):
                self._show_reserved(fact)

    def _show_reserved(self, fact: Reserved) -> None:
        """Publishes a task's new shares, as Nomad wants their stats before we know its holder."""
        held = {id_ for each in self.snapshot.holdings or () for id_ in each.usage.ids}
        shares = {each.id for each in fact.offers if each.share_mode.type != EXCLUSIVE}
        if new := dict.fromkeys(shares - held, fact.at):
            self.snapshot = replace(self.snapshot, reserved={**self.snapshot.reserved, **new})
            self._sampled.fire()

    def _has_news(self) -> bool:
        """Whether any input of the pass has changed, or a scan is due."""
        watcher = self._watcher
        return (
            self._observed is not self._last_result
            or self._nomad_view() is not self._nomad
            or self._cache.has_news()
            or self._scanner.schedule.is_due
            or bool(watcher.stale or watcher.failure or watcher.has_events)
            or self._host.xids.has_news()
        )

    def _review(self) -> None:
        """Takes in all the news, scanning if need be, and publishes and stores the result."""
        published = self.snapshot.observed
        # New faults go out first, since a scan can take seconds.
        self._publish_new_faults()
        intent = self._follow_intent()
        if self._scanner.is_due(self._observed, intent, clock.now(self._observed)):
            self._rescan(intent)
        else:
            self._advance(intent)
        with self._warning_log.attempt("cannot store that a card was replaced"):
            self._layouts.hand_over(self._observed, self._intent)
        with self._warning_log.attempt("cannot keep track of the applied MIG layouts"):
            self._layouts.check(self._observed, self._intent)
        # A drain is acknowledged only with every MPS daemon that has begun to start meanwhile.
        self._take_facts()
        self._publish()
        self._cache.save(
            self._observed, self._intent, self._watcher.opened, self._scan, self._nomad.problem
        )
        self.ready.set()
        self._review_due = time.monotonic() + _LONGEST_QUIET
        self._is_unsettled = (
            self.snapshot.observed is not published  # which may call for a scan
            or has_timers(self._observed, self._intent)
            or self._watcher.probes.has_parked
            or any(offer.is_in_trouble for offer in self.snapshot.inventory.offers.values())
        )

    def _follow_intent(self) -> Intent:
        """The stored intent, which is not in force until a pass has been made under it."""
        intent = self._cache.read_intent()
        if needs_new_scan(self._intent, intent):
            self._watcher.unpark()
            self._watcher.stale = True
        return intent

    def _rescan(self, intent: Intent, also_close: Collection[str] = ()) -> None:
        self._store_early()
        scan = self._scanner.scan(self._observed, intent, also_close)
        self._advance(intent, scan)
        self._scanner.scanned(scan, self._observed)
        self._warning_log.update("config", *warnings_about(self._observed.cards, self._config))
        self._warning_log.update("count", *count_problems(self._observed, self._config).values())

    def _advance(self, intent: Intent, scan: Scan | None = None) -> None:
        """Gathers the news, and makes the pass. Without a scan it asks nothing of the driver."""
        in_use = self._new_devices_in_use(scan) if scan else []
        nomad, now = self._nomad_view(), clock.now(self._observed)
        before = with_old_names(self._observed, in_use, now)
        news = News(
            scan,
            silences=() if scan else self._watcher.probes.silences,
            events=self._watcher.take_events(),
            in_use={device.uuid for device in in_use},
            allocations=nomad.allocations,
            all_visible=nomad.all_visible,
            awaits_nomad=nomad.is_awaited,
        )
        # Only the first scan's processes are judged here. After that, the rounds list them.
        large_processes = scan.large_processes if scan and not self.ready.is_set() else None
        news = self._host.added_to(news, before, intent, now, large_processes)
        outcome = advance(before, intent, news, self._config, now)
        self._intent, self._scan, self._nomad = intent, scan or self._scan, nomad
        self._observed = self._last_result = outcome.observed
        self._pass_log.write(before, outcome, news.events)
        self._warning_log.update("links", *links_down(self._observed, self._config, now))
        problems = dict.fromkeys(self._observed.node_problems.values())
        self._warning_log.update(
            "nodes", *(p.within("devices are out of service") for p in problems)
        )

    def _new_devices_in_use(self, scan: Scan) -> list[Device]:
        """The devices with no record that an allocation is known to have, where that matters."""
        new = {
            device.uuid: device
            for gpu in scan.gpus
            for device in gpu.devices
            if device.uuid not in self._observed.schemes
            if self._config.has_own_names or has_added_suffix(device)
        }
        used = {each.device for each in self._watcher.processes_on(new) if allocation_of(each.pid)}
        if new and not self.ready.is_set():  # a task need not have a process on its GPU
            with suppress(StateError):
                used |= devices_of_live_tasks(new.keys(), os.getppid())
        return [device for uuid, device in new.items() if uuid in used]

    def _while_the_driver_is_slow(self) -> None:
        """Keeps one GPU's stall, or a slow start, from delaying the faults of the others."""
        with self._warning_log.attempt("cannot take in the driver's events"):
            self._watcher.collect_events(0)
            self._publish_new_faults()
            self._store_early()

    def _publish_new_faults(self) -> None:
        """Makes a pass under the intent that is in force, if a GPU has an event or is silent."""
        if not self.ready.is_set():
            return
        cards, watcher = self._observed.cards, self._watcher
        fell_silent = with_silences(cards, watcher.probes.silences) != cards
        if fell_silent or watcher.has_events or self._host.xids.has_news():
            self._advance(self._intent)
            self._publish()
            self._is_unsettled = True  # so that the next tick stores it

    def _store_early(self) -> None:
        """Stores new faults and the facts that wait, which a slow driver would leave in memory."""
        if not self.ready.is_set():
            return
        observed = self._observed
        for fact in self._inbox.copy():  # they stay there, since a pass may be under way
            if isinstance(fact, StoredFact):
                observed = fact.applied_to(observed)
        self._cache.save_early(observed)

    def _close_for_restore(self, uuids: Collection[str]) -> None:
        self._rescan(self._intent, also_close=uuids)

    def _read_back(self, restored: Collection[str]) -> None:
        cards = tuple(
            replace(card, outdated=True) if card.gpu.uuid in restored else card
            for card in self._observed.cards
        )
        self._observed = self._observed.with_cards(cards)
        self._rescan(self._follow_intent())

    def _make_round(self) -> None:
        """The checks that no event announces. What they find goes into the next tick's pass."""
        self._prepare(self._observed)
        problem = self._host.xids.log.problem
        events_fail = bool(problem) and self._watcher.events_are_failing()
        self._warning_log.update("xids", *xid_gaps(self._observed.cards, problem, events_fail))
        is_ignored = FOREIGN_PROCESS in self._config.health.ignore_signals
        processes = None if is_ignored else self._watcher.large_processes()
        if processes is not None:
            nomad = self._nomad_view()
            allocations = nomad.allocations if nomad.all_visible else None
            self._host.look_for_foreign(self._observed, processes, allocations)
        if self._host.differs_from(self._observed):
            self._is_unsettled = True

    def _publish(self) -> None:
        old, observed, intent = self.snapshot, self._observed, self._intent
        complete = self._scan.is_complete
        is_same = (observed, intent, complete) == (old.observed, old.intent, old.complete)
        has_api = self._nomad.keeps_limits
        if is_same and has_api == self._had_api and self.ready.is_set():
            return
        self._had_api = has_api
        self._prepare(observed)
        inventory = build_inventory(observed, self._config, intent)
        step = clock.on_the_wall(observed, 0.0)
        failures = self._scan.failures
        summary = summarize(observed, intent, inventory, self._config, failures, step, has_api)
        inventory = replace(inventory, summary=summary, evaluation_asked=observed.evaluation_asked)
        if inventory == old.inventory:
            inventory = old.inventory  # readers tell a change by identity
        elif inventory.health != old.inventory.health:
            log.info("offering %s", _described(inventory))
        self.snapshot = replace(
            old, inventory=inventory, observed=observed, intent=intent, complete=complete
        )
        self._changed.fire()
        if inventory is not old.inventory:
            self._sampled.fire()

    def _list_processes(self) -> None:
        found = self._watcher.processes_on(self._observed.shared)
        self.snapshot = replace(self.snapshot, processes=found, listed_at=time.monotonic())

    def _close_window(self) -> None:
        old = self.snapshot
        window = self._sampling.close_window(
            {each.usage.device.uuid for each in old.holdings or ()}
        )
        recent = time.time() - _LONGEST_RESERVED
        reserved = {id_: at for id_, at in old.reserved.items() if at > recent}
        self.snapshot = replace(self.snapshot, window=window, reserved=reserved)


def _described(inventory: Inventory) -> str:
    """Such as `2 devices of NVIDIA L4; 1 out of service`."""
    counts: Counter[str] = Counter()
    out_of_service = 0
    for offer in one_for_each_device(inventory.offers.values()):
        name, mode = offer.device.name, offer.share_mode
        counts[name if mode.type == EXCLUSIVE else f"{name} as {mode}"] += 1
        if offer.is_in_trouble:
            out_of_service += 1
    parts = [f"{plural(count, 'device')} of {kind}" for kind, count in sorted(counts.items())]
    text = ", ".join(parts) or "no devices"
    return f"{text}; {out_of_service} out of service" if out_of_service else text
