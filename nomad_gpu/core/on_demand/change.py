"""One card's change on demand. It is stored with its request, like records.py."""

from dataclasses import dataclass

from nomad_gpu.model import Gpu, Layout


@dataclass(frozen=True)
class Change:
    """What is to be done to a card, once the devices that are `leaving` are withdrawn and idle."""

    gpu: str
    target: Layout
    summary: str
    leaving: frozenset[str] = frozenset()  # devices that go, or that cannot be in use meanwhile
    share: frozenset[str] = frozenset()  # those of them that stay, and are to be shared
    share_at: frozenset[int] = frozenset()  # the starts of new devices that are to be shared
    jobs: tuple[str, ...] = ()  # that it is for


def tidied(gpu: Gpu) -> Layout:
    """The layout that a card has, without what a change that ended early has left half made."""
    if not gpu.mig_enabled:
        return None
    return tuple(part for part in gpu.partitions if part.compute)
