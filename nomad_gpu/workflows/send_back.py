"""Sends an allocation back to the queue, while its task waits for Reserve.

Reserve is to fail only once the servers have stopped the allocation. Nomad then counts it as moved
and not as failed, so it uses no reschedule attempt.
"""

import logging
import math
import time
from functools import partial

from nomad_gpu.core.allocations import NEW_FOR, Allocation
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.state.history import History
from nomad_gpu.waiting import FOR_EVER, wait_for
from nomad_gpu.workflows.stops import is_scheduled

log = logging.getLogger(__name__)

_POLL = 0.25
_LONGEST_SCHEDULING = 15.0


def loses_nothing(allocation: Allocation, node: NomadNode) -> bool:
    """Whether a stop would end no work, and Nomad would place the allocation again."""
    if allocation.kind == "batch":
        return allocation.newcomer is not None and not node.lost_batch_problem
    if allocation.kind != "service" or allocation.changed_at > allocation.created_at + NEW_FOR:
        return False
    try:
        return not node.deployment_problem(allocation)
    except NomadError:
        return False


def send_back(allocation: Allocation, why: str, node: NomadNode, history: History) -> bool:
    """Whether the allocation has been stopped. `why` ends the reason in the history."""
    try:
        # A request with no answer may have been heard, so it is repeated.
        FOR_EVER.ask(partial(node.stop, allocation, skip_delay=True))
    except NomadError as error:
        log.warning("cannot send %s back to the queue: %s", allocation, error)
        return False
    reason = f"its task had not started, and it is queued again, {why}"
    history.record("turned-away", str(allocation), reason, **allocation.evidence)
    _await_stop(allocation, node)
    return True


def _await_stop(allocation: Allocation, node: NomadNode) -> None:
    """Waits until a scheduler has acted on the request, however long that takes.

    To fail the task sooner would use a reschedule attempt, and to start it would run it twice.
    """
    try:
        wait_for(lambda: FOR_EVER.ask(partial(is_scheduled, node, allocation)), math.inf, _POLL)
    except NomadError as error:
        log.warning("cannot see whether Nomad has stopped %s: %s", allocation, error)
        time.sleep(_LONGEST_SCHEDULING)
