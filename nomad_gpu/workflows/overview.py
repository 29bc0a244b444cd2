"""The node as the plugin would offer it now, and who is using it, for commands that only look."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

from nomad_gpu.core.closing import Closing
from nomad_gpu.core.offers.inventory import Inventory, build_inventory
from nomad_gpu.core.offers.warnings import remarks, unfinished_changes
from nomad_gpu.core.records import Memory, State, Status
from nomad_gpu.core.sharing import budgets
from nomad_gpu.core.sharing.budgets import Usage
from nomad_gpu.core.sharing.modes import EXCLUSIVE, scheme_in
from nomad_gpu.errors import DriverError, NomadError, StateError
from nomad_gpu.model import Readings, Scan
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nvidia.watcher import Watcher
from nomad_gpu.processes import allocation_of
from nomad_gpu.workflows.local_node import Site


@dataclass(frozen=True)
class Overview:
    memory: Memory
    state: State
    inventory: Inventory
    readings: Mapping[str, Readings]
    usages: list[Usage] | None  # None if Nomad cannot say
    problems: list[str]  # with the hardware
    warnings: list[str]


class Observer:
    """Looks at the node, once or (`lasting`) again and again.

    It opens only the GPUs that the plugin has open, so that it blocks no drain or reset.
    """

    def __init__(self, site: Site, lasting: bool = False) -> None:
        self._site, self._lasting = site, lasting
        self._watcher = Watcher()
        self._scan = Scan()
        self._closing: Closing | None = None
        self._node: NomadNode | None = None

    def look(self) -> Overview:
        config, watcher = self._site.config, self._watcher
        stored, state, status, warnings = self._stored()
        self._follow_hardware(stored, state, status)
        scan = self._scan
        memory = self._site.updated(stored, scan, state, plugin_runs=status is not None)
        if scan.outage and not memory.cards:
            raise DriverError(scan.outage)
        readings = watcher.sample()
        known = {card.gpu.uuid for card in memory.cards}
        problems = [
            f"{card.name} cannot be read: {card.problem}" for card in memory.cards if card.problem
        ]
        problems += [
            f"GPU {f.index} cannot be read: {f.why}" for f in scan.failures if f.uuid not in known
        ]
        warnings += remarks(memory.cards, config) + unfinished_changes(memory.gpus, state)
        if hiding_problem := (status and status.hiding_problem) or scan.hiding_problem:
            warnings.append(hiding_problem)
        if not config.enabled:
            warnings.append("the plugin offers nothing, because enabled = false")
        if status and status.api_problem:
            warnings.append(status.api_problem)
        usages = None
        try:
            if status or config.nomad.address or os.environ.get("NOMAD_ADDR"):
                usages = self._usages(memory)
        except NomadError as error:
            self._node = None
            warnings += [f"jobs are not shown: {error}"] * (not (status and status.api_problem))
        inventory = build_inventory(memory, config, state)
        problems = [scan.outage] if scan.outage else problems
        return Overview(memory, state, inventory, readings, usages, problems, warnings)

    def wait(self, seconds: float) -> None:
        self._watcher.wait(seconds)
        self._watcher.take_events()
        stored, state, status, _ = self._stored()
        if self._to_close(stored, state, status) != self._closing:
            self._watcher.close()

    def close(self) -> None:
        self._watcher.close()

    def _stored(self) -> tuple[Memory, State, Status | None, list[str]]:
        store = self._site.store
        try:
            memory, warnings = store.read_memory(), list(store.warnings)
            return memory, store.read_state(), store.read_status(), warnings + store.warnings
        except StateError as error:
            return Memory(), State(), None, [f"cordons and faults are not shown: {error}"]

    def _to_close(self, stored: Memory, state: State, status: Status | None) -> Closing:
        closing = self._site.closing(stored, state, status)
        if not self._lasting:
            return closing
        # It lets go as soon as a change is announced, since the change does not wait for it.
        changing = {uuid for uuid in state.changes if state.is_changing(uuid)}
        return replace(closing, needed=closing.needed | changing, busy=True)

    def _follow_hardware(self, stored: Memory, state: State, status: Status | None) -> None:
        watcher, closing = self._watcher, self._to_close(stored, state, status)
        changed = watcher.stale or watcher.failure or closing != self._closing
        if changed or not (watcher.held or self._scan.hiding_problem):
            self._closing, self._scan = closing, watcher.rescan(stored.cards, closing)

    def _usages(self, memory: Memory) -> list[Usage]:
        self._node = self._node or self._site.node(memory)
        allocations = self._node.allocations()
        grants = [grant for each in allocations for grant in each.grants]
        shared = {grant.uuid for grant in grants if scheme_in(grant.id).type != EXCLUSIVE}
        processes = self._watcher.processes_on(shared)
        owners = {process.pid: allocation_of(process.pid) for process in processes}
        return budgets.usages(allocations, memory.devices, processes, owners)
