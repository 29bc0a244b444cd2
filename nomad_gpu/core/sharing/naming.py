"""The names under which a device on an on-demand card is offered, when it was made to order.

A device that is not shared has one such name, or none. One that is shared in memory units can have
many, each of which is a share of that size. These classes are stored and sent, like records.py.
"""

from dataclasses import dataclass

from nomad_gpu.core.sized_types import sized_type

MOST_NAMES = 32  # on a card; each is a group in every fingerprint, and MPS serves 48 clients
SMALLEST_SHARE_MIB = 512  # a CUDA context alone takes a few hundred


@dataclass(frozen=True, order=True)
class DeviceName:
    """A sized or labelled type, and the number of the group that it is offered in.

    A card has each number only once for a type, so the ids of one group are on different cards.
    """

    type: str
    number: int = 1

    def __post_init__(self) -> None:
        if sized_type(self.type) is None or not 1 <= self.number < 1000:
            raise ValueError("no such name of a device")

    @property
    def least_mib(self) -> int:
        """The memory that was asked for, or 0 for a whole GPU."""
        asked = sized_type(self.type)
        return asked.mib if asked else 0

    @property
    def has_label(self) -> bool:
        asked = sized_type(self.type)
        return bool(asked and asked.label)

    @property
    def share_mib(self) -> int:
        """The memory of a share with this name."""
        return max(self.least_mib, SMALLEST_SHARE_MIB)


@dataclass(frozen=True)
class Naming:
    """All that a device is offered as. With no names, it has its usual type and ids."""

    names: tuple[DeviceName, ...] = ()
    units: tuple[int, ...] = ()  # the numbers of the memory units that are offered beside them

    @property
    def has_label(self) -> bool:
        return any(name.has_label for name in self.names)

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(name.type for name in self.names))


NO_NAMES = Naming()
