"""A scan: a reading of the GPUs in a fresh session, which never opens those to stay closed.

One GPU's failure never hides the others. Where a single GPU cannot be kept closed, `Closing` says
whether to open all of them or none.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from nomad_gpu.core.closing import Closing
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.numbering import Address, host_indexes, name_failures, pci_address
from nomad_gpu.errors import (
    CannotHideError,
    ChildDiedError,
    DriverError,
    HungError,
    NoAnswerError,
    NomadGpuError,
    NotListedError,
)
from nomad_gpu.model import GPU_IS_LOST, Failure, Gpu, Process, Scan
from nomad_gpu.nvidia import driver_files, gpu_list
from nomad_gpu.nvidia.host_cards import host_cards
from nomad_gpu.nvidia.session import START_DEADLINE, Session

_ALL_CLOSED = (
    "a single GPU cannot be closed here, because {}, so every GPU is closed until the drain or "
    "change is over, and the others serve without stats and with only the kernel log to show faults"
)
_ALL_OPEN = (
    "a single GPU cannot be closed here, because {}, so ignored and faulty GPUs stay open, "
    "and `nomad-gpu reset` or `drain` closes every GPU to free one"
)


@dataclass(frozen=True)
class Options:
    """The settings of a scan, for a caller that knows something from earlier ones."""

    avoid: Sequence[Failure] = ()  # lost or hung GPUs, which are reported again without asking
    start_deadline: float = START_DEADLINE
    meanwhile: Callable[[], None] = lambda: None
    cannot_hide: str = ""  # why hiding is known not to work


def open_and_scan(
    cards: Sequence[KnownGpu] = (), closing: Closing | None = None, options: Options | None = None
) -> tuple[Session | None, Scan]:
    """The scan, and the session that has its GPUs open. `cards` are the GPUs known so far."""
    closing = closing or Closing()
    scanner = _ScanInProgress(cards, closing, options or Options())
    if scanner.is_all_closed():
        return None, scanner.without_driver()
    try:
        return scanner.scan(closing.all)
    except CannotHideError as error:
        reason = str(error)
    if closing.needed and not closing.may_look:
        return None, replace(scanner.without_driver(), hiding_problem=_ALL_CLOSED.format(reason))
    session, scan = scanner.scan(frozenset())
    if not (closing.needed or closing.pending):
        return session, replace(scan, hiding_problem=_ALL_OPEN.format(reason))
    if session:
        session.close()
    return None, replace(scan, hiding_problem=_ALL_CLOSED.format(reason))


def scan_once(cards: Sequence[KnownGpu] = (), closing: Closing | None = None) -> Scan:
    session, scan = open_and_scan(cards, closing)
    if session:
        session.close()
    return scan


def failure_of(error: DriverError, index: int, uuid: str | None, minor: int | None) -> Failure:
    return Failure(index, str(error), error.code, isinstance(error, HungError), uuid, minor)


def silence_of(card: KnownGpu) -> Failure:
    """The failure that a lost or hung card's record stands for."""
    gpu, code = card.gpu, None if card.hung else GPU_IS_LOST
    return Failure(gpu.index, str(card.problem), code, card.hung, gpu.uuid, gpu.minor)


def open_only(gpus: Sequence[Gpu]) -> Session:
    """A session for work on these GPUs. It opens the others only if they cannot be hidden."""
    listed = {uuid: entry.minor for uuid, entry in gpu_list.by_uuid(gpu_list.read_list()).items()}
    others = driver_files.minors_with_nodes() - {listed.get(gpu.uuid, gpu.minor) for gpu in gpus}
    with suppress(CannotHideError):
        session = Session(others)
        try:
            for gpu in gpus:
                session.position_of(gpu)
            return session
        except BaseException as error:
            session.close()
            minor_may_have_changed = others and any(gpu.uuid not in listed for gpu in gpus)
            if not (isinstance(error, NotListedError) and minor_may_have_changed):
                raise
    return Session()


def read_again(gpu: Gpu) -> Gpu:
    """One GPU as it is now, from a session of its own."""
    with open_only([gpu]) as session:
        return session.find(gpu)


class _ScanInProgress:
    """One scan, which may take several sessions."""

    def __init__(self, cards: Sequence[KnownGpu], closing: Closing, options: Options) -> None:
        self._closing, self._options = closing, options
        self._epoch, self._entries = driver_files.epoch(), gpu_list.read_list()
        self._cards = [card for card in cards if not card.unlisted]
        self._located = gpu_list.locate(cards, self._entries, self._epoch)
        dead = {pci_address(card.gpu.pci_bus_id) for card in cards if gpu_list.is_dead(card)}
        ours = {pci_address(gpu.pci_bus_id) for gpu in self._located.values()}
        # The GPUs in the kernel's list that no record accounts for.
        self._strangers = [
            entry
            for entry in self._entries or ()
            if pci_address(entry.bus_id) not in ours | dead
            if not (entry.is_excluded or gpu_list.is_off_the_bus(entry.bus_id))
        ]
        stored = [silence_of(card) for card in self._cards if card.gpu.uuid in closing.silent]
        self._avoid = [*options.avoid, *stored]

    def is_all_closed(self) -> bool:
        uuids = {card.gpu.uuid for card in self._cards} | self._located.keys()
        if not self._closing.all:
            return False
        return uuids <= (self._closing.needed if self._strangers else self._closing.all)

    def without_driver(self) -> Scan:
        """A scan that opens nothing. Only the kernel's list can show that a GPU has gone."""
        closed: dict[str, int | None] = {card.gpu.uuid: card.gpu.index for card in self._cards}
        if self._entries is not None:
            # One that has never started has no UUID, and takes no index.
            started = [pci_address(each.bus_id) for each in self._strangers if each.uuid]
            _, indexes = host_indexes(started, list(self._located.values()))
            closed = {uuid: indexes.get(uuid) for uuid in closed.keys() | indexes.keys()}
        return Scan(closed=dict.fromkeys(self._closing.all) | closed, epoch=self._epoch)

    def scan(self, close: Collection[str]) -> tuple[Session | None, Scan]:
        """Reads all GPUs but the silent ones and those to close.

        It raises CannotHideError only for those to close. A silent one is skipped instead.
        """
        silent = {failure.uuid for failure in self._avoid if failure.uuid}
        try:
            return self._checked(self._to_hide({*close, *silent}))
        except CannotHideError:
            if close or not silent:
                raise
        return self._checked([])

    def _to_hide(self, uuids: Collection[str]) -> list[Gpu]:
        gpus = [gpu for uuid, gpu in self._located.items() if uuid in uuids]
        if uuids and self._options.cannot_hide:
            raise CannotHideError(self._options.cannot_hide)
        if gpus and (not driver_files.has_nodes() or any(gpu.minor is None for gpu in gpus)):
            raise CannotHideError(driver_files.NO_NODES)
        return [gpu for gpu in gpus if driver_files.gpu_node(gpu.minor).exists()]

    def _checked(self, hidden: Sequence[Gpu]) -> tuple[Session | None, Scan]:
        """Reads the GPUs, and does so again if the earlier scans hid or skipped the wrong ones."""
        hidden_uuids = {gpu.uuid for gpu in hidden}
        skipped = [each for each in self._avoid if each.hung and each.uuid not in hidden_uuids]
        session, scan = self._read(hidden, skipped)
        unlisted = bool(hidden) and self._entries is None
        wrongly_hidden = any(gpu.uuid in hidden_uuids for gpu in scan.gpus)
        if session and (wrongly_hidden or ((skipped or unlisted) and self._is_unexpected(scan))):
            with session:  # which keeps the GPUs awake
                return self._read([] if wrongly_hidden or unlisted else hidden, [])
        return session, scan

    def _is_unexpected(self, scan: Scan) -> bool:
        """Whether a GPU has come, gone or moved since the records were made."""
        known = {card.gpu.uuid: card for card in self._cards}
        for gpu in scan.gpus:
            if gpu.uuid not in known or known[gpu.uuid].gpu.index != gpu.index:
                return True
            if gpu.pci_bus_id not in (None, known[gpu.uuid].gpu.pci_bus_id):
                return True
        found = {*scan.closed, *(gpu.uuid for gpu in scan.gpus), *(f.uuid for f in scan.failures)}
        return any(uuid not in found and not card.problem for uuid, card in known.items())

    def _read(
        self, hidden: Sequence[Gpu], skipped: Sequence[Failure]
    ) -> tuple[Session | None, Scan]:
        """Reads the GPUs, and again in a new session if the first cannot be believed.

        One death of the child says nothing of the GPUs, since it may only have been killed. A
        session that met a MIG change half way has indexes that no other process would see.
        """
        with suppress(ChildDiedError):
            session, scan = self._read_once(hidden, skipped, is_last_try=False)
            if session is None or all(map(_is_numbered_afresh, scan.gpus)):
                return session, scan
            with session:  # which keeps the GPUs awake
                return self._read_once(hidden, skipped, is_last_try=True)
        return self._read_once(hidden, skipped, is_last_try=True)

    def _read_once(
        self, hidden: Sequence[Gpu], skipped: Sequence[Failure], is_last_try: bool
    ) -> tuple[Session | None, Scan]:
        minors, options = {gpu.minor for gpu in hidden if gpu.minor is not None}, self._options
        if minors and minors >= driver_files.minors_with_nodes():
            return None, self._numbered([], hidden)
        by_position = {_position(failure.index, hidden): failure for failure in skipped}
        while True:
            try:
                session = Session(minors, options.start_deadline, options.meanwhile)
            except CannotHideError:
                raise
            except NomadGpuError as error:
                if isinstance(error, ChildDiedError) and not is_last_try:
                    raise
                closed = {g.uuid: g.index for g in hidden if g.uuid in self._closing.all}
                return None, Scan(outage=error.problem, closed=closed)
            found: list[Gpu | Failure] = []
            processes: list[Process] = []
            for position in range(session.gpu_count):
                earlier = by_position.get(position)
                found.append(earlier or _read_one(session, position, processes, is_last_try))
                if session.is_closed and isinstance(failure := found[-1], Failure):
                    by_position[position] = failure
                    break  # the session went with it: start again without this GPU
            else:
                scan = self._numbered(found, hidden)
                scan = replace(scan, host_cards=host_cards(self._entries))
                return session, replace(scan, large_processes=tuple(processes))

    def _numbered(self, found: Sequence[Gpu | Failure], hidden: Sequence[Gpu]) -> Scan:
        """What a session found, in its own order, as a scan in the host's numbering."""
        indexes, hidden_indexes = host_indexes([self._address(each) for each in found], hidden)
        numbered = [replace(each, index=index) for each, index in zip(found, indexes, strict=True)]
        gpus, twins = _first_of_each_uuid(
            self._with_address(each) for each in numbered if isinstance(each, Gpu)
        )
        failures = [
            replace(each, uuid=None) if each.uuid in gpus else each
            for each in numbered
            if isinstance(each, Failure)
        ]
        silences = {failure.uuid: failure for failure in self._avoid}
        closed: dict[str, int | None] = {}
        for uuid, index in hidden_indexes.items():
            if uuid in silences:
                failures.append(replace(silences[uuid], index=index))
            else:
                closed[uuid] = index
        named = {each.uuid: each.index for each in failures if each.uuid}
        named |= {uuid: gpu.index for uuid, gpu in gpus.items()} | hidden_indexes
        named_failures = name_failures(failures, named, [card.gpu for card in self._cards])
        for uuid in self._closing.all - named.keys() - {each.uuid for each in named_failures}:
            closed[uuid] = None
        return Scan(tuple(gpus.values()), named_failures, None, closed, self._epoch, twins=twins)

    def _address(self, found: Gpu | Failure) -> Address | None:
        if isinstance(found, Gpu) and found.pci_bus_id:
            return pci_address(found.pci_bus_id)
        known = self._located.get(found.uuid or "")
        return pci_address(known.pci_bus_id) if known else None

    def _with_address(self, gpu: Gpu) -> Gpu:
        """Adds the PCI address, which a GPU in trouble withholds and the kernel log goes by."""
        for entry in self._entries or ():
            if gpu.pci_bus_id is None and entry.uuid == gpu.uuid:
                return replace(gpu, pci_bus_id=entry.bus_id.upper().zfill(len("00000000:00:00.0")))
        return gpu


def _first_of_each_uuid(found: Iterable[Gpu]) -> tuple[dict[str, Gpu], tuple[Gpu, ...]]:
    """The GPUs by UUID, and the later cards that gave the same UUID as one of those."""
    gpus: dict[str, Gpu] = {}
    twins = []
    for gpu in found:
        if gpu.uuid in gpus:
            twins.append(gpu)
        else:
            gpus[gpu.uuid] = gpu
    return gpus, tuple(twins)


def _is_numbered_afresh(gpu: Gpu) -> bool:
    """Whether its instances are numbered as in a new process: by their ids, with no holes."""
    slots = [mig.slot for mig in gpu.mig_devices]
    ids = [mig.gpu_instance_id for mig in gpu.mig_devices if mig.gpu_instance_id is not None]
    return slots == list(range(len(slots))) and ids == sorted(ids)


def _position(index: int, hidden: Sequence[Gpu]) -> int:
    """Where the GPU of that index is in a session, which does not count the hidden ones."""
    return index - len([gpu for gpu in hidden if gpu.index < index])


def _read_one(
    session: Session, position: int, processes: list[Process], is_last_try: bool
) -> Gpu | Failure:
    """Reads a GPU, and adds its large processes to the list."""
    uuid = minor = None
    try:
        uuid, minor = session.identify(position)
        gpu = session.read_gpu(position)
        processes += session.large_processes(gpu.uuid)
    except DriverError as error:
        if isinstance(error, NoAnswerError):
            session.close()
        if isinstance(error, ChildDiedError) and not is_last_try:
            raise
        return failure_of(error, position, uuid, minor)
    return gpu
