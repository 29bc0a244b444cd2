"""Jobs, as Nomad parses, stores and plans them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import msgspec

from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.core.scheduling import job as ours
from nomad_gpu.errors import NomadError, RefusedError
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.responses import ALIVE_STATUSES, AllocationAnswer
from nomad_gpu.text import did_you_mean

Spec = dict[str, Any]
_OTHER_MAKERS = ("amd", "intel", "apple")
_OTHER_TYPES = ("fpga", "tpu", "usb")


class _Constraint(msgspec.Struct):
    """A `constraint` block. This class and those below have the field names of Nomad's JSON."""

    LTarget: str | None = None
    Operand: str | None = None
    RTarget: str | None = None


class _Constrained(msgspec.Struct, kw_only=True):
    """A part of a job that can have constraints."""

    Constraints: list[_Constraint] | None = None

    def rules(self) -> tuple[ours.Constraint, ...]:
        return tuple(
            ours.Constraint(each.LTarget or "", each.Operand or "=", each.RTarget or "")
            for each in self.Constraints or ()
        )


class _Device(_Constrained):
    """A `device` block."""

    Name: str
    Count: int | None = None


class _Resources(msgspec.Struct):
    """A task's `resources` block."""

    Devices: list[_Device] | None = None


class _Template(msgspec.Struct):
    """A `template` block, which can set a task's environment variables."""

    EmbeddedTmpl: str | None = None
    Envvars: bool | None = None


class _Task(_Constrained):
    """A `task` block."""

    Name: str
    Driver: str
    Env: dict[str, str] | None = None
    Resources: _Resources | None = None
    Templates: list[_Template] | None = None

    def translated(self) -> ours.Task:
        asks = (
            ours.DeviceRequest(each.Name, 1 if each.Count is None else each.Count, each.rules())
            for each in (self.Resources.Devices if self.Resources else None) or ()
        )
        templates = "\n".join(t.EmbeddedTmpl or "" for t in self.Templates or () if t.Envvars)
        return ours.Task(
            self.Name, self.Driver, tuple(filter(_is_ours, asks)), self.Env or {}, templates
        )


class _Group(_Constrained):
    """A `group` block."""

    Name: str
    Count: int | None = None
    Tasks: list[_Task] | None = None


class _Job(_Constrained):
    """A whole job, as far as placing its devices depends on it."""

    ID: str
    Namespace: str
    Type: str | None = None
    Datacenters: list[str] | None = None
    NodePool: str | None = None
    TaskGroups: list[_Group] | None = None


def _is_ours(ask: ours.DeviceRequest) -> bool:
    """Whether the request is meant for an NVIDIA device, even if its vendor is misspelt."""
    vendor, kind, _ = ask.parts
    if not vendor:
        return kind not in _OTHER_TYPES
    is_gpu = kind.lower().startswith("gpu") and vendor.lower() not in _OTHER_MAKERS
    return is_gpu or bool(did_you_mean(vendor.lower(), [VENDOR]))


def translated(spec: Spec) -> ours.Job:
    try:
        job = msgspec.convert(spec, _Job)
    except msgspec.ValidationError as error:
        raise RefusedError(
            f"that is not a job as `nomad job run -output` prints it: {error}"
        ) from None
    groups = tuple(
        ours.TaskGroup(
            group.Name,
            1 if group.Count is None else group.Count,
            tuple(task.translated() for task in group.Tasks or ()),
            tuple(rule for each in (job, group, *(group.Tasks or ())) for rule in each.rules()),
        )
        for group in job.TaskGroups or ()
    )
    datacenters, pool = tuple(job.Datacenters or ["*"]), job.NodePool or "default"
    return ours.Job(job.ID, job.Namespace, job.Type or "service", datacenters, pool, groups)


def _path(job_id: str) -> str:
    return f"/v1/job/{quote(job_id, safe='')}"


def parse(http: NomadHttp, text: str, variables: str, namespace: str) -> Spec:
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


def fetch(http: NomadHttp, job_id: str, namespace: str) -> Spec:
    try:
        return http.get(_path(job_id), Spec, namespace=namespace)
    except NomadError as error:
        if error.status != 404:
            raise
    known = {(j["Namespace"], j["ID"]) for j in http.get("/v1/jobs", list[Spec], namespace="*")}
    cause = f'"{job_id[:100]}" is no file, and no job in namespace {namespace}'
    if elsewhere := sorted(space for space, other in known if other == job_id):
        raise RefusedError(cause, fix=f"add --namespace {elsewhere[0]}")
    neighbours = [other for space, other in known if space == namespace]
    raise RefusedError(cause + did_you_mean(job_id, neighbours))


def placed(http: NomadHttp, job: ours.Job) -> Counter[str]:
    """How many allocations of each group need no placing."""
    path = f"{_path(job.id)}/allocations"
    answers = http.get(path, list[AllocationAnswer], namespace=job.namespace)
    settled = list(ALIVE_STATUSES)
    if job.kind.endswith("batch"):
        settled.append("complete")
    names = {
        (each.TaskGroup, each.Name)
        for each in answers
        if each.DesiredStatus == "run" and each.ClientStatus in settled
    }
    return Counter(group for group, _ in names)


@dataclass(frozen=True)
class Plan:
    """What the scheduler would do with a job. Its failures and counts are by group."""

    failures: dict[str, list[str]]
    placements: Counter[str] = field(default_factory=Counter)  # those that would succeed
    canaries: Counter[str] = field(default_factory=Counter)
    preempts: bool = False


def plan(http: NomadHttp, spec: Spec) -> Plan:
    """What the scheduler would do now. It is a dry run."""
    body = {"Job": spec | {"Stop": False}, "Diff": True}
    answer = http.write(f"{_path(spec['ID'])}/plan", body, namespace=spec["Namespace"])
    notes, failed = answer.get("Annotations") or {}, answer.get("FailedTGAllocs") or {}
    updates = (notes.get("DesiredTGUpdates") or {}).items()
    wanted = Counter({group: each.get("Place", 0) for group, each in updates})
    short = Counter({group: 1 + each.get("CoalescedFailures", 0) for group, each in failed.items()})
    canaries = Counter({group: each["Canary"] for group, each in updates if each.get("Canary")})
    return Plan(_failures(answer), wanted - short, canaries, bool(notes.get("PreemptedAllocs")))


def recorded_failures(http: NomadHttp, job: ours.Job) -> dict[str, list[str]]:
    """Why the scheduler last left each group short, if the job is still waiting."""
    found = http.get(f"{_path(job.id)}/evaluations", list[Spec], namespace=job.namespace)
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
