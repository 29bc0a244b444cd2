"""Follows this node's allocations by blocking query, and is the only writer of the NomadView."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from typing import NoReturn

from nomad_gpu.backoff import Backoff
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.watch_pace import SHORTEST, pause_after
from nomad_gpu.daemon.signal import Signal
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.daemon.warnings import WarningLog
from nomad_gpu.errors import ForbiddenError, NomadError
from nomad_gpu.nomad.acl import cannot_stop_in, policies, require_every_namespace
from nomad_gpu.nomad.http import LONGEST_WAIT
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.nomad.token import expiry_warning
from nomad_gpu.waiting import in_a_thread
from nomad_gpu.workflows.local_node import LocalNode

log = logging.getLogger(__name__)

_RECHECK = 600.0  # of which node this is, and what the token may see
_RECHECK_PROBLEM = 30.0
_GRACE = 15.0  # the agent's API comes up after the plugin, and servers restart and hold elections
_BACKOFF = Backoff(0.5, 15.0, growth=1.7)
_COUNT_PERIOD = 5.0  # of the agent's allocations, while one of them has a device


class AllocationWatch:
    """A connection to the agent that is proven to be this node's, and the latest that it said.

    A follower answers, at the pace of core/watch_pace.py. The leader answers, and sooner, after
    something has happened to the GPUs. It also answers while a device waits for its old holders.

    A purge deletes a job's allocations without waking the query. So the query is given up, and the
    list read afresh, when the agent has fewer allocations than it had.
    """

    def __init__(
        self, local: LocalNode, changed: Signal, monotonic: Callable[[], float] = time.monotonic
    ) -> None:
        self.view = NomadView()
        self._local, self._changed, self._monotonic = local, changed, monotonic
        self._warning_log = WarningLog()
        self._index = self._size = 0  # of the latest answer
        self._count = 0  # of the agent's allocations, when it was last asked
        self._answered_at = self._connected_at = self._backoff = 0.0
        self._failing_since: float | None = None
        self._may_signal = True
        self._gpu_news: object = None  # as it was at the latest query

    def run(self, snapshot: Callable[[], Snapshot]) -> NoReturn:
        while True:
            seconds = SHORTEST
            with self._warning_log.attempt("cannot follow the node's allocations"):
                seconds = self.step(snapshot())
            time.sleep(seconds)

    def step(self, snapshot: Snapshot) -> float:
        """Makes one query if that is due, and returns the seconds until it must look again."""
        if not snapshot.observed.cards:  # the node is proven by its GPUs
            return SHORTEST
        gpu_news = snapshot.inventory.health, snapshot.observed.handovers
        is_urgent = gpu_news != self._gpu_news
        if self._monotonic() < self._answered_at + pause_after(self._size, is_urgent):
            return SHORTEST
        awaits_holders = any(each.outdated_since for each in snapshot.observed.schemes.values())
        try:
            self._query(snapshot, stale=not (is_urgent or awaits_holders))
        except NomadError as error:
            self._report(error)
            self._backoff = _BACKOFF.after(self._backoff)
            return SHORTEST + self._backoff
        self._gpu_news, self._answered_at = gpu_news, self._monotonic()
        self._backoff, self._failing_since = 0.0, None
        return SHORTEST

    def _query(self, snapshot: Snapshot, stale: bool) -> None:
        node, problem = self.view.node, self.view.problem
        recheck = _RECHECK_PROBLEM if problem else _RECHECK
        if node is None or self._monotonic() > self._connected_at + recheck:
            earlier, (node, problem) = self.view, self._connect(snapshot)
            if earlier.node is None or (earlier.node.id, earlier.problem) != (node.id, problem):
                self._index, stale = 0, False
        # A long wait, since a query that times out ends with the whole list too.
        # An allocation that has not started could come and go between two counts.
        is_starting = any(not each.reserved_after for each in self._holders())
        seconds = _RECHECK_PROBLEM if problem or is_starting else LONGEST_WAIT
        query = in_a_thread(partial(node.next_allocations, self._index, seconds, stale))
        while not wait([query], _COUNT_PERIOD).done:
            if self._has_fewer(node):
                self._index = 0
                return
        answer = query.result()
        self._size = answer.size
        self._publish(NomadView(node, answer.value, problem, self._may_signal))
        self._index = 0 if self._has_fewer(node) else answer.index

    def _holders(self) -> list[Allocation]:
        return [each for each in self.view.allocations or () if each.alive]

    def _has_fewer(self, node: NomadNode) -> bool:
        """Whether the agent has dropped an allocation, which may be one that has a device."""
        if not self._holders():
            self._count = 0
            return False
        earlier, self._count = self._count, node.allocation_count()
        return self._count < earlier

    def _connect(self, snapshot: Snapshot) -> tuple[NomadNode, str]:
        """The proven node, and why the token may not see all of its allocations."""
        node, problem = self._local.node(snapshot.observed), ""
        try:
            require_every_namespace(self._local.http)
            rules = policies(self._local.http)
            self._may_signal = rules is None or not cannot_stop_in(rules)
        except NomadError as error:
            if error.is_transient:
                raise
            problem = f"some allocations may not be moved off a GPU: {error}"
        with suppress(NomadError):  # it is only a warning, and is asked about again
            self._warning_log.update("token", expiry_warning(self._local.http, time.time()) or "")
        self._connected_at = self._monotonic()
        return node, problem

    def _report(self, error: NomadError) -> None:
        if self._failing_since is None:
            self._failing_since = self._monotonic()
        problem = self.view.problem
        if isinstance(error, ForbiddenError) or self._monotonic() > self._failing_since + _GRACE:
            problem = f"no allocation can be moved off a GPU: {error}"
        self._publish(NomadView(problem=problem, may_signal=self._may_signal))

    def _publish(self, view: NomadView) -> None:
        if self.view.problem and not view.problem:
            log.info("Nomad's API can be used again")
        self._warning_log.update("api", view.problem)
        if view != self.view:
            self.view = view
            self._changed.fire()
