"""Writes down what a pass found: faults that came and went, layouts that changed, harmless Xids."""

import logging
import time
from collections.abc import Sequence

from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.core.advance import PassResult
from nomad_gpu.core.health import xids
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.records import Observed
from nomad_gpu.model import Event, EventType
from nomad_gpu.state.history import History

log = logging.getLogger(__name__)

_REPEAT_PERIOD = 60.0  # a crashing program can raise the same Xid many times a second


class PassLog:
    """The monitor's writer of the history and the log."""

    def __init__(self, history: History, policy: HealthPolicy) -> None:
        self._history, self._policy = history, policy
        self._logged_at: dict[tuple[str, int], float] = {}

    def write(self, before: Observed, outcome: PassResult, events: Sequence[Event]) -> None:
        record = self._history.record
        # A GPU that an operator has written off is only among the earlier ones.
        gpus = {gpu.uuid: gpu for gpu in (*before.gpus, *outcome.observed.gpus)}
        # A change on demand has an entry of its own, and there can be thousands in a day.
        planned = {c.gpu.uuid for c in before.cards if c.outdated} & before.on_demand.gpus
        for was, gpu in (each for each in outcome.relaid if each[1].uuid not in planned):
            reason = f"it was {describe(was.layout)}, and is now {describe(gpu.layout)}"
            record("layout-seen", f"GPU {gpu.index}", reason, gpu=gpu.uuid)
        for old, card in outcome.observed.successors.items():
            if old in gpus:
                reason = (
                    f"{card.gpu.uuid} has taken the place of {old}, without its faults or cordon"
                )
                record("card-replaced", card.name, reason, logging.WARNING, gpu=card.gpu.uuid)
        for fault, evidence in outcome.cleared:
            reason = f"{fault.reason}: {evidence}"
            record("fault-cleared", f"GPU {gpus[fault.gpu].index}", reason, gpu=fault.gpu)
        for fault in outcome.raised:
            gpu = gpus[fault.gpu]
            scope = ",".join(device.uuid for device in gpu.devices if fault.covers(device))
            reason = f"{fault.reason}. Remedy: {fault.advice(gpu).action}"
            if self._policy.on_fault == "report" and gpu in outcome.observed.listed:
                reason += '. It stays in service, as on_fault = "report"'
            record("fault", f"GPU {gpu.index}", reason, logging.ERROR, gpu=gpu.uuid, devices=scope)
        for event in events:
            if event.type == EventType.XID and event.gpu in gpus:
                self._log_if_harmless(gpus[event.gpu].index, event)

    def _log_if_harmless(self, index: int, event: Event) -> None:
        remedy, meaning = xids.judge(event.data, self._policy, event.says_fatal)
        key, now = (event.gpu, event.data), time.monotonic()
        if not remedy and now >= self._logged_at.get(key, -_REPEAT_PERIOD) + _REPEAT_PERIOD:
            self._logged_at[key] = now
            log.warning(
                "Xid %d on GPU %d takes nothing out of service: %s", event.data, index, meaning
            )
