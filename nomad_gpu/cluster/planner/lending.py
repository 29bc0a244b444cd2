"""Lends what is idle of kept room to batch work that will end in time, or that can be preempted.

Nomad gives a device to any job that asks for its type. So only a labelled request borrows, and only
if every waiting job with that type could.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Job, Phase
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.planner.card_plans import CardPlan
from nomad_gpu.cluster.planner.keeping import Room
from nomad_gpu.cluster.room.rules import Running, is_outranked, why_never_stopped
from nomad_gpu.cluster.scheduling.choices import has_idle_part
from nomad_gpu.cluster.scheduling.draft import Draft, Placement

_MOST_ROOMS = 64  # that are lent at once
# A node turns away an allocation that came within the last minute, so a loan outlasts that.
_LOAN_LASTS = 75.0
_STARTS_WITHIN = 120.0  # from a loan until its task runs


class Loan(NamedTuple):
    """The devices of one type on one card, which are not to be set aside."""

    last: Job  # the last in the queue of the jobs that may have them
    until: float


Loans = Mapping[tuple[str, str], Loan]  # by the card's UUID and the type


class _Borrowers(NamedTuple):
    """What holds for all the waiting jobs that ask for one type."""

    longest: float  # of their time limits
    highest: Job | None  # by priority; None unless all of them may be preempted
    last: Job


@dataclass
class _Offer:
    """A room that has something to lend."""

    room: Room
    seconds: float  # until the last time limit of its holders
    may_preempt: bool
    too_small_for: set[object] = field(default_factory=set)

    def is_open_to(self, borrowers: _Borrowers) -> bool:
        if borrowers.longest + _STARTS_WITHIN <= self.seconds:
            return True
        highest = borrowers.highest
        return bool(self.may_preempt and highest and is_outranked(highest.terms, self.room.ask.job))


class Lender:
    """The loans of one pass."""

    def __init__(
        self, draft: Draft, asks: Sequence[Ask], running: Running, earlier: Loans, now: float
    ) -> None:
        self.loans = {key: loan for key, loan in earlier.items() if now < loan.until}
        self._draft, self._asks, self._running, self._now = draft, asks, running, now
        self._offers: list[_Offer] = []

    def offer(self, room: Room, may_evict: bool) -> None:
        """Opens a room to the jobs that come after its own."""
        if len(self._offers) >= _MOST_ROOMS:
            return
        if not any(has_idle_part(self._draft.shapes[c], r) for c, r in room.regions.items()):
            return
        job, ends, must_wait = room.ask.job, [self._now], False
        for holder in room.holders:
            terms = self._running.terms_of(holder)
            if terms and terms.time_limit:
                ends.append(holder.created_at + terms.time_limit)
            if not terms or why_never_stopped(holder, terms, job) or not is_outranked(terms, job):
                must_wait = True
        # Once only borrowers are left there are no more, or one would always be too young to stop.
        may_preempt = must_wait and may_evict and not room.ask.group.unchecked
        may_preempt &= room.node.report is not None and room.node.report.make_room == "preempt"
        if may_preempt or max(ends) > self._now:
            self._offers.append(_Offer(room, max(ends) - self._now, may_preempt))

    def lend(self, ask: Ask) -> Placement | None:
        """Places one of the ask's allocations in kept room, if it may borrow any."""
        group = ask.group
        if not (self._offers and group.is_labelled and ask.phase is Phase.BLOCKED):
            return None
        if len(group.requests) > 1 or ask.replaces:
            return None
        (request,) = group.requests
        borrowers = self._borrowers[str(request.sized)]
        need = request.without_label, group.amounts
        for offer in self._offers:
            room = offer.room
            if need in offer.too_small_for or not offer.is_open_to(borrowers):
                continue
            if room.ask.key[:2] == ask.key[:2] or self._draft.exclusions(ask)[room.node]:
                continue
            if placement := self._draft.lend(ask, room.node, room.regions):
                loan = Loan(borrowers.last, self._now + _LOAN_LASTS)
                self.loans |= {(c.gpu.uuid, str(request.sized)): loan for c, _ in placement.steps}
                return placement
            offer.too_small_for.add(need)
        return None

    def note(self, plans: Mapping[Card, CardPlan]) -> None:
        """Notes the loans on the cards where room is kept, unless it is being cleared."""
        by_card: dict[str, dict[str, Job]] = defaultdict(dict)
        for (uuid, sized_type), loan in self.loans.items():
            by_card[uuid][sized_type] = loan.last
        for card, plan in plans.items():
            if plan.kept and not plan.is_cleared:
                plan.lent = by_card.get(card.gpu.uuid, {})

    @cached_property
    def _borrowers(self) -> dict[str, _Borrowers]:
        by_type: dict[str, list[Job]] = defaultdict(list)
        for ask in self._asks:
            for request in ask.group.requests:
                by_type[str(request.sized)].append(ask.job)
        return {name: _together(jobs) for name, jobs in by_type.items()}


def _together(jobs: Sequence[Job]) -> _Borrowers:
    can_stop = all(job.kind == "batch" and job.terms.movable is not False for job in jobs)
    return _Borrowers(
        max(job.terms.time_limit or math.inf for job in jobs),
        max(jobs, key=lambda job: job.priority) if can_stop else None,
        max(jobs, key=lambda job: (-job.priority, job.index)),
    )
