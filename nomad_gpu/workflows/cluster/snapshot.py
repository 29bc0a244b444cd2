"""Reads the GPU nodes with all that a draft needs to place some asks, as one token may know it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Node, unreadable_nodes
from nomad_gpu.cluster.scheduling.limits import require_within_limits
from nomad_gpu.cluster.scheduling.matching import node_needs
from nomad_gpu.nomad.acl import USER_POLICY_FIX
from nomad_gpu.nomad.cluster import read_gpu_nodes
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.node_filters import MOST_VALUES, needs_verdict, unjudged, with_verdicts
from nomad_gpu.workflows.cluster.card_reports import may_read_report, reporting_nodes, with_reports
from nomad_gpu.workflows.cluster.hidden import with_hidden


@dataclass(frozen=True)
class ClusterSnapshot:
    """The GPU nodes, and a warning for each thing that could not be learned of them."""

    nodes: list[Node]
    warnings: list[str]
    lacks_reports: bool = False  # the token may not read what could be made on demand


def read_cluster(http: NomadHttp, asks: Sequence[Ask], with_cards: bool = True) -> ClusterSnapshot:
    """The GPU nodes with their allocations, and with verdicts on the asks' rules about nodes.

    Allocations that Nomad hides from the token are there without their names. Where a node does
    not tell of those, its ids are marked `may_be_held`, and a draft takes them for free.

    With `with_cards`, nodes where the asks may run have their reports of on-demand cards. Raises
    ForbiddenError if the token lacks node:read, and UnjudgedError if the asks are past a limit.
    """
    groups, reporting = [ask.group for ask in asks], reporting_nodes(http)
    require_within_limits(groups)
    nodes = read_gpu_nodes(http, also=lambda node: node.id in reporting)
    nodes, warnings = with_hidden(http, nodes)
    rules = [rule for group in groups for rule in group.node_rules]
    nodes = with_verdicts(http, nodes, rules)
    assumed = dict.fromkeys(unjudged(nodes, rules), True)
    nodes = [replace(node, verdicts={**assumed, **node.verdicts}) for node in nodes]
    warnings += unreadable_nodes(nodes)
    too_many = f"the nodes have over {MOST_VALUES} values"
    warnings += (f"{too_many} for {rule}, so some were taken to meet it" for rule in assumed)
    if not with_cards:
        return ClusterSnapshot(nodes, warnings)
    if not reporting and (silent := next((n for n in nodes if n.has_on_demand), None)):
        if may_read_report(http, silent.id):
            cause = f"{silent.name} has not reported its on-demand GPUs, so nothing is made yet"
            return ClusterSnapshot(nodes, [*warnings, f"{cause}; run `nomad-gpu doctor` there"])
        cause = "some GPUs are made on demand, but the token may not read what could be made"
        return ClusterSnapshot(nodes, [*warnings, f"{cause}; {USER_POLICY_FIX}"], True)
    if reporting and any(ask.job.runs_everywhere for ask in asks):
        return ClusterSnapshot(nodes, [*warnings, "nothing is made on demand for a system job"])
    nodes, unread = with_reports(http, nodes, reporting, [a for a in asks if a.group.requests])
    return ClusterSnapshot(nodes, warnings + unread)


def with_needs_of(http: NomadHttp, nodes: Sequence[Node], asks: Sequence[Ask]) -> list[Node]:
    """The nodes of a snapshot, with the verdicts and the reports that some more asks need."""
    rules = {rule for ask in asks for rule in ask.group.node_rules}
    new = [
        rule for rule in rules if needs_verdict(rule) and nodes and rule not in nodes[0].verdicts
    ]
    if new:  # a copy of a node has to work out its cards again
        judged = zip(nodes, with_verdicts(http, nodes, new), strict=True)
        nodes = [replace(n, verdicts={**n.verdicts, **more.verdicts}) for n, more in judged]
    asks = list({node_needs(ask.job, ask.group): ask for ask in asks}.values())
    unread = [node for node in nodes if node.lacks_report]
    if not (asks and unread):
        return list(nodes)
    reported = {
        node.id: node for node in with_reports(http, unread, reporting_nodes(http), asks)[0]
    }
    return [reported.get(node.id, node) for node in nodes]
