"""`on_mig_change`: acts on the allocations whose device is gone."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nomad_gpu import installation
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.mig.stranded import stranded
from nomad_gpu.daemon.controller import SOON, Tools
from nomad_gpu.daemon.node_drain import NodeDrain
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import CalledOffError, NomadError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.node_answer import NodeAnswer
from nomad_gpu.text import span
from nomad_gpu.workflows import stops

_SETTLE = 2.0  # another tool makes a layout in several steps
_AFTER_REFUSAL = 4.0
_DRAIN_PERIOD = 2.0
_OVERDUE_PERIOD = 30.0
_LOOK_FOR_ROOM = 10.0


@dataclass(frozen=True)
class _FreshView:
    """The node and its allocations, asked for just before acting."""

    node: NodeAnswer
    allocations: Sequence[Allocation]


class MigChangeController:
    """Waits for the evidence to settle, asks Nomad afresh, and acts in the step after that.

    So it acts on a snapshot that is no older than Nomad's answer, however slow that was.
    """

    name = "mig-change"
    failure = "cannot act on a MIG change"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._config, self._store = tools, tools.local.config, tools.local.store
        self._node_drain = NodeDrain(tools)
        self._suspects: set[str] = set()  # the ids of the allocations that there is evidence on
        self._handled: set[str] = set()  # stopped, reported, or left to a node drain
        self._left_to_drain: set[str] = set()  # looked at again if the drain does not move them
        self._waiting_since: dict[str, float] = {}  # for a place, by allocation id
        self._not_before = self._drain_due = self._give_up_at = 0.0
        self._answer: _FreshView | None = None

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        answer, self._answer = self._answer, None
        if nomad.node is None or nomad.allocations is None:
            return None
        self._follow_evidence(snapshot, nomad.allocations)
        if answer is None:
            self._follow_node_drain(nomad.node, nomad.all_visible)
        if self._suspects - self._handled and self._tools.monotonic() >= self._not_before:
            if answer is not None:
                self._act(nomad.node, answer, snapshot)
            elif (view := nomad.node.view()).schedulable() == snapshot.inventory.schedulable:
                self._answer = _FreshView(view, nomad.node.allocations())
                return 0
        if self._suspects - self._handled or self._left_to_drain or self._node_drain.is_under_way:
            return SOON
        return None

    def _evidence(self, snapshot: Snapshot, allocations: Sequence[Allocation]) -> dict[str, str]:
        observed, intent = snapshot.observed, snapshot.intent
        return stranded(allocations, observed, intent, self._config, snapshot.complete)

    def _follow_evidence(self, snapshot: Snapshot, allocations: Sequence[Allocation]) -> None:
        suspects = set(self._evidence(snapshot, allocations))
        if suspects - self._suspects:
            self._not_before = self._tools.monotonic() + _SETTLE
        self._suspects = suspects
        self._handled &= {allocation.id for allocation in allocations}
        self._left_to_drain &= self._handled
        self._waiting_since = {k: at for k, at in self._waiting_since.items() if k in suspects}

    def _act(self, node: NomadNode, answer: _FreshView, snapshot: Snapshot) -> None:
        if answer.node.schedulable() != snapshot.inventory.schedulable:
            return  # a replacement could land on a device that is gone
        evidence = self._evidence(snapshot, answer.allocations)
        unhandled = self._suspects - self._handled
        victims = [each for each in answer.allocations if each.id in unhandled & evidence.keys()]
        # The watch can take a while to show that these have been stopped.
        self._handled |= unhandled - {each.id for each in answer.allocations if each.stoppable}
        self._not_before = self._tools.monotonic() + _SETTLE
        if self._config.on_mig_change == "evict":
            self._evict(node, victims, evidence)
        elif self._config.on_mig_change == "ignore":
            for each in victims:
                reason = f'{evidence[each.id]}; left running, as on_mig_change = "ignore"'
                self._store.history.record("stranded", str(each), reason, allocation=each.id)
                self._handled.add(each.id)
        elif victims:
            self._drain_node(node, answer.node, victims, evidence)

    def _evict(
        self, node: NomadNode, victims: Sequence[Allocation], evidence: Mapping[str, str]
    ) -> None:
        refusal = None
        # Those that get only one try at a place go first, or the others could take it.
        one_try = [each for each in victims if _gets_one_try(node, each)]
        for allocation in one_try + [each for each in victims if each not in one_try]:
            is_wanted = partial(self._is_still_stranded, allocation)
            order = stops.Order(Cause.MIG_CHANGE, evidence[allocation.id], is_wanted)
            try:
                if allocation in one_try and self._waits_for_place(node, allocation, order.reason):
                    continue
                stops.stop(self._store, node, allocation, order)
                self._handled.add(allocation.id)
                if allocation in one_try:
                    stops.await_scheduler(node, allocation)
            except CalledOffError:
                continue
            except NomadError as error:
                refusal = error  # one namespace's refusal must not shield the others
        if refusal:
            self._not_before = self._tools.monotonic() + _AFTER_REFUSAL
        self._tools.warning_log.update("stop", f"{self.failure}: {refusal}" if refusal else "")

    def _waits_for_place(self, node: NomadNode, victim: Allocation, evidence: str) -> bool:
        """Whether to put off a stop that Nomad would never make up for.

        A batch job has no deadline unless someone chose one, since it ends by itself.
        """
        now, limit = self._tools.monotonic(), self._config.drain_seconds
        has_deadline = not victim.is_batch or self._config.drain_deadline is not None
        if has_deadline and now >= self._waiting_since.get(victim.id, now) + limit:
            return False
        installation.check_not_replaced()
        from nomad_gpu.workflows.cluster.forecaster import Forecaster

        forecaster = Forecaster(node, ())
        forecast = forecaster.look_if_allowed([victim], stale=False)[victim.id]
        if forecast.has_place_now:
            return False
        if forecast.needs_making:
            forecaster.order_place(victim)
        if victim.id not in self._waiting_since:
            self._waiting_since[victim.id] = now
            how_long = f"for up to {span(limit)}" if has_deadline else "until it has a place"
            reason = f"{evidence}; left running {how_long}, as it {forecast.verdict}"
            self._store.history.record(
                "stranded", str(victim), reason, logging.WARNING, allocation=victim.id
            )
        self._not_before = now + _LOOK_FOR_ROOM
        return True

    def _is_still_stranded(self, allocation: Allocation) -> bool:
        snapshot = replace(self._tools.latest(), intent=self._store.read_intent())
        return bool(self._evidence(snapshot, [allocation]))

    def _drain_node(
        self,
        node: NomadNode,
        view: NodeAnswer,
        victims: Sequence[Allocation],
        evidence: Mapping[str, str],
    ) -> None:
        """Leaves services to a node drain. Batch jobs are stopped here, to be replaced."""
        installation.check_not_replaced()
        from nomad_gpu.workflows.cluster.bystanders import why_not_drain

        if view.DrainStrategy is None:  # someone else's drain is never taken over
            if why := why_not_drain(node, evidence.keys()):
                self._node_drain.record_skipped(node, view, why)
                self._evict(node, victims, evidence)
                return
            reason = "; ".join(f"{each}: {evidence[each.id]}" for each in victims)
            self._node_drain.start(node, view, reason)
        is_overdue = view.DrainStrategy is not None and self._node_drain.is_overdue
        due = [each for each in victims if each.is_batch or is_overdue]
        self._left_to_drain |= {each.id for each in victims if each not in due}
        self._handled |= self._left_to_drain
        self._evict(node, due, evidence)

    def _follow_node_drain(self, node: NomadNode, all_visible: bool) -> None:
        drain, now = self._node_drain, self._tools.monotonic()
        if not (drain.is_under_way or self._left_to_drain) or now < self._drain_due:
            return
        self._drain_due = now + _DRAIN_PERIOD
        view, was_ours = node.view(), drain.is_under_way
        drain.finish_if_over(node, view)
        if view.DrainStrategy is None:
            if not was_ours:  # if an operator cancelled ours, it is not started again
                self._handled -= self._left_to_drain
            self._left_to_drain = set()
        elif drain.is_overdue:
            self._handled -= self._left_to_drain
            self._left_to_drain = set()
            if not self._suspects - self._handled and now >= self._give_up_at:
                drain.give_up(node, view, all_visible)
                self._give_up_at = now + _OVERDUE_PERIOD


def _gets_one_try(node: NomadNode, victim: Allocation) -> bool:
    """Whether Nomad replaces the allocation only if it finds a place at the moment of the stop."""
    if victim.kind == "batch":
        return node.lost_batch_problem is not None
    return node.deployment_problem(victim) is not None
