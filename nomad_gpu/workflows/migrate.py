"""Moves every allocation off some devices, which the caller has already taken out of service."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from nomad_gpu.backoff import Backoff
from nomad_gpu.cluster.deadline import TO_STOP_IT
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.errors import BusyError, CalledOffError, NomadError, OverdueError, RefusedError
from nomad_gpu.nomad.node import NomadNode
from nomad_gpu.workflows import stops
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.service_moves import Policy, ServiceMoves

_PAUSES = Backoff(0.5, 3.0, growth=1.2)  # between steps, while nothing moves
_PAUSE_PER_ALLOCATION = 0.03  # for each that a step has read, which keeps that to some 50 kB/s
_SERVER_WAIT = 60.0  # a change usually takes 5 to 10 s
LATE_PLACEMENTS = 2.0  # a scheduler that started before the change may still place work
_EXIT_MARGIN = 300.0  # beyond what a stopped allocation's job allows it for ending
_LAST_RETRIES = 60.0  # for errors at or past the deadline


class Migration:
    """The move of the allocations off some devices. Either `run` it, or `step` it until it is done.

    It reads the node's whole list of allocations only at its start and its end.
    """

    def __init__(
        self,
        local: LocalNode,
        node: NomadNode,
        uuids: Collection[str],
        order: stops.Order,
        policy: Policy,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.pause = _PAUSES.first  # until the next step
        self._local, self._node, self._uuids = local, node, uuids
        self._order, self._policy, self._monotonic = order, policy, monotonic
        self._waits: list[str] = []  # what the latest step found it has to wait for
        self._deadline = monotonic() + policy.deadline.seconds
        self._answering_since = monotonic()  # of Nomad, with no error
        self._failing_since: float | None = None
        self._withdrawn_at: float | None = None  # when the servers stopped offering the devices
        self._remaining: list[Allocation] = []
        self._ending_since: dict[str, float] = {}  # by allocation id
        self._sent: set[str] = set()  # the ids of those that we have tried to stop
        self._hurried: set[str] = set()
        self._announced: set[str] = set()
        self._said: set[str] = set()
        is_fault = order.cause is Cause.FAULT
        self._services = ServiceMoves(node, policy, is_fault, self._stop, monotonic)

    def run(self, on_waiting: Callable[[str], None]) -> None:
        """Steps until it is done. `on_waiting` is told what holds it up."""
        while not self.step():
            if self._waits:
                on_waiting(self._waits[0])
            time.sleep(self.pause)

    def step(self) -> bool:
        """Stops what is due. True once nothing is left, and nothing more can be placed."""
        before, self._waits = self._remaining, []
        try:
            is_done = self._advance()
            for what in self._waits:
                self._say(f"Waiting for {what}")
            self._failing_since = None
        except NomadError as error:
            self._bear(error)
            is_done = False
        if self._withdrawn_at is not None:
            is_moving = self._remaining != before or not self._remaining
            pause = _PAUSES.first if is_moving else _PAUSES.after(self.pause)
            read = len(self._remaining) + self._services.size
            self.pause = max(pause, read * _PAUSE_PER_ALLOCATION)
            if not self._is_overdue:
                self.pause = min(self.pause, self._deadline - self._monotonic())
        return is_done

    def _bear(self, error: NomadError) -> None:
        """Raises the error, unless it may pass and there is time for that."""
        now = self._answering_since = self._monotonic()
        if self._failing_since is None:
            self._failing_since = now
        if not error.is_transient or now > max(self._deadline, self._failing_since + _LAST_RETRIES):
            raise error
        self._say(f"Trying again: {error}")
        self._waits = ["Nomad's API to answer"]

    def _advance(self) -> bool:
        if not self._order.still_wanted():
            raise CalledOffError
        if not self._is_withdrawn():
            return False
        stops.settle(self._local.store, self._node)
        self._follow()
        if not self._remaining:
            return True
        if not self._policy.may_stop:
            raise BusyError(f"{self._remaining[0]} was placed there meanwhile")
        self._waits = self._stop_what_is_due()
        self._watch_exits()  # second, so that one which hangs shields no other from the deadline
        return False

    def _is_withdrawn(self) -> bool:
        """Whether a replacement can no longer be placed on the same devices."""
        if self._withdrawn_at is not None:
            return self._monotonic() >= self._withdrawn_at + LATE_PLACEMENTS
        if not any(grant.uuid in self._uuids for grant in self._node.view().schedulable()):
            self._withdrawn_at = self._monotonic()
        elif self._monotonic() <= self._answering_since + _SERVER_WAIT:
            self._waits = ["the servers to stop placing work there"]
        else:
            raise RefusedError(
                "the servers still offer the GPU, so nothing was stopped",
                fix=f"check that the plugin is running, with state_dir {self._local.store.folder}",
            )
        return False

    def _follow(self) -> None:
        """Brings the list of what remains up to date. Only the leader can say that it is empty."""
        current = [self._refreshed(allocation) for allocation in self._remaining]
        for allocation in current:
            if allocation.id in self._sent and allocation.moved:  # the answer may have been lost
                self._announce(allocation)
        remaining = [each for each in current if each.alive]
        if not remaining:
            remaining = [a for a in self._node.allocations() if a.alive and a.uses(self._uuids)]
        self._remaining = remaining

    def _refreshed(self, allocation: Allocation) -> Allocation:
        stale = not self._is_overdue  # past the deadline, an old answer could fail the run
        now = self._node.status_of(allocation.id, allocation.namespace, stale)
        if now is None:
            return replace(allocation, alive=False)
        moved = allocation.moved or now.moved
        return replace(
            allocation,
            alive=now.alive,
            wanted=now.wanted,
            moved=moved,
            judged=now.judged,
            has_failed=now.has_failed,
        )

    @property
    def _is_overdue(self) -> bool:
        return self._monotonic() >= self._deadline

    def _watch_exits(self) -> None:
        """Raises for an allocation that is still there long after it was stopped."""
        now = self._monotonic()
        for allocation in (each for each in self._remaining if not each.stoppable):
            since = self._ending_since.setdefault(allocation.id, now)
            if self._is_overdue and now > since + allocation.exit_seconds + _EXIT_MARGIN:
                if allocation.has_failed:
                    raise OverdueError(
                        f"{allocation} has failed, and its poststop task is still running",
                        fix="try again when that has ended, since Nomad does not stop one",
                    )
                raise RefusedError(f"{allocation} would not end")
            is_delayed = not (allocation.has_failed or allocation.id in self._sent | self._hurried)
            if self._order.skip_delay and is_delayed:  # another's stop, with a shutdown_delay
                self._node.stop(allocation, skip_delay=True)
                self._hurried.add(allocation.id)

    def _stop_what_is_due(self) -> list[str]:
        """Services go first and at their own pace, batch work finishes, and system jobs go last.

        Returns what is being waited for.
        """
        remaining, overdue, policy = self._remaining, self._is_overdue, self._policy
        stoppable = [each for each in remaining if each.stoppable]
        batch = [each for each in stoppable if each.is_batch]
        waits = [_its_end(each) for each in remaining if not each.stoppable]
        if overdue and (forced := [each for each in stoppable if policy.deadline.forces(each)]):
            if policy.deadline.seconds:
                self._say("The deadline has passed: stopping what is left, with room for it or not")
            # One that gets only one try takes its place first, since the others can wait for room.
            one_try = [each for each in forced if self._has_one_try(each)]
            for allocation in one_try:
                self._stop(allocation)
                stops.await_scheduler(self._node, allocation)
            others = [each for each in forced if each not in one_try]
            for allocation in sorted(others, key=lambda each: (each.is_system, each.is_batch)):
                self._stop(allocation)
            return waits
        if overdue and batch:
            other_way = "or raise drain_deadline" if policy.unattended else TO_STOP_IT
            raise OverdueError(
                f"{batch[0]} had not finished by the deadline, and was left running",
                fix=f"try again when it has, {other_way}",
            )
        waits = self._services.step(remaining, overdue, self._sent) + waits
        if all(each.is_system for each in remaining):
            for allocation in stoppable:
                self._stop(allocation)
        return [f"{each} to finish" for each in batch] + waits

    def _has_one_try(self, allocation: Allocation) -> bool:
        with suppress(NomadError):  # at the deadline, not to know holds up no stop
            return self._node.deployment_problem(allocation) is not None
        return False

    def _stop(self, allocation: Allocation) -> None:
        order = self._order
        if self._is_overdue and self._policy.deadline.forces(allocation):
            order = replace(order, reason=f"{order.reason}, at the deadline")
        self._sent.add(allocation.id)
        if stops.stop(self._local.store, self._node, allocation, order):
            self._remaining = [
                replace(each, moved=True) if each.id == allocation.id else each
                for each in self._remaining
            ]
            with suppress(NomadError):  # the stop stands, and the next step announces it
                self._announce(allocation)

    def _announce(self, allocation: Allocation) -> None:
        if allocation.id in self._announced:
            return
        outcome = "Nomad will replace it"
        if allocation.kind == "sysbatch":
            outcome = "Nomad does not rerun sysbatch"
        elif allocation.kind == "batch" and self._node.lost_batch_problem:
            outcome = "Nomad will replace it only if there is room now"
        elif problem := self._node.deployment_problem(allocation):
            outcome = stops.only_one_try(problem)
        self._announced.add(allocation.id)
        self._say(f"Stopped {allocation}; {outcome}")

    def _say(self, progress: str) -> None:
        if progress not in self._said:
            self._said.add(progress)
            self._local.report(progress)


def _its_end(allocation: Allocation) -> str:
    """What is waited for, of an allocation that is not ours to stop."""
    if allocation.has_failed:
        return f"the last tasks of {allocation}, which has failed, to end"
    return f"{allocation} to end"
