"""Follows who holds each share: their use against budget, and holders from an older scheme."""

import logging
import time
from dataclasses import replace

from nomad_gpu.core.allocations import Cause
from nomad_gpu.core.sharing import budgets
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import rule_for
from nomad_gpu.core.sharing.transition import with_holders
from nomad_gpu.daemon.allocation_watch import AllocationWatch
from nomad_gpu.daemon.monitor import Monitor
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.processes import allocation_of
from nomad_gpu.workflows import clock
from nomad_gpu.workflows.local_node import LocalNode

_LONGEST_GAP = 6.0  # between two readings that still count as staying over
_WARNING_PERIOD = 600.0


class BudgetController:
    def __init__(self, local: LocalNode, monitor: Monitor, link: AllocationWatch) -> None:
        self._local, self._monitor, self._link = local, monitor, link
        self._inputs: object = None
        self._listed_at = 0.0
        self._over_since: dict[tuple[str, str], float] = {}
        self._warned_at: dict[str, float] = {}

    def follow_holders(self) -> None:
        if (allocations := self._link.current) is None:
            return
        keeper, config = self._monitor.keeper, self._local.config
        all_seen = not keeper.api_problem
        if (inputs := (allocations, keeper.observed.schemes, all_seen)) != self._inputs:
            self._inputs = inputs
            keeper.remember(
                lambda now: with_holders(now, config, allocations, all_seen, time.time())
            )

    def check_budgets(self) -> None:
        node, allocations = self._link.node, self._link.current
        listed_at, processes = self._monitor.processes
        if listed_at == self._listed_at:
            return
        if listed_at > self._listed_at + _LONGEST_GAP:
            self._over_since = {}
        self._listed_at = listed_at
        if node is None or allocations is None:
            self._monitor.usages, self._over_since = None, {}
            return
        owners = {process.pid: allocation_of(process.pid) for process in processes}
        usages = budgets.usages(
            allocations, self._monitor.snapshot.observed.devices, processes, owners
        )
        self._monitor.usages = usages = [each for each in usages if each.budget_mib]
        over = {(each.allocation.id, each.device.uuid): each for each in usages if each.over}
        self._over_since = {key: self._over_since.get(key, listed_at) for key in over}
        self._warned_at = {
            k: at for k, at in self._warned_at.items() if at > listed_at - _WARNING_PERIOD
        }
        for key, usage in over.items():
            if listed_at >= self._over_since[key] + budgets.GRACE_SECONDS:
                with self._monitor.warning_log.attempt(
                    f"cannot stop {budgets.offender(usage.allocation)}"
                ):
                    self._act(node, usage)

    def _act(self, node: NomadNode, usage: Usage) -> None:
        allocation, keeper = usage.allocation, self._monitor.keeper
        if not allocation.stoppable:
            return
        reason = (
            f"it uses {usage.used_mib} MiB of GPU {usage.device.selector}, "
            f"over its budget of {usage.budget_mib} MiB"
        )
        rule, key = rule_for(usage.device, self._local.config), budgets.offender(allocation)
        # Holders from before a config change are never stopped because of it.
        if (
            rule
            and rule.over_budget == "stop"
            and usage.ids[0] in self._monitor.snapshot.inventory.offers
        ):
            wait = budgets.spared_until(keeper.observed.offences.get(key)) - clock.now(
                keeper.observed
            )
            if wait <= 0:
                self._local.stop(node, allocation, Cause.OVER_BUDGET, reason)
                keeper.remember(
                    lambda now: replace(
                        now, offences=budgets.with_offence(now.offences, key, clock.now(now))
                    )
                )
                self._link.stopped(allocation)
                self._warned_at[allocation.id] = self._listed_at
                return
            reason += f"; its predecessor was stopped for the same, so it has {wait:.0f} s more"
        if allocation.id not in self._warned_at:
            self._warned_at[allocation.id] = self._listed_at
            self._local.store.history.record(
                "over-budget", str(allocation), reason, logging.WARNING, allocation=allocation.id
            )
