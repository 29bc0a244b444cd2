"""`share.over_budget`: measures what the holders of shares use, and names or stops those over."""

import logging

from nomad_gpu import installation
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.sharing import budgets
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import rule_for
from nomad_gpu.daemon.controller import SOON, Tools
from nomad_gpu.daemon.facts import OffencesChanged, UsageMeasured
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.processes import allocation_of
from nomad_gpu.workflows import stops

_LONGEST_GAP = 6.0  # between two readings that still count as staying over
_WARNING_PERIOD = 600.0
_FORECAST_PERIOD = 120.0  # between two looks for a place for the same service


class BudgetController:
    """Judges each new list of processes. Its times are those at which the lists were made."""

    name = "budgets"
    failure = "cannot check budgets"

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._offences = tools.stored.offences
        self._listed_at = 0.0
        self._over_since: dict[tuple[str, str], float] = {}  # by allocation and device
        self._warned_at: dict[str, float] = {}  # by allocation
        self._no_place: dict[str, tuple[float, str]] = {}  # by allocation: when it was, and why

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if snapshot.listed_at != self._listed_at:
            self._judge(snapshot, nomad)
        return SOON if snapshot.observed.shared else None

    def _judge(self, snapshot: Snapshot, nomad: NomadView) -> None:
        listed_at = snapshot.listed_at
        if listed_at > self._listed_at + _LONGEST_GAP:
            self._over_since = {}
        self._listed_at = listed_at
        if nomad.node is None or nomad.allocations is None:
            self._over_since = {}
            self._tools.post(UsageMeasured(None))
            return
        # Reading a process's files can block, so this is not left to the monitor.
        owners = {process.pid: allocation_of(process.pid) for process in snapshot.processes}
        devices = snapshot.observed.devices
        usages = budgets.usages(nomad.allocations, devices, snapshot.processes, owners)
        usages = [usage for usage in usages if usage.budget_mib]
        self._tools.post(UsageMeasured(usages))

        over = {(each.allocation.id, each.device.uuid): each for each in usages if each.over}
        self._over_since = {key: self._over_since.get(key, listed_at) for key in over}
        self._warned_at = {
            key: at for key, at in self._warned_at.items() if at > listed_at - _WARNING_PERIOD
        }
        self._no_place = {
            key: each
            for key, each in self._no_place.items()
            if each[0] > listed_at - _FORECAST_PERIOD
        }
        for key, usage in over.items():
            is_due = listed_at >= self._over_since[key] + budgets.GRACE_SECONDS
            if is_due and usage.allocation.stoppable:
                failure = f"cannot stop {budgets.offender(usage.allocation)}"
                with self._tools.warning_log.attempt(failure):
                    self._act(nomad.node, usage, snapshot)

    def _act(self, node: NomadNode, usage: Usage, snapshot: Snapshot) -> None:
        allocation, tools = usage.allocation, self._tools
        reason = (
            f"it uses {usage.used_mib} MiB of GPU {usage.device.selector}, "
            f"over its budget of {usage.budget_mib} MiB"
        )
        rule, offender = rule_for(usage.device, tools.local.config), budgets.offender(allocation)
        # Holders from before a config change are never stopped because of it.
        if rule and rule.over_budget == "stop" and usage.ids[0] in snapshot.inventory.offers:
            now = snapshot.observed.time_at(tools.monotonic())
            wait = budgets.spared_until(self._offences.get(offender)) - now
            if wait > 0:
                reason += f"; its predecessor was stopped for the same, so it has {wait:.0f} s more"
            elif why := self._why_no_place(node, allocation, usage, snapshot):
                reason += f"; it is left running, since it {why}"
            else:
                order = stops.Order(Cause.OVER_BUDGET, reason, lambda: self._is_offered(usage))
                if stops.stop(tools.local.store, node, allocation, order):
                    self._offences = budgets.with_offence(self._offences, offender, now)
                    tools.post(OffencesChanged(self._offences))
                self._warned_at[allocation.id] = self._listed_at
                return
        if allocation.id not in self._warned_at:
            self._warned_at[allocation.id] = self._listed_at
            tools.local.store.history.record(
                "over-budget", str(allocation), reason, logging.WARNING, allocation=allocation.id
            )

    def _is_offered(self, usage: Usage) -> bool:
        return usage.ids[0] in self._tools.latest().inventory.offers

    def _why_no_place(
        self, node: NomadNode, allocation: Allocation, usage: Usage, snapshot: Snapshot
    ) -> str:
        """Why a service's replacement could have neither its share nor any other, or nothing."""
        if allocation.is_batch:
            return ""
        if allocation.id not in self._no_place:
            is_offered = not snapshot.inventory.offers[usage.ids[0]].out_of_service
            keeps_share = is_offered and node.view().SchedulingEligibility == "eligible"
            if keeps_share and not node.deployment_problem(allocation):
                return ""
            installation.check_not_replaced()
            from nomad_gpu.workflows.cluster.forecaster import Forecaster

            forecaster = Forecaster(
                node, () if is_offered else {usage.device.uuid}, on_demand=False
            )
            forecast = forecaster.look([allocation], stale=False)[allocation.id]
            if forecast.has_place:
                return ""
            self._no_place[allocation.id] = self._listed_at, forecast.verdict
        return self._no_place[allocation.id][1]
