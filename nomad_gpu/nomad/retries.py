"""Reads the failed allocations that Nomad will soon reschedule, but does not count as queued."""

import math
import time
from collections import Counter
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

import msgspec

from nomad_gpu.cluster.scheduling.kinds import Key
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.queue import Evaluation

_NOTICE = 60.0  # enough to make a device in; a longer `delay` does not tie one up throughout
_JOBS_LAST = 5.0
_PAGE_SIZE = 2000
_AWAITING = (
    'ClientStatus == "failed" and DesiredStatus == "run" '
    'and FollowupEvalID != "" and NextAllocation == ""'
)


class _Pending(Evaluation):
    """An evaluation that has yet to run. That of a reschedule waits for the policy's `delay`."""

    WaitUntil: datetime | None = None

    @property
    def delay(self) -> float:
        if self.WaitUntil is None or self.WaitUntil.year == 1:
            return 0.0
        return self.WaitUntil.timestamp() - self.CreateTime / 1e9


class _Failed(msgspec.Struct):
    """A failed allocation, with the evaluation that is to replace it."""

    Namespace: str
    JobID: str
    TaskGroup: str
    JobVersion: int = 0
    FollowupEvalID: str = ""


class Retries(NamedTuple):
    """The reschedules that are due soon."""

    evaluations: list[Evaluation]
    # By task group and job version. A batch job's new version has no use for the old one's retry.
    counts: Counter[tuple[Key, int]]
    are_jobs_due: bool = False  # to be read again, since an edit does not end those evaluations


class RetryReader:
    """Reads them again and again. A delay runs from when it was first seen, by our own clock."""

    def __init__(self, http: NomadHttp, monotonic: Callable[[], float] = time.monotonic) -> None:
        self._http, self._monotonic = http, monotonic
        self._counts_from: dict[str, float] = {}  # by evaluation
        self._next_at, self._jobs_due_at = math.inf, -math.inf

    @property
    def has_news(self) -> bool:
        """Whether a reschedule that was too far off at the latest reading is now due soon.

        While there are any, it is also true every few seconds.
        """
        return self._monotonic() >= self._next_at

    def read(self) -> Retries:
        query = {"namespace": "*", "stale": "true"}
        pending = self._http.each(
            "/v1/evaluations", _Pending, _PAGE_SIZE, status="pending", **query
        )
        delayed, now = {each.ID: each for each in pending if each.delay}, self._monotonic()
        self._counts_from = {
            id_: self._counts_from.get(id_, now + each.delay - _NOTICE)
            for id_, each in delayed.items()
        }
        self._next_at = min((at for at in self._counts_from.values() if at > now), default=math.inf)
        soon = {id_ for id_, at in self._counts_from.items() if at <= now}
        if not soon:
            return Retries([], Counter())
        if are_jobs_due := now >= self._jobs_due_at:
            self._jobs_due_at = now + _JOBS_LAST
        self._next_at = min(self._next_at, self._jobs_due_at)
        query |= {"filter": _AWAITING, "task_states": "false"}
        listed = self._http.each("/v1/allocations", _Failed, _PAGE_SIZE, **query)
        failed = [each for each in listed if each.FollowupEvalID in soon]
        return Retries(
            [delayed[id_] for id_ in sorted({each.FollowupEvalID for each in failed})],
            Counter(((a.Namespace, a.JobID, a.TaskGroup), a.JobVersion) for a in failed),
            are_jobs_due,
        )
