"""The contents of state_dir. Losing a file never lifts a cordon or a fault unnoticed."""

import os
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from nomad_gpu.core.driver_edits import DriverEdits
from nomad_gpu.core.health.faults import Health
from nomad_gpu.core.records import Intent, Observed, PluginStatus, Repartition
from nomad_gpu.errors import BusyError, Problem, StateError
from nomad_gpu.paths import on_host
from nomad_gpu.processes import process_identity
from nomad_gpu.state import files
from nomad_gpu.state.files import DamagedError
from nomad_gpu.state.history import Entry, History
from nomad_gpu.state.runs import RunLocks
from nomad_gpu.state.stops import StopJournal
from nomad_gpu.state.upgrade import upgraded_intent, upgraded_observed

T = TypeVar("T")

CANNOT_STORE = "the plugin can store nothing, and so changes no GPU"
CORDONS_LOST = Problem("the stored cordons are damaged", "run `nomad-gpu uncordon all` to go on")


def _spare(path: Path) -> Path:
    return path.with_suffix(".spare.json")


class Store:
    """The files in one state_dir. Each thread has its own, as `warnings` is of its last read."""

    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)
        self.history = History(self.folder / "history.jsonl")
        self.runs = RunLocks(self.folder / "runs")
        self.warnings: list[str] = []
        self._intent = self.folder / "state.json"
        self._observed = self.folder / "memory.json"
        self._status = self.folder / "status.json"
        self._cdi_sets = self.folder / "cdi.json"
        self._driver_edits = self.folder / "cdi-driver.json"
        # For a full or read-only disk. It is in RAM until a reboot, which ends the faults too.
        self._fallback_dir = (
            on_host("/run/nomad-gpu") / f"{zlib.crc32(os.fsencode(self.folder)):08x}"
        )
        self.stops = StopJournal(self.folder, self._fallback_dir)

    def whole_history(self) -> list[Entry]:
        """The history, followed by the stops that Nomad has yet to confirm."""
        entries = self.history.entries()
        for stop in self.stops.unconfirmed():
            reason = f"{stop.reason}; Nomad has not confirmed this yet"
            evidence = stop.evidence | {"confirmed": "false"}
            entries.append(Entry(stop.sent_at, "stop", stop.subject, reason, evidence))
        return entries

    def write_problem(self) -> Problem | None:
        """Why this process can store nothing, as on a full or read-only disk."""
        try:
            files.require_writable(self.folder)
        except StateError as error:
            return error.problem
        return None

    def stamp(self) -> object:
        """A value that changes whenever the stored intent does."""
        return files.stamp(self._intent)

    def read_intent(self) -> Intent:
        lost = Intent(lost=str(CORDONS_LOST))
        intent = self.with_stalls(upgraded_intent(self._read(self._intent, lost) or Intent()))
        if intent.retired and not ((now := self.read_status()) and now.started == intent.retired):
            intent.retired = ""
        return intent

    def with_stalls(self, intent: Intent) -> Intent:
        """Marks the re-partitions whose run has stopped short, or was killed."""
        changes = {
            uuid: replace(change, stalled=bool(change.note) or not self._is_running(change))
            for uuid, change in intent.changes.items()
        }
        return intent if changes == intent.changes else replace(intent, changes=changes)

    def _is_running(self, change: Repartition) -> bool:
        return change.run is not None and self.runs.is_alive(change.run.id)

    def _read(self, path: Path, if_damaged: T) -> T | None:
        damage: list[str] = []
        for copy in (path, _spare(path)):
            try:
                if contents := files.read(copy, type(if_damaged)):
                    self.warnings = [f"{each}; using {copy.name}" for each in damage]
                    return contents
            except DamagedError as error:
                damage.append(str(error))
        self.warnings = damage
        return if_damaged if damage else None

    def _write_twice(self, path: Path, contents: object) -> None:
        files.write(path, contents)
        try:
            files.write(_spare(path), contents)
        except StateError:
            _spare(path).unlink(missing_ok=True)  # an old copy could lack a cordon or a fault

    @contextmanager
    def edit_intent(self) -> Iterator[Intent]:
        """The intent, to be changed in place. It is stored afterwards, unless that raises."""
        with files.locked(self.folder / "state.lock"):
            intent = self.read_intent()
            yield intent
            intent.revision += 1
            self._write_twice(self._intent, intent)

    def read_cdi_sets(self) -> dict[str, list[str]]:
        """The UUIDs of each reservation of several devices, by its first id."""
        return files.read(self._cdi_sets, dict[str, list[str]]) or {}

    def write_cdi_sets(self, sets: dict[str, list[str]]) -> None:
        files.write(self._cdi_sets, sets)

    def read_driver_edits(self) -> DriverEdits | None:
        """What the NVIDIA Container Toolkit's CDI spec last gave to every container."""
        return files.read(self._driver_edits, DriverEdits)

    def write_driver_edits(self, edits: DriverEdits) -> None:
        files.write(self._driver_edits, edits)

    def on_demand_lock(self) -> AbstractContextManager[None]:
        """The lock that a change on demand holds for its few seconds, and that others wait for."""
        return files.locked(self.folder / "on-demand.lock")

    @contextmanager
    def mig_lock(self, wait: bool) -> Iterator[None]:
        """The lock that lets one run at a time change the GPUs. Raises BusyError if it is taken.

        With `wait`, a change on demand is waited for, and only another kind of run refuses it.
        """
        cause = "another re-partition is running on this node, or a reset"
        lock = files.locked(self.folder / "mig.lock", BusyError(cause, fix="wait for it to end"))
        with ExitStack() as stack:
            with self.on_demand_lock() if wait else nullcontext():
                stack.enter_context(lock)
            yield

    def read_observed(self) -> Observed:
        if observed := self._read_fallback(self._observed, Observed):
            self.warnings = [f"the plugin cannot write to {self.folder}; run `nomad-gpu doctor`"]
        else:
            observed = self._read(self._observed, Observed(health=Health(forgotten=True)))
        return upgraded_observed(observed or Observed())

    def write_observed(self, observed: Observed, with_spare: bool = True) -> None:
        with self._or_in_fallback(self._observed, observed):
            (self._write_twice if with_spare else files.write)(self._observed, observed)

    def read_status(self) -> PluginStatus | None:
        """The plugin's acknowledgement, or None unless the plugin is running."""
        with suppress(DamagedError):
            status = self._read_fallback(self._status, PluginStatus) or files.read(
                self._status, PluginStatus
            )
            if status and status.started == process_identity(status.pid):
                return status
        return None

    def has_status(self) -> bool:
        return os.access(self._status, os.F_OK)

    def write_status(self, status: PluginStatus) -> None:
        with self._or_in_fallback(self._status, status):
            files.write(self._status, status)

    def _read_fallback(self, path: Path, kind: type[T]) -> T | None:
        with suppress(StateError):
            return files.read(self._fallback_dir / path.name, kind)
        return None

    @contextmanager
    def _or_in_fallback(self, path: Path, contents: object) -> Iterator[None]:
        """Keeps a copy in the fallback folder if a write fails, until the next one succeeds."""
        try:
            yield
        except StateError:
            with suppress(StateError):
                files.write(self._fallback_dir / path.name, contents)
            raise
        with suppress(OSError):
            (self._fallback_dir / path.name).unlink()
