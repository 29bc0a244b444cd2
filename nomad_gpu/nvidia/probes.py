"""The GPUs that are left out of the standing session, each with the probe that looks at it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.core.closing import Closing
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.model import Failure, Gpu, Scan
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.probe import Known, Probe, ProbeRoute


@dataclass(frozen=True)
class _Silent:
    """A lost or hung GPU, with how it last failed."""

    failure: Failure
    probe: Probe


@dataclass(frozen=True)
class _Parked:
    """A GPU that is kept closed so that someone else can reset or partition it."""

    gpu: Gpu
    for_mode_change: bool
    probe: Probe


class Probes:
    """The probes of all silent and parked GPUs, by UUID.

    A GPU that has never told its UUID goes by its index, until the next scan.
    """

    def __init__(self) -> None:
        self._silent: dict[str | int, _Silent] = {}
        self._parked: dict[str, _Parked] = {}
        self._closing = Closing()

    @property
    def silences(self) -> list[Failure]:
        """What each lost or hung GPU last did."""
        return [each.failure for each in self._silent.values()]

    @property
    def has_parked(self) -> bool:
        return bool(self._parked)

    @property
    def have_news(self) -> bool:
        probes = [each.probe for each in self._silent.values()]
        probes += [each.probe for each in self._parked.values()]
        return any(probe.finished for probe in probes)

    def with_parked(self, closing: Closing) -> Closing:
        """The GPUs to close, with the parked ones added."""
        pending = {uuid for uuid, each in self._parked.items() if each.for_mode_change}
        faulty = self._parked.keys() - pending
        return replace(closing, pending=closing.pending | pending, spare=closing.spare | faulty)

    def take_ended(self, closing: Closing, everything: bool) -> list[Probe]:
        """Drops the probes that have news, or whose GPU is now to be closed, before a scan.

        Those with news are returned for the caller to cancel afterwards: they keep a GPU awake.
        """
        self._closing = closing

        def has_ended(key: str | int, probe: Probe) -> bool:
            return everything or probe.finished or key in closing.all

        silent = [key for key, each in self._silent.items() if has_ended(key, each.probe)]
        parked = [key for key, each in self._parked.items() if has_ended(key, each.probe)]
        ended = [self._silent.pop(key).probe for key in silent]
        return ended + [self._parked.pop(key).probe for key in parked]

    def follow(self, scan: Scan, cards: Sequence[KnownGpu]) -> None:
        """After a scan: probes what it found silent, and nothing that it found otherwise."""
        if scan.hiding_problem and self._closing.needed:
            self.cancel_all()  # a probe would open every GPU
            return
        if scan.outage:
            self.unpark(lambda gpu: True)
            return
        unwanted = self._closing.all | self._closing.silent
        silent = [each for each in scan.failures if each.is_silence and each.uuid not in unwanted]
        for key in self._silent.keys() - {_key(each) for each in silent}:
            self._silent.pop(key).probe.cancel()
        minors = {card.gpu.uuid: card.gpu.minor for card in cards if card.epoch == scan.epoch}
        failures = [
            replace(each, minor=minors.get(each.uuid or "")) if each.minor is None else each
            for each in scan.failures
        ]
        placed = [gpu.minor for gpu in scan.gpus] + [each.minor for each in failures]
        placed += [card.gpu.minor for card in cards if scan.closed.get(card.gpu.uuid) is not None]
        unplaced = sorted(each.index for each in failures if each.minor is None)
        silent_indexes = {each.index for each in silent}
        for failure in failures:
            if failure.index not in silent_indexes:
                continue
            if failure.minor is None:
                hide = frozenset(minor for minor in placed if minor is not None)
                self.suspect(
                    failure, ProbeRoute(hide, unplaced.index(failure.index), failure.index)
                )
            else:
                self.suspect(failure)

    def suspect(self, failure: Failure, route: ProbeRoute | None = None) -> None:
        """Leave a lost or hung GPU out of the scans, until its probe hears from it."""
        known = self._silent.get(_key(failure))
        route = route or _route(failure.minor, failure.index)
        probe = known.probe if known else Probe(route, self._may_open_all)
        self._silent[_key(failure)] = _Silent(failure, probe)

    def park(self, card: KnownGpu, as_read: Gpu | None) -> bool:
        """Parks a GPU. False if it was parked already. `as_read` is None if it cannot be read."""
        gpu = card.gpu
        if gpu.uuid in self._parked:
            return False
        probe = Probe(_route(gpu.minor, gpu.index), self._may_open_all, Known(as_read, card.error))
        self._parked[gpu.uuid] = _Parked(gpu, card.awaits_mode_change, probe)
        return True

    def unpark(self, test: Callable[[Gpu], bool]) -> bool:
        """Ends the parking of the GPUs that pass the test. Returns whether there were any."""
        uuids = [uuid for uuid, each in self._parked.items() if test(each.gpu)]
        for uuid in uuids:
            self._parked.pop(uuid).probe.cancel()
        return bool(uuids)

    def cancel_all(self) -> None:
        for probe in self.take_ended(self._closing, everything=True):
            probe.cancel()

    def _may_open_all(self) -> bool:
        return not self._closing.needed


def _key(failure: Failure) -> str | int:
    return failure.uuid or failure.index


def _route(minor: int | None, index: int) -> ProbeRoute:
    others = frozenset() if minor is None else frozenset(driver_files.minors_with_nodes() - {minor})
    return ProbeRoute(others, 0, index)
