"""Reads what the planner plans from: the on-demand nodes, and the jobs that wait."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

from nomad_gpu.cluster.job import Constraint
from nomad_gpu.cluster.node import Node, unreadable_nodes
from nomad_gpu.cluster.planner.sites import Site
from nomad_gpu.cluster.scheduling.kinds import Demand
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.core.on_demand.messages import (
    FORMAT,
    LOCK,
    ORDERS,
    REPORT_PERIOD,
    REPORTS,
    NodeReport,
)
from nomad_gpu.nomad.clock import ServersClock
from nomad_gpu.nomad.cluster import read_gpu_nodes
from nomad_gpu.nomad.demands import DemandReader
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.isolation import by_itself
from nomad_gpu.nomad.node_filters import needs_verdict, with_verdicts
from nomad_gpu.nomad.variables import Document, Listed, Variables, decoded

# Of new jobs, and of changed reports, in one look. Each is a request, and the lock needs renewing.
_MOST_READS = 300
_MOST_RULES = 10  # likewise, of constraints on the nodes' attributes and meta
_LONGEST_JUDGING = 2.0  # of those in one look, since one rule can take many requests
_VERDICTS_LAST = 30.0
_REMOVED_AFTER = 86400.0  # the variables of a node that has stopped reporting


def read_report(variables: Variables, node_id: str) -> NodeReport | None:
    """None if the node has none that this release can read."""
    return _report_in(variables.read(REPORTS + node_id, stale=True))


def read_report_by_itself(http: NomadHttp, node_id: str) -> NodeReport | None:
    """None if the node has none. Raises UnjudgedError if it has one that cannot be read."""
    document = by_itself(http, partial(Variables(http).read, REPORTS + node_id, stale=True))
    report = _report_in(document)
    if document and report is None:
        fix = "upgrade the other nodes, if that one has a newer release"
        raise UnjudgedError("it is not in a form that this release knows", fix=fix)
    return report


def _report_in(document: Document | None) -> NodeReport | None:
    report = decoded(document, NodeReport)
    return report if report and report.format == FORMAT else None


def unreadable_report(node_id: str, error: UnjudgedError) -> str:
    """The warning for a node that is left out for its report."""
    return f"nothing is made on node {node_id[:8]}, whose report was not judged, as {error}"


def takes_orders(node: Node) -> bool:
    """Whether a node's report still counts. One that offers no device can send no summary."""
    if node.is_unreadable:
        return False
    return node.status == "ready" and (node.has_on_demand or not node.device_groups)


class Survey:
    """The planner's view of the cluster. A list is read again only when its index has moved.

    It is made when the planner has just taken its lock, whose date sets `clock`. That is the clock
    by which the demands are dated, and so the one to plan by.
    """

    def __init__(self, http: NomadHttp, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._http, self._variables, self._monotonic = http, Variables(http), monotonic
        self.clock = ServersClock(monotonic)
        if lock := self._variables.read(LOCK):
            self.clock.note(lock.written_at)
        self._reader = DemandReader(http, _MOST_READS, self.clock.now)
        self._heard: dict[str, tuple[int, float]] = {}  # each report's index, and when that was new
        self._reports: dict[str, tuple[int, NodeReport | None]] = {}  # with the variable's index
        self._report_problems: dict[str, UnjudgedError] = {}  # by node
        self._node_warnings: list[str] = []
        self._hosts: list[Node] = []
        self._demands: list[Demand] = []
        self._hosts_at: object = None
        self._demands_at: tuple[int, int] | None = None
        self._evaluations_index = 0
        # For each rule, when it was judged, and the verdicts by node id.
        self._verdicts: dict[Constraint, tuple[float, Mapping[str, bool]]] = {}

    @property
    def warnings(self) -> list[str]:
        """One for each job, report and node that the latest look had to leave out."""
        reports = [unreadable_report(*each) for each in self._report_problems.items()]
        return [*map(str, self._reader.unjudged), *reports, *self._node_warnings]

    def await_new_evaluation(self, seconds: float) -> None:
        """Returns when a job may have begun to wait, or after that long."""
        self._http.index_of("/v1/evaluations", self._evaluations_index, seconds)

    def look(self) -> tuple[list[Site], list[Demand]]:
        self._read_reports()
        self._read_demands()
        reports = {node: report for node, (_, report) in self._reports.items() if report}
        if not self._demands and all(map(_is_at_rest, reports.values())):
            return [], []
        if self._read_hosts(reports):
            # An allocation that is newly placed must not also be counted as queued.
            self._read_demands()
        nodes = self._with_verdicts([host for host in self._hosts if host.id in reports])
        judged = [d for d in self._demands if self._verdicts.keys() >= set(_node_rules(d))]
        return [Site(host, reports[host.id]) for host in nodes], judged

    def _read_reports(self) -> None:
        listed = self._variables.under(REPORTS, stale=True)
        ages = self._ages_of(listed)
        listed = {node: each for node, each in listed.items() if ages[node] < 3 * REPORT_PERIOD}
        if gone := next((node for node, age in ages.items() if age > _REMOVED_AFTER), None):
            self._variables.delete(ORDERS + gone)
            self._variables.delete(REPORTS + gone)
        self._reports = {node: known for node, known in self._reports.items() if node in listed}
        self._report_problems = {n: e for n, e in self._report_problems.items() if n in listed}
        indexes = {node: index for node, (index, _) in self._reports.items()}
        changed = [node for node, each in listed.items() if indexes.get(node) != each.ModifyIndex]
        for node in sorted(changed, key=lambda node: listed[node].ModifyIndex)[:_MOST_READS]:
            self._read_report(node, listed[node].ModifyIndex)

    def _ages_of(self, listed: Mapping[str, Listed]) -> dict[str, float]:
        """For how long this planner has seen each report unchanged."""
        now, before, self._heard = self._monotonic(), self._heard, {}
        for node, each in listed.items():
            index, at = before.get(node, (None, now))
            self._heard[node] = each.ModifyIndex, at if index == each.ModifyIndex else now
        return {node: now - at for node, (_, at) in self._heard.items()}

    def _read_report(self, node: str, index: int) -> None:
        try:
            self._reports[node] = index, read_report_by_itself(self._http, node)
            self._report_problems.pop(node, None)
        except UnjudgedError as error:
            self._reports[node] = 0 if error.may_pass else index, None
            self._report_problems[node] = error

    def _read_demands(self) -> None:
        self._evaluations_index = self._http.index_of("/v1/evaluations")
        # A job's summary changes with its allocations.
        indexes = self._evaluations_index, self._http.index_of("/v1/allocations")
        if indexes != self._demands_at or not self._reader.is_complete:
            self._demands, self._demands_at = self._reader.read(), indexes

    def _read_hosts(self, node_ids: Collection[str]) -> bool:
        """Whether they had changed."""
        indexes = [self._http.index_of(path) for path in ("/v1/nodes", "/v1/allocations")]
        if (indexes, set(node_ids)) == self._hosts_at:
            return False
        nodes = read_gpu_nodes(self._http, also=node_ids)
        self._node_warnings = unreadable_nodes(nodes)
        self._hosts, self._hosts_at = list(filter(takes_orders, nodes)), (indexes, set(node_ids))
        return True

    def _with_verdicts(self, nodes: Sequence[Node]) -> list[Node]:
        """Judges the rules that are new, and then the oldest, and gives each host its verdicts.

        A job with few rules comes first, so that it does not wait for one with many.
        """
        by_demand = sorted(map(_node_rules, self._demands), key=len)
        rules = dict.fromkeys(rule for own in by_demand for rule in own)
        self._verdicts = {rule: known for rule, known in self._verdicts.items() if rule in rules}
        now = self._monotonic()
        judged_at = {rule: self._verdicts.get(rule, (-_VERDICTS_LAST, {}))[0] for rule in rules}
        due = [rule for rule, at in judged_at.items() if now >= at + _VERDICTS_LAST]
        for rule in sorted(due, key=lambda rule: judged_at[rule])[:_MOST_RULES]:
            # With no verdict, a node is taken to meet the rule. If it does not, we back off.
            judged = with_verdicts(self._http, nodes, [rule])
            self._verdicts[rule] = now, {node.id: node.verdicts.get(rule, True) for node in judged}
            if self._monotonic() > now + _LONGEST_JUDGING:
                break
        by_rule = {rule: by_id for rule, (_, by_id) in self._verdicts.items()}
        return [
            replace(node, verdicts={r: by_id.get(node.id, False) for r, by_id in by_rule.items()})
            for node in nodes
        ]


def _node_rules(demand: Demand) -> list[Constraint]:
    return list(filter(needs_verdict, demand.group.constraints))


def _is_at_rest(report: NodeReport) -> bool:
    """Whether there is nothing to give back: no instance, no sharing and no withdrawal."""
    for card in report.cards:
        kinds = report.models[card.model].kinds
        present = [kinds[device.kind] for device in card.devices]
        is_cut_up = any(f.can_be_made for f in kinds) and not all(f.is_whole for f in present)
        if card.withdrawn or is_cut_up or any(kind.is_shared_on_demand for kind in present):
            return False
    return True
