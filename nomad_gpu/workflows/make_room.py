"""Asks for the moves that make room for a waiting job, and watches them.

It stops nothing itself. The planner and the nodes act on its request for as long as it keeps
writing that, and move no allocation that the request does not name.
"""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from nomad_gpu.cluster.explain.in_the_way import InTheWay, command_for
from nomad_gpu.cluster.room.advice import Blocker, Fate
from nomad_gpu.core.on_demand.messages import ROOM_REQUEST_LASTS, ROOM_REQUESTS, RoomRequest
from nomad_gpu.errors import ForbiddenError, NomadError, NotFoundError, RefusedError
from nomad_gpu.nomad.allocation_answer import AllocationAnswer
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.jobs import job_path, read_job
from nomad_gpu.nomad.queue import is_queued
from nomad_gpu.nomad.variables import ROOT, Variables
from nomad_gpu.text import span
from nomad_gpu.waiting import Retry
from nomad_gpu.workflows.cluster.board import read_board_for
from nomad_gpu.workflows.cluster.card_reports import read_report
from nomad_gpu.workflows.cluster.room_plan import OPERATOR_FIX, RoomPlan

_STARTED = ("running", "complete")
_PAUSE = 2.0  # between two looks, at each of which the request is written again
_LONGEST_OUTAGE = 60.0
_FIRST_MOVE_WITHIN = 300.0
_NEXT_STEP_WITHIN = 1200.0  # a node lets a service take 15 minutes to be found healthy
_STARTS_WITHIN = 90.0  # of the last move, after which the job is left to the planner


@dataclass
class RoomOutcome:
    """What `make-room` has found and done. The fields are JSON output."""

    job: str
    namespace: str
    changed: bool = False  # it has asked for moves, so some may have been made
    error: str | None = None
    in_the_way: InTheWay | None = None
    moved: list[str] = field(default_factory=list)  # the ids of the allocations that were stopped
    running: bool = False  # the job has started in the room
    warnings: list[str] = field(default_factory=list)


def require_right_to_ask(http: NomadHttp) -> None:
    """Raises RefusedError unless the token may write a request, and remove it."""
    variables, path = Variables(http), _new_path()
    try:
        variables.delete(path)  # first, so that nothing is written that could not be removed
        try:
            variables.write(path, None)
        finally:
            variables.delete(path)
    except ForbiddenError:
        cause = f"the token may not write and destroy the variables {ROOT}{ROOM_REQUESTS}*"
        raise RefusedError(cause, fix=OPERATOR_FIX) from None


def _new_path() -> str:
    return ROOM_REQUESTS + secrets.token_hex(8)


class RoomMaker:
    """One run of a plan. It keeps `outcome` up to date, and says each step once."""

    def __init__(
        self,
        http: NomadHttp,
        plan: RoomPlan,
        outcome: RoomOutcome,
        say: Callable[[str], None],
        monotonic: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._http, self._variables, self._outcome = http, Variables(http), outcome
        self._say, self._monotonic, self._sleep = say, monotonic, sleep
        self._advice, self._job = plan.advice, plan.advice.job
        self._moving = plan.advice.with_fate(Fate.MOVES)
        holders = [each for each in plan.in_the_way.holders if each.fate is Fate.MOVES]
        self._request = RoomRequest(
            self._job.namespace,
            self._job.id,
            tuple(each.allocation for each in holders),
            tuple(each.allocation for each in holders if not each.would_be_down),
        )
        self._path, self._said, self._planner_says = _new_path(), set[str](), ""
        self._progress_at = monotonic()

    def run(self) -> None:
        """Returns when the job runs, or the moves are done. Raises RefusedError if they stall."""
        retry = Retry(_LONGEST_OUTAGE, self._say, has_answered=True)
        before = {each.ID for each in self._allocations(self._job.namespace, self._job.id)}
        self._outcome.changed = True
        try:
            while not retry.ask(lambda: self._look(before)):
                self._sleep(_PAUSE)
        finally:
            self._withdraw()

    def _withdraw(self) -> None:
        """Removes the request, and any that a killed command has left."""
        try:
            with suppress(ForbiddenError):
                listed = self._variables.under(ROOM_REQUESTS)
                newest = max((each.ModifyTime for each in listed.values()), default=0)
                for name, each in listed.items():
                    if newest - each.ModifyTime > 2 * ROOM_REQUEST_LASTS * 1e9:
                        self._variables.delete(ROOM_REQUESTS + name)
            self._variables.delete(self._path)
        except NomadError as error:
            lapses = f"it lapses by itself within {span(ROOM_REQUEST_LASTS)}"
            self._say(f"The request could not be removed ({error.cause}), but {lapses}.")

    def _look(self, before: set[str]) -> bool:
        """Renews the request, and says what is new. Returns whether there is no more to await."""
        self._variables.write(self._path, self._request)
        pending = [each for each in self._moving if not self._has_moved(each)]
        self._require_job()
        self._outcome.running = self._has_started(before)
        if self._outcome.running:
            self._step(f'Job "{self._job.id}" is running.')
            pending = [each for each in pending if each.allocation.id in self._outcome.moved]
        else:
            self._tell_of_planner()
        waited = self._monotonic() - self._progress_at
        if pending:
            self._require_progress(pending, waited)
            return False
        if self._outcome.running:
            return True
        if self._advice.with_fate(Fate.FINISHES):
            self._say("The moves are done. The job starts once the batch work there has finished.")
            return True
        if waited > _STARTS_WITHIN:
            see = command_for("explain", self._job)
            self._say(f"The moves are done, but the job has not started yet; see `{see}`.")
        return waited > _STARTS_WITHIN

    def _has_started(self, before: set[str]) -> bool:
        """Whether as many of the job's allocations have started as planned, or none is left to."""
        job, groups = self._job, {ask.group.name for ask in self._advice.asks}
        is_placed = not any(is_queued(self._http, job, name) for name in groups)
        own = [a for a in self._allocations(job.namespace, job.id) if a.TaskGroup in groups]
        started = sum(a.ClientStatus in _STARTED for a in own if a.ID not in before)
        if started >= self._advice.with_room + len(self._advice.ways):
            return True
        statuses = {each.ClientStatus for each in own if each.DesiredStatus == "run"}
        return is_placed and "running" in statuses and "pending" not in statuses

    def _has_moved(self, blocker: Blocker) -> bool:
        """Whether its replacement runs, or it has ended for some other reason."""
        old = blocker.allocation
        answers = {each.ID: each for each in self._allocations(old.namespace, old.job)}
        now = answers[old.id].translated() if old.id in answers else None
        if now and now.stoppable:
            return False
        if not (now and now.moved):
            self._step(f"{old} is ending by itself, and need not move")
            return True
        if old.id not in self._outcome.moved:
            self._outcome.moved.append(old.id)
        self._step(f"Stopped {old}")
        for each in answers.values():
            is_newer = each.CreateTime > answers[old.id].CreateTime
            if is_newer and each.Name == old.name and each.ClientStatus == "running":
                self._step(f"{old} is replaced by {each.ID[:8]}, which runs")
                return True
        return False

    def _require_job(self) -> None:
        spec = read_job(self._http, self._job.namespace, self._job.id, stale=False)
        if spec is None or spec.get("Stop"):
            raise RefusedError(f'job "{self._job.id}" has been stopped, so nothing more is moved')

    def _tell_of_planner(self) -> None:
        news, key = read_board_for(self._http, [self._job.namespace]), self._advice.asks[0].key[:2]
        notes = (str(n) for n in (news.board.notes if news.board else ()) if n.key[:2] == key)
        says = next(notes, "") if news.board else str(news.problem or "no planner is at work")
        # What it said before it had the request is no news.
        if says and self._planner_says and says != self._planner_says:
            self._say(f"Planner: {says}")
        self._planner_says = says or self._planner_says

    def _require_progress(self, pending: list[Blocker], waited: float) -> None:
        """Raises RefusedError if a node has declined a move, or nothing has happened for long."""
        unstopped = [each for each in pending if each.allocation.id not in self._outcome.moved]
        for node in dict.fromkeys(each.node for each in unstopped):
            report = read_report(self._http, node.id)
            for each in (b.allocation for b in unstopped):
                if report and each.id in report.declined:
                    fix = "`nomad-gpu history` there says why; put that right, and run this again"
                    raise RefusedError(f"{node.name} has declined to move {each}", fix=fix)
        first = pending[0].allocation
        if not self._outcome.moved and waited > _FIRST_MOVE_WITHIN:
            raise RefusedError(
                f"nothing has moved in {span(_FIRST_MOVE_WITHIN)} ({self._planner_says})",
                fix="see that the nodes have the policy that this release's `nomad-gpu policy` "
                "prints, and run this again for a fresh plan",
            )
        if waited > _NEXT_STEP_WITHIN + max(each.allocation.exit_seconds for each in pending):
            cause = f"the move of {first} has made no progress in {span(waited)}"
            service = self._advice.holders.running.replacements[first.group_key].job
            see = command_for("explain", service)
            raise RefusedError(cause, fix=f"see `{see}`, and then run this again")

    def _step(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._progress_at = self._monotonic()
            self._say(text)

    def _allocations(self, namespace: str, job_id: str) -> list[AllocationAnswer]:
        with suppress(NotFoundError):
            path = f"{job_path(job_id)}/allocations"
            return self._http.get(path, list[AllocationAnswer], namespace=namespace)
        return []
