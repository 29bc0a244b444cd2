"""`on_mig_change`: acts on the allocations whose device is gone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.mig.stranded import stranded
from nomad_gpu.daemon.controller import SOON, Tools
from nomad_gpu.daemon.facts import NodeDrainChanged
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.node import DRAIN_MARK, NomadNode
from nomad_gpu.nomad.responses import NodeAnswer

_SETTLE = 2.0  # another tool makes a layout in several steps
_AFTER_REFUSAL = 4.0


@dataclass(frozen=True)
class _Answer:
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
        self._tools, self._config = tools, tools.local.config
        self._history = tools.local.store.history
        self._was_eligible = tools.stored.eligible_before_drain  # None unless our node drain runs
        self._suspects: set[str] = set()  # the ids of the allocations that there is evidence on
        self._handled: set[str] = set()  # reported, or left to a node drain
        self._not_before = 0.0
        self._answer: _Answer | None = None

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        answer, self._answer = self._answer, None
        if nomad.node is None or nomad.allocations is None:
            return None
        self._follow_evidence(snapshot, nomad.allocations)
        if self._suspects - self._handled and self._tools.monotonic() >= self._not_before:
            if answer is None:
                self._finish_node_drain(nomad.node)
                self._answer = _Answer(nomad.node.view(), nomad.node.allocations())
                return 0
            self._act(nomad.node, answer, snapshot)
        else:
            self._finish_node_drain(nomad.node)
        if self._suspects - self._handled or self._was_eligible is not None:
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

    def _act(self, node: NomadNode, answer: _Answer, snapshot: Snapshot) -> None:
        if answer.node.schedulable() != snapshot.inventory.schedulable:
            return  # a replacement could land on a device that is gone
        evidence = self._evidence(snapshot, answer.allocations)
        confirmed = evidence.keys() & self._suspects - self._handled
        victims = {each.id: each for each in answer.allocations if each.id in confirmed}
        if self._config.on_mig_change == "evict":
            self._evict(node, victims, evidence)
        elif self._config.on_mig_change == "ignore":
            for allocation in victims.values():
                reason = f'{evidence[allocation.id]}; left running, as on_mig_change = "ignore"'
                self._history.record("stranded", str(allocation), reason, allocation=allocation.id)
            self._handled |= confirmed
        elif victims and answer.node.DrainStrategy is None:  # never take over someone else's drain
            reason = "; ".join(f"{victims[each]}: {evidence[each]}" for each in victims)
            if self._was_eligible is None:
                self._note_node_drain(answer.node.SchedulingEligibility == "eligible")
            node.start_drain(self._config.drain_deadline, f"MIG changed: {reason}"[:500])
            self._history.record("drain-node", answer.node.Name, reason, node=node.id)
            self._handled |= confirmed

    def _evict(
        self, node: NomadNode, victims: Mapping[str, Allocation], evidence: Mapping[str, str]
    ) -> None:
        refusal = None
        for allocation in victims.values():
            try:
                self._tools.stop(node, allocation, Cause.MIG_CHANGE, evidence[allocation.id])
            except NomadError as error:
                refusal = error  # one namespace's refusal must not shield the others
        if refusal:
            self._not_before = self._tools.monotonic() + _AFTER_REFUSAL
        self._tools.warning_log.update("stop", f"{self.failure}: {refusal}" if refusal else "")

    def _note_node_drain(self, was_eligible: bool | None) -> None:
        self._was_eligible = was_eligible
        self._tools.post(NodeDrainChanged(was_eligible))

    def _finish_node_drain(self, node: NomadNode) -> None:
        """Makes the node eligible after our drain, unless an operator cancelled that."""
        if self._was_eligible is None or (view := node.view()).DrainStrategy is not None:
            return
        last = view.LastDrain
        was_ours = last and last.Status == "complete" and DRAIN_MARK in (last.Meta or {})
        if self._was_eligible and was_ours:
            node.make_eligible()
            self._history.record("eligible", view.Name, "its drain is complete")
        self._note_node_drain(None)
