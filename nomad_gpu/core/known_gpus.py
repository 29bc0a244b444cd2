"""Folds each scan into what is known of the node's GPUs, which are told apart by UUID alone.

A GPU that stops answering stays known, with the reason. Dropping or renaming it would hide its
allocations from Nomad, which would then hand the same hardware out twice.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeVar

from nomad_gpu.core.mig.profiles import without_suffix
from nomad_gpu.core.numbering import pci_name
from nomad_gpu.model import RESET_REQUIRED, UNKNOWN_ERROR, Epoch, Failure, Gpu, MigDevice, Scan

WAIT_AFTER_REBOOT = 120.0
ERRORS_PERSIST_AFTER = 10.0  # the driver answers 999 after a 6 s stall of a working GPU too

_UNLISTED = "the driver no longer lists it"

_Record = TypeVar("_Record", Gpu, MigDevice)


@dataclass(frozen=True)
class KnownGpu:
    """A GPU as it was last seen."""

    gpu: Gpu
    problem: str | None = None  # why the latest scan could not read it
    epoch: Epoch = Epoch()
    # After a reboot took its MIG instances: until when another tool may have it to itself.
    withheld_until: float | None = None
    silent: bool = False  # the problem is the card's own: it is lost or hung
    hung: bool = False
    error: int | None = None  # the NVML code of the problem
    unlisted: bool = False  # it is gone, so its index may be another GPU's now
    missing: bool = False  # and it has been gone since the reboot
    closed: bool = False  # the latest scan left it alone on purpose
    outdated: bool = False  # it was drained or being changed when last scanned
    emptied: bool = False  # its MIG instances all went while it was closed, as in a reset
    answered: tuple[str, ...] = ()  # the queries that have worked in this epoch
    erring_since: float | None = None  # from when some of those have given error 999
    errors_persist: bool = False
    failed_in: Epoch | None = None  # the epoch of the latest failure to read it
    is_new: bool = False  # it was first read in this boot, and has taken no card's place
    predecessor: str = ""  # the UUID of the card whose place it took in this boot

    @property
    def last_epoch(self) -> Epoch:
        """The latest epoch in which a session met it, whether or not it could be read."""
        return self.failed_in or self.epoch

    @property
    def name(self) -> str:
        """What to call it in a message."""
        return self.gpu.uuid if self.unlisted else f"GPU {self.gpu.index}"

    @property
    def awaits_mode_change(self) -> bool:
        """Whether its MIG mode is pending, or another tool may be about to set one."""
        return bool(self.withheld_until) or self.gpu.mig_pending

    @property
    def needs_reset(self) -> bool:
        """Whether its calls answer with NVML error 16."""
        return self.error == RESET_REQUIRED if self.problem else self.gpu.vitals.reset_required


def merge_scan(
    known: Sequence[KnownGpu],
    scan: Scan,
    now: float = 0.0,
    changing: Collection[str] = (),
    drained: Collection[str] = (),
) -> tuple[KnownGpu, ...]:
    """The cards after a scan. One that is `changing` keeps its layout until the change is over."""
    earlier = {card.gpu.uuid: card for card in known}
    cards = [
        _seen(gpu, earlier.pop(gpu.uuid, None), scan, now, gpu.uuid in changing)
        for gpu in scan.gpus
    ]
    for failure in scan.failures:
        if failure.uuid:  # even one that was never read gets a record, to be closed or reset by
            unknown = KnownGpu(Gpu(failure.uuid, failure.index, described=False), epoch=scan.epoch)
            card = replace(earlier.pop(failure.uuid, unknown), failed_in=scan.epoch)
            cards.append(_failed(card, failure, now, failure.uuid in changing))
    cards += [_unseen(card, scan) for card in earlier.values()]
    in_flux = {*changing, *drained}
    cards = [replace(card, outdated=True) if card.gpu.uuid in in_flux else card for card in cards]
    return tuple(sorted(cards, key=lambda card: (card.gpu.index, card.unlisted, card.gpu.uuid)))


def with_silences(cards: Sequence[KnownGpu], failures: Sequence[Failure]) -> tuple[KnownGpu, ...]:
    """The cards, with those marked that have fallen silent since the scan."""
    new = {failure.uuid: failure for failure in failures}
    return tuple(
        _failed(card, new[card.gpu.uuid], 0.0, changing=False)
        if card.gpu.uuid in new and not card.problem
        else card
        for card in cards
    )


def _seen(gpu: Gpu, earlier: KnownGpu | None, scan: Scan, now: float, changing: bool) -> KnownGpu:
    if earlier is None or not earlier.gpu.described:
        return KnownGpu(gpu, epoch=scan.epoch, answered=gpu.vitals.answering, is_new=True)
    card = KnownGpu(_completed(gpu, earlier.gpu), epoch=scan.epoch, answered=gpu.vitals.answering)
    if earlier.epoch.boot == scan.epoch.boot:
        card = replace(card, is_new=earlier.is_new, predecessor=earlier.predecessor)
    elif earlier.needs_reset and earlier.gpu.name is None:  # it has never been sound
        card = replace(card, is_new=True)
    until = earlier.withheld_until
    if earlier.epoch == scan.epoch:
        card = _with_errors(card, earlier, now)
        card = _with_trusted_layout(card, earlier, changing)
        # The record of a closed GPU does not follow its changes, so that may have had any layout.
        had_instances = earlier.gpu.partitions or earlier.closed
        was_partitioned = earlier.emptied or (had_instances and gpu.uuid not in scan.watched)
        card = replace(card, emptied=bool(was_partitioned) and card.gpu.layout == ())
    elif earlier.gpu.mig_enabled or until:
        until = now + WAIT_AFTER_REBOOT
    if card.gpu.mig_devices or (until and now >= until):
        until = None
    return replace(card, withheld_until=until)


def _with_errors(card: KnownGpu, earlier: KnownGpu, now: float) -> KnownGpu:
    """Notes which queries work, and since when any that used to work has been failing."""
    card = replace(card, answered=tuple(sorted({*card.answered, *earlier.answered})))
    if set(card.gpu.vitals.erring) & set(earlier.answered):
        return _still_erring(card, earlier, now)
    return card


def _still_erring(card: KnownGpu, earlier: KnownGpu, now: float) -> KnownGpu:
    since = now if earlier.erring_since is None else earlier.erring_since
    return replace(card, erring_since=since, errors_persist=now >= since + ERRORS_PERSIST_AFTER)


def _with_trusted_layout(card: KnownGpu, earlier: KnownGpu, changing: bool) -> KnownGpu:
    """Keeps the earlier layout where the one just read may be half made, or is only a guess.

    A GPU in trouble can also call MIG unsupported, or seem to have no instances.
    """
    gpu, before = card.gpu, earlier.gpu
    in_trouble = gpu.vitals.reset_required or (
        card.erring_since is not None and not gpu.vitals.answering
    )
    guessed = gpu.mode_guessed or (before.mig_capable and not gpu.mig_capable)
    contradicts = guessed and gpu.mig_enabled != before.mig_enabled
    if not (changing or in_trouble or contradicts):
        return card
    kept = replace(before, index=gpu.index, minor=gpu.minor, vitals=gpu.vitals)
    if changing or in_trouble:
        return replace(card, gpu=kept)
    return replace(card, gpu=kept, problem="the driver does not say whether MIG is on")


def _failed(card: KnownGpu, failure: Failure, now: float, changing: bool) -> KnownGpu:
    listed = _listed(card, failure.index)
    if failure.minor is not None:
        listed = replace(listed, gpu=replace(listed.gpu, minor=failure.minor))
    if changing and not (failure.is_silence or failure.code == RESET_REQUIRED):
        return replace(listed, closed=False)  # an instance went while it was being read
    failed = replace(
        listed,
        problem=failure.why,
        silent=failure.is_silence,
        hung=failure.hung,
        error=failure.code,
        closed=False,
        outdated=False,
    )
    if failure.code == UNKNOWN_ERROR and card.gpu.described:
        return _still_erring(failed, card, now)
    return replace(failed, erring_since=None, errors_persist=False)


def _listed(card: KnownGpu, index: int) -> KnownGpu:
    if card.unlisted:
        card = replace(card, problem=None, silent=False, unlisted=False, missing=False)
    return replace(card, gpu=replace(card.gpu, index=index))


def _closed(card: KnownGpu, epoch: Epoch) -> KnownGpu:
    """The record of a GPU that the scan left closed.

    A problem that was not the card's own, such as an outage, may be over: it is read again.
    """
    if card.problem and card.error is None and not card.silent and card.gpu.described:
        card = replace(card, problem=None, outdated=True)
    return replace(card, closed=True, outdated=card.outdated or card.epoch != epoch)


def _unseen(card: KnownGpu, scan: Scan) -> KnownGpu:
    """A known GPU that neither answered nor failed under its own name."""
    index = scan.closed.get(card.gpu.uuid)
    if index is not None:
        return _closed(_listed(card, index), scan.epoch)
    if card.missing:
        return card
    unread = replace(card, hung=False, error=None, closed=False, errors_persist=False)
    if card.gpu.uuid in scan.closed:  # no fault: a reset or a driver upgrade can be the reason
        return replace(unread, problem=_UNLISTED, unlisted=True, closed=True)
    if scan.outage:
        return replace(unread, problem=str(scan.outage), silent=False)
    nameless = [failure for failure in scan.failures if failure.uuid is None]
    address, has_rebooted = card.gpu.pci_bus_id, card.epoch.boot != scan.epoch.boot
    is_displaced = has_rebooted and address and any(g.pci_bus_id == address for g in scan.gpus)
    if nameless and not (card.unlisted or is_displaced):
        silent = all(failure.is_silence for failure in nameless)
        hung = any(failure.hung for failure in nameless)
        problem = "it is not among the GPUs that answer"
        return replace(unread, problem=problem, silent=silent, hung=hung)
    if has_rebooted:
        place = f"at {pci_name(address)}" if address else "here"
        problem = f"it was {place} before the reboot, and is now missing"
        return replace(unread, problem=problem, silent=True, unlisted=True, missing=True)
    return replace(unread, problem=_UNLISTED, silent=True, unlisted=True)


def _completed(gpu: Gpu, earlier: Gpu) -> Gpu:
    """The GPU, with its earlier answers to the queries that failed this time."""
    before = {mig.uuid: mig for mig in earlier.mig_devices}
    migs = tuple(_completed_mig(mig, before.get(mig.uuid), gpu) for mig in gpu.mig_devices)
    return replace(_fill(gpu, earlier), mig_devices=migs)


def _completed_mig(mig: MigDevice, earlier: MigDevice | None, gpu: Gpu) -> MigDevice:
    """Fills in from the earlier record, unless the UUID has come back as another profile.

    A profile that was read from the device's name alone lacks its suffix, and is no such sign.
    """
    if earlier is None:
        return mig
    is_listed = any(part.id == mig.gpu_instance_id for part in gpu.partitions)
    is_from_name = not (is_listed and mig.compute_slices)
    if is_from_name and mig.profile == without_suffix(earlier.profile or ""):
        mig = replace(mig, profile=None)
    return _fill(mig, earlier) if mig.profile in (None, earlier.profile) else mig


def _fill(record: _Record, earlier: _Record) -> _Record:
    missing = (field.name for field in fields(record) if getattr(record, field.name) is None)
    return replace(record, **{name: getattr(earlier, name) for name in missing})
