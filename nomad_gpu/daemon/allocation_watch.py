"""Keeps a proven connection to this node's agent, and its allocations by blocking query."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.daemon.monitor import Monitor
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.acl import require_every_namespace
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows.local_node import LocalNode

log = logging.getLogger(__name__)

_WAIT = 60.0
_RECHECK = 600.0  # of what the token may see
_START_UP = 15.0  # the agent's API comes up after the plugin, and its node registers later still
_LONGEST_BACKOFF = 15.0


class AllocationWatch:
    def __init__(self, local: LocalNode, monitor: Monitor) -> None:
        self.node: NomadNode | None = None
        self.current: list[Allocation] | None = None  # None while they cannot be followed
        self._system_jobs: set[str] = set()  # stopped allocations that have yet to end
        self._local, self._monitor = local, monitor
        self._index = 0
        self._backoff = 0.0
        self._connected_at = self._good_at = time.monotonic()

    def step(self) -> None:
        observed = self._monitor.snapshot.observed
        if not observed.cards:
            return
        try:
            if self.node is None or time.monotonic() > self._connected_at + _RECHECK:
                self.node, self._index = self._local.node(observed), 0
                self._connected_at = time.monotonic()
                self._check_reach()
            self.current, self._index = self.node.next_allocations(self._index, _WAIT)
            self._monitor.allocations = None if self._monitor.keeper.api_problem else self.current
            self._monitor.changed.fire()
            self._backoff, self._good_at = 0.0, time.monotonic()
            self._replace_system_jobs(self.current)
        except NomadError as error:
            self.node = self.current = self._monitor.allocations = None
            if error.status == 403 or time.monotonic() > self._good_at + _START_UP:
                self._report(f"no allocation can be moved off a GPU: {error}")
            self._backoff = min(self._backoff * 1.5 + 0.5, _LONGEST_BACKOFF)
            time.sleep(self._backoff)

    def stopped(self, allocation: Allocation) -> None:
        """Have Nomad replace it once it has ended, if it would not do so unasked."""
        if allocation.is_system:
            self._system_jobs.add(allocation.id)
            self._replace_system_jobs(self.current or [allocation])

    def _replace_system_jobs(self, allocations: Sequence[Allocation]) -> None:
        if ended := self._system_jobs - {each.id for each in allocations if each.alive}:
            self._system_jobs -= ended
            self._monitor.keeper.remember(lambda now: replace(now, evaluation_asked=time.time()))

    def _check_reach(self) -> None:
        try:
            require_every_namespace(self._local.http)
        except NomadError as error:
            self._report(f"some allocations may not be moved off a GPU: {error}")
        else:
            if self._monitor.keeper.api_problem:
                log.info("Nomad's API can be used again")
            self._report("")

    def _report(self, problem: str) -> None:
        self._monitor.keeper.api_problem = problem
        self._monitor.warning_log.update("api", *filter(None, [problem]))
