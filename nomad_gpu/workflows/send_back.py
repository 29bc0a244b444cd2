"""Sends an allocation back to the queue, while its task waits for Reserve.

Reserve is to fail only once the servers have stopped the allocation. Nomad then counts it as moved
and not as failed, so it uses no reschedule attempt.
"""

import logging
import math
import time
from collections.abc import Sequence
from functools import partial

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.state.history import History
from nomad_gpu.waiting import Retry, wait_for
from nomad_gpu.workflows.stops import is_scheduled

log = logging.getLogger(__name__)

_POLL = 0.25
_FOR_EVER = Retry(math.inf, has_answered=True)
_LONGEST_SCHEDULING = 15.0


def send_back(
    allocation: Allocation, ids: Sequence[str], why: str, node: NomadNode, history: History
) -> bool:
    """Whether the allocation has been stopped. `why` ends the reason in the history."""
    try:
        # A request with no answer may have been heard, so it is repeated.
        _FOR_EVER.ask(partial(node.stop, allocation, skip_delay=True))
    except NomadError as error:
        log.warning("cannot send %s back to the queue: %s", allocation, error)
        return False
    history.record(
        "turned-away",
        str(allocation),
        f"its task had not started, and it is queued again, {why}",
        allocation=allocation.id,
        namespace=allocation.namespace,
        job=allocation.job,
        devices=",".join(ids),
    )
    _await_stop(allocation, node)
    return True


def _await_stop(allocation: Allocation, node: NomadNode) -> None:
    """Waits until a scheduler has acted on the request, however long that takes.

    To fail the task sooner would use a reschedule attempt, and to start it would run it twice.
    """
    try:
        wait_for(lambda: _FOR_EVER.ask(partial(is_scheduled, node, allocation)), math.inf, _POLL)
    except NomadError as error:
        log.warning("cannot see whether Nomad has stopped %s: %s", allocation, error)
        time.sleep(_LONGEST_SCHEDULING)
