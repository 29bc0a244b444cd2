"""Finds out why a job's allocations were stopped. Nomad says only that they were migrated."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial

from nomad_gpu.cluster.explain.report import ExplainedStop
from nomad_gpu.cluster.job import Job
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.remote import paths
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.variables import ROOT
from nomad_gpu.state.history import Entry
from nomad_gpu.text import timestamp
from nomad_gpu.waiting import wait_for
from nomad_gpu.workflows.cluster.card_reports import read_report
from nomad_gpu.workflows.remote.history import read_stops

MOST_STOPS = 10
_LONGEST_REPORTING = 15.0  # a node usually reports a stop within 2 s


def reported_stop(http: NomadHttp, allocation: Allocation) -> Entry | None:
    """What its node says of a stop that has just been made. An eviction's report is waited for."""

    def entry() -> Entry | None:
        entries = read_stops(http, allocation.namespace, allocation.node)
        return next((e for e in entries if e.evidence.get("allocation") == allocation.id), None)

    with suppress(ForbiddenError, UnjudgedError):
        report = read_report(http, allocation.node)
        withdrawn = {uuid for card in report.cards for uuid in card.withdrawn} if report else set()
        if withdrawn and any(grant.uuid in withdrawn for grant in jobs.grants_of(http, allocation)):
            wait_for(entry, _LONGEST_REPORTING, pause=0.25)
        return entry()
    return None


def recent_stops(
    http: NomadHttp, job: Job, moved: Sequence[Allocation], nodes: Sequence[Node]
) -> list[ExplainedStop]:
    """The newest moves of the job's allocations that had GPUs, among those that Nomad still has."""
    groups = {group.name for group in job.groups if group.requests}
    had_gpus = [each for each in moved if each.group in groups]
    by_id, reported = {node.id: node for node in nodes}, cache(partial(read_stops, http))
    stops = []
    for allocation in sorted(had_gpus, key=lambda each: each.changed_at)[-MOST_STOPS:]:
        node = by_id.get(allocation.node)
        name = node.name if node else f"node {allocation.node[:8]}"
        why_unknown = (
            "nomad-gpu has reported no stop of it, which needs remote_control = true or "
            "on-demand GPUs"
        )
        try:
            entries = reported(job.namespace, allocation.node)
        except ForbiddenError:
            entries, path = [], ROOT + paths.stops(job.namespace, "*")
            why_unknown = f"the token may not read the variables {path}, where nodes give reasons"
        if own := [each for each in entries if each.evidence.get("allocation") == allocation.id]:
            time, reason, evidence = timestamp(own[0].time), own[0].reason, own[0].evidence
        else:
            reason = f"the reason is not known: {why_unknown}.{_signs(http, allocation, node)}"
            time, evidence = timestamp(allocation.changed_at), None
        stops.append(ExplainedStop(allocation.id, allocation.name, name, time, reason, evidence))
    return stops


def _signs(http: NomadHttp, allocation: Allocation, node: Node | None) -> str:
    """What is wrong at present with where it ran, which is likely to be the reason."""
    if node is None:
        return ""
    offered = {device_id.id: device_id for group in node.device_groups for device_id in group.ids}
    for grant in jobs.grants_of(http, allocation):
        if grant.id not in offered:
            return " Its device is no longer offered, as after a change of MIG layout."
        if reason := offered[grant.id].unavailable:
            return f" Its device is now out of service: {reason}"
    return f" Its node {node.closed}" if node.closed else ""
