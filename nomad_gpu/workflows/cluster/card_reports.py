"""Reads the reports in which nodes describe their on-demand cards."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.cluster.scheduling.matching import why_excluded
from nomad_gpu.core.on_demand.messages import FORMAT, REPORTS, NodeReport
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.isolation import by_itself
from nomad_gpu.nomad.variables import Variables, decoded

_MOST_NODES = 50  # whose reports are read for one question, since each is a request


def reporting_nodes(http: NomadHttp) -> set[str]:
    """The ids of the nodes whose reports the token may read."""
    with suppress(ForbiddenError):
        return set(Variables(http).under(REPORTS, stale=True))
    return set()


def may_read_report(http: NomadHttp, node_id: str) -> bool:
    """Whether the token may read a node's report. A list hides what it may not."""
    try:
        Variables(http).read(REPORTS + node_id, stale=True)
    except ForbiddenError:
        return False
    return True


def read_report(http: NomadHttp, node_id: str) -> NodeReport | None:
    """A node's report, if it has one. Raises UnjudgedError if that cannot be read."""
    document = by_itself(http, partial(Variables(http).read, REPORTS + node_id, stale=True))
    report = decoded(document, NodeReport)
    if document and not (report and report.format == FORMAT):
        fix = "upgrade the other nodes, if that one has a newer release"
        raise UnjudgedError("it is not in a form that this release knows", fix=fix)
    return report


def unreadable_report(node_id: str, error: UnjudgedError) -> str:
    """The warning for a node that is left out for its report."""
    return f"nothing is made on node {node_id[:8]}, whose report was not judged, as {error}"


def takes_orders(node: Node) -> bool:
    """Whether a node's report still counts. One that offers no device can send no summary."""
    if node.is_unreadable:
        return False
    return node.status == "ready" and (node.has_on_demand or not node.device_groups)


def with_reports(
    http: NomadHttp, nodes: Sequence[Node], reporting: Collection[str], asks: Sequence[Ask]
) -> tuple[list[Node], list[str]]:
    """The nodes, with reports for the least busy of those where the asks may run; and warnings."""
    usable = [
        node
        for node in nodes
        if node.id in reporting and takes_orders(node)
        if any(not why_excluded(node, ask.job, ask.group) for ask in asks)
    ]
    usable.sort(key=lambda node: sum(len(each.grants) for each in node.allocations))
    reports, warnings = {}, []
    for node in usable[:_MOST_NODES]:
        try:
            reports[node] = read_report(http, node.id)
        except UnjudgedError as error:
            warnings.append(unreadable_report(node.id, error))
    return [replace(n, report=reports[n]) if n in reports else n for n in nodes], warnings
