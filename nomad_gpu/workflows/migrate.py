"""Moves every allocation off some devices, which the caller has already taken out of service."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import groupby

from nomad_gpu.core import drain_pace
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.errors import BusyError, NomadError, RefusedError, StateError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows.local_node import LocalNode

_SERVER_WAIT = 60.0  # a change usually takes 5 to 10 s
_LATE_PLACEMENTS = 2.0  # a scheduler that started before the change may still place work
_EXIT_WAIT = 300.0  # past the deadline, for stopped tasks to use their kill_timeout
_POLL = 0.5


def users_of(node: NomadNode, uuids: Collection[str]) -> list[Allocation]:
    return [each for each in node.allocations() if each.alive and each.uses(uuids)]


class Migration:
    """`unattended` gives up rather than leave a service short of more than it already is."""

    def __init__(
        self,
        local: LocalNode,
        node: NomadNode,
        uuids: Collection[str],
        cause: Cause,
        reason: str,
        seconds: float,
        unattended: bool = False,
    ) -> None:
        self._local, self._node, self._uuids = local, node, uuids
        self._cause, self._reason, self._unattended = cause, reason, unattended
        self._deadline = time.monotonic() + seconds
        self._said: set[str] = set()
        self._stopped_system_job = False

    def run(self, still_wanted: Callable[[], bool], may_stop: bool = True) -> None:
        """Without `may_stop` it only makes sure that no work is there, or can still be placed."""
        try:
            self._await_servers(still_wanted)
            quiet_from = time.monotonic() + _LATE_PLACEMENTS
            while True:
                _require(still_wanted)
                quiet = time.monotonic() >= quiet_from
                if self._advance(may_stop) and quiet:
                    return
                time.sleep(_POLL)
        finally:
            if self._stopped_system_job:
                with suppress(StateError), self._local.store.edit_intent() as intent:
                    intent.evaluation_asked = time.time()

    def _await_servers(self, still_wanted: Callable[[], bool]) -> None:
        """An allocation that is stopped sooner would be placed on the same device again."""
        deadline = time.monotonic() + _SERVER_WAIT
        while any(grant.uuid in self._uuids for grant in self._node.view().schedulable()):
            _require(still_wanted)
            self._say("Waiting for the servers to stop placing work there")
            if time.monotonic() > deadline:
                raise RefusedError(
                    "the servers still offer the GPU, so nothing was stopped. Check that the "
                    f"plugin is running, with state_dir {self._local.store.folder}"
                )
            time.sleep(_POLL)

    def _advance(self, may_stop: bool) -> bool:
        """Stop what is due. True when nothing is left."""
        late = time.monotonic() - self._deadline
        try:
            remaining = users_of(self._node, self._uuids)
            if remaining and not may_stop:
                raise BusyError(f"{remaining[0]} was placed there meanwhile")
            if remaining and late > _EXIT_WAIT:
                raise RefusedError(f"{', '.join(map(str, remaining))} would not end")
            self._stop_due(remaining, overdue=late >= 0)
        except NomadError as error:
            if late > _SERVER_WAIT or error.status == 403:
                raise
            self._say(f"Trying again: {error}")
            return False
        return not remaining

    def _stop_due(self, remaining: Sequence[Allocation], overdue: bool) -> None:
        services = [each for each in remaining if each.stoppable and each.kind == "service"]
        for _, members in groupby(sorted(services, key=_group_key), _group_key):
            self._move_service(list(members), overdue)
        due = drain_pace.others_due(remaining, overdue and not (self._unattended and services))
        for allocation in remaining:
            if allocation in due:
                self._stop(allocation, overdue)
            elif allocation.stoppable and allocation.kind in ("batch", "sysbatch"):
                self._say(f"Waiting for {allocation} to finish")

    def _move_service(self, leaving: Sequence[Allocation], overdue: bool) -> None:
        first = leaving[0]
        if overdue and not self._unattended:
            for allocation in leaving:
                self._stop(allocation, overdue)
            return
        ids = {allocation.id for allocation in leaving}

        def room() -> int:
            group = self._node.group_of(first)
            if self._unattended and (unplaced := drain_pace.unplaced(group, first.group_count)):
                if overdue:
                    raise RefusedError(f"the replacement for {unplaced[0]} cannot be placed")
                return 0
            return drain_pace.service_room(group, ids, first.max_parallel, overdue)

        if room() <= 0:
            self._say(f"Waiting for earlier replacements before moving {first}")
            return
        with self._node.turn_to_move(first.namespace) as our_turn:
            for allocation in leaving[: max(room(), 0) if our_turn else 0]:
                self._stop(allocation, overdue)

    def _stop(self, allocation: Allocation, overdue: bool) -> None:
        reason = self._reason + ", at the deadline" * overdue
        self._local.stop(self._node, allocation, self._cause, reason)
        self._stopped_system_job |= allocation.is_system
        outcome = "does not rerun sysbatch" if allocation.kind == "sysbatch" else "will replace it"
        self._say(f"Stopped {allocation}; Nomad {outcome}")

    def _say(self, progress: str) -> None:
        if progress not in self._said:
            self._said.add(progress)
            self._local.report(progress)


def _require(still_wanted: Callable[[], bool]) -> None:
    if not still_wanted():
        raise RefusedError("it was called off meanwhile, so nothing more was stopped")


def _group_key(allocation: Allocation) -> tuple[str, str, str]:
    return allocation.namespace, allocation.job, allocation.group
