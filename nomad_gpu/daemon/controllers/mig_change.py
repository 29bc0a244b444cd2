"""Acts on allocations whose device is gone, as `on_mig_change` says."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.mig.stranded import stranded
from nomad_gpu.daemon.allocation_watch import AllocationWatch
from nomad_gpu.daemon.monitor import Monitor
from nomad_gpu.daemon.snapshot import Snapshot
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.node import DRAIN_MARK, NomadNode
from nomad_gpu.workflows.local_node import LocalNode

_SETTLE = 2.0  # another tool makes a layout in several steps


class MigChangeController:
    def __init__(self, local: LocalNode, monitor: Monitor, link: AllocationWatch) -> None:
        self._local, self._monitor, self._link = local, monitor, link
        self._inputs: object = None
        self._evidence: Mapping[str, str] = {}
        self._steady_since = 0.0
        self._handled: set[str] = set()  # reported, or left to a node drain

    def is_busy(self) -> bool:
        draining = self._monitor.keeper.observed.eligible_before_drain is not None
        return draining or bool(self._evidence.keys() - self._handled)

    def step(self) -> None:
        node, allocations, snapshot = self._link.node, self._link.current, self._monitor.snapshot
        if node is None or allocations is None:
            return
        self._finish_node_drain(node)
        inputs = (allocations, snapshot.inputs)
        if inputs != self._inputs:
            self._inputs, evidence = inputs, self._stranded(allocations, snapshot)
            if evidence.keys() - self._evidence.keys():
                self._steady_since = time.monotonic()
            self._evidence = evidence
            self._handled &= {allocation.id for allocation in allocations}
        if (
            self._evidence.keys() - self._handled
            and time.monotonic() > self._steady_since + _SETTLE
        ):
            self._act(node)

    def _stranded(self, allocations: Sequence[Allocation], now: Snapshot) -> dict[str, str]:
        return stranded(allocations, now.observed, now.intent, self._local.config, now.complete)

    def _act(self, node: NomadNode) -> None:
        view, allocations = node.view(), node.allocations()
        snapshot = self._monitor.snapshot
        if view.schedulable() != snapshot.inventory.schedulable:
            return  # a replacement could land on a device that is gone
        evidence = self._stranded(allocations, snapshot)
        confirmed = evidence.keys() & self._evidence.keys() - self._handled
        victims = {each.id: each for each in allocations if each.id in confirmed}
        policy = self._local.config.on_mig_change
        if policy == "evict":
            self._evict(node, victims, evidence)
        elif policy == "ignore":
            for allocation in victims.values():
                reason = f'{evidence[allocation.id]}; left running, as on_mig_change = "ignore"'
                self._local.store.history.record(
                    "stranded", str(allocation), reason, allocation=allocation.id
                )
            self._handled |= confirmed
        elif victims and view.DrainStrategy is None:  # never take over someone else's drain
            reason = "; ".join(f"{victims[each]}: {evidence[each]}" for each in victims)
            self._remember_eligibility(view.SchedulingEligibility == "eligible")
            node.start_drain(self._local.config.drain_deadline, f"MIG changed: {reason}"[:500])
            self._local.store.history.record("drain-node", view.Name, reason, node=node.id)
            self._handled |= confirmed

    def _evict(
        self, node: NomadNode, victims: Mapping[str, Allocation], evidence: Mapping[str, str]
    ) -> None:
        refusal = None
        for allocation in victims.values():
            try:
                self._local.stop(node, allocation, Cause.MIG_CHANGE, evidence[allocation.id])
            except NomadError as error:
                refusal = error  # one namespace's refusal must not shield the others
            else:
                self._link.stopped(allocation)
        if refusal:
            self._steady_since = time.monotonic() + _SETTLE
            raise refusal

    def _remember_eligibility(self, eligible: bool | None) -> None:
        self._monitor.keeper.remember(lambda now: replace(now, eligible_before_drain=eligible))

    def _finish_node_drain(self, node: NomadNode) -> None:
        """Nomad's drain leaves the node ineligible. One that was cancelled is the operator's."""
        was_eligible = self._monitor.keeper.observed.eligible_before_drain
        if was_eligible is None or (view := node.view()).DrainStrategy is not None:
            return
        last = view.LastDrain
        if was_eligible and last and last.Status == "complete" and DRAIN_MARK in (last.Meta or {}):
            node.make_eligible()
            self._local.store.history.record("eligible", view.Name, "its drain is complete")
        self._remember_eligibility(None)
