"""The plugin's side of state_dir. Whatever the disk does, the plugin works on from memory."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

from nomad_gpu import __version__
from nomad_gpu.config import Config
from nomad_gpu.core.health.faults import Health
from nomad_gpu.core.offers.inventory import Offer
from nomad_gpu.core.records import Intent, LastReservation, Observed, PluginStatus
from nomad_gpu.core.sharing.mps import gpus_blocked_by_daemons
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.errors import StateError
from nomad_gpu.model import Scan
from nomad_gpu.processes import process_identity
from nomad_gpu.state.store import Store, with_stalls
from nomad_gpu.workflows.clock import with_clock

_RETRY_SECONDS = 5.0


class StateCache:
    def __init__(self, config: Config, warning_log: WarningLog) -> None:
        self.store = Store(config.state_dir)
        self.intent = Intent()
        self.observed = Observed()
        self.api_problem = ""
        self._by_index = config.hands_out_indexes
        self._warning_log = warning_log
        self._lock = threading.Lock()
        self._stamp: object = "never read"
        self._tried: object = None
        self._saved_memory: Observed | None = None
        self._saved_status: PluginStatus | None = None
        self._identity = process_identity(os.getpid())
        self._retry_at = 0.0
        self._may_write_memory = True  # not over a file that is whole, but cannot be read

    def load(self) -> None:
        try:
            stored = self.store.read_observed()
            self._warning_log.update("memory", *self.store.warnings)
        except StateError as error:
            stored, self._may_write_memory = Observed(health=Health(forgotten=True)), False
            self._warning_log.update("memory", f"the stored faults are unknown: {error}")
        # Anything may have changed while no plugin was looking.
        cards = tuple(replace(card, outdated=True) for card in stored.cards)
        stored = with_clock(replace(stored, cards=cards))
        self.remember(lambda now: replace(stored, handovers=stored.handovers | now.handovers))

    def has_news(self) -> bool:
        """Whether there is anything to read or to write."""
        if self._retry_at == math.inf and not self.store.has_status():  # someone removed it all
            self._tried = self._saved_memory = self._saved_status = None
        status = self._saved_status
        saved = status and status.api_problem == self.api_problem and self._retry_at == math.inf
        return (
            not saved
            or self.observed is not self._saved_memory
            or self.store.stamp() != self._stamp
        )

    def follow_state(self) -> None:
        if (stamp := self.store.stamp()) == self._stamp:
            self.intent = with_stalls(self.intent)
            return
        try:
            intent = self.store.read_intent()
            warnings = self.store.warnings
        except StateError as error:
            intent, warnings = Intent(lost=f"the cordons are unknown: {error}"), [str(error)]
        else:
            self._stamp = stamp
        if self.intent.revision and not intent.revision:
            intent, warnings = self.intent, [*warnings, self._rewrite_state()]
        self._warning_log.update("state", *warnings)
        self.intent = intent

    def _rewrite_state(self) -> str:
        """The stored state vanished or broke under a running plugin, which still knows it."""
        try:
            with self.store.edit_intent() as stored:
                if not stored.revision:
                    vars(stored).update(vars(self.intent))
        except StateError as error:
            return f"keeping the cordons in memory only: {error}"
        return "the stored state was lost, and has been written again from memory"

    def remember(self, change: Callable[[Observed], Observed]) -> Observed:
        """Safe from any thread, and never waits for the disk."""
        with self._lock:
            if (changed := change(self.observed)) != self.observed:
                self.observed = changed
            return self.observed

    def note_handover(self, offers: Iterable[Offer]) -> None:
        told = {
            offer.id: LastReservation(
                time.time(), offer.device.profile, offer.device.selector if self._by_index else None
            )
            for offer in {offer.device.uuid: offer for offer in offers}.values()  # one id will do
        }
        self.remember(lambda observed: replace(observed, handovers=observed.handovers | told))

    def save(self, opened: Iterable[str], scan: Scan) -> None:
        observed = self.observed
        under_mps = gpus_blocked_by_daemons(observed, self.intent)
        status = PluginStatus(
            os.getpid(),
            self._identity,
            self.intent.revision,
            tuple(sorted(under_mps.union(opened))),
            self.api_problem,
            {failure.index: failure.why for failure in scan.failures},
            __version__,
            scan.hiding_problem,
            tuple(sorted(under_mps)),
        )
        if (observed, status) == self._tried and time.monotonic() < self._retry_at:
            return
        self._tried, self._retry_at = (observed, status), time.monotonic() + _RETRY_SECONDS
        with self._warning_log.attempt(
            "devices are served, but their state will not outlast a reboot"
        ):
            try:
                self._save_memory(observed)
            finally:
                if status != self._saved_status:
                    self._saved_status = None
                    self.store.write_status(status)
                    self._saved_status = status
            self._retry_at = math.inf

    def _save_memory(self, observed: Observed) -> None:
        if observed is not (old := self._saved_memory) and self._may_write_memory:
            vital = old is None or (old.health, old.schemes) != (observed.health, observed.schemes)
            self.store.write_observed(observed, with_spare=vital)
            self._saved_memory = observed
