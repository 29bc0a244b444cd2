"""The plugin's standing NVML session, and the cheap signals that say when to replace it.

A GPU that hangs is left out of the session and handed to a probe. So is one that is parked, which
means that someone else needs it free.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from nomad_gpu.errors import DriverError, HungError
from nomad_gpu.model import Epoch, Event, Gpu, Process, Readings, Scan
from nomad_gpu.nvidia import host
from nomad_gpu.nvidia.probe import Probe
from nomad_gpu.nvidia.scan import open_and_scan
from nomad_gpu.nvidia.session import HUNG, Session

T = TypeVar("T")

_MIG_EVENT = 0x100
_HUNG_PAUSE = 15.0
_PARKED_PAUSE = 10.0


class Watcher:
    def __init__(self) -> None:
        self.held: tuple[Gpu, ...] = ()
        self.stale = False  # the hardware is no longer as the last scan saw it
        self.failure: str | None = None  # of a call since the last scan
        self._session: Session | None = None
        self._hung: dict[int, Probe] = {}
        self._parked: dict[Gpu, Probe] = {}
        self._tree: dict[int, list[str]] = {}
        self._epoch = Epoch()

    def rescan(self, known: Sequence[Gpu], leave: frozenset[int], open_driver: bool = True) -> Scan:
        """Read every GPU but those to leave, which the plugin then does not hold."""
        done = self._take_probes(lambda index, probe: probe.finished or index in leave)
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
        self._epoch = host.epoch()
        self.stale, self.failure = False, None
        return scan

    def _take_probes(self, test: Callable[[int, Probe], bool]) -> list[Probe]:
        hung = [index for index, probe in self._hung.items() if test(index, probe)]
        parked = [gpu for gpu, probe in self._parked.items() if test(gpu.index, probe)]
        return [*map(self._hung.pop, hung), *map(self._parked.pop, parked)]

    def _replace_session(self, leave: frozenset[int]) -> Scan:
        # The old session closes last, so that a GPU without persistence mode stays awake.
        session, scan = open_and_scan(leave | set(self._hung))
        self.let_go()
        self._session, self.held = session, scan.gpus
        if not scan.gpus:
            self.let_go()
        if scan.outage:
            self.unpark()
            return scan
        self._hung |= {index: Probe(index, _HUNG_PAUSE) for index in scan.hung}
        failures = {**scan.failures, **dict.fromkeys(self._hung, HUNG)}
        return replace(scan, failures=failures, left=leave, hung=frozenset(self._hung))

    def let_go(self) -> None:
        if self._session:
            self._session.close()
        self._session, self.held = None, ()

    def park(self, gpu: Gpu) -> None:
        """Let go of a held GPU until it changes."""
        self._parked[gpu] = Probe(gpu.index, _PARKED_PAUSE, unchanged=gpu)
        self.stale = True

    def unpark(self, test: Callable[[Gpu], bool] = lambda gpu: True) -> None:
        for gpu in [gpu for gpu in self._parked if test(gpu)]:
            self._parked.pop(gpu).cancel()
            self.stale = True

    def wait(self, seconds: float) -> list[Event]:
        """Wait for the driver's events, then look at the other signals."""
        events = self._ask(None, lambda session: session.wait_for_events(seconds))
        if events is None:
            time.sleep(seconds)
        self.stale |= any(event.type & _MIG_EVENT for event in events or ())
        self.stale |= any(self._mode_changed(gpu) for gpu in self.held if gpu.mig_capable)
        self.stale |= any(
            probe.finished for probe in (*self._hung.values(), *self._parked.values())
        )
        tree, reloaded = host.mig_tree(self._tree), host.epoch() != self._epoch
        changed = {minor for minor in tree if tree[minor] != self._tree[minor]}
        self.unpark(lambda gpu: reloaded or gpu.minor in changed)
        self.stale |= reloaded or bool(changed)
        return events or []

    def _mode_changed(self, gpu: Gpu) -> bool:
        mode = self._ask(gpu, lambda session: session.mig_mode(gpu.index))
        return mode not in (None, (gpu.mig_enabled, gpu.mig_enabled != gpu.mig_pending))

    def sample(self, gpu: Gpu) -> dict[str, Readings]:
        return self._ask(gpu, lambda session: session.sample(gpu.index)) or {}

    def processes(self, gpu: Gpu) -> list[Process] | None:
        return self._ask(gpu, lambda session: session.processes(gpu.index))

    def _ask(self, gpu: Gpu | None, request: Callable[[Session], T]) -> T | None:
        """None if the request failed, which asks for a new scan."""
        try:
            return request(self._session) if self._session else None
        except DriverError as error:
            self.failure = self.failure or (f"GPU {gpu.index}: {error}" if gpu else str(error))
            if isinstance(error, HungError):
                self.stale = True
                if gpu:
                    self._hung[gpu.index] = Probe(gpu.index, _HUNG_PAUSE)
            return None
