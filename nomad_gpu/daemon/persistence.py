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
from nomad_gpu.core.records import Handover, Memory, State, Status
from nomad_gpu.core.sharing.mps import still_held
from nomad_gpu.daemon.warnings import Notices
from nomad_gpu.errors import StateError
from nomad_gpu.model import Scan
from nomad_gpu.state.store import Store, process_identity, with_stalls
from nomad_gpu.workflows.clock import with_clock

_RETRY_SECONDS = 5.0


class Keeper:
    def __init__(self, config: Config, notices: Notices) -> None:
        self.store = Store(config.state_dir)
        self.state = State()
        self.memory = Memory()
        self.api_problem = ""
        self._by_index = config.hands_out_indexes
        self._notices = notices
        self._lock = threading.Lock()
        self._stamp: object = "never read"
        self._tried: object = None
        self._saved_memory: Memory | None = None
        self._saved_status: Status | None = None
        self._identity = process_identity(os.getpid())
        self._retry_at = 0.0
        self._may_write_memory = True  # not over a file that is whole, but cannot be read

    def load(self) -> None:
        try:
            stored = self.store.read_memory()
            self._notices.update("memory", *self.store.warnings)
        except StateError as error:
            stored, self._may_write_memory = Memory(health=Health(forgotten=True)), False
            self._notices.update("memory", f"the stored faults are unknown: {error}")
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
            not saved or self.memory is not self._saved_memory or self.store.stamp() != self._stamp
        )

    def follow_state(self) -> None:
        if (stamp := self.store.stamp()) == self._stamp:
            self.state = with_stalls(self.state)
            return
        try:
            state = self.store.read_state()
            warnings = self.store.warnings
        except StateError as error:
            state, warnings = State(lost=f"the cordons are unknown: {error}"), [str(error)]
        else:
            self._stamp = stamp
        if self.state.revision and not state.revision:
            state, warnings = self.state, [*warnings, self._rewrite_state()]
        self._notices.update("state", *warnings)
        self.state = state

    def _rewrite_state(self) -> str:
        """The stored state vanished or broke under a running plugin, which still knows it."""
        try:
            with self.store.edit() as stored:
                if not stored.revision:
                    vars(stored).update(vars(self.state))
        except StateError as error:
            return f"keeping the cordons in memory only: {error}"
        return "the stored state was lost, and has been written again from memory"

    def remember(self, change: Callable[[Memory], Memory]) -> Memory:
        """Safe from any thread, and never waits for the disk."""
        with self._lock:
            if (changed := change(self.memory)) != self.memory:
                self.memory = changed
            return self.memory

    def note_handover(self, offers: Iterable[Offer]) -> None:
        told = {
            offer.id: Handover(
                time.time(), offer.device.profile, offer.device.selector if self._by_index else None
            )
            for offer in {offer.device.uuid: offer for offer in offers}.values()  # one id will do
        }
        self.remember(lambda memory: replace(memory, handovers=memory.handovers | told))

    def save(self, opened: Iterable[str], scan: Scan) -> None:
        memory = self.memory
        under_mps = still_held(memory, self.state)
        status = Status(
            os.getpid(),
            self._identity,
            self.state.revision,
            tuple(sorted(under_mps.union(opened))),
            self.api_problem,
            {failure.index: failure.why for failure in scan.failures},
            __version__,
            scan.hiding_problem,
            tuple(sorted(under_mps)),
        )
        if (memory, status) == self._tried and time.monotonic() < self._retry_at:
            return
        self._tried, self._retry_at = (memory, status), time.monotonic() + _RETRY_SECONDS
        with self._notices.attempt("devices are served, but their state will not outlast a reboot"):
            try:
                self._save_memory(memory)
            finally:
                if status != self._saved_status:
                    self._saved_status = None
                    self.store.write_status(status)
                    self._saved_status = status
            self._retry_at = math.inf

    def _save_memory(self, memory: Memory) -> None:
        if memory is not (old := self._saved_memory) and self._may_write_memory:
            vital = old is None or (old.health, old.schemes) != (memory.health, memory.schemes)
            self.store.write_memory(memory, with_spare=vital)
            self._saved_memory = memory
