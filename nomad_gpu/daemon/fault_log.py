"""Keeps the stored faults up to date, and says what changed."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.health import xids
from nomad_gpu.core.health.assess import assess
from nomad_gpu.core.records import Intent
from nomad_gpu.daemon.persistence import StateCache
from nomad_gpu.model import Event, EventType
from nomad_gpu.workflows import clock
from nomad_gpu.workflows.xid_feed import XidFeed

log = logging.getLogger(__name__)

_REPEAT_PERIOD = 60.0  # a crashing program can raise the same Xid many times a second


class FaultLog:
    def __init__(self, config: Config, keeper: StateCache) -> None:
        self.xids = XidFeed(keeper.observed)
        self.intent = Intent()  # of the latest step, and so no newer than the cards
        self._config, self._policy, self._keeper = config, config.health, keeper
        self._inputs: object = None
        self._logged_at: dict[tuple[str, int], float] = {}

    def step(self, from_driver: Sequence[Event], intent: Intent) -> None:
        self.intent = intent
        observed, logged = self._keeper.observed, self.xids.has_news()
        events = self.xids.take(from_driver, observed)
        position = self.xids.position(observed.kernel_log, moved=logged or bool(events))
        timed = any(fault.probation_until for fault in observed.health.faults)
        timed |= any(history.unregistered_since for history in observed.health.charts.values())
        inputs = (
            observed.cards,
            observed.foreign,
            observed.mps,
            intent.cleared,
            intent.resets,
            position,
        )
        if not (events or timed or inputs != self._inputs):
            return
        outcome = assess(observed, events, intent, self._config, clock.now(observed))
        self._keeper.remember(lambda now: replace(outcome.applied_to(now), kernel_log=position))
        self._inputs = inputs
        gpus, record = {gpu.uuid: gpu for gpu in observed.gpus}, self._keeper.store.history.record
        for fault, evidence in outcome.cleared:
            reason = f"{fault.reason}: {evidence}"
            record("fault-cleared", f"GPU {gpus[fault.gpu].index}", reason, gpu=fault.gpu)
        for fault in outcome.raised:
            gpu = gpus[fault.gpu]
            scope = ",".join(device.uuid for device in gpu.devices if fault.covers(device))
            reason = f"{fault.reason}. Remedy: {fault.advice(gpu)[0]}"
            if self._policy.on_fault == "report" and gpu in observed.listed:
                reason += '. It stays in service, as on_fault = "report"'
            record("fault", f"GPU {gpu.index}", reason, logging.ERROR, gpu=gpu.uuid, devices=scope)
        for event in events:
            if event.type == EventType.XID and event.gpu in gpus:
                self._log_xid(gpus[event.gpu].index, event)

    def _log_xid(self, index: int, event: Event) -> None:
        remedy, meaning = xids.judge(event.data, self._policy)
        key, now = (event.gpu, event.data), time.monotonic()
        if not remedy and now >= self._logged_at.get(key, -_REPEAT_PERIOD) + _REPEAT_PERIOD:
            self._logged_at[key] = now
            log.warning(
                "Xid %d on GPU %d takes nothing out of service: %s", event.data, index, meaning
            )
