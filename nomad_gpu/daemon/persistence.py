"""The monitor's side of state_dir. Whatever the disk does, the plugin goes on."""

import os
import time
from collections.abc import Iterable
from dataclasses import replace

from nomad_gpu import __version__
from nomad_gpu.core.health.faults import Health
from nomad_gpu.core.records import Intent, Observed, PluginStatus
from nomad_gpu.core.sharing.mps import gpus_blocked_by_daemons
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.errors import Problem, StateError
from nomad_gpu.model import Scan
from nomad_gpu.processes import process_identity
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.clock import with_clock

_RETRY_SECONDS = 5.0
_NOT_STORED = "devices are served, but their state will not outlast a reboot"


class StateCache:
    """Reads the intent only when it has changed, and writes the other files only when they have."""

    def __init__(self, store: Store, warning_log: WarningLog) -> None:
        self._store, self._warning_log = store, warning_log
        self._intent = Intent()
        self._stamp: object = "never read"
        self._saved_observed: Observed | None = None
        self._saved_status: PluginStatus | None = None
        self._is_saved = False
        self._tried_observed: Observed | None = None
        self._tried_status: PluginStatus | None = None  # None until a whole save has been tried
        self._retry_at = self._probe_at = 0.0
        self._write_problem: Problem | None = None
        self._identity = process_identity(os.getpid())
        self._may_write_observed = True  # not over a file that is whole, but cannot be read

    def load_observed(self) -> Observed:
        """What the last plugin left. Anything may have changed since, so every card is outdated."""
        try:
            stored = self._store.read_observed()
            self._warning_log.update("observed", *self._store.warnings)
        except StateError as error:
            stored, self._may_write_observed = Observed(health=Health(forgotten=True)), False
            self._warning_log.update("observed", f"the stored faults are unknown: {error}")
        cards = tuple(replace(card, outdated=True) for card in stored.cards)
        on_demand = replace(stored.on_demand, withdrawn={})  # those end with their plugin
        return with_clock(replace(stored, cards=cards, on_demand=on_demand, idle={}))

    def has_news(self) -> bool:
        """Whether there is a new intent to read, or a file to write again."""
        if self._is_saved and not self._store.has_status():  # someone removed it all
            self._tried_status = self._saved_observed = self._saved_status = None
            self._is_saved = False
        return not self._is_saved or self._store.stamp() != self._stamp

    def read_intent(self) -> Intent:
        """The stored intent, or the last one that was read if the file has been lost since."""
        if (stamp := self._store.stamp()) == self._stamp:
            self._intent = self._store.with_stalls(self._intent)
            return self._intent
        try:
            intent = self._store.read_intent()
            warnings, self._stamp = self._store.warnings, stamp
        except StateError as error:
            intent, warnings = Intent(lost=f"the cordons are unknown: {error}"), [str(error)]
        if self._intent.revision and not intent.revision:
            intent, warnings = self._intent, [*warnings, self._rewrite_intent()]
        self._warning_log.update("intent", *warnings)
        self._intent = intent
        return intent

    def _rewrite_intent(self) -> str:
        """Stores the intent again, after it vanished or broke. Returns what to warn of."""
        try:
            with self._store.edit_intent() as stored:
                if not stored.revision:
                    vars(stored).update(vars(self._intent))
        except StateError as error:
            return f"keeping the cordons in memory only: {error}"
        return "the stored state was lost, and has been written again from memory"

    def save(
        self,
        observed: Observed,
        intent: Intent,
        opened: Iterable[str],
        scan: Scan,
        api_problem: str,
    ) -> None:
        """Stores what is observed, and acknowledges the intent that it was observed under."""
        if time.monotonic() >= self._probe_at:
            self._write_problem = self._store.write_problem()
            self._probe_at = time.monotonic() + _RETRY_SECONDS
        under_mps = gpus_blocked_by_daemons(observed, intent)
        status = PluginStatus(
            pid=os.getpid(),
            started=self._identity,
            revision=intent.revision,
            held=tuple(sorted(under_mps.union(opened))),
            api_problem=api_problem,
            unreadable={failure.index: failure.why for failure in scan.failures},
            version=__version__,
            hiding_problem=scan.hiding_problem,
            under_mps=tuple(sorted(under_mps)),
            state_problem=self._write_problem,
        )
        may_wait = self._is_saved or time.monotonic() < self._retry_at
        if may_wait and (observed, status) == (self._tried_observed, self._tried_status):
            return
        self._tried_status, self._retry_at = status, time.monotonic() + _RETRY_SECONDS
        self._is_saved = False
        with self._warning_log.attempt(_NOT_STORED):
            try:
                self._save_observed(observed)
            finally:
                self._save_status(status)
            self._is_saved = True

    def save_early(self, observed: Observed) -> None:
        """Stores what is observed, if that is new, and acknowledges no intent."""
        if observed != self._tried_observed:
            self._tried_status, self._is_saved = None, False
            with self._warning_log.attempt(_NOT_STORED):
                self._save_observed(observed)

    def _save_observed(self, observed: Observed) -> None:
        self._tried_observed = observed
        old = self._saved_observed
        if observed is not old and self._may_write_observed:
            vital = old is None or (old.health, old.schemes) != (observed.health, observed.schemes)
            self._store.write_observed(observed, with_spare=vital)
            self._saved_observed = observed

    def _save_status(self, status: PluginStatus) -> None:
        if status != self._saved_status:
            self._saved_status = None
            self._store.write_status(status)
            self._saved_status = status
