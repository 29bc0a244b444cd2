"""Checks a node's evictions against the leader's word, and stops those that are ready to go."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

from nomad_gpu.cluster.room.objections import (
    Evidence,
    Objection,
    Victim,
    objections_to,
    reason_for,
    why_no_consent,
)
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.on_demand.messages import Eviction, Grounds, NodeReport
from nomad_gpu.errors import CalledOffError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows import stops
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.on_demand.evidence import read_evidence


@dataclass(frozen=True)
class Round:
    """One look at a node's evictions."""

    evictions: Sequence[Eviction]
    ready: Collection[Eviction]  # those that have passed, and whose withdrawal the servers have
    report: NodeReport
    set_aside: Collection[str]  # the UUIDs of the devices that are kept for waiting jobs
    is_wanted: Callable[[Eviction], bool]  # asked just before a stop is sent


@dataclass
class Outcome:
    """What a round has found and done. One that had to wait for a lock has judged nothing."""

    alive: dict[str, Allocation]  # the node's allocations before any stop, by id
    passed: list[Eviction] = field(default_factory=list)
    objections: dict[Eviction, Objection] = field(default_factory=dict)
    stopped: set[str] = field(default_factory=set)  # their ids


def carry_out(local: LocalNode, node: NomadNode, round_: Round) -> Outcome:
    """Judges every eviction afresh, and stops a waiting group's victims once all are ready."""
    outcome = Outcome({each.id: each for each in node.allocations() if each.alive})
    ordered = []
    for eviction in round_.evictions:
        allocation = outcome.alive.get(eviction.allocation)
        if allocation is None or not allocation.stoppable:
            continue
        if why := why_no_consent(eviction.grounds, local.config):
            outcome.objections[eviction] = Objection(why)
        ordered.append((eviction, allocation))
    if len(ordered) == len(outcome.objections):
        return outcome
    # A pace and a team's share are counted across nodes, so those take turns.
    counted = (a for e, a in ordered if e in round_.ready and e.grounds is not Grounds.PRIORITY)
    with ExitStack() as turns:
        for namespace in sorted({each.namespace for each in counted}):
            if not turns.enter_context(node.turn_to_move(namespace)):
                return outcome
        evidence = read_evidence(node, ordered, round_.report, round_.set_aside)
        objections = objections_to(evidence, local.config, time.time())
        outcome.objections = {e: objections[a.id] for e, a in ordered if a.id in objections}
        outcome.passed = [eviction for eviction, each in ordered if each.id not in objections]
        unready = {each.waiting for each in outcome.passed if each not in round_.ready}
        due = [each for each in outcome.passed if each.waiting not in unready]
        going = [each for each in evidence.victims if each.eviction in due]
        outcome.stopped = _stop(local, node, going, evidence, round_)
    return outcome


def _stop(
    local: LocalNode, node: NomadNode, going: Sequence[Victim], evidence: Evidence, round_: Round
) -> set[str]:
    stopped: list[Victim] = []
    for victim in going:
        cause = Cause.MOVE if victim.is_move else Cause.PREEMPTION
        reason = reason_for(victim, evidence.claims[victim.eviction.waiting].job)
        order = stops.Order(cause, reason, partial(round_.is_wanted, victim.eviction))
        with suppress(CalledOffError):
            stops.stop(local.store, node, victim.allocation, order)
            stopped.append(victim)
    # The turn is kept until the replacement has its place, or another node could count it.
    for victim in (each for each in stopped if each.is_move):
        stops.await_scheduler(node, victim.allocation)
    return {each.allocation.id for each in stopped}
