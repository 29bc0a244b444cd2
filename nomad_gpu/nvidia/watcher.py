"""The plugin's standing NVML session, and the cheap signals that say when to replace it.

A GPU that is lost or hung is left out of the session and handed to a probe. So is one that is
parked, which means that it waits for someone else to reset or partition it.
"""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from nomad_gpu.core.closing import Closing
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.errors import DriverError, HungError
from nomad_gpu.model import (
    Epoch,
    Event,
    EventType,
    Failure,
    Gpu,
    Process,
    ProcessWork,
    Readings,
    Scan,
)
from nomad_gpu.nvidia import driver_files, extras
from nomad_gpu.nvidia.gpu_list import is_off_the_bus
from nomad_gpu.nvidia.probes import Probes
from nomad_gpu.nvidia.requests import Requests
from nomad_gpu.nvidia.scan import Options, failure_of, open_and_scan
from nomad_gpu.nvidia.session import START_DEADLINE, Session

T = TypeVar("T")

_CHECK_PERIOD = 0.45  # between two looks for a change
_WARM_START_DEADLINE = 10.0  # beyond twice what the last start took
_MOST_FAILED_HIDINGS = 3  # scans in a row that opened a GPU which was to stay closed
# A query holds an instance, and so can make another tool fail to remove it. A MIG change counts as
# over after this long with no sign of it, and is not waited for beyond the second figure.
_QUIET_AFTER_CHANGE, _LONGEST_CHANGE = 0.5, 3.0
_FAULT_EVENTS = (EventType.XID, EventType.UNCORRECTABLE_ERROR)


class Watcher:
    """The owner of the standing session, which scans the GPUs and then watches them for changes.

    `meanwhile` is called while the driver is slow to answer, or is left to another tool. It may
    only collect events. `gpm_wait` is how long a session's first sample may wait for GPM.
    """

    def __init__(
        self, meanwhile: Callable[[], None] = lambda: None, gpm_wait: float = 10.0
    ) -> None:
        self.read_gpus: tuple[Gpu, ...] = ()  # the GPUs that the session has read
        self.opened: frozenset[str] = frozenset()  # the UUIDs that it has open, read or not
        self.stale = False  # the hardware is no longer as the last scan saw it
        self.failure: str | None = None  # of a call since the last scan
        self.probes = Probes()
        self._meanwhile = meanwhile
        self._extras = extras.Schedule(gpm_wait)
        self._events: list[Event] = []
        self._session: Session | None = None
        self._tree: dict[int, dict[str, list[str]]] = {}  # the MIG instances that /proc lists
        self._epoch = Epoch()
        self._driver: object = None  # its stamp at the last scan
        self._closing = Closing()
        self._closed_addresses: list[str | None] = []  # of the closed GPUs that are counted
        self._tree_changed = False
        self._failed_hidings = 0
        self._check_due = 0.0
        self._quiet_at = 0.0  # when the latest MIG change counts as over

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def rescan(self, cards: Sequence[KnownGpu], closing: Closing) -> Scan:
        """Read every GPU but those to close, which the plugin then no longer has open."""
        epoch, self._driver = driver_files.epoch(), driver_files.driver_stamp()
        reloaded = self._epoch not in (Epoch(), epoch)
        done = self.probes.take_ended(closing, everything=reloaded)
        closing = self.probes.with_parked(closing)
        if self._tree_changed:
            closing = replace(closing, wants_look=True)
            self._tree_changed = closing.busy
        if reloaded or closing.all != self._closing.all:
            self._failed_hidings = 0
        self._closing = closing
        self._tree = driver_files.mig_tree(c.gpu.minor for c in cards if c.gpu.minor is not None)
        scan = self._replace_session(cards, closing)
        for probe in done:
            probe.cancel()
        self.probes.follow(scan, cards)
        self._extras.begin_session(scan)
        counted = [card.gpu for card in cards if scan.closed.get(card.gpu.uuid) is not None]
        addresses = (gpu.pci_bus_id for gpu in counted)
        self._closed_addresses = [each for each in addresses if not is_off_the_bus(each)]
        new = {gpu.minor for gpu in scan.gpus if gpu.minor is not None} - set(self._tree)
        self._tree |= driver_files.mig_tree(new)
        # A GPU has to be read once before it is known well enough to hide.
        self.stale = bool(self.opened & closing.all) and not scan.hiding_problem
        if self.stale:
            self._failed_hidings += 1
        elif not scan.hiding_problem:
            self._failed_hidings = 0
        self._epoch, self.failure = epoch, None
        return scan

    def _replace_session(self, cards: Sequence[KnownGpu], closing: Closing) -> Scan:
        # The old session closes last, so that no event is missed, and no GPU falls asleep.
        old = self._session if self._session and not self._session.ended else None
        watched = self.opened if old else frozenset()
        options = Options(self.probes.silences, START_DEADLINE, self._meanwhile)
        wanted = [c.gpu for c in cards if not c.problem and c.gpu.uuid not in closing.all]
        if old and all(gpu.persistence or gpu.uuid in watched for gpu in wanted):
            options = replace(options, start_deadline=_WARM_START_DEADLINE + 2 * old.start_seconds)
        if self._failed_hidings >= _MOST_FAILED_HIDINGS:
            options = replace(options, cannot_hide="the driver opens it even with its node hidden")
        session, scan = open_and_scan(cards, closing, options)
        self._events += self._ask(lambda old: old.wait_for_events(0)) or []
        self.let_go()
        if session and scan.gpus:
            self._session, self.read_gpus = session, scan.gpus
            unread = [each.uuid for each in scan.failures if each.uuid and not each.is_silence]
            self.opened = frozenset([*(gpu.uuid for gpu in scan.gpus), *unread])
            self._ask(Session.listen)
        elif session:
            session.close()
        return replace(scan, watched=watched, kept_open=bool(self.read_gpus))

    def confirms_scan(self) -> bool:
        """Whether the standing session reads every GPU as before, which spares a new process."""
        answers = self._ask_each(Requests.is_as_read, self.read_gpus)
        return bool(answers) and answers == [True] * len(self.read_gpus)

    def let_go(self) -> None:
        """Closes the standing session, and leaves the probes running."""
        if self._session:
            self._session.close()
        self._session, self.read_gpus, self.opened = None, (), frozenset()

    def close(self) -> None:
        self.let_go()
        self.probes.cancel_all()

    def park(self, card: KnownGpu) -> None:
        """Closes an open GPU, and has a probe look at it until it changes."""
        as_read = next((gpu for gpu in self.read_gpus if gpu.uuid == card.gpu.uuid), None)
        if self.probes.park(card, as_read):
            self.stale = True

    def unpark(self, test: Callable[[Gpu], bool] = lambda gpu: True) -> None:
        """Takes the parked GPUs that pass the test back into the next scan."""
        if self.probes.unpark(test):
            self.stale = True

    def collect_events(self, seconds: float) -> list[Event]:
        """Waits for events, and keeps them for `take_events`. Returns the new ones."""
        events = self._ask(lambda session: session.wait_for_events(seconds))
        if events is None:
            time.sleep(seconds)
            return []
        self._events += events
        if any(event.type not in _FAULT_EVENTS for event in events):
            self.stale = True
        if any(event.type == EventType.MIG_CHANGE for event in events):
            self._note_mig_change()
        return events

    def wait(self, seconds: float) -> None:
        """Wait for the driver's events, look at the other signals, and let a MIG change finish."""
        events = self.collect_events(seconds)
        due = self._check_due
        if events:  # they go first, since a check can hang, but a flood delays it only so long
            due += _CHECK_PERIOD
        if time.monotonic() >= due:
            self._check_due = time.monotonic() + _CHECK_PERIOD
            self._check_for_changes()
        self._let_mig_change_finish()

    def _note_mig_change(self) -> None:
        self._quiet_at = time.monotonic() + _QUIET_AFTER_CHANGE
        self._extras.note_mig_change()

    def _let_mig_change_finish(self) -> None:
        """Asks the driver nothing while instances come and go. Faults are still passed on."""
        latest = time.monotonic() + _LONGEST_CHANGE
        while (left := min(self._quiet_at, latest) - time.monotonic()) > 0:
            self.collect_events(min(left, 0.1))
            self._check_tree()
            self._meanwhile()

    def _check_for_changes(self) -> None:
        self._check_tree()
        changed = not self.stale and any(self._ask_each(Requests.has_changed, self.read_gpus))
        if changed or self.probes.have_news or driver_files.driver_stamp() != self._driver:
            self.stale = True
        if any(map(is_off_the_bus, self._closed_addresses)):  # the others may have new indexes
            self.stale = True

    def _check_tree(self) -> None:
        if (tree := driver_files.mig_tree(self._tree)) != self._tree:
            self.unpark(lambda gpu: gpu.minor in tree and tree[gpu.minor] != self._tree[gpu.minor])
            self._tree, self.stale, self._tree_changed = tree, True, True
            self._note_mig_change()

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def events_are_failing(self) -> bool:
        return bool(self._ask(Session.events_are_failing))

    def sample(self) -> dict[str, Readings]:
        self._extras.prepare_gpm(self._prepare_gpm)
        with_extras = self._extras.due(self.read_gpus)
        samples = self._ask_each(Requests.sample_with_extras, with_extras, is_extra=True)
        if with_extras:
            self._extras.were_read()
        done = {gpu.uuid for gpu in with_extras}
        others = [gpu for gpu in self.read_gpus if gpu.uuid not in done]
        samples += self._ask_each(Requests.sample, others)
        return {uuid: Readings._make(fields) for each in samples for uuid, fields in each.items()}

    def _prepare_gpm(self, gpu: Gpu) -> bool:
        has_more = any(self._ask_each(Requests.prepare_gpm, [gpu], is_extra=True))
        self.collect_events(0)  # a MIG change puts off the rest
        return has_more

    def process_work(self, uuids: Collection[str]) -> dict[str, list[ProcessWork]]:
        """Who has worked since the last call, on each of these whole GPUs whose driver says."""
        wanted = [gpu for gpu in self.read_gpus if gpu.uuid in uuids and not gpu.mig_enabled]
        answers = self._ask_each(Requests.process_work, self._extras.allowed(wanted), is_extra=True)
        return {uuid: work for uuid, work in answers if work is not None}

    def is_idle(self, uuid: str) -> bool:
        """Whether no process runs on a GPU. One that cannot be read counts as idle."""
        gpus = [gpu for gpu in self.read_gpus if gpu.uuid == uuid]
        return not gpus or self._ask_each(Requests.processes, gpus) == [[]]

    def processes_on(self, uuids: Collection[str]) -> list[Process]:
        """The processes of every open GPU that has one of these devices."""
        if not uuids:
            return []
        wanted = [gpu for gpu in self.read_gpus if any(each.uuid in uuids for each in gpu.devices)]
        answers = self._ask_each(Requests.processes, wanted)
        return [process for found in answers for process in found]

    def large_processes(self) -> list[Process] | None:
        """The processes on devices that are over half full. None unless every open GPU answered."""
        answers = self._ask_each(Requests.large_processes, self.read_gpus)
        if not answers or len(answers) < len(self.read_gpus):
            return None
        return [process for found in answers for process in found]

    def _ask_each(
        self, request: Callable[[Requests, str], T], gpus: Sequence[Gpu], is_extra: bool = False
    ) -> list[T]:
        """The answers of the GPUs that gave one. The failures of the others are noted."""
        if not gpus:
            return []
        by_uuid = {gpu.uuid: gpu for gpu in gpus}
        results = self._ask(lambda session: session.ask_each(request, list(by_uuid))) or {}
        answers = []
        for uuid, result in results.items():
            if is_extra and isinstance(result, HungError):
                self._extras.give_up(uuid)
                self.failure, self.stale = f"GPU {by_uuid[uuid].index}: {extras.HUNG}", True
            elif isinstance(result, DriverError):
                self._note(failure_of(result, by_uuid[uuid].index, uuid, by_uuid[uuid].minor))
            else:
                answers.append(result)
        return answers

    def _note(self, failure: Failure) -> None:
        self.failure = self.failure or f"GPU {failure.index}: {failure.why}"
        if failure.is_silence:
            self.probes.suspect(failure)
            self.stale = True

    def _ask(self, request: Callable[[Session], T]) -> T | None:
        """The standing session's answer. None if there is no session, or the request failed."""
        try:
            return request(self._session) if self._session else None
        except DriverError as error:
            self.failure = self.failure or str(error)
            if error.is_silence:
                self.stale = True
            return None
