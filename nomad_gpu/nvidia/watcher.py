"""The plugin's standing NVML session, and the cheap signals that say when to replace it.

A GPU that is lost or hung is left out of the session and handed to a probe. So is one that is
parked, which means that someone else needs it free.
"""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from nomad_gpu.errors import DriverError
from nomad_gpu.model import Epoch, Event, EventType, Gpu, Process, Readings, Scan
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.probe import Probe
from nomad_gpu.nvidia.scan import open_and_scan
from nomad_gpu.nvidia.session import Session

T = TypeVar("T")

_PULSE_PERIOD = 0.45
_PROBE_PAUSE = 10.0
_FAULT_EVENTS = (EventType.XID, EventType.UNCORRECTABLE_ERROR)


class Watcher:
    def __init__(self) -> None:
        self.held: tuple[Gpu, ...] = ()
        self.stale = False  # the hardware is no longer as the last scan saw it
        self.failure: str | None = None  # of a call since the last scan
        self.silences: dict[int, str] = {}  # what each lost or hung GPU last did, by index
        self._events: list[Event] = []
        self._session: Session | None = None
        self._silent: dict[int, Probe] = {}
        self._parked: dict[Gpu, Probe] = {}
        self._tree: dict[int, dict[str, list[str]]] = {}
        self._epoch = Epoch()
        self._driver: object = None
        self._pulse_due = 0.0

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    @property
    def has_parked(self) -> bool:
        return bool(self._parked)

    def rescan(self, known: Sequence[Gpu], leave: frozenset[int], open_driver: bool = True) -> Scan:
        """Read every GPU but those to leave, which the plugin then does not hold."""
        epoch, self._driver = host.epoch(), host.driver_stamp()
        reloaded = epoch != self._epoch
        done = self._take_probes(lambda index, probe: probe.finished or reloaded or index in leave)
        self._tree = host.mig_tree(gpu.minor for gpu in known if gpu.minor is not None)
        if open_driver:
            scan = self._replace_session(leave | {gpu.index for gpu in self._parked})
        else:
            self.let_go()
            scan = Scan(left=leave)
        indexes = {gpu.uuid: gpu.index for gpu in known}
        if scan.left and any(indexes.get(gpu.uuid) != gpu.index for gpu in scan.gpus):
            self.unpark()  # the indexes to leave mean other cards now
            scan = self._replace_session(frozenset())
        for probe in done:
            probe.cancel()
        new = {gpu.minor for gpu in scan.gpus if gpu.minor is not None} - set(self._tree)
        self._tree |= host.mig_tree(new)
        self._epoch, self.stale, self.failure = epoch, False, None
        return scan

    def confirms_scan(self) -> bool:
        """Whether the standing session reads every GPU as before, which spares a new process."""
        answers = self._ask_each("is_as_read", self.held)
        return bool(answers) and answers == [True] * len(self.held)

    def _take_probes(self, test: Callable[[int, Probe], bool]) -> list[Probe]:
        silent = [index for index, probe in self._silent.items() if test(index, probe)]
        parked = [gpu for gpu, probe in self._parked.items() if test(gpu.index, probe)]
        self.silences = {index: why for index, why in self.silences.items() if index not in silent}
        return [*map(self._silent.pop, silent), *map(self._parked.pop, parked)]

    def _replace_session(self, leave: frozenset[int]) -> Scan:
        # The old session closes last, so that no event is missed, and no GPU falls asleep.
        alive = self._session and not self._session.ended
        awake = {gpu.index for gpu in self.held if alive or gpu.persistence}
        session, scan = open_and_scan(leave | set(self._silent), awake)
        self._events += self._ask(lambda old: old.wait_for_events(0)) or []
        self.let_go()
        self._session, self.held = session, scan.gpus
        self._ask(Session.listen)
        if not scan.gpus:
            self.let_go()
        if scan.outage:
            self.unpark()
            return scan
        for index in scan.silent:
            self._note_silence(index, scan.failures[index])
        failures = {**scan.failures, **self.silences}
        return replace(scan, failures=failures, left=leave, silent=frozenset(self._silent))

    def _note_silence(self, index: int, why: str) -> None:
        if index not in self._silent:
            self._silent[index], self.silences[index] = Probe(index, _PROBE_PAUSE), why

    def let_go(self) -> None:
        if self._session:
            self._session.close()
        self._session, self.held = None, ()

    def close(self) -> None:
        self.let_go()
        for probe in self._take_probes(lambda index, probe: True):
            probe.cancel()

    def park(self, gpu: Gpu) -> None:
        """Let go of a held GPU until it changes."""
        if gpu not in self._parked:
            self._parked[gpu] = Probe(gpu.index, _PROBE_PAUSE, unchanged=gpu)
        self.stale = True

    def unpark(self, test: Callable[[Gpu], bool] = lambda gpu: True) -> None:
        for gpu in [gpu for gpu in self._parked if test(gpu)]:
            self._parked.pop(gpu).cancel()
            self.stale = True

    def collect_events(self, seconds: float) -> list[Event]:
        events = self._ask(lambda session: session.wait_for_events(seconds))
        if events is None:
            time.sleep(seconds)
        self._events += events or []
        self.stale |= any(event.type not in _FAULT_EVENTS for event in events or ())
        return events or []

    def wait(self, seconds: float) -> None:
        """Wait for the driver's events, then look at the other signals."""
        events = self.collect_events(seconds)
        # Events go first, since a pulse can hang, but a flood of them does not stop it.
        if time.monotonic() < self._pulse_due + _PULSE_PERIOD * bool(events):
            return
        self._pulse_due = time.monotonic() + _PULSE_PERIOD
        self.stale = self.stale or any(self._ask_each("has_changed", self.held))
        probes = (*self._silent.values(), *self._parked.values())
        self.stale |= any(probe.finished for probe in probes) or host.driver_stamp() != self._driver
        if (tree := host.mig_tree(self._tree)) != self._tree:
            self.unpark(lambda gpu: gpu.minor in tree and tree[gpu.minor] != self._tree[gpu.minor])
            self.stale = True

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def sample(self) -> dict[str, Readings]:
        samples = self._ask_each("sample", self.held)
        return {uuid: Readings._make(fields) for each in samples for uuid, fields in each.items()}

    def is_idle(self, gpu: Gpu) -> bool:
        return self._ask_each("processes", [gpu]) == [[]]

    def processes_on(self, uuids: Collection[str]) -> list[Process]:
        """Those of every held GPU that has one of these devices."""
        wanted = [g for g in self.held if uuids and any(d.uuid in uuids for d in g.devices)]
        return [process for found in self._ask_each("processes", wanted) for process in found]

    def _ask_each(self, request: str, gpus: Sequence[Gpu]) -> list[Any]:
        """The answers of the GPUs that gave one."""
        indexes = [gpu.index for gpu in gpus]
        answers = self._ask(lambda session: session.each(request, indexes)) if gpus else None
        for index, error in (answers or {}).items():
            if isinstance(error, DriverError):
                self.failure = self.failure or f"GPU {index}: {error}"
                if error.is_silence:
                    self._note_silence(index, str(error))
                    self.stale = True
        return [each for each in (answers or {}).values() if not isinstance(each, DriverError)]

    def _ask(self, request: Callable[[Session], T]) -> T | None:
        """None if the request failed, which asks for a new scan."""
        try:
            return request(self._session) if self._session else None
        except DriverError as error:
            self.failure = self.failure or str(error)
            self.stale |= error.is_silence
            return None
