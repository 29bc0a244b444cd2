"""Reads the blocked evaluations and their jobs, which a forecast counts as rivals for room."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import msgspec

from nomad_gpu.cluster.scheduling.booking import Unjudged, Waiting
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.errors import NotFoundError, RefusedError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.isolation import by_itself
from nomad_gpu.nomad.job_spec import Spec, translated
from nomad_gpu.nomad.jobs import job_path, read_spec
from nomad_gpu.nomad.responses import any_server

MOST_JOBS = 200  # each takes a request or two
_PAGE_SIZE = 2000
_LONGEST_ID = 1000  # of a job, since it goes in each request's path
_CHILD_SUFFIX = re.compile(r"/(dispatch|periodic)-[^/]*$")


class Evaluation(msgspec.Struct):
    """A blocked evaluation. Its own counts of what could not be placed go stale."""

    ID: str
    Namespace: str
    JobID: str
    Priority: int = 0
    CreateTime: int = 0  # in nanoseconds, by the clock of the server that made it
    CreateIndex: int = 0


class _GroupSummary(msgspec.Struct):
    """How one task group's allocations stand."""

    Queued: int = 0


class JobSummary(msgspec.Struct):
    """How a job's task groups stand."""

    Summary: dict[str, _GroupSummary] | None = None

    def queued(self, group: str) -> int:
        return (self.Summary or {}).get(group, _GroupSummary()).Queued


def read_blocked(http: NomadHttp, stale: bool) -> Iterator[Evaluation]:
    query = {"namespace": "*", "status": "blocked", **any_server(stale)}
    return http.each("/v1/evaluations", Evaluation, _PAGE_SIZE, **query)


def read_job(http: NomadHttp, namespace: str, job_id: str, stale: bool) -> Spec | None:
    """None if it has been purged. Raises UnjudgedError if this one job cannot be read."""
    if len(job_id) > _LONGEST_ID:
        cause = f"its id has {len(job_id):,} characters, and the limit is {_LONGEST_ID:,}"
        raise UnjudgedError(cause, fix="give it a shorter one")
    return by_itself(http, partial(_job_unless_gone, http, namespace, job_id, stale))


def _job_unless_gone(http: NomadHttp, namespace: str, job_id: str, stale: bool) -> Spec | None:
    try:
        return read_spec(http, namespace, job_id, stale)
    except NotFoundError:  # but a follower may lag
        return _job_unless_gone(http, namespace, job_id, stale=False) if stale else None


def read_summary(http: NomadHttp, namespace: str, job_id: str, stale: bool) -> JobSummary:
    """An empty one if the job has been purged. Raises UnjudgedError as `read_job` does."""
    return by_itself(http, partial(_summary_unless_gone, http, namespace, job_id, stale))


def _summary_unless_gone(http: NomadHttp, namespace: str, job_id: str, stale: bool) -> JobSummary:
    path = f"{job_path(job_id)}/summary"
    try:
        return http.get(path, JobSummary, namespace=namespace, **any_server(stale))
    except NotFoundError:
        return JobSummary()


def read_queue(http: NomadHttp, stale: bool) -> list[Waiting] | str:
    """The groups that ask for GPUs and have allocations queued, or why they are not all known.

    One child of a parameterized or periodic job is read, and stands for all that wait.
    """
    families = defaultdict(set)
    for each in read_blocked(http, stale):
        families[each.Namespace, _CHILD_SUFFIX.sub("", each.JobID)].add(each.JobID)
    if len(families) > MOST_JOBS:
        return f"over {MOST_JOBS} jobs wait, and one could take its place"
    queue = []
    for (namespace, _), ids in sorted(families.items()):
        try:
            queue += _waiting_in(http, namespace, max(ids), len(ids), stale)
        except RefusedError as error:
            return f"another could take its place: {Unjudged(namespace, max(ids), error.problem)}"
    return queue


def _waiting_in(
    http: NomadHttp, namespace: str, job_id: str, copies: int, stale: bool
) -> list[Waiting]:
    if (spec := read_job(http, namespace, job_id, stale)) is None:
        return []
    job = translated(spec)
    groups = [group for group in job.groups if group.requests]
    if not groups:
        return []
    summary = read_summary(http, namespace, job_id, stale)
    return [Waiting(job, g, queued * copies) for g in groups if (queued := summary.queued(g.name))]
