"""Sends a new batch allocation back to the queue, when Nomad has placed it in kept room.

It is stopped while its task waits for Reserve, and Reserve fails only once the servers have
stopped it. Nomad then counts it as moved and not as failed, so it uses no reschedule attempt.
"""

import logging
import math
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from nomad_gpu.core.allocations import Allocation, uuid_in
from nomad_gpu.core.on_demand.kept_room import Rooms
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.state.history import History
from nomad_gpu.waiting import Retry, wait_for
from nomad_gpu.workflows.stops import is_scheduled

log = logging.getLogger(__name__)

# For the task's events. It does not name the other job, which may be of another namespace.
WHY_TURNED_AWAY = (
    "nomad-gpu is keeping this GPU's space for jobs that have waited long, so this allocation was "
    "stopped before its task started. That uses no reschedule attempt, and Nomad will place the "
    "job again when a device is free"
)

_POLL = 0.25
_FOR_EVER = Retry(math.inf, has_answered=True)
_LONGEST_ELECTION = 15.0  # for which a task is held up when the servers do not answer
_LONGEST_WITHDRAWAL = 20.0  # the servers usually hear of one within 10 s


def turn_away(
    ids: Sequence[str],
    rooms: Rooms,
    withdrawn: Collection[str],
    find_node: Callable[[], NomadNode | None],
    history: History,
) -> bool:
    """Whether the allocation with these ids has been stopped. If not, its task is to start.

    `withdrawn` has the ids that this node has out of service. `find_node` gives None in an outage.
    """
    try:
        retry = Retry(_LONGEST_ELECTION, has_answered=True)
        node, allocations = retry.ask(partial(_look, find_node))
    except NomadError as error:
        log.warning("letting the task with %s into room that is kept: %s", ids[0], error)
        return False
    holders = (a for a in allocations if a.stoppable and ids[0] in {g.id for g in a.grants})
    allocation = next(holders, None)
    room = allocation and rooms.turning_away(allocation, time.time())
    if not (allocation and allocation.newcomer and room):
        return False
    kept_ids = {each for each in ids if uuid_in(each) in room.devices}
    # If the ids are not withdrawn by now, each further replacement would come here too.
    if allocation.newcomer.is_replacement and not kept_ids <= set(withdrawn):
        return False
    try:
        # A request with no answer may have been heard, so it is repeated.
        _FOR_EVER.ask(partial(node.stop, allocation, skip_delay=True))
    except NomadError as error:
        log.warning("letting %s into room that is kept: %s", allocation, error)
        return False
    purpose = "to divide the instance for" if room.too_large_for else "to make room for"
    history.record(
        "turned-away",
        str(allocation),
        f"its task had not started, and it is queued again, {purpose} {room.job}",
        allocation=allocation.id,
        namespace=allocation.namespace,
        job=allocation.job,
        devices=",".join(ids),
    )
    _await_stop(allocation, node)
    _await_withdrawal(kept_ids, node)
    return True


def _look(find_node: Callable[[], NomadNode | None]) -> tuple[NomadNode, list[Allocation]]:
    if node := find_node():
        return node, node.allocations()
    raise NomadError("Nomad's servers do not answer", is_transient=True)


def _await_stop(allocation: Allocation, node: NomadNode) -> None:
    """Waits until a scheduler has acted on the request, however long that takes.

    To fail the task sooner would use a reschedule attempt, and to start it would run it twice.
    """
    try:
        wait_for(lambda: _FOR_EVER.ask(partial(is_scheduled, node, allocation)), math.inf, _POLL)
    except NomadError as error:
        log.warning("cannot see whether Nomad has stopped %s: %s", allocation, error)
        time.sleep(_LONGEST_ELECTION)


def _await_withdrawal(ids: Collection[str], node: NomadNode) -> None:
    """Waits until the servers no longer offer the ids.

    Nomad usually puts the replacement on the same device. That one does not start while this
    allocation is alive, so to wait here is to turn away two allocations rather than dozens.
    """
    deadline = time.monotonic() + _LONGEST_WITHDRAWAL
    while time.monotonic() < deadline:
        with suppress(NomadError):
            if not any(grant.id in ids for grant in node.view().schedulable()):
                return
        time.sleep(2 * _POLL)
