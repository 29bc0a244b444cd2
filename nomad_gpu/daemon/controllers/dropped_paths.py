"""Has Nomad replace a task that it has restarted without its /dev nodes or its MPS mounts.

An agent keeps those only in memory, and does not reserve a task's devices again. So after the
agent's own restart or a reboot, the task starts with no GPU, or outside MPS. The evidence is the
task's own processes. One that fails too fast to be seen is left to its restart policy.
"""

import logging
import os
from collections.abc import Mapping

from nomad_gpu.core.allocations import Allocation, Cause, Grant
from nomad_gpu.core.mig.stranded import last_reservation
from nomad_gpu.daemon.controller import SOON, Tools, retry_pause
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.processes import (
    all_pids,
    allocation_of,
    lacks_path,
    process_identity,
    read_proc,
    start_time,
)
from nomad_gpu.workflows import stops

_LOOK_FOR = 10.0  # for the processes of a task that has started
_LOOK_FOR_ROOM = 10.0


class DroppedPathsController:
    """Looks once at each start of a task for which an earlier agent had reserved."""

    name = "dropped-paths"
    failure = "cannot replace a task that has lost its /dev nodes or mounts"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._store = tools, tools.local.store
        self._agent, self._agent_start = process_identity(os.getppid()), start_time(os.getppid())
        # Each of these is by allocation id.
        self._starts: dict[str, Mapping[str, float]] = {}
        self._look_until: dict[str, float] = {}
        self._reported: set[str] = set()

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.node is None or nomad.allocations is None:
            return None
        now, live = self._tools.monotonic(), [e for e in nomad.allocations if e.stoppable]
        for each in live:
            if self._starts.get(each.id) != each.last_starts:
                self._look_until[each.id] = now + _LOOK_FOR
        self._starts = {each.id: each.last_starts for each in live}
        self._reported &= self._starts.keys()
        looked_for, self._look_until = self._look_until, {}
        pauses = []
        for each in (each for each in live if each.id in looked_for):
            if pause := self._look_at(each, snapshot, nomad.node, now < looked_for[each.id]):
                self._look_until[each.id] = looked_for[each.id]
                pauses.append(pause)
        return min(pauses, default=None)

    def _look_at(
        self, allocation: Allocation, snapshot: Snapshot, node: NomadNode, is_recent: bool
    ) -> float | None:
        """Acts on an allocation, and returns the seconds until it needs another look, if any."""
        needs = self._needs(allocation, snapshot)
        if not needs:
            return None
        pids = [pid for pid in all_pids() if allocation_of(pid) == allocation.id]
        pause = None
        for grant, path in needs.items():
            own = [pid for pid in pids if grant.uuid in read_proc(pid, "environ")]
            if not own:
                pause = SOON if is_recent else None
            elif all(self._is_new(pid) and lacks_path(pid, path) for pid in own):
                reason = f"Nomad has restarted its task without {path}, which it needs for its GPU"
                has_work = allocation.is_batch and not all(map(self._is_new, pids))
                if has_work or allocation.kind == "sysbatch":
                    self._report(allocation, reason, "a stop would lose work")
                    return None
                return self._replace(allocation, reason, snapshot, node)
        return pause

    def _needs(self, allocation: Allocation, snapshot: Snapshot) -> dict[Grant, str]:
        """The paths that an earlier agent was told to give to the allocation's live tasks."""
        return {
            grant: reserved.needed_path
            for grant in allocation.grants
            if grant.id in allocation.last_starts
            and (reserved := last_reservation(allocation, grant, snapshot.observed.handovers))
            and reserved.needed_path
            and reserved.agent != self._agent
        }

    def _is_new(self, pid: int) -> bool:
        return start_time(pid) >= self._agent_start

    def _replace(
        self, allocation: Allocation, reason: str, snapshot: Snapshot, node: NomadNode
    ) -> float | None:
        """Stops it once its own devices could take its replacement, so that it has a place."""
        if self._tools.local.config.on_mig_change == "ignore":
            self._report(allocation, reason, 'on_mig_change = "ignore"')
            return None
        try:
            view = node.view()
            offered = view.schedulable()
            if offered != snapshot.inventory.schedulable:  # the servers have yet to hear of them
                return _LOOK_FOR_ROOM
            if view.SchedulingEligibility != "eligible" or not offered >= set(allocation.grants):
                self._report(allocation, reason, "its place takes no new work for now")
                return _LOOK_FOR_ROOM
            order = stops.Order(Cause.MIG_CHANGE, reason, lambda: True)
            stops.stop(self._store, node, allocation, order)
        except NomadError as error:
            return retry_pause(error, self.failure, self._tools.warning_log)
        self._tools.warning_log.update(self.failure)
        return None

    def _report(self, allocation: Allocation, reason: str, obstacle: str) -> None:
        if allocation.id not in self._reported:
            self._reported.add(allocation.id)
            text = f"{reason}; left running, as {obstacle}"
            self._store.history.record(
                "stranded", str(allocation), text, logging.WARNING, allocation=allocation.id
            )
