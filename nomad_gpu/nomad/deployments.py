"""Reads what the replacement of a stopped allocation will ask for, in view of its deployment.

While the deployment of a job's current version is failed, paused or pending, or a group's canaries
await promotion, Nomad tries once to place a replacement. If there is no room, it stops the old
allocation all the same, and nothing waits for room afterwards.

Every path here ends in a route of its own, so it works for a job id that itself ends like one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import msgspec

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.scheduling.limits import require_within_limits
from nomad_gpu.core.allocations import Allocation, nomad_command
from nomad_gpu.errors import NomadError, NotFoundError, Problem
from nomad_gpu.nomad.http import NomadHttp, any_server
from nomad_gpu.nomad.job_spec import Spec, translated
from nomad_gpu.nomad.jobs import job_path, read_job, read_versions

T = TypeVar("T")


class _GroupProgress(msgspec.Struct):
    """A task group's part in a deployment. This class and those below have Nomad's field names."""

    DesiredCanaries: int = 0
    Promoted: bool = False
    PlacedCanaries: list[str] | None = None

    @property
    def awaits_promotion(self) -> bool:
        return self.DesiredCanaries > 0 and not self.Promoted


class _Deployment(msgspec.Struct):
    """A deployment."""

    ID: str
    Namespace: str
    JobVersion: int
    CreateIndex: int
    Status: str
    TaskGroups: dict[str, _GroupProgress] | None = None

    def group(self, name: str) -> _GroupProgress:
        return (self.TaskGroups or {}).get(name, _GroupProgress())

    def problem(self, group: str) -> Problem | None:
        """Why it would keep a replacement in that group from waiting for room."""
        name = f"its deployment {self.ID[:8]}"

        def run(action: str) -> str:
            return f"run `{nomad_command(f'deployment {action}', self.Namespace, self.ID[:8])}`"

        if self.Status == "failed":
            return Problem(f"{name} has failed", "run a changed version of the job, or revert it")
        if self.Status == "paused":
            return Problem(f"{name} is paused", run("resume"))
        if self.Status in ("pending", "initializing"):
            return Problem(f"{name} is {self.Status}", "wait until that runs")
        if self.Status != "successful" and self.group(group).awaits_promotion:
            return Problem(f"{name} awaits promotion", run("promote"))
        return None


class Deployments:
    """One job's deployments and versions, each read at most once, and only if it is needed."""

    def __init__(self, http: NomadHttp, namespace: str, job_id: str, stale: bool = False) -> None:
        self._http, self._path, self._which = http, job_path(job_id), (namespace, job_id, stale)
        self._query = {"namespace": namespace, **any_server(stale)}
        self._answers: dict[str, object] = {}

    def problem(self, group: str) -> Problem | None:
        """Why a replacement in that group gets only one try. Not to know counts as a reason."""
        try:
            latest = self._latest()
            problem = latest and latest.problem(group)
            if latest and problem and latest.JobVersion == max(self._versions, default=None):
                return problem
        except NotFoundError:  # the job has been purged
            return None
        except NomadError as error:
            if error.is_transient:
                raise
            return Problem(f"its deployment cannot be read ({error.cause})", error.fix)
        return None

    def is_running(self) -> bool:
        """Whether a deployment is under way."""
        latest = self._latest()
        return latest is not None and latest.Status == "running"

    def replacement(self, allocation: Allocation, ask: Ask) -> Ask:
        """The ask for an allocation's replacement, given the one by the job's newest version."""
        if allocation.kind != "service" or not (problem := self.problem(allocation.group)):
            return ask
        ask = replace(ask, deployment_problem=problem)
        try:
            job = translated(self._version_to_place(allocation))
            group = next((each for each in job.groups if each.name == allocation.group), ask.group)
            return replace(ask, job=job, group=group, doubt=self._doubt(allocation))
        except NomadError as error:
            if error.is_transient:
                raise
            return ask

    def _version_to_place(self, allocation: Allocation) -> Spec:
        """The newest, except that during canaries the others go back to the last promoted one."""
        versions, latest = self._versions, self._latest()
        newest = versions[max(versions)]
        state = latest.group(allocation.group) if latest else _GroupProgress()
        if not state.awaits_promotion or allocation.id in (state.PlacedCanaries or ()):
            return newest
        own = allocation.job_version
        promoted = [
            each.JobVersion
            for each in self._read("/deployments", list[_Deployment])
            if allocation.group in (each.TaskGroups or {})
            and not each.group(allocation.group).awaits_promotion
        ]
        if promoted:
            return versions.get(max(promoted), newest) if max(promoted) >= own else newest
        if own in versions and not (versions[own].get("Update") or {}).get("MaxParallel"):
            return versions[own]  # it had no deployment
        return newest

    def _doubt(self, allocation: Allocation) -> str:
        """Set if the allocation would be replaced by a newer version that has failed to deploy."""
        latest = self._latest()
        if latest is None or latest.Status != "failed":
            return ""
        placed = self._version_to_place(allocation)["Version"]
        if placed != latest.JobVersion or placed == allocation.job_version:
            return ""
        return (
            f"its replacement would run version {placed}, whose deployment {latest.ID[:8]} has "
            "failed; run a changed version of the job, or revert it"
        )

    def _latest(self) -> _Deployment | None:
        deployments = self._read("/deployments", list[_Deployment])
        return max(deployments, key=lambda each: each.CreateIndex, default=None)

    @cached_property
    def _versions(self) -> dict[int, Spec]:
        return read_versions(self._http, *self._which)

    def _read(self, route: str, answer: type[T]) -> T:
        if route not in self._answers:
            self._answers[route] = self._http.get(self._path + route, answer, **self._query)
        return self._answers[route]  # type: ignore[return-value]


def read_replacements(http: NomadHttp, members: Sequence[Allocation], stale: bool) -> list[Ask]:
    """An ask for the replacement of each of some allocations of one task group.

    There are none if the job or the group is gone. Raises UnjudgedError if it cannot be judged.
    """
    namespace, job_id, name = members[0].group_key
    if (spec := read_job(http, namespace, job_id, stale)) is None:
        return []
    job, deployments = translated(spec), Deployments(http, namespace, job_id, stale)
    groups = [group for group in job.groups if group.name == name]
    asks = [deployments.replacement(a, Ask(job, g, 1, (a,))) for g in groups for a in members]
    require_within_limits([ask.group for ask in asks[:1]])
    return asks
