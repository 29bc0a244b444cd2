"""Reads the blocked evaluations and their jobs, which a forecast counts as rivals for room."""

import re
from collections import defaultdict
from collections.abc import Iterator

import msgspec

from nomad_gpu.core.scheduling.booking import Waiting
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.job_spec import Spec, translated
from nomad_gpu.nomad.jobs import job_path, read_spec
from nomad_gpu.nomad.responses import any_server

MOST_JOBS = 200  # each takes a request or two
_PAGE_SIZE = 2000
_CHILD_SUFFIX = re.compile(r"/(dispatch|periodic)-[^/]*$")


class Evaluation(msgspec.Struct):
    """A blocked evaluation. Its own counts of what could not be placed go stale."""

    ID: str
    Namespace: str
    JobID: str
    Priority: int = 0
    CreateTime: int = 0  # in nanoseconds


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
    """None if it has been purged."""
    try:
        return read_spec(http, namespace, job_id, stale)
    except NomadError as error:
        if error.status != 404:
            raise
    return read_job(http, namespace, job_id, stale=False) if stale else None  # a follower may lag


def read_summary(http: NomadHttp, namespace: str, job_id: str, stale: bool) -> JobSummary:
    path = f"{job_path(job_id)}/summary"
    try:
        return http.get(path, JobSummary, namespace=namespace, **any_server(stale))
    except NomadError as error:
        if error.status != 404:
            raise
        return JobSummary()


def read_queue(http: NomadHttp, stale: bool) -> list[Waiting] | None:
    """The groups that ask for GPUs and have allocations queued. None if too many jobs wait.

    One child of a parameterized or periodic job is read, and stands for all that wait.
    """
    families = defaultdict(set)
    for each in read_blocked(http, stale):
        families[each.Namespace, _CHILD_SUFFIX.sub("", each.JobID)].add(each.JobID)
    if len(families) > MOST_JOBS:
        return None
    queue = []
    for (namespace, _), ids in sorted(families.items()):
        queue += _waiting_in(http, namespace, max(ids), len(ids), stale)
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
