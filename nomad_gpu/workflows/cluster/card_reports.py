"""Forecasts what would be made on demand for a job, for `explain`."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from nomad_gpu.cluster.explain.verdicts import explain
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.memory import Memory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.planner.sites import Site
from nomad_gpu.cluster.scheduling.future import without
from nomad_gpu.cluster.scheduling.kinds import Demand
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.cluster.scheduling.matching import why_excluded
from nomad_gpu.core.on_demand.messages import REPORTS, Note
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.workflows.cluster.survey import (
    read_report_by_itself,
    takes_orders,
    unreadable_report,
)

_MOST_NODES = 50  # each is a request


def reporting_nodes(http: NomadHttp) -> set[str]:
    """The ids of the nodes whose reports the token may read."""
    try:
        return set(Variables(http).under(REPORTS, stale=True))
    except ForbiddenError:
        return set()


def forecast(
    http: NomadHttp,
    demands: Sequence[Demand],
    nodes: Sequence[Node],
    reporting: Collection[str],
    needed: Mapping[str, int],
) -> tuple[dict[str, Note], list[str]]:
    """By group, the planner's note if this job were the only one to wait; and any warnings.

    It is asked for the allocations that the devices which are not on demand leave over.
    """
    job = demands[0].job
    usable = [
        node
        for node in nodes
        if node.id in reporting and takes_orders(node)
        if any(not why_excluded(node, job, demand.group) for demand in demands)
    ]
    usable.sort(key=lambda node: sum(len(allocation.grants) for allocation in node.allocations))
    sites, warnings = [], []
    for node in usable[:_MOST_NODES]:
        try:
            if report := read_report_by_itself(http, node.id):
                sites.append(Site(node, report))
        except UnjudgedError as error:
            warnings.append(unreadable_report(node.id, error))
    if not sites:
        return {}, warnings
    on_demand = {uuid for site in sites for uuid in site.report.uuids}
    others = [without(node, on_demand) for node in nodes if node.device_groups]
    left = {group.name: group.needed - group.room for group in explain(job, others, needed)}
    now = time.time()
    waiting = [replace(d, queued=left[d.group.name], since=now) for d in demands]
    notes = plan(sites, [each for each in waiting if each.queued], Memory(), now).notes
    return {note.group: note for note in notes}, warnings
