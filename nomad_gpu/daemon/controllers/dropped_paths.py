"""Has Nomad replace a task that it has restarted without its /dev nodes or its MPS mounts.

An agent keeps those only in memory, and does not reserve a task's devices again. So after the
agent's own restart or a reboot, the task would start with no GPU, or outside MPS.
"""

import os
import time
from collections.abc import Mapping

from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.mig.stranded import last_reservation
from nomad_gpu.core.records import LastReservation
from nomad_gpu.daemon.controller import Tools, retry_pause
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import NomadError
from nomad_gpu.processes import has_path, process_identity
from nomad_gpu.workflows import stops

_LOADED_AT = time.time()  # an agent starts no task before its plugins have answered


class DroppedPathsController:
    """Judges each start of a task that an earlier agent had reserved for, once."""

    name = "dropped-paths"
    failure = "cannot replace a task that has lost its /dev nodes or mounts"

    def __init__(self, tools: Tools) -> None:
        self._tools, self._agent = tools, process_identity(os.getppid())
        self._judged: dict[str, Mapping[str, float]] = {}  # the starts, by allocation id

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.node is None or nomad.allocations is None:
            return None
        live = {each.id: each for each in nomad.allocations if each.stoppable}
        self._judged = {id_: starts for id_, starts in self._judged.items() if id_ in live}
        pause = None
        for allocation in live.values():
            if self._judged.get(allocation.id) == allocation.last_starts:
                continue
            path = self._path_in_doubt(allocation, snapshot.observed.handovers)
            if path and not has_path(allocation.id, path):
                reason = f"Nomad has restarted its task without {path}, which it needs for its GPU"
                order = stops.Order(Cause.MIG_CHANGE, reason, lambda: True)
                try:
                    stops.stop(self._tools.local.store, nomad.node, allocation, order)
                except NomadError as error:
                    pause = retry_pause(error, self.failure, self._tools.warning_log)
                    continue
            self._judged[allocation.id] = allocation.last_starts
        if pause is None:
            self._tools.warning_log.update(self.failure)
        return pause

    def _path_in_doubt(
        self, allocation: Allocation, handovers: Mapping[str, LastReservation]
    ) -> str:
        """What a task needs that was reserved under an earlier agent, and started by this one."""
        for grant in allocation.grants:
            reserved = last_reservation(allocation, grant, handovers)
            is_restarted = allocation.last_starts.get(grant.id, 0.0) > _LOADED_AT
            if is_restarted and reserved and reserved.needed_path and reserved.agent != self._agent:
                return reserved.needed_path
        return ""
