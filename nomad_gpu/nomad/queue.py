"""Reads the jobs that wait for GPUs."""

import re
from collections import defaultdict
from urllib.parse import quote

import msgspec

from nomad_gpu.core.scheduling.booking import Waiting
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad import jobs
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.responses import any_server

MOST_JOBS = 200  # each takes a request or two
_PAGE_SIZE = 2000
_CHILD_SUFFIX = re.compile(r"/(dispatch|periodic)-[^/]*$")


class _Evaluation(msgspec.Struct):
    """A blocked evaluation. Its own counts of what could not be placed go stale."""

    Namespace: str
    JobID: str


class _GroupSummary(msgspec.Struct):
    """How one task group's allocations stand."""

    Queued: int = 0


class _Summary(msgspec.Struct):
    """How a job's task groups stand."""

    Summary: dict[str, _GroupSummary] | None = None


def read_queue(http: NomadHttp, stale: bool) -> list[Waiting] | None:
    """The groups that ask for GPUs and have allocations queued. None if too many jobs wait.

    One child of a parameterized or periodic job is read, and stands for all that wait.
    """
    query = {"namespace": "*", "status": "blocked", **any_server(stale)}
    families = defaultdict(set)
    for each in http.each("/v1/evaluations", _Evaluation, _PAGE_SIZE, **query):
        families[each.Namespace, _CHILD_SUFFIX.sub("", each.JobID)].add(each.JobID)
    if len(families) > MOST_JOBS:
        return None
    queue = []
    for (namespace, _), ids in sorted(families.items()):
        try:
            queue += _waiting_in(http, namespace, max(ids), len(ids), stale)
        except NomadError as error:
            if error.status != 404:
                raise
    return queue


def _waiting_in(
    http: NomadHttp, namespace: str, job_id: str, copies: int, stale: bool
) -> list[Waiting]:
    path, query = f"/v1/job/{quote(job_id, safe='')}", {"namespace": namespace, **any_server(stale)}
    job = jobs.translated(http.get(path, jobs.Spec, **query))
    groups = [group for group in job.groups if group.requests]
    if not groups:
        return []
    summaries = http.get(f"{path}/summary", _Summary, **query).Summary or {}
    return [
        Waiting(job, group, summaries[group.name].Queued * copies)
        for group in groups
        if group.name in summaries and summaries[group.name].Queued
    ]
