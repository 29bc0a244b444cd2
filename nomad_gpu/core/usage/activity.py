"""What each holder of a device does with it: how busy it is, and for how long it has been idle.

Idleness needs positive evidence. Time without a sample does not count, and work that might be a
holder's starts its count again.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import EXCLUSIVE, share_mode_in
from nomad_gpu.model import ProcessWork, Readings

# A longer time without a sample could hide any work. A new NVML session makes a shorter one.
LONGEST_GAP = 30.0
_LONGEST_WINDOW = 15.0


@dataclass(frozen=True)
class Window:
    """What the driver said over a few seconds. The times are by the monotonic clock."""

    began: float
    ended: float
    samples: Sequence[Mapping[str, Readings]]  # each by device
    # By whole GPU, where the driver says: the processes that worked on it.
    work: Mapping[str, Sequence[ProcessWork]] = field(default_factory=dict)


class Verdict(Enum):
    """What a holder did in one window."""

    WORKED = auto()
    RESTED = auto()
    PERHAPS_WORKED = auto()  # the device did, and the driver does not say for whom
    UNSEEN = auto()


_FOR_EVERY_HOLDER = (Verdict.RESTED, Verdict.UNSEEN)  # when it is the verdict on their device


class Conduct(NamedTuple):
    """The verdict on one window, and the part of it for which the holder kept the device busy."""

    verdict: Verdict
    percent: float | None = None
    seen: float = 1.0  # the part of the window that had samples


class Tally(NamedTuple):
    """What one holder has done on one device, over the windows so far. None is not known."""

    percent: float | None = None  # in the latest window, as is the next
    used_gpus: float | None = None
    idle_seconds: float | None = None
    used_seconds: float = 0.0  # GPU-seconds, as is the next
    measured_seconds: float = 0.0  # those that it held while its use was known
    unseen_seconds: float = 0.0  # since the last sample


class Holding(NamedTuple):
    """One allocation on one device: what it holds, and what it does with that."""

    usage: Usage
    gpus: float  # its part of the card
    device_gpus: float  # the whole device's
    tally: Tally = Tally()


def holder_key(allocation_id: str, device_uuid: str) -> str:
    """The name of a holding outside the plugin. Other releases read it."""
    return f"{allocation_id[:8]}/{device_uuid[-8:]}"


def conducts_in(
    window: Window, usages: Sequence[Usage], are_all: bool, owners: Mapping[int, str | None]
) -> list[Conduct]:
    """That of each of a node's holders, in the same order.

    `are_all` says that no holder is hidden, and `owners` has each process's allocation id, by pid.
    """
    holders = Counter(usage.device.uuid for usage in usages)
    of_devices = {uuid: _of_device(window, uuid) for uuid in holders}
    conducts = []
    for usage in usages:
        uuid, mode = usage.device.uuid, share_mode_in(usage.ids[0])
        work = window.work.get(uuid, ())
        is_alone = holders[uuid] == 1 and (are_all or mode.type == EXCLUSIVE)
        is_told_apart = bool(work) and mode.type != EXCLUSIVE and not mode.mps
        if of_devices[uuid].verdict in _FOR_EVERY_HOLDER or (is_alone and not is_told_apart):
            conducts.append(of_devices[uuid])
        else:
            conducts.append(_among_others(usage, work, owners))
    return conducts


def _of_device(window: Window, uuid: str) -> Conduct:
    samples = [each[uuid] for each in window.samples if uuid in each]
    known = [each for each in samples if each.working is not None]
    percents = [percent for each in known if (percent := each.busy_percent) is not None]
    has_busy_process = any(process.percent for process in window.work.get(uuid, ()))
    if has_busy_process or any(each.working for each in known):
        return Conduct(Verdict.WORKED, sum(percents) / len(percents) if percents else None)
    if any(each.working is None and each.gpu_percent is not None for each in samples):
        return Conduct(Verdict.PERHAPS_WORKED)  # an engine could not be read, or is not its alone
    if known:
        return Conduct(Verdict.RESTED, 0, seen=len(known) / len(window.samples))
    return Conduct(Verdict.UNSEEN)


def _among_others(
    usage: Usage, work: Sequence[ProcessWork], owners: Mapping[int, str | None]
) -> Conduct:
    """The conduct of one holder of a device that has worked, perhaps for another."""
    own = {each.pid: each.percent for each in work if owners.get(each.pid) == usage.allocation.id}
    if any(own.values()):
        return Conduct(Verdict.WORKED, min(sum(own.values()), 100))
    # A process with no owner may have ended, or be an MPS server, which works for all its clients.
    is_explained = any(each.percent for each in work) and all(owners.get(p.pid) for p in work)
    if is_explained and not own and not share_mode_in(usage.ids[0]).mps:
        return Conduct(Verdict.RESTED, 0)
    return Conduct(Verdict.PERHAPS_WORKED)


def tally_after(holding: Holding, conduct: Conduct, seconds: float) -> Tally:
    """Adds a window of that length. A holder uses at most what it holds, whatever it borrows."""
    tally = holding.tally
    if conduct.verdict is Verdict.UNSEEN or seconds > _LONGEST_WINDOW:
        return tally_unseen(tally, seconds)
    idle_seconds = None
    if conduct.verdict is Verdict.WORKED:
        idle_seconds = 0.0
    elif conduct.verdict is Verdict.RESTED:
        idle_seconds = (tally.idle_seconds or 0.0) + seconds * conduct.seen
    if conduct.percent is None:
        return Tally(None, None, idle_seconds, tally.used_seconds, tally.measured_seconds)
    used = min(holding.device_gpus * conduct.percent / 100, holding.gpus)
    return Tally(
        conduct.percent,
        used,
        idle_seconds,
        tally.used_seconds + used * seconds,
        tally.measured_seconds + holding.gpus * seconds,
    )


def tally_unseen(tally: Tally, seconds: float) -> Tally:
    """Adds a time for which there is no sample."""
    unseen = tally.unseen_seconds + seconds
    idle_seconds = None if unseen > LONGEST_GAP else tally.idle_seconds
    return tally._replace(
        percent=None, used_gpus=None, idle_seconds=idle_seconds, unseen_seconds=unseen
    )
