"""The node as the plugin would offer it now, and who is using it, for commands that only look."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from nomad_gpu.core import budgets
from nomad_gpu.core.budgets import Usage
from nomad_gpu.core.inventory import Inventory, build_inventory
from nomad_gpu.core.records import Memory, State, Status
from nomad_gpu.core.remarks import remarks, unfinished_changes
from nomad_gpu.core.schemes import EXCLUSIVE, scheme_in
from nomad_gpu.errors import DriverError, NomadError, StateError
from nomad_gpu.model import Readings, Scan
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.processes import allocation_of
from nomad_gpu.nvidia.watcher import Watcher
from nomad_gpu.ops.site import Site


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
    """A `lasting` one holds only what the plugin holds, so that it blocks no drain or reset."""

    def __init__(self, site: Site, lasting: bool = False) -> None:
        self._site, self._lasting = site, lasting
        self._watcher = Watcher()
        self._scan = Scan()
        self._node: NomadNode | None = None

    def look(self) -> Overview:
        config, watcher = self._site.config, self._watcher
        stored, state, status, warnings = self._stored()
        self._follow_hardware(stored, state, status)
        scan = self._scan
        memory = self._site.updated(stored, scan, state)
        if scan.outage and not memory.cards:
            raise DriverError(scan.outage)
        readings = watcher.sample()
        unread = {c.gpu.index: c.problem for c in memory.cards if c.problem} | dict(scan.failures)
        problems = [f"GPU {index} cannot be read: {why}" for index, why in unread.items()]
        warnings += remarks(memory.cards, config) + unfinished_changes(memory.gpus, state)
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
        if self._to_leave(stored, state, status) != self._scan.left and self._watcher.held:
            self._watcher.let_go()

    def close(self) -> None:
        self._watcher.close()

    def _stored(self) -> tuple[Memory, State, Status | None, list[str]]:
        store = self._site.store
        try:
            memory, warnings = store.read_memory(), list(store.warnings)
            return memory, store.read_state(), store.read_status(), warnings + store.warnings
        except StateError as error:
            return Memory(), State(), None, [f"cordons and faults are not shown: {error}"]

    def _to_leave(self, stored: Memory, state: State, status: Status | None) -> frozenset[int]:
        """Only a running plugin's indexes are known to be current."""
        return frozenset(
            card.gpu.index
            for card in (stored.cards if status else ())
            if card.silent
            or (self._lasting and state.is_changing(card.gpu.uuid))
            or (self._lasting and status and card.gpu.uuid not in status.held and not card.problem)
        )

    def _follow_hardware(self, stored: Memory, state: State, status: Status | None) -> None:
        watcher, leave = self._watcher, self._to_leave(stored, state, status)
        if watcher.stale or watcher.failure or not watcher.held or leave != self._scan.left:
            none_left = bool(leave) and all(gpu.index in leave for gpu in stored.gpus)
            self._scan = watcher.rescan(stored.gpus, leave, open_driver=not none_left)

    def _usages(self, memory: Memory) -> list[Usage]:
        self._node = self._node or self._site.node(memory)
        allocations = self._node.allocations()
        grants = [grant for each in allocations for grant in each.grants]
        shared = {grant.uuid for grant in grants if scheme_in(grant.id).type != EXCLUSIVE}
        processes = self._watcher.processes_on(shared)
        owners = {process.pid: allocation_of(process.pid) for process in processes}
        return budgets.usages(allocations, memory.devices, processes, owners)
