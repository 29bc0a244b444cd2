"""Keeps a second task off a device that Nomad has given to two allocations at once.

Nomad's leader checks each placement against the one before it, but can miss one that is still being
written. The node then refuses every further placement, for as long as both allocations live.

Reserve is not told whose task it is called for. So the first call for a device passes, and a second
waits until that first task has started. The allocation that has not started is then the caller's.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import partial

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.offers.tasks import DeviceTask
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.state.history import History
from nomad_gpu.waiting import FOR_EVER, THROUGH_AN_ELECTION
from nomad_gpu.workflows.send_back import loses_nothing, send_back

log = logging.getLogger(__name__)

WHY_BOOKED_TWICE = (
    "Nomad gave this device to two allocations at once, so nomad-gpu stopped this one before its "
    "task started. Nomad will place the job again"
)

_POLL = 2.0
_MOST_REMEMBERED = 2000
_LONGEST_START = 300.0  # of the first task; two tasks can each be first on one of their devices


class DoubleBookings:
    """Remembers which ids Reserve has lately handed out, to tell a second task from the first."""

    def __init__(self, history: History) -> None:
        self._history, self._lock = history, threading.Lock()
        # Each is the id of an allocation and that of a device.
        self._passed: deque[tuple[str, str]] = deque(maxlen=_MOST_REMEMBERED)

    def turns_away(self, ids: Sequence[str], task: DeviceTask, node: NomadNode | None) -> bool:
        """Whether the task's allocation has been stopped. If not, the task is to start."""
        holders = []
        if node and task.may_be_booked_twice:
            try:
                holders = THROUGH_AN_ELECTION.ask(partial(_holders, ids, node))
            except NomadError as error:
                log.warning("cannot see whether Nomad has given out %s twice: %s", ids[0], error)
        with self._lock:
            has_passed = any((each.id, id_) in self._passed for each in holders for id_ in ids)
            is_taken = has_passed or any(_has_started(each, ids) for each in holders)
            if node is None or len(holders) < 2 or not is_taken:
                self._passed.extend((task.allocation, id_) for id_ in ids)
                return False
        log.warning("Nomad has given %s to %s at once", ids[0], " and ".join(map(str, holders)))
        return self._stop_or_outwait(ids, holders, node)

    def _stop_or_outwait(
        self, ids: Sequence[str], holders: Sequence[Allocation], node: NomadNode
    ) -> bool:
        """Stops the caller's allocation or, if that might lose it, waits for the other to end."""
        may_stop, began = True, time.monotonic()
        while len(holders) > 1:
            # The caller's allocation is among these. Once a rival has started, all are waiting.
            own = [each for each in holders if _awaits(each, ids)]
            has_rival = any(each.stoppable and each not in own for each in holders)
            is_due = has_rival or time.monotonic() > began + _LONGEST_START
            if may_stop and own and is_due and all(loses_nothing(each, node) for each in own):
                why = "as Nomad had given its device to another allocation too"
                if all(send_back(each, why, node, self._history) for each in own):
                    return True
                may_stop = False
            time.sleep(_POLL)
            try:
                holders = FOR_EVER.ask(partial(_holders, ids, node))
            except NomadError as error:
                log.warning("cannot see who has %s, so its task starts: %s", ids[0], error)
                break
        return False


def _holders(ids: Sequence[str], node: NomadNode) -> list[Allocation]:
    """The live allocations that have any of the ids, less any that have failed or are ending."""
    return [
        each
        for each in node.allocations()
        if each.alive and not each.has_failed and any(grant.id in ids for grant in each.grants)
        if each.stoppable or not _has_started(each, ids)
    ]


def _has_started(allocation: Allocation, ids: Sequence[str]) -> bool:
    return any(each in allocation.reserved_after for each in ids)


def _awaits(allocation: Allocation, ids: Sequence[str]) -> bool:
    """Whether it has all the ids, for a task that has not started."""
    has_all = set(ids) <= {grant.id for grant in allocation.grants}
    return has_all and not _has_started(allocation, ids)
