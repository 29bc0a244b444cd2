"""Stays with a job: says why it waits, copies its output, and finds out how it ended.

An allocation that is stopped before its task starts is followed to its replacement. Once a task has
started, no other is to run, since its output would follow the first one's as if it were more. The
exception is one that nomad-gpu has preempted, which is followed to its next start.
"""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.core.allocations import Allocation, Cause
from nomad_gpu.core.on_demand.messages import State
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad.http import Watched
from nomad_gpu.nomad.own_job import Attempt
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.state.history import Entry
from nomad_gpu.waiting import Retry, in_a_thread, wait_for
from nomad_gpu.workflows.remote.stop_reasons import reported_stop
from nomad_gpu.workflows.reports.queue import WaitingGroup, read_queue
from nomad_gpu.workflows.run.ending import why_not_started
from nomad_gpu.workflows.run.output import Output
from nomad_gpu.workflows.run.submit import Prepared, read_nodes

_LONGEST_QUERY = 30.0  # a purge may not wake one
_QUEUE_PAUSES = 1.0, 60.0  # the shortest and the longest between two readings, like the next
_OUTPUT_PAUSES = 0.05, 2.0
_PAUSE_PER_WAIT = 0.25  # a pause is this part of the time for which nothing has happened
_LONGEST_SCHEDULING = 5.0
_MOST_CHANGES = 10  # of the request of a job that is not followed
_PASSED_OVER = State.NO_ROOM, State.KEEPING_ROOM, State.BACKED_OFF  # by the planner, for now
_LAST_FLUSH = 0.2  # Nomad writes a task's output to its file every 0.1 s
_LONGEST_LAST_READ = 60.0
_GLITCH = 5.0  # output that cannot be read for no longer is not worth a message


class Follower:
    """Follows one job. It bears with any outage of Nomad's, since the job runs on meanwhile."""

    def __init__(self, prepared: Prepared, say: Callable[[str], None]) -> None:
        self._prepared, self._job, self._say = prepared, prepared.job, say
        self._retry = Retry(math.inf, say, has_answered=True)
        self._said: set[str] = set()
        self._seen_stops: set[str] = set()  # the ids of allocations, like the next
        self._preempted: set[str] = set()
        self._queue = QueueReader(self._job.http)
        self._attempts = Watched[list[Attempt]]([], 0, 0)
        self._query = in_a_thread(self._next)
        self._begin_wait()

    def settle(self) -> None:
        """Stays only until Nomad has placed the job, or until no other request would serve it."""
        with suppress(NomadError):  # the job is no worse off without it
            for _ in range(_MOST_CHANGES):
                is_scheduled = wait_for(self._job.is_scheduled, _LONGEST_SCHEDULING)
                if not (is_scheduled and self._is_waiting()):
                    return
                if not self._change_request(read_nodes(self._job.http, self._prepared.wish).nodes):
                    return

    def await_start(self) -> Attempt:
        """The allocation whose task has started. Raises RefusedError if none ever will."""
        while True:
            attempts = self._current(self._latest(self._next_look - time.monotonic()))
            if started := [each for each in attempts if each.started_at]:
                return started[0]
            placed = next((e for e in attempts if e.is_wanted and e.ClientStatus != "lost"), None)
            if placed and placed.has_ended:
                raise RefusedError(why_not_started(placed))
            if placed:
                self._say_driver_events(placed)
            self._tend_the_wait(is_placed=bool(placed))

    def _begin_wait(self) -> None:
        self._waits_since, self._why = time.monotonic(), ""
        self._next_look = self._waits_since + _QUEUE_PAUSES[0]

    def _tend_the_wait(self, is_placed: bool = False) -> None:
        """If a look is due, keeps a job that has no place in the queue, and says why it waits."""
        if time.monotonic() < self._next_look:
            return
        if not is_placed:
            self._keep_in_queue()
            if (why := self._look_at_queue()) and why != self._why:
                self._why = why
                self._say(why)
        self._next_look = time.monotonic() + _pause(self._waits_since, _QUEUE_PAUSES)

    def _say_driver_events(self, attempt: Attempt) -> None:
        for event in (*(attempt.meeting.Events or ()), *attempt.events):
            if event.Type == "Driver":  # such as the pull of an image
                self._say_once(event.DisplayMessage)

    def copy_output(self, attempt: Attempt, output: Output) -> Attempt:
        """Copies output until the allocation ends, and returns it as it is then."""
        heard_at = read_at = time.monotonic()
        attempt = self.refreshed(attempt, 0)
        while not attempt.has_ended:
            pause = _pause(heard_at, _OUTPUT_PAUSES)
            try:
                if attempt.ClientStatus != "unknown" and output.copy():
                    heard_at, pause = time.monotonic(), 0.0
                read_at = time.monotonic()
            except NomadError as error:
                if time.monotonic() > read_at + _GLITCH:
                    self._say_once(f"its output cannot be read for now: {error}")
            attempt = self.refreshed(attempt, pause)
        self._copy_rest(attempt, output)
        return attempt

    def _copy_rest(self, attempt: Attempt, output: Output) -> None:
        """Copies the last output of an allocation that has ended."""
        if attempt.ClientStatus != "lost":
            time.sleep(_LAST_FLUSH)
            try:
                while Retry(_LONGEST_LAST_READ, has_answered=True).ask(output.copy):
                    pass
            except NomadError as error:
                output.is_whole = False
                self._say(f"the rest of its output cannot be read: {error}")

    def refreshed(self, attempt: Attempt, seconds: float) -> Attempt:
        """The allocation that has started, after waiting up to that long for news."""
        now = next((each for each in self._latest(seconds) if each.ID == attempt.ID), None)
        if now is None:
            raise RefusedError("the job was purged")
        if (now.was_cut_off or not now.is_wanted) and now.ID not in self._seen_stops:
            self._stop_replacement(now)
        if now.ClientStatus == "unknown" != attempt.ClientStatus:
            self._say(f"{now.NodeName} has fallen silent; waiting for it, and Ctrl-C gives up")
        return now

    def runs_again(self, attempt: Attempt) -> bool:
        """Whether an allocation was preempted, so that the command is to start afresh."""
        return attempt.ID in self._preempted

    def _current(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        return [each for each in attempts if not self.runs_again(each)]

    def _stop_replacement(self, attempt: Attempt) -> None:
        self._seen_stops.add(attempt.ID)
        job = self._job
        if self._retry.ask(job.standing).Stop:
            return
        if attempt.was_cut_off:
            self._retry.ask(job.stop)
            self._say("Nomad would start the command afresh, so the job is stopped")
            return
        stop = self._reported_stop(attempt)
        can_restart = bool(self._prepared.wish.command)  # a shell has nothing to begin again
        if stop and stop.evidence.get("cause") == Cause.PREEMPTION.value and can_restart:
            self._preempted.add(attempt.ID)
            self._say(f"it was {stop.reason}, and will run again from its beginning")
            self._begin_wait()
            return
        self._retry.ask(job.stop)
        why = stop.reason if stop else attempt.DesiredDescription
        self._say(f"Nomad has stopped it ({why}), and it is not run again")

    def _reported_stop(self, attempt: Attempt) -> Entry | None:
        job = self._job
        allocation = Allocation(attempt.ID, job.namespace, job.id, "", "", node=attempt.NodeID)
        return self._retry.ask(partial(reported_stop, job.http, allocation))

    def _keep_in_queue(self) -> None:
        """Raises RefusedError if someone has stopped the job, and queues it again if Nomad has.

        Nomad 1.11 does not replace a batch allocation that a node's drain has stopped.
        """
        standing = self._retry.ask(self._job.standing)
        if not standing.Stop and standing.Status != "dead":
            return
        attempts = self._current(self._retry.ask(partial(self._job.attempts, 0, 0)).value)
        if any(each.started_at for each in attempts):  # as the blocking query is about to say
            return
        if standing.Stop:
            raise RefusedError("the job was stopped before it had started")
        if attempts and all(each.has_ended and not each.is_wanted for each in attempts):
            self._say("it was moved off its node before it had started, and is queued again")
            self._retry.ask(self._job.stop)  # so that the same job counts as a new version
            self._prepared.submit()

    def _look_at_queue(self) -> str:
        """Changes the job's request if that helps, and otherwise returns why it waits."""
        with suppress(NomadError):  # the job is no worse off without it
            report = read_queue(self._job.http, self._job.namespace, self._queue)
            for each in (each for each in report.waiting if each.job == self._job.id):
                nodes = read_nodes(self._job.http, self._prepared.wish).nodes
                may_make = report.planner is not None and each.state not in _PASSED_OVER
                if not self._change_request(nodes, may_make):
                    return self._why_waiting(each, nodes)
        return ""

    def _change_request(self, nodes: Sequence[Node], may_make: bool = True) -> bool:
        """Gives a job that waits a better request, and returns whether there was one."""
        better = self._prepared.better(nodes, may_make)
        if better is None or not self._is_waiting():  # Nomad would replace what it has just placed
            return False
        better.submit()
        self._prepared = better
        self._say(f"other GPUs suit it now, so it asks for {better.choice.described(better.wish)}")
        return True

    def _is_waiting(self) -> bool:
        if self._job.standing().Stop:
            return False
        attempts = self._current(self._job.attempts(0, 0).value)
        return not any(each.is_wanted or each.started_at for each in attempts)

    def _why_waiting(self, waiting: WaitingGroup, nodes: Sequence[Node]) -> str:
        place = f"number {waiting.position} in the queue" if waiting.position else "waiting"
        if waiting.state in (State.UNPLANNED, State.UNSUITED):  # not the planner's to serve
            ask = self._prepared.choice.ask(self._prepared.wish)
            return f"{place}: {Draft(nodes).place(ask).refusal or waiting.status}"
        return f"{place}: {waiting.status}"

    def _latest(self, seconds: float) -> list[Attempt]:
        """The allocations, the oldest first, after waiting up to that long for news."""
        if wait([self._query], max(seconds, 0)).done:
            self._attempts = self._query.result()
            self._query = in_a_thread(self._next)
        return sorted(self._attempts.value, key=lambda each: each.CreateIndex)

    def _next(self) -> Watched[list[Attempt]]:
        return self._retry.ask(partial(self._job.attempts, self._attempts.index, _LONGEST_QUERY))

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)


def _pause(since: float, limits: tuple[float, float]) -> float:
    shortest, longest = limits
    return min(max((time.monotonic() - since) * _PAUSE_PER_WAIT, shortest), longest)
