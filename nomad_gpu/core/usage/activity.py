"""The tally of what each holder does with its device: how busy it is, and how long it has idled.

Idleness needs positive evidence. Time without a sample does not count, and work that might be a
holder's starts its count again.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import share_mode_in
from nomad_gpu.model import ProcessWork, Readings

# A longer time without a sample could hide any work. A new NVML session makes a shorter one.
_LONGEST_GAP = 30.0
LONGEST_WINDOW = 15.0  # a longer one means that the monitor was held up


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
    """What each of a node's holders did in a window, in the order of `usages`.

    `are_all` says that no holder is hidden, and `owners` has each process's allocation id, by pid.
    """
    holders = Counter(usage.device.uuid for usage in usages)
    of_devices = {uuid: _of_device(window, uuid) for uuid in holders}
    return [
        _of_holder(
            usage,
            of_devices[usage.device.uuid],
            window.work.get(usage.device.uuid),
            is_alone=holders[usage.device.uuid] == 1 and (are_all or not usage.is_share),
            owners=owners,
        )
        for usage in usages
    ]


def _of_holder(
    usage: Usage,
    of_device: Conduct,
    work: Sequence[ProcessWork] | None,
    is_alone: bool,
    owners: Mapping[int, str | None],
) -> Conduct:
    # Under MPS, the driver may credit every client's work to the server, or to one of them.
    is_by_process = usage.is_share and work is not None and not share_mode_in(usage.ids[0]).mps
    if of_device.verdict is Verdict.UNSEEN:
        return of_device
    if of_device.verdict is Verdict.RESTED:
        if (is_alone or is_by_process) and not usage.device.has_siblings:
            return of_device
        return of_device._replace(percent=None)  # or it would be measured only when it rests
    if is_alone and not (is_by_process and work):
        return of_device
    pids = {each.pid: each.percent for each in work or ()}
    if own := [percent for pid, percent in pids.items() if owners.get(pid) == usage.allocation.id]:
        return Conduct(Verdict.WORKED, min(sum(own), 100))
    # A process with no owner may have been this holder's, and have ended.
    if is_by_process and pids and all(owners.get(pid) for pid in pids):
        return Conduct(Verdict.RESTED, 0)
    return Conduct(Verdict.PERHAPS_WORKED)


def _of_device(window: Window, uuid: str) -> Conduct:
    samples = [each[uuid] for each in window.samples if uuid in each]
    known = [each for each in samples if each.working is not None]
    # The driver lists only processes that have worked, though it may have been for under 1%.
    if window.work.get(uuid) or any(each.working for each in known):
        percents = [percent for each in known if (percent := each.busy_percent) is not None]
        return Conduct(Verdict.WORKED, sum(percents) / len(percents) if percents else None)
    if len(known) < sum(each.gpu_percent is not None for each in samples):
        return Conduct(Verdict.PERHAPS_WORKED)  # an engine could not be read, or is not its alone
    if uuid not in window.work and any(
        each.stuck_percent and each.sm_percent is None for each in known
    ):
        return Conduct(Verdict.PERHAPS_WORKED)  # nothing would show a process between two samples
    if known:
        return Conduct(Verdict.RESTED, 0, seen=len(known) / len(window.samples))
    return Conduct(Verdict.UNSEEN)


def tally_after(holding: Holding, conduct: Conduct, seconds: float) -> Tally:
    """Adds a window of that length. A holder uses at most what it holds, whatever it borrows."""
    tally = holding.tally
    if conduct.verdict is Verdict.UNSEEN:
        return tally_unseen(tally, seconds)
    if seconds > LONGEST_WINDOW:  # its samples stand for too little of it, but work is work
        has_rested = conduct.verdict is Verdict.RESTED
        return tally_unseen(tally if has_rested else tally._replace(idle_seconds=None), seconds)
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
    idle_seconds = None if unseen > _LONGEST_GAP else tally.idle_seconds
    return tally._replace(
        percent=None, used_gpus=None, idle_seconds=idle_seconds, unseen_seconds=unseen
    )
