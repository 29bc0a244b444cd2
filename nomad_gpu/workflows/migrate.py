"""Moves every allocation off some devices, which the caller has already taken out of service."""

import time
from collections.abc import Callable, Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import groupby

from nomad_gpu.core import drain_pace
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.requests import Source
from nomad_gpu.errors import BusyError, NomadError, RefusedError, StateError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows.local_node import LocalNode, NomadAccessResult

STEP_PERIOD = 0.5
_SERVER_WAIT = 60.0  # a change usually takes 5 to 10 s
_LATE_PLACEMENTS = 2.0  # a scheduler that started before the change may still place work
_EXIT_WAIT = 300.0  # past the deadline, for stopped tasks to use their kill_timeout


@dataclass(frozen=True)
class DrainOptions:
    """Why allocations are moved, and how hard to press."""

    cause: Cause
    reason: str
    seconds: float  # until whatever is left is stopped
    asked_by: Source | None = None
    unattended: bool = False  # give up, rather than leave a service shorter than it already is
    may_stop: bool = True  # if not, only make sure that no work is there, or can still be placed


class Migration:
    """The move of the allocations off some devices.

    Either `run` it, or `step` it until it is done and then `close` it.
    """

    def __init__(
        self,
        local: LocalNode,
        node: NomadNode,
        uuids: Collection[str],
        options: DrainOptions,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self._local, self._node, self._uuids, self._options = local, node, uuids, options
        self._monotonic = monotonic
        self._began_at = monotonic()
        self._withdrawn_at: float | None = None  # when the servers stopped offering the devices
        self._said: set[str] = set()
        self._stopped_system_job = False

    def run(self, still_wanted: Callable[[], bool]) -> None:
        with closing(self):
            while still_wanted():
                if self.step():
                    return
                time.sleep(STEP_PERIOD)
        raise RefusedError(
            "the cordon or the layout that this was for has since been lifted or changed, "
            "so nothing more was stopped"
        )

    def step(self) -> bool:
        """Stops what is due. True once nothing is left, and nothing more can be placed."""
        if self._withdrawn_at is None:
            if self._is_still_offered():
                return False
            self._withdrawn_at = self._monotonic()
        is_quiet = self._monotonic() >= self._withdrawn_at + _LATE_PLACEMENTS
        return self._stop_what_is_due() and is_quiet

    def close(self) -> None:
        """Has Nomad replace the system jobs that were stopped, which it would not do unasked."""
        if self._stopped_system_job:
            with suppress(StateError), self._local.store.edit_intent() as intent:
                intent.evaluation_asked = time.time()

    def _is_still_offered(self) -> bool:
        """Whether an allocation that was stopped now could be placed on the same device again."""
        if not any(grant.uuid in self._uuids for grant in self._node.view().schedulable()):
            return False
        self._say("Waiting for the servers to stop placing work there")
        if self._monotonic() > self._began_at + _SERVER_WAIT:
            raise RefusedError(
                "the servers still offer the GPU, so nothing was stopped",
                fix=f"check that the plugin is running, with state_dir {self._local.store.folder}",
            )
        return True

    def _stop_what_is_due(self) -> bool:
        """True when nothing is left."""
        late = self._monotonic() - self._began_at - self._options.seconds
        try:
            remaining = NomadAccessResult(self._node).users_of(self._uuids)
            if remaining and not self._options.may_stop:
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
        may_yet_give_up = self._options.unattended and bool(services)
        due = drain_pace.others_due(remaining, overdue and not may_yet_give_up)
        for allocation in remaining:
            if allocation in due:
                self._stop(allocation, overdue)
            elif allocation.stoppable and allocation.kind in ("batch", "sysbatch"):
                self._say(f"Waiting for {allocation} to finish")

    def _move_service(self, leaving: Sequence[Allocation], overdue: bool) -> None:
        if overdue and not self._options.unattended:
            for allocation in leaving:
                self._stop(allocation, overdue)
        elif self._room(leaving, overdue) <= 0:
            self._say(f"Waiting for earlier replacements before moving {leaving[0]}")
        else:
            with self._node.turn_to_move(leaving[0].namespace) as is_our_turn:
                if is_our_turn:  # counted again, since another node may just have had its turn
                    for allocation in leaving[: max(self._room(leaving, overdue), 0)]:
                        self._stop(allocation, overdue)

    def _room(self, leaving: Sequence[Allocation], overdue: bool) -> int:
        """How many more of one task group's allocations may stop now."""
        first = leaving[0]
        group = self._node.group_of(first)
        if self._options.unattended and (unplaced := drain_pace.unplaced(group, first.group_count)):
            if overdue:
                raise RefusedError(f"the replacement for {unplaced[0]} cannot be placed")
            return 0
        ids = {allocation.id for allocation in leaving}
        return drain_pace.service_room(group, ids, first.max_parallel, overdue)

    def _stop(self, allocation: Allocation, overdue: bool) -> None:
        options = self._options
        reason = f"{options.reason}, at the deadline" if overdue else options.reason
        self._local.stop(self._node, allocation, options.cause, reason, options.asked_by)
        if allocation.is_system:
            self._stopped_system_job = True
        outcome = "does not rerun sysbatch" if allocation.kind == "sysbatch" else "will replace it"
        self._say(f"Stopped {allocation}; Nomad {outcome}")

    def _say(self, progress: str) -> None:
        if progress not in self._said:
            self._said.add(progress)
            self._local.report(progress)


def _group_key(allocation: Allocation) -> tuple[str, str, str]:
    return allocation.namespace, allocation.job, allocation.group
