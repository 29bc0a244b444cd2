"""Follows this node's allocations by blocking query, and is the only writer of the NomadView."""

import logging
import time
from collections.abc import Callable
from typing import NoReturn

from nomad_gpu.daemon.signal import Signal
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.acl import require_every_namespace
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows.local_node import LocalNode

log = logging.getLogger(__name__)

_WAIT = 60.0
_PAUSE = 0.5  # between two queries, so that a busy node's changes come in batches
_RECHECK = 600.0  # of which node this is, and what the token may see
_START_UP = 15.0  # the agent's API comes up after the plugin, and its node registers later still
_LONGEST_BACKOFF = 15.0


class AllocationWatch:
    """A connection to the agent that is proven to be this node's, and the latest that it said."""

    def __init__(
        self, local: LocalNode, changed: Signal, monotonic: Callable[[], float] = time.monotonic
    ) -> None:
        self.view = NomadView()
        self._local, self._changed, self._monotonic = local, changed, monotonic
        self._warning_log = WarningLog()
        self._index = 0
        self._backoff = 0.0
        self._connected_at = 0.0
        self._answered_at: float | None = None  # or when it was first asked

    def run(self, snapshot: Callable[[], Snapshot]) -> NoReturn:
        while True:
            seconds = _PAUSE
            with self._warning_log.attempt("cannot follow the node's allocations"):
                seconds = self.step(snapshot())
            time.sleep(seconds)

    def step(self, snapshot: Snapshot) -> float:
        """Makes one query, and returns the seconds until the next."""
        if not snapshot.observed.cards:  # the node is proven by its GPUs
            return _PAUSE
        if self._answered_at is None:
            self._answered_at = self._monotonic()
        node, problem = self.view.node, self.view.problem
        try:
            if node is None or self._monotonic() > self._connected_at + _RECHECK:
                node, problem = self._connect(snapshot)
            allocations, self._index = node.next_allocations(self._index, _WAIT)
        except NomadError as error:
            if error.status == 403 or self._monotonic() > self._answered_at + _START_UP:
                problem = f"no allocation can be moved off a GPU: {error}"
            self._publish(NomadView(problem=problem))
            self._backoff = min(self._backoff * 1.5 + 0.5, _LONGEST_BACKOFF)
            return _PAUSE + self._backoff
        self._backoff, self._answered_at = 0.0, self._monotonic()
        self._publish(NomadView(node, allocations, problem))
        return _PAUSE

    def _connect(self, snapshot: Snapshot) -> tuple[NomadNode, str]:
        """The proven node, and why the token may not see all of its allocations."""
        node, self._index = self._local.node(snapshot.observed), 0
        self._connected_at = self._monotonic()
        try:
            require_every_namespace(self._local.http)
        except NomadError as error:
            return node, f"some allocations may not be moved off a GPU: {error}"
        return node, ""

    def _publish(self, view: NomadView) -> None:
        if self.view.problem and not view.problem:
            log.info("Nomad's API can be used again")
        self._warning_log.update("api", view.problem)
        if view != self.view:
            self.view = view
            self._changed.fire()
