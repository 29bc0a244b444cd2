"""`mig_on_demand`, `share.on_demand`: stands for election as the region's planner, and then plans.

Orders only ask. Each node checks them again, so two planners at once can only waste some time.
"""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.planner.planner import Plan, plan
from nomad_gpu.cluster.planner.timers import USUAL_TIMERS
from nomad_gpu.cluster.scheduling.choices import best_choice
from nomad_gpu.cluster.scheduling.kinds import fit_of, groups_by_kind, is_pinned
from nomad_gpu.cluster.usage.waits import waiting_by_request
from nomad_gpu.core.on_demand.messages import LOCK, ORDERS, ORDERS_LAST, Orders
from nomad_gpu.core.sharing.modes import name_in, unit_mib_in
from nomad_gpu.core.sized_types import sized_type
from nomad_gpu.daemon.controller import SOON, Tools, retry_pause
from nomad_gpu.daemon.facts import QueuePlanned
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.election import Election
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.variables import Variables
from nomad_gpu.timers import on_this_machine
from nomad_gpu.workflows.cluster.board_writer import BoardWriter
from nomad_gpu.workflows.cluster.survey import PlannerSurvey

log = logging.getLogger(__name__)

_LONGEST_STEP = 3.0  # so that the lock is renewed in time
_RESTS_FOR = 3  # times as long as a pass took, which bounds what a large cluster costs its servers
_MOST_WRITES = 300  # of orders in one pass
_CACHES = best_choice, fit_of, groups_by_kind, is_pinned, name_in, sized_type, unit_mib_in


@contextmanager
def memory_for_one_pass() -> Iterator[None]:
    """Pauses Python's garbage collector for a pass, and empties the planner's caches after it.

    The collector would take a third of a pass over a large fleet. The caches would go on growing,
    since each new label makes new requests, ids and shapes.
    """
    gc.disable()
    try:
        yield
    finally:
        for cached in _CACHES:
            cached.cache_clear()
        gc.enable()


class PlannerController:
    """A candidate. Whatever it has read or planned is dropped when it loses the lock."""

    name = "planner"
    failure = "cannot plan the GPUs that follow the queue"

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._election = Election(Variables(tools.local.http), LOCK)
        self._term: _Term | None = None
        self._due = 0.0

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.node is None or not nomad.all_visible:
            if nomad.problem:  # it would take hidden allocations' devices for idle
                self._step_down()
            return None
        if self._tools.monotonic() >= self._due:
            self._due = self._try(nomad.node) + self._tools.monotonic()
        return self._due - self._tools.monotonic()

    def _try(self, node: NomadNode) -> float:
        """Stands for election, and plans if it wins. Returns the seconds until the next try."""
        try:
            if not self._election.is_won():
                self._step_down()
                return 0.0
            if self._term is None:
                self._term = _Term(self._tools, node.view(stale=True).Name)
                log.info("this node is now the planner of the GPUs that follow the queue")
            pause = self._term.step()
            self._tools.warning_log.update(self.failure)
            return pause
        except NomadError as error:
            if not error.is_transient:
                self._step_down()
            return retry_pause(error, self.failure, self._tools.warning_log)

    def _step_down(self) -> None:
        self._election.resign()
        if self._term:
            self._term = None
            self._tools.post(QueuePlanned(None))


class _Term:
    """One spell as the planner."""

    def __init__(self, tools: Tools, node_name: str) -> None:
        self._tools = tools
        self._survey, self._variables = PlannerSurvey(tools.local.http), Variables(tools.local.http)
        self._plan, self._timers = Plan(), on_this_machine(USUAL_TIMERS)
        self._sent: dict[str, tuple[Orders, float]] = {}  # by node, with when
        self._boards = BoardWriter(tools.local.http, node_name)
        self._pass_due = 0.0

    def step(self) -> float:
        monotonic = self._tools.monotonic
        if monotonic() >= self._pass_due:
            if not (self._plan.notes or self._plan.orders):
                self._survey.await_new_evaluation(_LONGEST_STEP)
            began = monotonic()
            with memory_for_one_pass():
                nodes, asks, teams, running, requests = self._survey.look()
                memory, now = self._plan.memory, self._survey.clock.now()
                self._plan = plan(nodes, asks, memory, now, self._timers, teams, running, requests)
            self._tools.warning_log.update("left out of the plan", *self._survey.warnings)
            waiting = waiting_by_request(asks)
            self._tools.post(QueuePlanned(self._plan.notes, self._survey.clock.now(), waiting))
            self._send_orders(nodes)
            self._pass_due = monotonic() + max(SOON, (monotonic() - began) * _RESTS_FOR)
        self._boards.show(self._plan.notes, monotonic(), self._plan.teams)
        return min(self._pass_due - monotonic(), _LONGEST_STEP)

    def _send_orders(self, nodes: Sequence[Node]) -> None:
        """Writes the orders that have changed, and those that would soon lapse.

        A node that has withdrawn something may be following an earlier planner, so it is told too.
        """
        now, due = self._tools.monotonic(), {}
        withdrawing = (n.id for n in nodes if n.report and any(c.withdrawn for c in n.report.cards))
        for node in dict.fromkeys([*self._plan.orders, *self._sent, *withdrawing]):
            orders = self._plan.orders.get(node, Orders())
            sent, sent_at = self._sent.get(node, (None, 0.0))
            is_old = now >= sent_at + ORDERS_LAST / 3
            if orders != sent or (is_old and (orders.cards or orders.evictions)):
                due[node] = orders
            elif is_old:
                del self._sent[node]
        longest_unwritten = sorted(due, key=lambda node: self._sent.get(node, (None, 0.0))[1])
        for node in longest_unwritten[:_MOST_WRITES]:
            self._variables.write(ORDERS + node, due[node])
            self._sent[node] = due[node], now
