"""Memory budgets: each holder's use against its own, and when a repeat offender is stopped again.

Only a process that is known to be an allocation's counts, and only on a device that it holds.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from nomad_gpu.backoff import Backoff
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.records import Offence
from nomad_gpu.core.sharing.modes import EXCLUSIVE, share_mode_in, worth_of
from nomad_gpu.model import Device, Process

GRACE_SECONDS = 10.0
_RESPITE = Backoff(60.0, 3600.0)
_FORGOTTEN_AFTER = 86400.0


@dataclass(frozen=True)
class Usage:
    """One allocation on one device."""

    allocation: Allocation
    device: Device
    ids: tuple[str, ...]
    used_mib: int
    budget_mib: int | None  # None unless it holds shares

    @property
    def is_share(self) -> bool:
        return share_mode_in(self.ids[0]).type != EXCLUSIVE

    @property
    def over(self) -> bool:
        return self.budget_mib is not None and self.used_mib > self.budget_mib


def usages(
    allocations: Sequence[Allocation],
    devices: Sequence[Device],
    processes: Iterable[Process],
    owners: Mapping[int, str | None],
) -> list[Usage]:
    """Each live allocation's use of each device. `owners` has the allocation ids, by pid."""
    used: Counter[tuple[str | None, str]] = Counter()
    for process in processes:
        used[owners.get(process.pid), process.device] += process.memory_mib or 0
    by_uuid = {device.uuid: device for device in devices}
    found = []
    for allocation in (each for each in allocations if each.alive):
        for uuid, grants in allocation.grants_by_device.items():
            if device := by_uuid.get(uuid):
                ids = tuple(grant.id for grant in grants)
                budget = None if share_mode_in(ids[0]).type == EXCLUSIVE else worth_of(ids, device)
                found.append(Usage(allocation, device, ids, used[allocation.id, uuid], budget))
    return found


def offender(allocation: Allocation) -> str:
    """What an allocation has in common with its replacements."""
    return f"{allocation.namespace}/{allocation.name}"


def spared_until(offence: Offence | None) -> float:
    """The time before which the replacement of an allocation that was stopped is left running."""
    return offence.at + _RESPITE.pause(offence.count) if offence else 0.0


def with_offence(offences: Mapping[str, Offence], key: str, now: float) -> dict[str, Offence]:
    recent = {name: each for name, each in offences.items() if now < each.at + _FORGOTTEN_AFTER}
    return recent | {key: Offence(recent[key].count + 1 if key in recent else 1, now)}
