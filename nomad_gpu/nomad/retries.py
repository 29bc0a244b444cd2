"""Reads the failed allocations that Nomad will soon reschedule, but does not count as queued."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime

import msgspec

from nomad_gpu.core.allocations import GroupKey
from nomad_gpu.nomad.http import NomadHttp

_NOTICE = 60.0  # enough to make a device in; a longer `delay` does not tie one up throughout
_PAGE_SIZE = 2000
_AWAITING = (
    'ClientStatus == "failed" and DesiredStatus == "run" '
    'and FollowupEvalID != "" and NextAllocation == ""'
)


class Evaluation(msgspec.Struct):
    """A blocked or pending evaluation. Its own counts of what could not be placed go stale."""

    ID: str
    Namespace: str
    JobID: str
    Priority: int = 0
    CreateTime: int = 0  # in nanoseconds, by the clock of the server that made it
    CreateIndex: int = 0
    Type: str = ""
    TriggeredBy: str = ""
    WaitUntil: datetime | None = None

    @property
    def job_key(self) -> tuple[str, str]:
        return self.Namespace, self.JobID

    @property
    def delay(self) -> float:
        """The seconds for which it was made to wait, as that of a reschedule is."""
        if self.WaitUntil is None or self.WaitUntil.year == 1:
            return 0.0
        return self.WaitUntil.timestamp() - self.CreateTime / 1e9

    @property
    def has_lost_a_race(self) -> bool:
        """Whether other jobs took its job's places before its scheduler could have them."""
        return self.TriggeredBy == "max-plan-attempts"

    @property
    def is_new_batch(self) -> bool:
        """Whether it is the first for a batch job's version, which Nomad's batch queue can hold."""
        return self.Type == "batch" and self.TriggeredBy == "job-register"


class _Failed(msgspec.Struct):
    """A failed allocation, with the evaluation that is to replace it."""

    Namespace: str
    JobID: str
    TaskGroup: str
    JobVersion: int = 0
    FollowupEvalID: str = ""


class RetryReader:
    """Reads them again and again. A delay runs from when it was first seen, by our own clock."""

    def __init__(self, http: NomadHttp, monotonic: Callable[[], float]) -> None:
        self._http, self._monotonic = http, monotonic
        self._counts_from: dict[str, float] = {}  # by evaluation
        self._next_at = math.inf

    @property
    def has_news(self) -> bool:
        """Whether a reschedule that was too far off at the latest reading is now due soon."""
        return self._monotonic() >= self._next_at

    def due_soon(self, pending: Sequence[Evaluation]) -> Counter[tuple[GroupKey, int]]:
        """How many reschedules of those evaluations are due soon, by task group and job version.

        A batch job's new version has no use for the old one's retry.
        """
        now = self._monotonic()
        self._counts_from = {
            each.ID: self._counts_from.get(each.ID, now + each.delay - _NOTICE)
            for each in pending
            if each.delay
        }
        self._next_at = min((at for at in self._counts_from.values() if at > now), default=math.inf)
        soon = {id_ for id_, at in self._counts_from.items() if at <= now}
        if not soon:
            return Counter()
        query = {"namespace": "*", "stale": "true", "filter": _AWAITING, "task_states": "false"}
        listed = self._http.each("/v1/allocations", _Failed, _PAGE_SIZE, **query)
        failed = (each for each in listed if each.FollowupEvalID in soon)
        return Counter(((a.Namespace, a.JobID, a.TaskGroup), a.JobVersion) for a in failed)
