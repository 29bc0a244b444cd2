"""Jobs, as Nomad parses, stores and plans them."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import msgspec

from nomad_gpu.cluster import job as ours
from nomad_gpu.cluster.scheduling.limits import UnjudgedError
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.errors import ForbiddenError, NomadError, NomadGpuError, NotFoundError, RefusedError
from nomad_gpu.nomad.allocation_answer import ALIVE_STATUSES, AllocationAnswer
from nomad_gpu.nomad.http import NomadHttp, any_server
from nomad_gpu.nomad.isolation import by_itself
from nomad_gpu.nomad.job_spec import Spec
from nomad_gpu.text import did_you_mean

_MOST_NAMESPACES_TRIED = 20
_PAGE_SIZE = 2000
_LONGEST_ID = 1000  # of a job, since it goes in each request's path
# Each of Nomad's routes under a job ends in a plain word, and new releases add more.
_ENDS_LIKE_A_ROUTE = re.compile(r"/[a-z]+\Z")


class _JobVersions(msgspec.Struct):
    """The versions of a job that Nomad keeps."""

    Versions: list[Spec]


def job_path(job_id: str) -> str:
    """The path under which a job's routes are. To read the job itself, use `read_spec`."""
    if job_id in (".", ".."):  # an HTTP client would resolve these
        return "/v1/job/" + "%2E" * len(job_id)
    return f"/v1/job/{quote(job_id, safe='', errors='surrogateescape')}"


def read_spec(http: NomadHttp, namespace: str, job_id: str, stale: bool = False) -> Spec:
    """A job as it is now. Raises NomadError, with the status 404 if there is none.

    Nomad takes the path of the job `llm/deployment` for that of the deployment of `llm`, however it
    is escaped. Such a job is found among its versions, since only a path's last word is the route.
    """
    if not _ENDS_LIKE_A_ROUTE.search(job_id):
        return http.get(job_path(job_id), Spec, namespace=namespace, **any_server(stale))
    versions = read_versions(http, namespace, job_id, stale)
    return versions[max(versions)]


def read_versions(http: NomadHttp, namespace: str, job_id: str, stale: bool) -> dict[int, Spec]:
    """The versions of a job that Nomad keeps, by number."""
    path, query = f"{job_path(job_id)}/versions", {"namespace": namespace, **any_server(stale)}
    return {each["Version"]: each for each in http.get(path, _JobVersions, **query).Versions}


def read_job(http: NomadHttp, namespace: str, job_id: str, stale: bool) -> Spec | None:
    """A job, or None if it has been purged. Raises UnjudgedError if only it cannot be read."""
    if len(job_id) > _LONGEST_ID:
        cause = f"its id has {len(job_id):,} characters, and the limit is {_LONGEST_ID:,}"
        raise UnjudgedError(cause, fix="give it a shorter one")

    def read(stale: bool) -> Spec | None:
        try:
            return read_spec(http, namespace, job_id, stale)
        except NotFoundError:
            return read(stale=False) if stale else None  # a follower may lag

    return by_itself(http, lambda: read(stale))


def parse(http: NomadHttp, text: str, variables: str, namespace: str) -> Spec:
    """The job in an HCL file.

    Nomad wants a namespace in which the token may parse, and the job's own is not known until the
    file is parsed. Any gives the same result, so the token's other namespaces are tried too.
    """
    try:
        return _parse_in(http, text, variables, namespace)
    except ForbiddenError:
        others = sorted(_namespaces(http), key=lambda name: f'"{name}"' not in text)
        for other in others[:_MOST_NAMESPACES_TRIED]:
            with suppress(ForbiddenError):
                return _parse_in(http, text, variables, other)
        raise


def _namespaces(http: NomadHttp) -> list[str]:
    """The namespaces in which the token may do anything at all."""
    return [each["Name"] for each in _list_if_allowed(http, "/v1/namespaces")]


def _list_if_allowed(http: NomadHttp, path: str, **query: object) -> list[Spec]:
    try:
        return list(http.each(path, Spec, _PAGE_SIZE, **query))
    except ForbiddenError:
        return []


def _refusal_in(http: NomadHttp, namespace: str, error: NomadError) -> NomadGpuError:
    """The error for a token that may not read jobs in a namespace."""
    allowed = _namespaces(http)
    if not allowed or namespace in allowed:
        return error
    return RefusedError(
        f'the token may not read jobs in namespace "{namespace}"',
        fix=f"if the job belongs in one of the token's, name that, as in --namespace {allowed[0]}",
    )


def _parse_in(http: NomadHttp, text: str, variables: str, namespace: str) -> Spec:
    try:
        body = {"JobHCL": text, "Variables": variables}
        return dict(http.write("/v1/jobs/parse", body, namespace=namespace))
    except NomadError as error:
        if error.status != 400:
            raise
        fix = ""
        if "filesystem function" in error.answer:
            fix = "parse it here instead: nomad job run -output FILE | nomad-gpu explain -"
        elif "Unset variable" in error.answer:
            fix = "give it with --var NAME=VALUE or --var-file"
        cause = f"Nomad cannot parse the job: {error.answer.rstrip('.')}"
        raise RefusedError(cause, fix=fix) from None


def fetch(http: NomadHttp, job_id: str, namespace: str, nor: str = "no file, and ") -> Spec:
    """A job that a person has named. `nor` says what else the name was taken for."""
    try:
        with suppress(NotFoundError):
            return read_spec(http, namespace, job_id)
    except ForbiddenError as error:
        raise _refusal_in(http, namespace, error) from None
    known = {(j["Namespace"], j["ID"]) for j in _list_if_allowed(http, "/v1/jobs", namespace="*")}
    cause = f'"{job_id[:100]}" is {nor}no job in namespace {namespace}'
    if elsewhere := sorted(space for space, other in known if other == job_id):
        raise RefusedError(cause, fix=f"add --namespace {elsewhere[0]}")
    if not known:  # as for a token that may not list jobs
        raise RefusedError(cause, fix="give the job's id alone, and its namespace by --namespace")
    neighbours = [other for space, other in known if space == namespace]
    raise RefusedError(cause + did_you_mean(job_id, neighbours))


def allocations(http: NomadHttp, job: ours.Job) -> tuple[Counter[str], list[Allocation]]:
    """How many of each group's allocations need no placing, and those that were moved.

    It is the first request about a job, and so the one that meets a wrong namespace or region.
    """
    path = f"{job_path(job.id)}/allocations"
    try:
        answers = http.get(path, list[AllocationAnswer], namespace=job.namespace)
    except ForbiddenError as error:
        raise _refusal_in(http, job.namespace, error) from None
    except NomadError as error:
        if job.region and error.status:
            raise error.within(f'in region "{job.region}"') from None
        raise
    settled = [*ALIVE_STATUSES, "complete"] if job.kind.endswith("batch") else ALIVE_STATUSES
    wanted = (each for each in answers if each.DesiredStatus == "run")
    names = {(each.TaskGroup, each.Name) for each in wanted if each.ClientStatus in settled}
    found = (each.translated() for each in answers)
    return Counter(group for group, _ in names), [each for each in found if each.moved]


def grants_of(http: NomadHttp, allocation: Allocation) -> list[Grant]:
    """An allocation's devices. It has none once Nomad has forgotten it."""
    query = {"prefix": allocation.id, "namespace": allocation.namespace, "resources": "true"}
    found = http.get("/v1/allocations", list[AllocationAnswer], **query)
    return [grant for each in found for grant in each.translated().grants]


@dataclass(frozen=True)
class SchedulerPlan:
    """What the scheduler would do with a job. Its failures and counts are by group."""

    failures: dict[str, list[str]]
    placements: Counter[str] = field(default_factory=Counter)  # by how many each would grow
    canaries: Counter[str] = field(default_factory=Counter)
    preempts: bool = False
    in_steps: Collection[str] = ()  # the groups of whose rolling update it has only the first step
    to_place: Collection[str] = ()  # the groups for which it has a placement, failed or not


def plan(http: NomadHttp, spec: Spec) -> SchedulerPlan | None:
    """What the scheduler would do now, in a dry run. None if the token may not ask."""
    body = {"Job": spec | {"Stop": False}, "Diff": True}
    try:
        answer = http.write(f"{job_path(spec['ID'])}/plan", body, namespace=spec["Namespace"])
    except ForbiddenError:
        return None
    except NomadError as error:
        if error.status is None:
            raise
        raise RefusedError(f"Nomad refuses the job: {error.answer}") from None
    notes, failed = answer.get("Annotations") or {}, answer.get("FailedTGAllocs") or {}
    updates = (notes.get("DesiredTGUpdates") or {}).items()
    wanted = Counter({group: each.get("Place", 0) for group, each in updates})
    short = Counter({group: 1 + each.get("CoalescedFailures", 0) for group, each in failed.items()})
    canaries = Counter({group: each["Canary"] for group, each in updates if each.get("Canary")})
    in_steps = {g for g, each in updates if each.get("DestructiveUpdate") and each.get("Ignore")}
    preempts = bool(notes.get("PreemptedAllocs"))
    return SchedulerPlan(_failures(answer), wanted - short, canaries, preempts, in_steps, +wanted)


def recorded_plan(
    http: NomadHttp, job: ours.Job, placed: Counter[str], is_live: bool
) -> SchedulerPlan:
    """What stands in for the plan of a job that may not be planned.

    Unless it `is_live`, it is taken for an update that replaces all that is `placed`.
    """
    failures = _recorded_failures(http, job) if is_live else {}
    updated = [g for g in job.groups if placed[g.name] and (g.name in failures or not is_live)]
    canaries = Counter({group.name: group.canaries for group in updated if group.canaries})
    leaving = {} if is_live else {group: -count for group, count in placed.items()}
    return SchedulerPlan(failures, Counter(leaving), canaries)


def _recorded_failures(http: NomadHttp, job: ours.Job) -> dict[str, list[str]]:
    """Why the scheduler last left each group short, if the job is still waiting."""
    found = http.get(f"{job_path(job.id)}/evaluations", list[Spec], namespace=job.namespace)
    waiting = {each["ID"] for each in found if each["Status"] == "blocked"}
    causes = [each for each in found if waiting & {each["ID"], each.get("BlockedEval")}]
    failed = [each for each in causes if each.get("FailedTGAllocs")]
    return _failures(max(failed, key=lambda each: each["ModifyIndex"])) if failed else {}


def _failures(answer: Spec) -> dict[str, list[str]]:
    failed = answer.get("FailedTGAllocs") or {}
    return {group: list(_reasons(m)) or ["no node can be used"] for group, m in failed.items()}


def _reasons(metrics: Mapping[str, Any]) -> Iterator[str]:
    for reason, count in (metrics.get("ConstraintFiltered") or {}).items():
        yield f"{reason} (rules out {count})"
    for reason, count in (metrics.get("DimensionExhausted") or {}).items():
        yield f"{reason} (exhausted on {count})"
    for quota in metrics.get("QuotaExhausted") or ():
        yield f"quota: {quota}"
