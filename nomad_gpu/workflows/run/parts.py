"""Stays with a job that has a part on each of several nodes, which succeed or fail together.

The parts that have met each other make up one *start*. If Nomad stops any of them, the job begins
again as a whole, since the others cannot go on without it.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad.own_job import Attempt
from nomad_gpu.workflows.run.ending import Ending, ending_of, why_not_started
from nomad_gpu.workflows.run.follow import Follower
from nomad_gpu.workflows.run.output import MarkedLines, Output
from nomad_gpu.workflows.run.submit import Prepared

_PAUSE = 0.5
_STOPPED_TOGETHER = 10.0  # seconds within which the nodes stop all the parts that they preempt
_NO_SERVICES = (
    "cannot yet read the list of the parts from Nomad's service discovery. If that lasts, see its "
    "agent's log: one cause is an https NOMAD_ADDR in the agent's own environment"
)


class PartsFollower(Follower):
    """Follows every part. `writers` are by the name of the stream."""

    def __init__(
        self,
        prepared: Prepared,
        say: Callable[[str], None],
        writers: Mapping[str, Callable[[bytes], None]],
    ) -> None:
        super().__init__(prepared, say)
        self._writers = writers
        self._outputs: dict[str, tuple[Output, list[MarkedLines]]] = {}  # by allocation
        self._copied: set[str] = set()  # the allocations whose output is at its end
        self._past: set[str] = set()  # those of earlier starts
        self._is_busy = False  # there was output at the last look

    @property
    def is_whole(self) -> bool:
        """Whether no output was missed."""
        return all(output.is_whole for output, _ in self._outputs.values())

    def await_end(self) -> Ending:
        """Copies output until every part has succeeded, or until one has not."""
        wish = self._prepared.wish
        while True:
            attempts = self._look()
            if broken := next((e for e in attempts if _has_broken_off(e)), None):
                if self._retry.ask(self._job.standing).Stop:
                    self.copy_last_output()
                    return Ending(1, "it was stopped")
                self._start_again(broken)
                continue
            parts = [each for each in attempts if each.is_wanted and each.ClientStatus != "lost"]
            ended = sorted((e for e in parts if e.has_ended), key=lambda each: each.ModifyIndex)
            for part in ended:
                ending = ending_of(part, wish) if part.started_at else None
                status, remark = ending or Ending(1, why_not_started(part))
                if status:
                    why = f"part {part.rank} has failed: {remark or f'it exited with {status}'}"
                    self._retry.ask(self._job.stop)
                    self.copy_last_output()
                    return Ending(status, f"{why}. The other parts are stopped")
            if len(ended) == wish.nodes:
                return Ending(0)
            if len(parts) < wish.nodes:
                self._tend_the_wait()

    def copy_last_output(self) -> None:
        """Copies the rest of the output of a job that has been stopped."""
        while any(_is_heard_from(each) for each in self._look()):
            pass

    def _look(self) -> list[Attempt]:
        """The allocations since the last start that broke off, once their news is passed on."""
        attempts = self._latest(0 if self._is_busy else _PAUSE)
        if not self._outputs.keys() - self._copied <= {each.ID for each in attempts}:
            raise RefusedError("the job was purged")
        self._is_busy = False
        for each in (each for each in attempts if each.ID not in self._copied):
            if each.started_at:
                self._copy(each)
            else:
                self._say_driver_events(each)
                if any(event.Type == "Template" for event in each.meeting.Events or ()):
                    self._say_once(f"{each.NodeName} {_NO_SERVICES}")
        return [each for each in attempts if each.ID not in self._past]

    def _copy(self, part: Attempt) -> None:
        if part.ID not in self._outputs:
            self._say(f"part {part.rank} started on {part.NodeName}, as allocation {part.ID[:8]}")
            for port, address in self._addresses(part).items():
                self._say(f"port {port} of part {part.rank} is at {address}")
            marked = {name: MarkedLines(f"[{part.rank}] ", w) for name, w in self._writers.items()}
            writers = {name: each.write for name, each in marked.items()}
            self._outputs[part.ID] = Output(self._job, part, writers, self._say), [*marked.values()]
        output, streams = self._outputs[part.ID]
        if part.has_ended:
            self._copy_rest(part, output)
            self._copied.add(part.ID)
            for stream in streams:
                stream.finish()
        elif part.ClientStatus == "unknown":
            self._say_once(f"{part.NodeName} has fallen silent; waiting, and Ctrl-C gives up")
        else:
            with suppress(NomadError):  # it is read from the same place at the next look
                self._is_busy |= output.copy()

    def _addresses(self, part: Attempt) -> dict[int, str]:
        wanted = {port.inside for port in self._prepared.wish.ports}
        found = self._retry.ask(lambda: self._job.addresses(part)) if wanted else {}
        return {port: address for port, address in found.items() if port in wanted}

    def _start_again(self, broken: Attempt) -> None:
        """Has every part of a start replaced, if Nomad is not doing that already."""
        why = broken.DesiredDescription or f"{broken.NodeName} has lost it"
        if not broken.is_wanted and (stop := self._reported_stop(broken)):
            why = stop.reason
        self._say(f"part {broken.rank} was stopped ({why}), so the job starts again as a whole")
        deadline = time.monotonic() + _STOPPED_TOGETHER
        attempts = self._look()
        while not self._are_all_stopped(attempts) and time.monotonic() < deadline:
            attempts = self._look()
        if self._are_all_stopped(attempts):
            self._past |= {each.ID for each in attempts if not each.is_wanted}
        elif not self._retry.ask(self._job.standing).Stop:
            self._retry.ask(self._job.stop)
            while any(_is_heard_from(e) or _is_yet_to_be_stopped(e) for e in attempts):
                attempts = self._look()
            self._past |= {each.ID for each in attempts}
            self._retry.ask(self._prepared.submit)
        self._begin_wait()

    def _are_all_stopped(self, attempts: Sequence[Attempt]) -> bool:
        """Whether Nomad has stopped a part of every rank, and no other has got past the meeting."""
        ranks = {each.rank for each in attempts if each.has_met and not each.is_wanted}
        goes_on = any(each.has_met and each.is_wanted for each in attempts)
        return len(ranks) == self._prepared.wish.nodes and not goes_on

    def _keep_in_queue(self) -> None:
        """Raises RefusedError if someone has stopped the job, and queues it again if Nomad has."""
        standing = self._retry.ask(self._job.standing)
        if standing.Stop:
            raise RefusedError("the job was stopped before it had started")
        attempts = self._retry.ask(lambda: self._job.attempts(0, 0)).value
        is_dropped = not any(e.is_wanted and e.ID not in self._past for e in attempts)
        if standing.Status == "dead" and attempts and is_dropped:  # as by a node's drain
            self._retry.ask(self._job.stop)
            self._prepared.submit()


def _has_broken_off(part: Attempt) -> bool:
    """Whether a part that the others count on has been stopped, or lost with its node."""
    return part.has_met and (not part.is_wanted or part.was_cut_off or part.ClientStatus == "lost")


def _is_heard_from(part: Attempt) -> bool:
    """Whether more output can be expected of a part."""
    return bool(part.started_at) and not part.has_ended and part.ClientStatus != "unknown"


def _is_yet_to_be_stopped(part: Attempt) -> bool:
    return part.is_wanted and not part.has_ended and part.ClientStatus != "unknown"
