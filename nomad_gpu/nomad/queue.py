"""Reads the queue: every task group that waits for GPUs, with all that it asks of a node.

A job waits by an evaluation. That is blocked once the scheduler has found no place. It is pending
while a reschedule's delay runs, or while Nomad's batch queue holds the job back.
"""

import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Job, Phase
from nomad_gpu.cluster.scheduling.limits import Unjudged, UnjudgedError, require_within_limits
from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.errors import NomadError, NotFoundError, Problem, RefusedError
from nomad_gpu.nomad.http import NomadHttp, any_server
from nomad_gpu.nomad.isolation import by_itself, is_silence
from nomad_gpu.nomad.job_list import MOST_ASKED_SINGLY, ListedJob, SummaryAnswer, live_jobs
from nomad_gpu.nomad.job_spec import translated
from nomad_gpu.nomad.jobs import job_path, read_job
from nomad_gpu.nomad.retries import Evaluation, RetryReader

_PAGE_SIZE = 2000
_TICK = 1e-5  # seconds between the dates of two evaluations that would have the same
_CHILD_SUFFIX = re.compile(r"/(dispatch|periodic)-[^/]*$")


def parent_of(job_id: str) -> str | None:
    """The id of the parameterized or periodic job that launched this one, if any did."""
    return _CHILD_SUFFIX.sub("", job_id) if _CHILD_SUFFIX.search(job_id) else None


class _KnownJob(NamedTuple):
    """What the reading of a job gave, and Nomad's JobModifyIndex at that time."""

    job_index: int
    job: Job | None = None  # None if it asks for no GPU that could be waited for
    problem: Problem | None = None


class QueueReader:
    """Reads the queue, again and again. A job is read again only when it may have changed.

    Asks are dated by `clock`, if one is given, and otherwise as the servers have dated them. With
    `folds_sweeps`, one child of a parameterized or periodic job stands for all that wait.
    """

    def __init__(
        self,
        http: NomadHttp,
        most_new_jobs: int | None = None,
        clock: Callable[[], float] | None = None,
        *,
        stale: bool = True,
        folds_sweeps: bool = False,
    ) -> None:
        self.unjudged: list[Unjudged] = []  # the jobs that the latest reading had to leave out
        self.has_read_all = True  # false if it left some jobs for the next
        self._http, self._most_new_jobs, self._clock = http, most_new_jobs, clock
        self._stale, self._folds_sweeps = stale, folds_sweeps
        self._retries = RetryReader(http, time.monotonic)
        self._known: dict[str, _KnownJob] = {}  # by evaluation
        self._dates: dict[str, float] | None = None  # likewise, from the first reading on

    @property
    def is_complete(self) -> bool:
        """Whether the latest reading holds for as long as nothing changes in Nomad."""
        return self.has_read_all and not self._retries.has_news

    def read(self) -> list[Ask]:
        # In this order, a job that is blocked in between is seen twice rather than missed.
        pending = [each for each in self._evaluations("pending") if each.delay or each.is_new_batch]
        retries = self._retries.due_soon(pending)
        by_job = {each.job_key: each for each in (*pending, *self._evaluations("blocked"))}
        copies = Counter(map(self._family, by_job.values()))
        waiting = list({self._family(each): each for each in by_job.values()}.values())
        waiting.sort(key=lambda each: (each.is_new_batch, -each.Priority, each.CreateIndex))
        dates = self._dates = self._dates_of(waiting)
        listed = self._listed(waiting)
        self._keep_known(waiting, listed)
        asks, self.unjudged = [], []
        new = [each for each in waiting if each.ID not in self._known]
        put_off = {each.ID for each in new[self._most_new_jobs or len(new) :]}
        self.has_read_all = not put_off
        for each in (each for each in waiting if each.ID not in put_off):
            stub = listed.get(each.job_key)
            try:
                if job := self._job(each, stub.JobModifyIndex if stub else 0):
                    summary = stub.JobSummary if stub else self._summary(job)
                    times = copies[self._family(each)]
                    asks += _asks(job, summary, each, retries, times, dates[each.ID])
            except UnjudgedError as error:
                self.unjudged.append(Unjudged(*each.job_key, error.problem))
                self.has_read_all &= not error.may_pass
        return asks

    def _evaluations(self, status: str) -> list[Evaluation]:
        query = {"namespace": "*", "status": status, **any_server(self._stale)}
        return list(self._http.each("/v1/evaluations", Evaluation, _PAGE_SIZE, **query))

    def _family(self, evaluation: Evaluation) -> object:
        """What is the same for the jobs that one is to stand for."""
        if not self._folds_sweeps:
            return evaluation.job_key
        return evaluation.Namespace, parent_of(evaluation.JobID) or evaluation.JobID

    def _dates_of(self, waiting: Sequence[Evaluation]) -> dict[str, float]:
        """When each evaluation was made, in the order of Nomad's log.

        Any server can make one, and dates it by its own clock. So that date is used only for those
        that are there at the first reading.
        """
        dates, latest = {}, 0.0
        for each in sorted(waiting, key=lambda each: each.CreateIndex):
            date = each.CreateTime / 1e9
            if self._clock and self._dates is None:
                date = min(date, self._clock())
            elif self._clock and self._dates is not None:
                date = self._dates.get(each.ID) or self._clock()
            dates[each.ID] = latest = max(date, latest + _TICK)
        return dates

    def _listed(self, waiting: Sequence[Evaluation]) -> dict[tuple[str, str], ListedJob]:
        """The entries of the jobs that the token may list. Of a few, only the known are needed."""
        listed: list[ListedJob] = []
        stale = any_server(self._stale)
        try:
            if len(waiting) > MOST_ASKED_SINGLY:
                listed += live_jobs(self._http, **stale)
            else:
                for each in (e for e in waiting if e.ID in self._known):
                    query = {"namespace": each.Namespace, "prefix": each.JobID[:1000], **stale}
                    listed += self._http.get("/v1/jobs", list[ListedJob], per_page=1, **query)
        except NomadError as error:  # one job without a summary fails the whole list
            if is_silence(error):
                raise
        return {(each.Namespace, each.ID): each for each in listed}

    def _keep_known(
        self, waiting: Sequence[Evaluation], listed: Mapping[tuple[str, str], ListedJob]
    ) -> None:
        """Forgets the jobs that no longer wait, and those that have changed.

        A new version usually waits by a new evaluation, but the old one can win a race with that.
        """
        before, self._known = self._known, {}
        for each in (each for each in waiting if each.ID in before):
            stub = listed.get(each.job_key)
            if stub is None or stub.JobModifyIndex <= before[each.ID].job_index:
                self._known[each.ID] = before[each.ID]

    def _job(self, evaluation: Evaluation, index: int) -> Job | None:
        """The job, if it may wait for GPUs. Raises UnjudgedError if that cannot be told."""
        if evaluation.ID not in self._known:
            self._known[evaluation.ID] = self._read_job(evaluation, index)
        known = self._known[evaluation.ID]
        if known.problem:
            raise UnjudgedError(known.problem.cause, fix=known.problem.fix)
        return known.job

    def _read_job(self, evaluation: Evaluation, index: int) -> _KnownJob:
        try:
            spec = read_job(self._http, *evaluation.job_key, self._stale)
            if spec is None:
                return _KnownJob(index)
            job = translated(spec)
            if spec.get("Stop") or job.runs_everywhere or not any(g.requests for g in job.groups):
                return _KnownJob(job.index)
            require_within_limits(job.groups)
            return _KnownJob(job.index, job)
        except UnjudgedError as error:
            if error.may_pass:
                raise
            return _KnownJob(index, problem=error.problem)
        except RefusedError as error:
            return _KnownJob(index, problem=Problem(f"it cannot be read: {error}"))

    def _summary(self, job: Job) -> SummaryAnswer:
        """The job's summary, which is empty if it has been purged."""
        path, query = f"{job_path(job.id)}/summary", any_server(self._stale)

        def read() -> SummaryAnswer:
            with suppress(NotFoundError):
                return self._http.get(path, SummaryAnswer, namespace=job.namespace, **query)
            return SummaryAnswer()

        return by_itself(self._http, read)


def is_queued(http: NomadHttp, job: Job, group: str) -> bool:
    """Whether the leader has allocations of that group which wait for a place."""
    answer = http.get(f"{job_path(job.id)}/summary", SummaryAnswer, namespace=job.namespace)
    return answer.of(group).Queued > 0


def _asks(
    job: Job,
    summary: SummaryAnswer,
    evaluation: Evaluation,
    retries: Counter[tuple[GroupKey, int]],
    times: int,
    since: float,
) -> list[Ask]:
    """An ask for each of a job's groups that lacks GPUs, for that many `times` the job."""
    asks = []
    for group in (group for group in job.groups if group.requests):
        counts = summary.of(group.name)
        queued = max(counts.Queued, 0)
        phase = Phase.BLOCKED if queued else Phase.RETRYING
        count = queued + retries[(job.namespace, job.id, group.name), job.version]
        if evaluation.is_new_batch:  # only a scheduler counts what is queued
            phase, count = Phase.PENDING, group.count - counts.Starting - counts.Running
        if count > 0:
            ask = Ask(job, group, count * times, phase=phase, since=since)
            asks.append(replace(ask, has_lost_a_race=evaluation.has_lost_a_race))
    return asks
