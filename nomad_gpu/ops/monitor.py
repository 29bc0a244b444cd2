"""The loop that watches the hardware and publishes snapshots.

It is the only thread that talks to the driver. Everything else reads the latest snapshot, and so
never waits for NVML.
"""

import logging
import threading
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn

from nomad_gpu.config import Config
from nomad_gpu.core.inventory import Inventory, build_inventory, remarks
from nomad_gpu.core.survey import Card, survey
from nomad_gpu.errors import DriverError
from nomad_gpu.model import Readings, Scan
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.scan import open_and_scan
from nomad_gpu.nvidia.session import Session
from nomad_gpu.text import plural

log = logging.getLogger(__name__)

_TICK = 0.25
_SHORTEST_PERIOD = 1.0
_LONGEST_RETRY = 30.0


@dataclass(frozen=True)
class Snapshot:
    inventory: Inventory = field(default_factory=Inventory)
    readings: Mapping[str, Readings] = field(default_factory=dict)
    sampled_at: float = 0.0


class Monitor:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.snapshot = Snapshot()
        self.stats_interval: float | None = None  # no readings are taken until someone asks
        self.ready = threading.Event()
        self.changed = threading.Condition()
        self._session: Session | None = None
        self._cards: tuple[Card, ...] = ()
        self._warned: set[str] = set()
        self._scan_due = self._sample_due = 0.0
        self._retry = _SHORTEST_PERIOD

    def run(self) -> NoReturn:
        while True:
            self._step()
            time.sleep(_TICK)

    def _step(self) -> None:
        if time.monotonic() >= self._scan_due:
            self._rescan()
        if self.stats_interval and time.monotonic() >= self._sample_due:
            self._sample_due = time.monotonic() + self.stats_interval - _TICK / 2
            self._sample()

    def _rescan(self) -> None:
        # The old session closes last, so that a GPU without persistence mode stays awake.
        previous = self._session
        self._session, scan = open_and_scan()
        if previous:
            previous.close()
        self._cards = survey(self._cards, scan)
        self._schedule_scan(scan)
        self._warn_once(_troubles(scan) + remarks(self._cards, self.config))
        inventory = build_inventory(self._cards, self.config)
        if self.config.device_delivery != "runtime" and scan.gpus:
            host.create_missing_nodes(offer.device for offer in inventory.offers.values())
        if inventory != self.snapshot.inventory:
            log.info("offering %s", _described(inventory))
            self._publish(replace(self.snapshot, inventory=inventory))
        self.ready.set()

    def _schedule_scan(self, scan: Scan) -> None:
        wait = max(self.config.fingerprint_period, _SHORTEST_PERIOD)
        if scan.outage or scan.failures:
            wait = min(wait, self._retry)
            self._retry = min(self._retry * 2, _LONGEST_RETRY)
        else:
            self._retry = _SHORTEST_PERIOD
        self._scan_due = time.monotonic() + wait

    def _sample(self) -> None:
        readings: dict[str, Readings] = {}
        for card in self._cards:
            if self._session and not card.problem:
                try:
                    readings |= self._session.sample(card.gpu.index)
                except DriverError:
                    self._scan_due = min(self._scan_due, time.monotonic() + _SHORTEST_PERIOD)
        self._publish(replace(self.snapshot, readings=readings, sampled_at=time.time()))

    def _publish(self, snapshot: Snapshot) -> None:
        with self.changed:
            self.snapshot = snapshot
            self.changed.notify_all()

    def _warn_once(self, warnings: Iterable[str]) -> None:
        current = dict.fromkeys(warnings)
        for warning in current:
            if warning not in self._warned:
                log.warning("%s", warning)
        self._warned = set(current)


def _troubles(scan: Scan) -> list[str]:
    if scan.outage:
        return [f"no GPUs can be used until the driver answers: {scan.outage}"]
    return [f"GPU {index} cannot be read: {why}" for index, why in scan.failures.items()]


def _described(inventory: Inventory) -> str:
    parts = [f"{plural(len(group.offers), 'device')} of {group.name}" for group in inventory.groups]
    return ", ".join(parts) or "no devices"
