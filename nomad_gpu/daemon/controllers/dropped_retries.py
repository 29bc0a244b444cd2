"""Gets back the retry that Nomad drops when it finds no free device for it. It is always on.

Nomad 1.11 forgets a job's first reschedule if that cannot be placed at once, and the job then ends
as dead. To stop the failed allocation makes it eligible again, under its own policy.
"""

import time

from nomad_gpu.daemon.controller import Tools, retry_pause
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.errors import NomadError

_TOO_OLD = 3600.0  # when the plugin starts: the job's owner has probably moved on


class DroppedRetriesController:
    """Watches this node's failed allocations. It touches none that has processes."""

    name = "dropped-retries"
    failure = "cannot get back a retry that Nomad has dropped"

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._done: set[str] | None = None  # the allocations' ids; None before the first look

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.node is None or nomad.allocations is None:
            return None
        dropped = [each for each in nomad.allocations if each.lost_retry and not each.alive]
        if self._done is None:  # one that is marked as moved was stopped by the last plugin
            oldest = time.time() - _TOO_OLD
            self._done = {each.id for each in dropped if each.moved or each.failed_at < oldest}
        self._done &= {each.id for each in dropped}
        pause = None
        for allocation in (each for each in dropped if each.id not in self._done):
            try:
                nomad.node.stop(allocation)
            except NomadError as error:
                pause = retry_pause(error, self.failure, self._tools.warning_log)
                continue
            self._done.add(allocation.id)
            self._tools.local.store.history.record(
                "retry",
                str(allocation),
                "it failed, and Nomad found no device for its retry, so that is queued again",
                allocation=allocation.id,
                namespace=allocation.namespace,
                job=allocation.job,
            )
        if pause is None:
            self._tools.warning_log.update(self.failure)
        return pause
