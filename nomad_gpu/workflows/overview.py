"""The node as the plugin would offer it now, and who is using it, for commands that only look."""

import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.closing import Closing
from nomad_gpu.core.offers.inventory import Inventory, build_inventory
from nomad_gpu.core.offers.summary import GpuSummary, summary_of
from nomad_gpu.core.offers.warnings import count_problems, unfinished_changes, warnings_about
from nomad_gpu.core.records import Intent, Observed, PluginStatus
from nomad_gpu.core.sharing import budgets
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import EXCLUSIVE, share_mode_in
from nomad_gpu.core.usage.activity import Window, conducts_in
from nomad_gpu.core.watch_pace import pause_after
from nomad_gpu.errors import NoDriverError, NomadError, StateError
from nomad_gpu.model import GPM_INTERVAL, Readings, Scan
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nvidia.watcher import Watcher
from nomad_gpu.processes import allocation_of
from nomad_gpu.waiting import SHORT_OUTAGE, Retry
from nomad_gpu.workflows import clock
from nomad_gpu.workflows.local_node import LocalNode


@dataclass(frozen=True)
class Overview:
    """The node's GPUs, offers, readings and holders at one moment."""

    observed: Observed
    intent: Intent
    inventory: Inventory
    summaries: list[GpuSummary]  # of the cards, as other machines are told of them
    readings: Mapping[str, Readings]
    usages: list[Usage] | None  # None if Nomad cannot say
    # By allocation id and device, where it is known: the percentage for which it kept that busy.
    busy: Mapping[tuple[str, str], int]
    problems: list[str]  # with the hardware
    warnings: list[str]


class Observer:
    """Looks at the node, once or (`lasting`) again and again.

    It opens only the GPUs that the plugin has open, so that it blocks no drain or reset.
    """

    def __init__(self, local: LocalNode, lasting: bool = False) -> None:
        self._local, self._lasting = local, lasting
        self._watcher = Watcher()
        self._scan = Scan()
        self._closing: Closing | None = None
        self._node: NomadNode | None = None
        self._allocations: list[Allocation] = []
        self._allocations_due = 0.0

    def look(self) -> Overview:
        config, watcher = self._local.config, self._watcher
        stored, intent, status, warnings = self._stored()
        self._follow_hardware(stored, intent, status)
        scan = self._scan
        observed = self._local.with_scan(stored, scan, intent, plugin_runs=status is not None)
        if scan.outage and not observed.cards:
            raise NoDriverError(scan.outage.cause, fix=scan.outage.fix)
        if status is None:
            observed = replace(observed, idle={})
        readings = watcher.sample()
        known = {card.gpu.uuid for card in observed.cards}
        problems = [
            f"{card.name} cannot be read: {card.problem}" for card in observed.cards if card.problem
        ]
        problems += [
            f"GPU {f.index} cannot be read: {f.why}" for f in scan.failures if f.uuid not in known
        ]
        problems += map(str, count_problems(observed, config).values())
        warnings += map(str, warnings_about(observed.cards, config))
        warnings += map(str, unfinished_changes(observed.gpus, intent))
        if hiding_problem := (status and status.hiding_problem) or scan.hiding_problem:
            warnings.append(hiding_problem)
        if not config.enabled:
            warnings.append("the plugin offers nothing, because enabled = false")
        if status and status.api_problem:
            warnings.append(status.api_problem)
        usages = None
        try:
            if status or config.nomad.address or os.environ.get("NOMAD_ADDR"):
                usages = self._retry(status).ask(lambda: self._usages(observed))
        except NomadError as error:
            self._node = None
            if not (status and status.api_problem):  # or that has said so already
                warnings.append(f"jobs are not shown: {error}")
        inventory = build_inventory(observed, config, intent)
        if scan.outage:
            problems = [str(scan.outage)]
        busy = self._busy(usages or [], readings, are_all=not (status and status.api_problem))
        step = clock.on_the_wall(observed, 0)
        gpus = [summary_of(c, observed, intent, inventory, config, step) for c in observed.cards]
        return Overview(
            observed, intent, inventory, gpus, readings, usages, busy, problems, warnings
        )

    def wait(self, seconds: float) -> None:
        self._watcher.wait(seconds)
        self._watcher.take_events()
        stored, intent, status, _ = self._stored()
        if self._to_close(stored, intent, status) != self._closing:
            self._watcher.close()

    def close(self) -> None:
        self._watcher.close()

    def _stored(self) -> tuple[Observed, Intent, PluginStatus | None, list[str]]:
        store = self._local.store
        try:
            observed, warnings = store.read_observed(), list(store.warnings)
            return observed, store.read_intent(), store.read_status(), warnings + store.warnings
        except StateError as error:
            return Observed(), Intent(), None, [f"cordons and faults are not shown: {error}"]

    def _to_close(self, stored: Observed, intent: Intent, status: PluginStatus | None) -> Closing:
        closing = self._local.closing(stored, intent, status)
        if not self._lasting:
            return closing
        # It lets go as soon as a change is announced, since the change does not wait for it.
        return replace(closing, needed=closing.needed | intent.changing, busy=True)

    def _follow_hardware(
        self, stored: Observed, intent: Intent, status: PluginStatus | None
    ) -> None:
        watcher, closing = self._watcher, self._to_close(stored, intent, status)
        changed = watcher.stale or watcher.failure or closing != self._closing
        if changed or not (watcher.read_gpus or self._scan.hiding_problem):
            self._closing, self._scan = closing, watcher.rescan(stored.cards, closing)
            if any(gpu.may_have_gpm for gpu in watcher.read_gpus):
                watcher.sample()  # since GPM's readings are the difference between two
                time.sleep(GPM_INTERVAL)

    def _busy(
        self, usages: list[Usage], readings: Mapping[str, Readings], are_all: bool
    ) -> dict[tuple[str, str], int]:
        work = self._watcher.process_work({each.device.uuid for each in usages if each.is_share})
        owners = {each.pid: allocation_of(each.pid) for found in work.values() for each in found}
        conducts = conducts_in(Window(0, 0, [readings], work), usages, are_all, owners)
        return {
            (usage.allocation.id, usage.device.uuid): round(conduct.percent)
            for usage, conduct in zip(usages, conducts, strict=True)
            if conduct.percent is not None
        }

    def _retry(self, status: PluginStatus | None) -> Retry:
        """A single look waits out an election, unless the plugin knows of a longer outage."""
        is_worth_waiting = status and not status.api_problem and not self._lasting
        return Retry(SHORT_OUTAGE if is_worth_waiting else 0.0)

    def _usages(self, observed: Observed) -> list[Usage]:
        self._node = self._node or self._local.node(observed)
        if time.monotonic() >= self._allocations_due:
            answer = self._node.next_allocations(index=0, seconds=0, stale=True)
            self._allocations = answer.value
            self._allocations_due = time.monotonic() + pause_after(answer.size)
        allocations = self._allocations
        grants = [grant for each in allocations for grant in each.grants]
        shared = {grant.uuid for grant in grants if share_mode_in(grant.id).type != EXCLUSIVE}
        processes = self._watcher.processes_on(shared)
        owners = {process.pid: allocation_of(process.pid) for process in processes}
        return budgets.usages(allocations, observed.devices, processes, owners)
