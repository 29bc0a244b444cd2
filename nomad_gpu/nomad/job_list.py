"""Nomad's list of jobs, which spares a reader one request for each of many."""

from collections.abc import Iterator

import msgspec

from nomad_gpu.nomad.http import NomadHttp

MOST_ASKED_SINGLY = 10  # with more jobs than this, the list is quicker
_PAGE_SIZE = 2000


class GroupSummary(msgspec.Struct):
    """How one task group's allocations stand."""

    Queued: int = 0
    Starting: int = 0
    Running: int = 0


class SummaryAnswer(msgspec.Struct):
    """How a job's task groups stand."""

    Summary: dict[str, GroupSummary] | None = None

    def of(self, group: str) -> GroupSummary:
        return (self.Summary or {}).get(group, GroupSummary())


class ListedJob(msgspec.Struct):
    """A job in the list."""

    Namespace: str
    ID: str
    JobSummary: SummaryAnswer
    Type: str = ""
    Priority: int = 0
    JobModifyIndex: int = 0
    Meta: dict[str, str] | None = None  # only with the query meta=true


def live_jobs(http: NomadHttp, **query: object) -> Iterator[ListedJob]:
    """The jobs that the token may list, and that are not dead."""
    query |= {"namespace": "*", "filter": 'Status != "dead"'}
    return http.each("/v1/jobs", ListedJob, _PAGE_SIZE, **query)
