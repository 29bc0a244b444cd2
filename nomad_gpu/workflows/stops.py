"""Stops allocations, and finds out what became of stops whose answer was lost.

Nothing else stops one whose task is running.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.requests import Source
from nomad_gpu.errors import CalledOffError, ForbiddenError, NomadError, Problem
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.state.history import Entry
from nomad_gpu.state.stops import OpenStop
from nomad_gpu.state.store import Store
from nomad_gpu.waiting import wait_for

_LONGEST_IN_FLIGHT = 60.0  # a request that Nomad has not acted on by then was lost
_SCHEDULER_WAIT = 3.0


@dataclass(frozen=True)
class Order:
    """Why an allocation is to be stopped, and how to tell that this still holds."""

    cause: Cause
    reason: str
    still_wanted: Callable[[], bool]  # asked just before the stop is sent
    asked_by: Source | None = None
    skip_delay: bool = False  # do not wait out its shutdown_delay


def stop(store: Store, node: NomadNode, allocation: Allocation, order: Order) -> bool:
    """Stops an allocation for Nomad to replace. False if it had ended, or was being stopped.

    Raises CalledOffError if the stop is no longer wanted. After a transient NomadError it may have
    happened, and `settle` finds out.
    """
    status = node.status_of(allocation.id, allocation.namespace)
    if status is None or not status.stoppable:
        return False
    record = _record(node, allocation, order)
    record = replace(record, evidence=store.history.origin | record.evidence)
    with store.stops.locked():
        if not order.still_wanted():
            raise CalledOffError
        is_first_try = all(each.allocation != allocation.id for each in store.stops.all())
        store.stops.put(record)
        try:
            node.stop(allocation, order.skip_delay)
        except NomadError as error:
            if is_first_try and error.status and not error.is_transient:  # a plain refusal
                store.stops.remove(record)
            raise
        _confirm(store, record)
    return True


def is_scheduled(node: NomadNode, stopped: Allocation) -> bool:
    """Whether a scheduler has acted on an allocation's stop."""
    status = node.status_of(stopped.id, stopped.namespace)
    return status is None or not status.wanted


def await_scheduler(node: NomadNode, stopped: Allocation) -> None:
    """Gives the scheduler a moment to place a replacement, so that its place counts as taken."""
    wait_for(lambda: is_scheduled(node, stopped), _SCHEDULER_WAIT, pause=0.2)


def only_one_try(problem: Problem) -> str:
    """What to say of a stopped service whose deployment has that problem."""
    return f"Nomad will replace it only if there is room now, since {problem}"


def settle(store: Store, node: NomadNode) -> None:
    """Asks the leader about each stop that had no answer, and writes the outcome in the history."""
    for record in store.stops.unconfirmed():
        try:
            status = node.status_of(record.allocation, record.namespace)
            unknown = "has since forgotten the allocation"
        except ForbiddenError:
            if time.time() < record.sent_at + _LONGEST_IN_FLIGHT:
                continue  # whoever sent it has another token, and may yet find out
            status, unknown = None, "this token may not ask"
        with store.stops.locked():
            if record not in store.stops.all():  # it was sent again, or settled, meanwhile
                continue
            if status is None:
                note = f"Nomad never confirmed this, and {unknown}"
                _confirm(store, replace(record, reason=f"{record.reason}; {note}"))
            elif status.moved:
                _confirm(store, record)
            elif time.time() > record.sent_at + _LONGEST_IN_FLIGHT:
                reason = f"Nomad never carried out this stop: {record.reason}"
                entry = Entry(time.time(), "stop-failed", record.subject, reason, record.evidence)
                store.history.add(entry, logging.WARNING)
                store.stops.remove(record)


def _record(node: NomadNode, allocation: Allocation, order: Order) -> OpenStop:
    reason = order.reason
    if allocation.kind == "sysbatch":
        reason += "; Nomad does not rerun a sysbatch job, so change and submit the job again"
    elif allocation.kind == "batch" and node.lost_batch_problem:
        reason += f"; {node.lost_batch_problem.cause}"
    elif problem := node.deployment_problem(allocation):
        reason += f"; {only_one_try(problem)}"
    evidence = {"cause": order.cause.value, **allocation.evidence, "node": node.id}
    if order.asked_by:
        evidence["asked_by"] = order.asked_by.value
    return OpenStop(
        allocation.id,
        allocation.namespace,
        str(allocation),
        reason,
        evidence,
        sent_at=time.time(),
        is_system=allocation.is_system,
    )


def _confirm(store: Store, record: OpenStop) -> None:
    """Puts the stop in the history, once, even if two processes sent it or one died half-way."""
    if not store.history.has_stop_of(record.allocation):
        store.history.add(
            Entry(time.time(), "stop", record.subject, record.reason, record.evidence)
        )
    if record.is_system:
        store.stops.put(replace(record, confirmed=True))
    else:
        store.stops.remove(record)
