"""One card's change on demand. It is stored with its request, like records.py."""

from dataclasses import dataclass

from nomad_gpu.core.sharing.naming import Naming
from nomad_gpu.model import Gpu, Layout


@dataclass(frozen=True)
class Change:
    """What is to be done to a card, once all that is `to_withdraw` is withdrawn and idle."""

    gpu: str
    target: Layout
    summary: str
    leaving: frozenset[str] = frozenset()  # devices that go, or that cannot be in use meanwhile
    share: frozenset[str] = frozenset()  # those of them that stay, and are to be shared
    share_at: frozenset[int] = frozenset()  # the starts of new devices that are to be shared
    jobs: tuple[str, ...] = ()  # that it is for
    named: tuple[tuple[str, Naming], ...] = ()  # the new namings of devices that stay, by UUID
    named_at: tuple[tuple[int, Naming], ...] = ()  # those of new devices, by their starts
    ending: frozenset[str] = frozenset()  # the ids that go from devices which stay in service

    @property
    def to_withdraw(self) -> frozenset[str]:
        """The devices' UUIDs, and the single ids, that must be withdrawn and idle first."""
        return self.leaving | self.ending


def tidied(gpu: Gpu) -> Layout:
    """The layout that a card has, without what a change that ended early has left half made."""
    if not gpu.mig_enabled:
        return None
    return tuple(part for part in gpu.partitions if part.compute)
