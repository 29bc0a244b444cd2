"""Ends the batch jobs that have reached a limit in their own meta. It is always on.

It signals their tasks, since Nomad would replace an allocation that was stopped.
"""

import time
from dataclasses import dataclass

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.run_limits import RunLimits, why_over
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.nomad.node import NomadNode

_PERIOD = 1.0
_LEAST_GRACE = 5.0  # between two signals


@dataclass
class _Progress:
    """How far one run of an allocation has got, by the monotonic clock."""

    started_at: float
    signalled_at: float | None = None


class RunLimitsController:
    """Sends SIGTERM at the limit, and SIGKILL once the job's `kill_timeout` has passed."""

    name = "run-limits"
    failure = "cannot hold a job to its limits"

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._runs: dict[tuple[str, float], _Progress] = {}  # by allocation, and when it started

    def step(self, snapshot: Snapshot, nomad: NomadView) -> float | None:
        if nomad.node is None or nomad.allocations is None:
            return None
        before, self._runs = self._runs, {}
        for allocation in nomad.allocations:
            if (limits := allocation.limits) and allocation.stoppable:
                key = allocation.id, limits.started_at
                started_at = self._tools.monotonic() - (time.time() - limits.started_at)
                progress = self._runs[key] = before.get(key) or _Progress(started_at)
                with self._tools.warning_log.attempt(self.failure):
                    self._enforce(nomad.node, allocation, limits, progress, snapshot)
        return _PERIOD if self._runs else None

    def _enforce(
        self,
        node: NomadNode,
        allocation: Allocation,
        limits: RunLimits,
        progress: _Progress,
        snapshot: Snapshot,
    ) -> None:
        now = self._tools.monotonic()
        if progress.signalled_at is not None:
            if now >= progress.signalled_at + max(allocation.exit_seconds, _LEAST_GRACE):
                node.signal(allocation, "SIGKILL")
                progress.signalled_at = now
            return
        idle = {
            each.usage.device.uuid: each.tally.idle_seconds
            for each in snapshot.holdings or ()
            if each.usage.allocation.id == allocation.id
        }
        idle_for = [idle.get(uuid) for uuid in allocation.grants_by_device]
        reason = why_over(limits, now - progress.started_at, idle_for)
        if reason and node.signal(allocation, "SIGTERM"):
            progress.signalled_at = now
            reason += ", so its tasks were told to end"
            history = self._tools.local.store.history
            history.record("limit", str(allocation), reason, **allocation.evidence)
