"""The devices that this node has withdrawn on demand, and when each can no longer be given out.

Nomad's servers hear of a withdrawal 5 to 10 s late, and do not check a placement against it. They
may also still show an earlier withdrawal of a device that has been offered since. So each one has a
mark of its own, and counts only once the servers have shown that mark for a while.
"""

import secrets
from collections.abc import Collection

from nomad_gpu.core.allocations import Allocation, uuid_in
from nomad_gpu.core.offers.availability import shown_mark
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.facts import WithdrawalsChanged
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows.migrate import LATE_PLACEMENTS


class Withdrawals:
    """The one owner of the marks. They are keyed as in `OnDemand.withdrawn`."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._marks: dict[str, str] = {}
        self._heard_at: dict[str, float] = {}  # when the servers were first seen to have the mark

    def set(self, keys: Collection[str]) -> None:
        """Withdraws these devices or shares, and ends every other withdrawal."""
        if set(keys) != self._marks.keys():
            mark, marks, heard_at = secrets.token_hex(3), self._marks, self._heard_at
            # A share whose whole device is withdrawn carries that withdrawal on.
            earlier = {key: key if key in marks else uuid_in(key) for key in keys}
            self._marks = {key: marks.get(old, mark) for key, old in earlier.items()}
            self._heard_at = {key: heard_at[old] for key, old in earlier.items() if old in heard_at}
            self._tools.post(WithdrawalsChanged(dict(self._marks)))

    def are_heard(self, keys: Collection[str]) -> bool:
        return all(key in self._heard_at for key in keys)

    def has_heard_of(self, allocation: Allocation) -> bool:
        """Whether the servers have shown the withdrawal of each of an allocation's ids."""
        return all(g.id in self._heard_at or g.uuid in self._heard_at for g in allocation.grants)

    def ask_servers(self, node: NomadNode) -> None:
        reasons, now = node.view().reasons(), self._tools.monotonic()
        for key, mark in self._marks.items():
            if key in reasons and all(shown_mark(mark) in reason for reason in reasons[key]):
                self._heard_at.setdefault(key, now)
            else:
                self._heard_at.pop(key, None)

    def are_final(self, keys: Collection[str]) -> bool:
        """Whether nothing more can be placed on these devices or ids."""
        latest = self._tools.monotonic() - LATE_PLACEMENTS
        return all(key in self._heard_at and self._heard_at[key] <= latest for key in keys)
