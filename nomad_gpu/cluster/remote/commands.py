"""A command as a value: what an operator asks of one node, before it is matched to its GPUs.

A command is the same value whether it was typed on the node or came from another machine. So this
is a format that other releases read, and its limits hold wherever it is decoded.
"""

from enum import Enum
from typing import Annotated

import msgspec

from nomad_gpu.core.mig.parted import PartedEntry

LONGEST_REASON = 200
LONGEST_DEADLINE = 366 * 24 * 3600.0


class Action(Enum):
    """What a command does. The values are the words that are typed."""

    CORDON = "cordon"
    UNCORDON = "uncordon"
    DRAIN = "drain"
    RESET = "reset"
    CLEAR = "health clear"
    APPLY = "mig apply"
    PROFILES = "mig profiles"  # it only reads


class Command(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """One command. A field that a node does not know is refused, since it may be a safeguard."""

    action: Action
    gpus: tuple[str, ...]  # as they were typed
    reason: Annotated[str, msgspec.Meta(min_length=1, max_length=LONGEST_REASON)] | None = None
    # Seconds until whatever is left is stopped. None is the node's drain_deadline, if any.
    deadline: Annotated[float, msgspec.Meta(ge=0, le=LONGEST_DEADLINE)] | None = None
    force: bool = False
    layout: str | None = None
    file: str = ""  # the name of a mig-parted file, in place of a layout
    entries: tuple[PartedEntry, ...] = ()  # those of its chosen config

    def __str__(self) -> str:
        words = [self.action.value, ",".join(self.gpus)]
        if self.action is Action.APPLY:
            words.append(f"to {self.layout}" if self.layout else f"from {self.file}")
        if self.force:
            words.append("by force")
        return " ".join(words)
