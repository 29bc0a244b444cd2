"""Asks Nomad's leader for the evidence on which a node judges its evictions."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec

from nomad_gpu.cluster.room.objections import Claim, Evidence, Shares, Victim
from nomad_gpu.cluster.scheduling.limits import UnjudgedError, require_within_limits
from nomad_gpu.cluster.scheduling.matching import why_excluded
from nomad_gpu.cluster.teams.cards import CardCounter
from nomad_gpu.cluster.teams.shares import standings_of
from nomad_gpu.core import drain_pace
from nomad_gpu.core.allocations import Allocation, GroupKey
from nomad_gpu.core.on_demand.messages import (
    ROOM_REQUEST_LASTS,
    ROOM_REQUESTS,
    Eviction,
    Grounds,
    NodeReport,
    RoomRequest,
)
from nomad_gpu.errors import ForbiddenError, NotFoundError, RefusedError
from nomad_gpu.nomad.cluster import read_gpu_nodes, read_some_nodes
from nomad_gpu.nomad.deployments import Deployments
from nomad_gpu.nomad.job_answer import JobAnswer
from nomad_gpu.nomad.job_spec import translated
from nomad_gpu.nomad.jobs import read_job
from nomad_gpu.nomad.namespaces import read_teams
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.queue import QueueReader, is_queued
from nomad_gpu.nomad.variables import Variables, decoded
from nomad_gpu.workflows.cluster.card_reports import reporting_nodes, with_reports
from nomad_gpu.workflows.cluster.forecaster import Forecaster, Forecasts

_CLOCK = "on-demand/clock/"  # followed by a node's id, for a variable that lasts a moment


def read_evidence(
    node: NomadNode,
    ordered: Sequence[tuple[Eviction, Allocation]],
    report: NodeReport,
    set_aside: Collection[str],
) -> Evidence:
    """All that those evictions depend on. No replacement may count on a device in `set_aside`."""
    victims = [_victim(node, *each) for each in ordered]
    usable = {each.uuid for card in report.cards if not card.obstacle for each in card.devices}
    claims = _claims(node, {eviction.waiting for eviction, _ in ordered})
    waiting = {key: claim for key, claim in claims.items() if claim.waits}
    grounds = {eviction.grounds for eviction, _ in ordered if eviction.waiting in waiting}
    return Evidence(
        victims,
        usable,
        claims,
        _live_requests(node) if Grounds.REQUEST in grounds else (),
        _places(node, victims, set_aside) if waiting else {},
        _shares(node, victims, waiting, report) if Grounds.SHARE in grounds else None,
    )


def _victim(node: NomadNode, eviction: Eviction, allocation: Allocation) -> Victim:
    try:
        spec = read_job(node.http, allocation.namespace, allocation.job, stale=False)
    except UnjudgedError:
        spec = None
    if spec is None:
        return Victim(eviction, allocation)
    job = msgspec.convert(spec, JobAnswer)
    victim = Victim(eviction, allocation, job.terms)
    if job.terms.all_or_nothing:
        victim = replace(victim, is_left_behind=_has_lost_a_part(node, allocation))
    if allocation.kind != "service":
        problem = node.lost_batch_problem
        return replace(victim, rerun_problem=problem.cause if problem else "")
    deployments = Deployments(node.http, allocation.namespace, allocation.job)
    if problem := deployments.problem(allocation.group):
        return replace(victim, rerun_problem=problem.cause)
    if victim.is_move:
        service = job.group(allocation.group).service(node.group_of(allocation))
        victim = replace(victim, service=service)
    return replace(victim, is_deploying=deployments.is_running())


def _has_lost_a_part(node: NomadNode, member: Allocation) -> bool:
    """Whether another allocation of its job has been stopped in its lifetime, and not replaced."""
    parts = node.job_of(member)
    placed = {each.name for each in parts if each.stoppable}
    stopped = (each for each in parts if each.moved and each.changed_at > member.created_at)
    return any(each.name not in placed for each in stopped)


def _claims(node: NomadNode, keys: Collection[GroupKey]) -> dict[GroupKey, Claim]:
    found = {}
    for here in read_some_nodes(node.http, [node.id]):
        for namespace, job_id, name in keys:
            with suppress(RefusedError, NotFoundError):  # one that cannot be judged does not count
                spec = read_job(node.http, namespace, job_id, stale=False)
                if spec is None or (job := translated(spec)).runs_everywhere:
                    continue
                for group in (each for each in job.groups if each.name == name and each.requests):
                    require_within_limits([group])
                    waits = not spec.get("Stop") and is_queued(node.http, job, name)
                    may_run_here = not why_excluded(here, job, group)
                    found[namespace, job_id, name] = Claim(job, waits, may_run_here)
    return found


def _live_requests(node: NomadNode) -> list[RoomRequest]:
    """The operators' requests that have not lapsed. A token that may not read them finds none."""
    variables = Variables(node.http)
    with suppress(ForbiddenError):
        if listed := variables.under(ROOM_REQUESTS):
            oldest = variables.leaders_time(_CLOCK + node.id) - ROOM_REQUEST_LASTS
            names = (name for name, each in listed.items() if each.ModifyTime / 1e9 > oldest)
            found = (decoded(variables.read(ROOM_REQUESTS + name), RoomRequest) for name in names)
            return [each for each in found if each]
    return []


def _places(node: NomadNode, victims: Sequence[Victim], set_aside: Collection[str]) -> Forecasts:
    """Where those that are to move would go. It is a large read, and so waits for a turn."""
    ids = {each.allocation.id for each in victims}
    if not any(each.service and drain_pace.room(each.service, ids) > 0 for each in victims):
        return {}
    leaving = {grant.uuid for each in victims for grant in each.allocation.grants}
    forecaster = Forecaster(node, leaving.union(set_aside), on_demand=False)
    moving = [each.allocation for each in victims if each.service]
    return forecaster.look_if_allowed(moving, stale=False)


def _shares(
    node: NomadNode, victims: Sequence[Victim], waiting: dict[GroupKey, Claim], report: NodeReport
) -> Shares:
    http, reporting = node.http, reporting_nodes(node.http)
    asks = QueueReader(http, stale=False, folds_sweeps=True).read()
    nodes = read_gpu_nodes(http, stale=False, also=lambda each: each.id in reporting)
    nodes, _ = with_reports(http, nodes, reporting, asks)
    nodes = [replace(each, report=report) if each.id == node.id else each for each in nodes]
    nodes = [each.running([a for a in each.allocations if a.stoppable]) for each in nodes]
    counter = CardCounter(nodes)
    groups = {
        key: g for key, claim in waiting.items() for g in claim.job.groups if g.name == key[2]
    }
    return Shares(
        standings_of(nodes, asks, read_teams(http, stale=False), counter),
        {each.allocation.id: counter.held(each.allocation) for each in victims},
        {key: counter.wanted(group) for key, group in groups.items()},
    )
