"""The Nomad drain of the whole node that `on_mig_change = "drain_node"` asks for.

Nomad is given no deadline, since at one it would stop batch jobs, which it may never
replace. The deadline is kept here instead, and what has not moved by then is left running.
"""

import logging

from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.facts import NodeDrainChanged
from nomad_gpu.nomad.node import DRAIN_MARK, NomadNode
from nomad_gpu.nomad.node_answer import NodeAnswer

_LONGEST_IN_FLIGHT = 60.0  # for a request to start, whose answer was lost


class NodeDrain:
    """Our drain of the node, from its start until the node has its eligibility back."""

    def __init__(self, tools: Tools) -> None:
        self._tools, self._history = tools, tools.local.store.history
        self._was_eligible = tools.stored.eligible_before_drain
        self._began_at = tools.monotonic()  # after a restart, the deadline begins again
        self._may_start_until = 0.0
        self._recorded: set[str] = set()
        self._skipped_for = ""

    @property
    def is_under_way(self) -> bool:
        return self._was_eligible is not None

    @property
    def is_overdue(self) -> bool:
        deadline = self._began_at + self._tools.local.config.drain_seconds
        return self.is_under_way and self._tools.monotonic() >= deadline

    def start(self, node: NomadNode, view: NodeAnswer, reason: str) -> None:
        if not self.is_under_way:
            self._note(view.SchedulingEligibility == "eligible")
        self._began_at = self._tools.monotonic()
        self._record_once("drain-node", node, view, reason, logging.INFO)
        self._may_start_until = self._began_at + _LONGEST_IN_FLIGHT
        # Anyone who may read nodes can read this, so it names no job.
        node.start_drain("MIG changed: see `nomad-gpu history` on the node")
        self._may_start_until = 0.0

    def record_skipped(self, node: NomadNode, view: NodeAnswer, why: str) -> None:
        """Says why there is no drain, but not again while a stop is being retried."""
        if why != self._skipped_for:
            self._skipped_for = why
            reason = f"only the work on vanished devices is stopped, since {why}"
            self._history.record(
                "drain-node-skipped", view.Name, reason, logging.WARNING, node=node.id
            )

    def finish_if_over(self, node: NomadNode, view: NodeAnswer) -> None:
        """Makes the node eligible once the drain is complete, but not if it was cancelled."""
        if view.DrainStrategy is not None:
            self._may_start_until = 0.0
            return
        is_eligible = view.SchedulingEligibility == "eligible"
        if not self.is_under_way or (
            is_eligible and self._tools.monotonic() < self._may_start_until
        ):
            return
        is_complete = view.LastDrain is not None and view.LastDrain.Status == "complete"
        if self._was_eligible and not is_eligible and is_complete and _has_our_mark(view):
            self._record_once("eligible", node, view, "its drain is complete", logging.INFO)
            node.make_eligible()
        self._note(None)
        self._recorded.clear()

    def give_up(self, node: NomadNode, view: NodeAnswer, all_visible: bool) -> None:
        """Ends an overdue drain, unless all that is left will go by itself, or it is not ours."""
        is_ours = view.DrainStrategy and view.DrainStrategy.Deadline == 0 and _has_our_mark(view)
        if not is_ours:
            return
        left = [str(a) for a in node.every_allocation() if a.stoppable and not a.is_system]
        if left or not all_visible:
            who = ", ".join(left[:10]) or "allocations that the token cannot see"
            reason = f"{who} had not moved or finished by the deadline, and stayed running"
            self._record_once("drain-node-failed", node, view, reason, logging.WARNING)
            node.cancel_drain(reason[:500], make_eligible=bool(self._was_eligible))

    def _record_once(
        self, action: str, node: NomadNode, view: NodeAnswer, reason: str, level: int
    ) -> None:
        """Writes the history before Nomad is asked, and not again if it has to be asked twice."""
        if action not in self._recorded:
            self._recorded.add(action)
            self._history.record(action, view.Name, reason, level, node=node.id)

    def _note(self, was_eligible: bool | None) -> None:
        self._was_eligible = was_eligible
        self._tools.post(NodeDrainChanged(was_eligible))


def _has_our_mark(view: NodeAnswer) -> bool:
    return view.LastDrain is not None and DRAIN_MARK in (view.LastDrain.Meta or {})
