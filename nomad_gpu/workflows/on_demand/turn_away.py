"""Sends a new allocation back to the queue, when Nomad has placed it in kept room."""

import logging
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial

from nomad_gpu.core.allocations import Allocation, uuid_in
from nomad_gpu.core.on_demand.kept_room import Rooms
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.state.history import History
from nomad_gpu.waiting import THROUGH_AN_ELECTION, wait_for
from nomad_gpu.workflows.send_back import loses_nothing, send_back

log = logging.getLogger(__name__)

# For the task's events. It does not name the other job, which may be of another namespace.
WHY_TURNED_AWAY = (
    "nomad-gpu is keeping this GPU's space for jobs that come first, so this allocation "
    "was stopped before its task started. That uses no reschedule attempt, and Nomad will place "
    "the job again when a device is free"
)

_POLL = 0.5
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
        node, allocations = THROUGH_AN_ELECTION.ask(partial(_look, find_node))
    except NomadError as error:
        log.warning("letting the task with %s into room that is kept: %s", ids[0], error)
        return False
    holders = (a for a in allocations if a.stoppable and ids[0] in {g.id for g in a.grants})
    allocation = next(holders, None)
    room = allocation and rooms.turning_away(allocation, time.time())
    if not (allocation and allocation.newcomer and room and loses_nothing(allocation, node)):
        return False
    kept_ids = {each for each in ids if uuid_in(each) in room.devices}
    # If the ids are not withdrawn by now, each further replacement would come here too.
    if allocation.newcomer.is_replacement and not kept_ids <= set(withdrawn):
        return False
    purpose = "to divide the instance for" if room.too_large_for else "to make room for"
    if not send_back(allocation, f"{purpose} {room.job}", node, history):
        return False
    _await_withdrawal(kept_ids, node)
    return True


def _look(find_node: Callable[[], NomadNode | None]) -> tuple[NomadNode, list[Allocation]]:
    if node := find_node():
        return node, node.allocations()
    raise NomadError("Nomad's servers do not answer", is_transient=True)


def _await_withdrawal(ids: Collection[str], node: NomadNode) -> None:
    """Waits until the servers no longer offer the ids.

    Nomad usually puts the replacement on the same device. That one does not start while this
    allocation is alive, so to wait here is to turn away two allocations rather than dozens.
    """

    def is_withdrawn() -> bool:
        with suppress(NomadError):
            return not any(grant.id in ids for grant in node.view().schedulable())
        return False

    wait_for(is_withdrawn, _LONGEST_WITHDRAWAL, _POLL)
