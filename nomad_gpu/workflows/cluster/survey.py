"""Reads what the planner plans from: the GPU nodes, the jobs that wait, and those to move."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Constraint, Phase
from nomad_gpu.cluster.node import Node, unreadable_nodes
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.core.on_demand.messages import (
    LOCK,
    MOVES,
    ORDERS,
    ORDERS_LAST,
    REPORT_PERIOD,
    REPORTS,
    ROOM_REQUEST_LASTS,
    ROOM_REQUESTS,
    NodeReport,
    RoomRequest,
)
from nomad_gpu.errors import ForbiddenError
from nomad_gpu.nomad.clock import ServersClock
from nomad_gpu.nomad.cluster import read_gpu_nodes
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.namespaces import read_teams
from nomad_gpu.nomad.node_filters import needs_verdict, with_verdicts
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.nomad.running import RunningReader, read_replacement
from nomad_gpu.nomad.variables import ListedVariable, Variables, decoded
from nomad_gpu.workflows.cluster.card_reports import read_report, takes_orders, unreadable_report

# Of new jobs, and of changed reports, in one look. Each is a request, and the lock needs renewing.
_MOST_READS = 300
_MOST_RULES = 10  # likewise, of constraints on the nodes' attributes and meta
_LONGEST_JUDGING = 2.0  # of those in one look, since one rule can take many requests
_VERDICTS_LAST = 30.0
_REMOVED_AFTER = 86400.0  # the variables of a node that has stopped reporting


class Surveyed(NamedTuple):
    """What one pass is planned from."""

    nodes: list[Node]  # each with its report, if it takes orders
    asks: list[Ask]  # those that can be judged
    teams: dict[str, Team]
    running: Running
    requests: list[RoomRequest]


class _Ages:
    """For how long the planner has seen each variable in a folder unchanged."""

    def __init__(self) -> None:
        self._heard: dict[str, tuple[int, float]] = {}  # each one's index, and when that was new

    def of(self, listed: Mapping[str, ListedVariable], now: float) -> dict[str, float]:
        before, self._heard = self._heard, {}
        for name, each in listed.items():
            index, at = before.get(name, (None, now))
            self._heard[name] = each.ModifyIndex, at if index == each.ModifyIndex else now
        return {name: now - at for name, (_, at) in self._heard.items()}


class PlannerSurvey:
    """The planner's view of the cluster. A list is read again only when its index has moved.

    It is made when the planner has just taken its lock, whose date sets `clock`. That is the clock
    by which the asks are dated, and so the one to plan by.
    """

    def __init__(self, http: NomadHttp, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._http, self._variables, self._monotonic = http, Variables(http), monotonic
        self.clock = ServersClock(monotonic)
        if lock := self._variables.read(LOCK):
            self.clock.note(lock.written_at)
        self._reader = QueueReader(http, _MOST_READS, self.clock.now)
        self._running = RunningReader(http, monotonic)
        self._report_ages, self._move_ages, self._request_ages = _Ages(), _Ages(), _Ages()
        self._moves: dict[tuple[str, int], Ask | None] = {}  # by the move's name and index
        self._reports: dict[str, tuple[int, NodeReport | None]] = {}  # with the variable's index
        self._knows_every_node = False
        self._report_problems: dict[str, UnjudgedError] = {}  # by node
        self._node_warnings: list[str] = []
        self._nodes: list[Node] = []
        self._asks: list[Ask] = []
        self._nodes_at: object = None
        self._asks_at: tuple[int, int] | None = None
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

    def look(self) -> Surveyed:
        self._read_reports()
        self._read_asks()
        moves = self._listed_moves()
        reports = {node: report for node, (_, report) in self._reports.items() if report}
        if not (self._asks or moves) and all(map(_is_at_rest, reports.values())):
            return Surveyed([], [], {}, Running(), [])
        # A node whose last device is gone offers none, but may have a service to move.
        if self._read_nodes({*reports, *(name.partition("/")[0] for name in moves)}):
            # An allocation that is newly placed must not also be counted as queued.
            self._read_asks()
        asks = self._asks + self._asks_to_move(moves)
        requests = self._read_requests() if asks else []
        running = self._read_running(asks, reports, bool(requests))
        nodes = self._with_verdicts([*asks, *running.replacements.values()], reports)
        replacements = {k: ask for k, ask in running.replacements.items() if self._is_judged(ask)}
        running = replace(running, replacements=replacements)
        asks = list(filter(self._is_judged, asks))
        return Surveyed(nodes, asks, read_teams(self._http), running, requests)

    def _is_judged(self, ask: Ask) -> bool:
        return self._verdicts.keys() >= set(_node_rules(ask))

    def _listed_moves(self) -> dict[str, ListedVariable]:
        """The moves that drains have lately asked for. One that has lapsed is removed."""
        listed = self._variables.under(MOVES, stale=True)
        ages = self._move_ages.of(listed, self._monotonic())
        if lapsed := next((name for name, age in ages.items() if age > ORDERS_LAST), None):
            self._variables.delete(MOVES + lapsed)
        return {name: each for name, each in listed.items() if ages[name] <= ORDERS_LAST}

    def _asks_to_move(self, moves: Mapping[str, ListedVariable]) -> list[Ask]:
        """An ask for each group whose allocations a drain waits to move, unless it already waits.

        A move counts only while its allocation runs on a device that is out of service, or gone.
        """
        before, self._moves = self._moves, {}
        asks: dict[GroupKey, Ask] = {}
        for node in self._nodes if moves else ():
            for old in node.allocations:
                name = f"{node.id}/{old.id}"
                if name not in moves or not old.stoppable:
                    continue
                if all(grant.uuid in node.on_offer for grant in old.grants):
                    continue
                key = name, moves[name].ModifyIndex
                ask = before[key] if key in before else read_replacement(self._http, old)
                self._moves[key] = ask
                if ask:  # or else its drain cannot judge it either, and says so
                    olds = (*asks[ask.key].replaces, old) if ask.key in asks else (old,)
                    asks[ask.key] = replace(ask, count=len(olds), replaces=olds)
        waiting, now = {ask.key for ask in self._asks}, self.clock.now()
        return [replace(asks[k], phase=Phase.MOVING, since=now) for k in asks.keys() - waiting]

    def _read_requests(self) -> list[RoomRequest]:
        """What `make-room` is asking for now. A request that has lapsed is ignored."""
        try:
            listed = self._variables.under(ROOM_REQUESTS, stale=True)
        except ForbiddenError:  # as with the policy of an earlier release
            return []
        ages = self._request_ages.of(listed, self._monotonic())
        names = [name for name, age in ages.items() if age <= ROOM_REQUEST_LASTS]
        documents = (
            self._variables.read(ROOM_REQUESTS + n, stale=True) for n in names[:_MOST_READS]
        )
        return [each for document in documents if (each := decoded(document, RoomRequest))]

    def _read_running(
        self, asks: Sequence[Ask], reports: Mapping[str, NodeReport], is_asked: bool
    ) -> Running:
        """The holders' jobs, if anything could come of knowing them.

        None is given until all have been read, since the cheapest are not known. Nor is any while
        a node's first report is unread, as just after an election: its cards may be idle.
        """
        may_evict = is_asked or any(report.allows_moves for report in reports.values())
        if not (asks and (may_evict or any(ask.job.terms.time_limit for ask in asks))):
            return Running()
        running = self._running.read(self._nodes, with_replacements=may_evict)
        return running if self._running.has_read_all and self._knows_every_node else Running()

    def _read_reports(self) -> None:
        listed = self._variables.under(REPORTS, stale=True)
        ages = self._report_ages.of(listed, self._monotonic())
        listed = {node: each for node, each in listed.items() if ages[node] < 3 * REPORT_PERIOD}
        if gone := next((node for node, age in ages.items() if age > _REMOVED_AFTER), None):
            self._variables.delete(ORDERS + gone)
            self._variables.delete(REPORTS + gone)
        self._reports = {node: known for node, known in self._reports.items() if node in listed}
        self._report_problems = {n: e for n, e in self._report_problems.items() if n in listed}
        indexes = {node: index for node, (index, _) in self._reports.items()}
        changed = [node for node, each in listed.items() if indexes.get(node) != each.ModifyIndex]
        changed.sort(key=lambda node: (node in indexes, listed[node].ModifyIndex))
        for node in changed[:_MOST_READS]:
            self._read_report(node, listed[node].ModifyIndex)
        self._knows_every_node = self._reports.keys() >= listed.keys()

    def _read_report(self, node: str, index: int) -> None:
        try:
            self._reports[node] = index, read_report(self._http, node)
            self._report_problems.pop(node, None)
        except UnjudgedError as error:
            self._reports[node] = 0 if error.may_pass else index, None
            self._report_problems[node] = error

    def _read_asks(self) -> None:
        self._evaluations_index = self._http.index_of("/v1/evaluations")
        # A job's summary changes with its allocations.
        indexes = self._evaluations_index, self._http.index_of("/v1/allocations")
        if indexes != self._asks_at or not self._reader.is_complete:
            self._asks, self._asks_at = self._reader.read(), indexes

    def _read_nodes(self, node_ids: Collection[str]) -> bool:
        """Reads the nodes again if they may have changed. Returns whether it did."""
        indexes = [self._http.index_of(path) for path in ("/v1/nodes", "/v1/allocations")]
        if (indexes, set(node_ids)) == self._nodes_at:
            return False
        nodes = read_gpu_nodes(self._http, also=lambda node: node.id in node_ids)
        self._node_warnings = unreadable_nodes(nodes)
        self._nodes, self._nodes_at = nodes, (indexes, set(node_ids))
        return True

    def _with_verdicts(self, asks: Sequence[Ask], reports: Mapping[str, NodeReport]) -> list[Node]:
        """The nodes with their reports and verdicts. New rules are judged, and then the oldest.

        A job with few rules comes first, so that it does not wait for one with many.
        """
        nodes, by_ask = self._nodes, sorted(map(_node_rules, asks), key=len)
        rules = dict.fromkeys(rule for own in by_ask for rule in own)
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
            replace(
                node,
                verdicts={rule: by_id.get(node.id, False) for rule, by_id in by_rule.items()},
                report=reports.get(node.id) if takes_orders(node) else None,
            )
            for node in nodes
        ]


def _node_rules(ask: Ask) -> list[Constraint]:
    return list(filter(needs_verdict, ask.group.node_rules))


def _is_at_rest(report: NodeReport) -> bool:
    """Whether there is nothing to give back: no instance, sharing, name or withdrawal."""
    for card in report.cards:
        kinds = report.models[card.model].kinds
        present = [kinds[device.kind] for device in card.devices]
        is_cut_up = any(f.can_be_made for f in kinds) and not all(f.is_whole for f in present)
        is_named = any(device.naming.names for device in card.devices)
        if (
            card.withdrawn
            or is_named
            or is_cut_up
            or any(kind.is_shared_on_demand for kind in present)
        ):
            return False
    return True
