"""A node's own judgement of the evictions that it is ordered to make. An order only asks.

Evidence that is missing counts against a stop. The evictions for one waiting group stand or fall
together, since to stop only some of them would lose work and make no room.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nomad_gpu.cluster.job import Job
from nomad_gpu.cluster.room import rules
from nomad_gpu.cluster.room.clearing import MOVED
from nomad_gpu.cluster.scheduling.forecast import Forecast
from nomad_gpu.cluster.teams.shares import can_spare, is_within_share
from nomad_gpu.config import Config
from nomad_gpu.core import drain_pace
from nomad_gpu.core.allocations import Allocation, GroupKey
from nomad_gpu.core.job_terms import JobTerms
from nomad_gpu.core.on_demand.messages import Eviction, Grounds, RoomRequest, Standing

# The values of `make_room` that consent. A request brings an operator's consent instead.
_CONSENTING = {
    Grounds.MOVE: ("move", "preempt"),
    Grounds.PRIORITY: ("preempt",),
    Grounds.SHARE: ("preempt",),
}
_A_WHILE = 60.0  # for what the planner sees a little sooner or later than the node
_LONGEST_TURN = 900.0  # of a service's other allocations, to start and be found healthy


class Objection(NamedTuple):
    """Why an allocation is not stopped now, as the end of a sentence about it."""

    why: str
    patience: float = 0.0  # the seconds for which it may last before the order is declined
    is_pace: bool = False  # it only waits for its turn, so other moves may go ahead


_WITH_THE_OTHERS = Objection("waits for the others that are in the same job's way", math.inf)


@dataclass(frozen=True)
class Victim:
    """An allocation that is to be evicted, and what the leader says of its job."""

    eviction: Eviction
    allocation: Allocation
    terms: JobTerms | None = None  # by its job's current version
    rerun_problem: str = ""  # why Nomad might not run it again
    is_deploying: bool = False
    service: drain_pace.Service | None = None  # for a move
    # Its job needs all its parts, and another has been stopped, so this one does no more good.
    is_left_behind: bool = False

    @property
    def is_move(self) -> bool:
        return self.eviction.grounds in MOVED


class Claim(NamedTuple):
    """A task group for which room is to be made."""

    job: Job
    waits: bool = True
    may_run_here: bool = True


@dataclass(frozen=True)
class Shares:
    """How the teams stand without what is already stopping, and what is at stake, in cards."""

    standings: Mapping[str, Standing]
    held: Mapping[str, float]  # by a victim's id
    wanted: Mapping[GroupKey, float]  # by one allocation of a waiting group


@dataclass(frozen=True)
class Evidence:
    """What the leader has just said."""

    victims: Sequence[Victim]
    on_demand: Collection[str]  # the UUIDs of the node's devices that the planner may use
    claims: Mapping[GroupKey, Claim]  # less those that cannot be read, or want no GPU
    requests: Sequence[RoomRequest] = ()  # those that are live
    places: Mapping[str, Forecast] = field(default_factory=dict)  # by a victim's id
    shares: Shares | None = None


def why_no_consent(grounds: Grounds, config: Config) -> str:
    """Why a node's config rules out such evictions, whatever the evidence."""
    if grounds is Grounds.REQUEST or config.make_room in _CONSENTING[grounds]:
        return ""
    return f'is on a node with make_room = "{config.make_room}"'


def objections_to(evidence: Evidence, config: Config, now: float) -> dict[str, Objection]:
    """By id, the victims that may not be stopped now. `now` is by the node's clock."""
    by_waiting: dict[GroupKey, list[Victim]] = defaultdict(list)
    # One with no verdict on its health goes before its fellows, as in a drain.
    for victim in sorted(evidence.victims, key=lambda v: (v.allocation.judged, v.allocation.id)):
        by_waiting[victim.eviction.waiting].append(victim)
    found: dict[str, Objection] = {}
    going: list[Victim] = []
    for _, together in sorted(by_waiting.items()):
        passed: list[Victim] = []
        own: dict[str, Objection] = {}
        for victim in together:
            objection = _by_itself(victim, evidence, config, now)
            if victim.is_move:
                objection = objection or _to_move(victim, [*going, *passed], evidence)
            elif victim.eviction.grounds is Grounds.SHARE and not victim.is_left_behind:
                objection = objection or _by_shares(victim, [*going, *together], evidence.shares)
            if objection:
                own[victim.allocation.id] = objection
            else:
                passed.append(victim)
        only_turns = all(each.is_pace for each in own.values())
        for victim in passed:
            if own and not (victim.is_move and only_turns):
                own[victim.allocation.id] = _WITH_THE_OTHERS
            else:
                going.append(victim)
        found |= own
    return found


def _by_itself(victim: Victim, evidence: Evidence, config: Config, now: float) -> Objection | None:
    """What speaks against a stop, whatever else is stopped."""
    allocation, eviction = victim.allocation, victim.eviction
    if why := why_no_consent(eviction.grounds, config):
        return Objection(why)
    if eviction.grounds is Grounds.REQUEST and not _is_requested(eviction, evidence.requests):
        return Objection("is in no request from `make-room` that the node can read", _A_WHILE)
    claim = evidence.claims.get(eviction.waiting)
    if claim is None or not (claim.waits or victim.is_left_behind):
        return Objection("is in the way of no job that waits", _A_WHILE)
    is_in_the_way = claim.may_run_here and allocation.uses(evidence.on_demand)
    # A job that needs all its parts goes as a whole, though only one may be in the way.
    if not (is_in_the_way or (victim.terms and victim.terms.all_or_nothing)):
        return Objection("is on no on-demand GPU that the waiting job could use", _A_WHILE)
    for terms in (allocation.terms, victim.terms):
        if why := _why_not_by_terms(victim, terms, claim.job):
            return Objection(why)
    if victim.rerun_problem:
        return Objection(f"might not run again, since {victim.rerun_problem}")
    if victim.is_deploying:  # which would fail, and then give the replacement only one try
        return Objection("is of a job that is being deployed", _A_WHILE)
    ran_for = 0.0 if allocation.started_at is None else max(now - allocation.started_at, 0.0)
    if not victim.is_move and (why := rules.why_too_young(ran_for, config.min_run_time)):
        return Objection(why, math.inf)
    return None


def _is_requested(eviction: Eviction, requests: Sequence[RoomRequest]) -> bool:
    return any(
        (each.namespace, each.job) == eviction.waiting[:2]
        and eviction.allocation in each.allocations
        for each in requests
    )


def _why_not_by_terms(victim: Victim, terms: JobTerms | None, waiting: Job) -> str:
    allocation, grounds = victim.allocation, victim.eviction.grounds
    if (why := rules.why_never_stopped(allocation, terms, waiting)) or terms is None:
        return why
    if victim.is_move:  # whether it would be down depends on the others, and is judged with them
        return rules.why_not_moved(allocation, terms, others_up=1, is_asked=False)
    if grounds is Grounds.PRIORITY and not rules.is_outranked(terms, waiting):
        return f"is less than {rules.PRIORITY_GAP} priorities below the job that waits"
    if grounds is Grounds.SHARE and not rules.may_yield_to_team(allocation, terms, waiting):
        return "is of the same team as the job that waits, or has a higher priority"
    return ""


def _to_move(victim: Victim, going: Sequence[Victim], evidence: Evidence) -> Objection | None:
    """What speaks against a move, if those that are `going` are stopped as well."""
    allocation, service = victim.allocation, victim.service
    forecast = evidence.places.get(allocation.id)
    if service is None:
        return Objection("is of a job that could not be read")
    if forecast and not forecast.has_place_now:
        return Objection(forecast.verdict, _A_WHILE)
    fellows = [v for v in evidence.victims if v.allocation.group_key == allocation.group_key]
    gone = {v.allocation.id for v in fellows if v in going or not v.is_move} - {allocation.id}
    if drain_pace.room(service, {v.allocation.id for v in fellows}) <= len(gone):
        return Objection("waits for the others of its group to be up", _LONGEST_TURN, True)
    others = [each for each in service.allocations if each.stoppable and each.id != allocation.id]
    others_up = sum(each.is_healthy and each.id not in gone for each in others)
    must_stay_up = any(allocation.id in each.stay_up for each in evidence.requests)
    is_asked = victim.eviction.grounds is Grounds.REQUEST and not must_stay_up
    for terms in filter(None, (allocation.terms, victim.terms)):
        if why := rules.why_not_moved(allocation, terms, others_up, is_asked):
            return Objection(why, _LONGEST_TURN, True) if service.count > 1 else Objection(why)
    return None if forecast else Objection("may have nowhere to go", _A_WHILE)


def _by_shares(victim: Victim, going: Sequence[Victim], shares: Shares | None) -> Objection | None:
    """What the teams' shares say against a stop. The victim is among those that are `going`."""
    own, other = victim.allocation.namespace, victim.eviction.waiting[0]
    if shares is None or not {own, other} <= shares.standings.keys():
        return Objection("is of a team whose share is not known", _A_WHILE)
    preempted = [each for each in going if not each.is_move]
    served = {each.eviction.waiting for each in preempted if each.eviction.waiting[0] == other}
    if not is_within_share(shares.standings[other], sum(shares.wanted.get(k, 0) for k in served)):
        return Objection("would give the waiting job's team more than its share", _A_WHILE)
    lost = (shares.held[v.allocation.id] for v in preempted if v.allocation.namespace == own)
    if not can_spare(shares.standings[own], sum(lost)):
        return Objection("is of a team that would be left with less than its share", _A_WHILE)
    return None


def reason_for(victim: Victim, waiting: Job) -> str:
    """Why it is stopped, for its owner to read. It names no job of another namespace."""
    grounds, namespace = victim.eviction.grounds, victim.allocation.namespace
    job = f'job "{waiting.id}"' if waiting.namespace == namespace else "another team's job"
    if grounds is Grounds.REQUEST:
        return f"moved to make room for {job}, as an operator asked with `make-room`"
    if grounds is Grounds.MOVE:
        return f"moved to make room for {job}"
    why = f"which has priority {waiting.priority}"
    if grounds is Grounds.SHARE:
        why = f"since namespace {namespace} holds more than its share of the GPUs"
    return f"preempted for {job}, {why}"
