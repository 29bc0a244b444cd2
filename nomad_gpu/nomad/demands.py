"""Reads every task group that waits for GPUs, with all that it asks of a node."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import msgspec

from nomad_gpu.cluster.scheduling.booking import Unjudged
from nomad_gpu.cluster.scheduling.kinds import Demand
from nomad_gpu.cluster.scheduling.limits import UnjudgedError, require_within_limits
from nomad_gpu.core.allocations import Amounts
from nomad_gpu.errors import NomadError, Problem, RefusedError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.isolation import is_silence
from nomad_gpu.nomad.job_spec import Spec, translated
from nomad_gpu.nomad.movers import needs_of
from nomad_gpu.nomad.queue import Evaluation, JobSummary, read_blocked, read_job, read_summary
from nomad_gpu.nomad.retries import RetryReader

_PAGE_SIZE = 2000
_MOST_ASKED_SINGLY = 10  # with more jobs than this, one list has their summaries
_TICK = 1e-5  # seconds between the dates of two evaluations that would have the same


class _Resources(msgspec.Struct):
    """A task's `resources` block. This class and those below have the names of Nomad's JSON."""

    CPU: int | None = None
    Cores: int | None = None
    MemoryMB: int | None = None


class _Lifecycle(msgspec.Struct):
    """A task's `lifecycle` block."""

    Hook: str = ""
    Sidecar: bool | None = None


class _Task(msgspec.Struct):
    """A `task` block."""

    Resources: _Resources | None = None
    Lifecycle: _Lifecycle | None = None


class _Disk(msgspec.Struct):
    """An `ephemeral_disk` block."""

    SizeMB: int | None = None


class _Group(msgspec.Struct):
    """A `group` block."""

    Tasks: list[_Task] | None = None
    EphemeralDisk: _Disk | None = None


class _Job(msgspec.Struct):
    """A job, as far as its place in the queue and its amounts go."""

    Priority: int | None = None
    Version: int | None = None
    JobModifyIndex: int | None = None
    TaskGroups: list[_Group] | None = None


class _Listed(msgspec.Struct):
    """A job in the list of them."""

    Namespace: str
    ID: str
    JobSummary: JobSummary


def demands_in(spec: Spec) -> list[Demand]:
    """One for each of a job's groups that asks for GPUs, with nothing queued yet.

    Raises UnjudgedError if the job is past a limit.
    """
    job, more = translated(spec), msgspec.convert(spec, _Job)
    if not job.runs_everywhere:
        require_within_limits(job.groups)
    found = []
    for group, given in zip(job.groups, more.TaskGroups or (), strict=True):
        if group.requests and not job.runs_everywhere:
            amounts, cores = _amounts(given)
            ranks = more.Priority or 50, more.Version or 0
            demand = Demand(job, group, 0, 0.0, *ranks, amounts, cores, needs_of(spec, group))
            found.append(replace(demand, job_index=more.JobModifyIndex or 0))
    return found


def _amounts(group: _Group) -> tuple[Amounts, int]:
    """What an allocation takes, and its cores. Tasks that run at different times share theirs."""
    phases: dict[str, Counter[str]] = {"prestart": Counter(), "": Counter(), "poststop": Counter()}
    for task in group.Tasks or ():
        asked, lifecycle = task.Resources or _Resources(), task.Lifecycle or _Lifecycle()
        own = Counter(cpu=asked.CPU or 0, cores=asked.Cores or 0, memory=asked.MemoryMB or 0)
        if lifecycle.Hook == "prestart" and lifecycle.Sidecar:
            during = list(phases)
        else:
            during = [lifecycle.Hook if lifecycle.Hook in phases else ""]
        for phase in during:
            phases[phase] += own
    most = phases["prestart"] | phases[""] | phases["poststop"]
    disk = (group.EphemeralDisk or _Disk()).SizeMB or 0
    return Amounts(most["cpu"], most["memory"], disk), most["cores"]


class DemandReader:
    """Reads the queue, again and again. A job is read once for each evaluation that it waits by.

    Demands are dated by `clock`, if one is given, and otherwise as the servers have dated them.
    """

    def __init__(
        self,
        http: NomadHttp,
        most_new_jobs: int | None = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self._has_read_all = True  # false if the latest reading left new jobs for the next
        self._retries = RetryReader(http)
        self.unjudged: list[Unjudged] = []  # the jobs that it had to leave out
        self._http, self._most_new_jobs = http, most_new_jobs
        self._by_evaluation: dict[str, Sequence[Demand]] = {}
        self._problems: dict[str, Problem] = {}  # likewise
        self._clock = clock
        self._dates: dict[str, float] | None = None  # likewise, from the first reading on

    @property
    def is_complete(self) -> bool:
        """Whether the latest reading holds for as long as nothing changes in Nomad."""
        return self._has_read_all and not self._retries.has_news

    def read(self) -> list[Demand]:
        # In this order, a retry that comes due in between is counted twice rather than missed.
        follow_ups, retries, are_jobs_due = self._retries.read()
        for each in follow_ups if are_jobs_due else ():
            self._by_evaluation.pop(each.ID, None)
        blocked = sorted([*follow_ups, *read_blocked(self._http, stale=True)], key=_rank)
        blocked = list({(each.Namespace, each.JobID): each for each in blocked}.values())
        dates = self._dates = self._dates_of(blocked)
        known = {e.ID: self._by_evaluation[e.ID] for e in blocked if e.ID in self._by_evaluation}
        unknown = [each for each in blocked if each.ID not in known]
        self._by_evaluation = known
        self._problems = {id_: problem for id_, problem in self._problems.items() if id_ in known}
        for each in unknown[: self._most_new_jobs]:
            self._read_job(each)
        self._has_read_all = len(known) == len(blocked)
        waiting = [each for each in blocked if known.get(each.ID)]
        listed = self._list_summaries() if len(waiting) > _MOST_ASKED_SINGLY else {}
        demands, problems = [], dict(self._problems)
        for each in waiting:
            key = each.Namespace, each.JobID
            try:
                summary = listed.get(key) or read_summary(self._http, *key, stale=True)
            except UnjudgedError as error:
                problems[each.ID] = error.problem
                self._has_read_all &= not error.may_pass
                continue
            for demand in known[each.ID]:
                due = retries[demand.key, demand.version]
                if queued := max(summary.queued(demand.group.name), 0) + due:
                    demands.append(
                        replace(demand, queued=queued, since=dates[each.ID], retries=due)
                    )
        self.unjudged = [
            Unjudged(each.Namespace, each.JobID, problems[each.ID])
            for each in blocked
            if each.ID in problems
        ]
        return demands

    def _dates_of(self, blocked: Sequence[Evaluation]) -> dict[str, float]:
        """When each evaluation was made, in the order of Nomad's log.

        Any server can make one, and dates it by its own clock. So that date is used only for those
        that are there at the first reading.
        """
        dates, latest = {}, 0.0
        for each in sorted(blocked, key=lambda each: each.CreateIndex):
            date = each.CreateTime / 1e9
            if self._clock and self._dates is None:
                date = min(date, self._clock())
            elif self._clock and self._dates is not None:
                date = self._dates.get(each.ID) or self._clock()
            dates[each.ID] = latest = max(date, latest + _TICK)
        return dates

    def _read_job(self, evaluation: Evaluation) -> None:
        """Notes the job's demands, or else its problem. One that may pass leaves it unknown."""
        demands = []
        try:
            spec = read_job(self._http, evaluation.Namespace, evaluation.JobID, stale=True)
            if spec and not spec.get("Stop"):
                demands = demands_in(spec)
        except UnjudgedError as error:
            self._problems[evaluation.ID] = error.problem
            if error.may_pass:
                return
        except (RefusedError, msgspec.ValidationError) as error:
            self._problems[evaluation.ID] = Problem(f"it cannot be read: {error}")
        self._by_evaluation[evaluation.ID] = demands

    def _list_summaries(self) -> dict[tuple[str, str], JobSummary]:
        """Those of the jobs that the token may list. The others are then read singly."""
        query = {"namespace": "*", "filter": 'Status != "dead"', "stale": "true"}
        try:
            listed = self._http.each("/v1/jobs", _Listed, _PAGE_SIZE, **query)
            return {(each.Namespace, each.ID): each.JobSummary for each in listed}
        except NomadError as error:
            if is_silence(error):
                raise
            return {}  # one job without a summary fails the whole list


def _rank(evaluation: Evaluation) -> tuple[int, int]:
    return -evaluation.Priority, evaluation.CreateIndex
