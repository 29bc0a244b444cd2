"""Reads what a service's deployment means for the replacement of a stopped allocation.

While the deployment of a job's current version is failed, paused or pending, or a group's canaries
await promotion, Nomad tries once to place a replacement. If there is no room, it stops the old
allocation all the same, and nothing waits for room afterwards.

Every path here ends in a route of its own, so it works for a job id that itself ends like one.
"""

from dataclasses import dataclass
from typing import TypeVar

import msgspec

from nomad_gpu.core.allocations import Allocation
from nomad_gpu.errors import NomadError, NotFoundError, Problem
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.job_spec import Spec
from nomad_gpu.nomad.jobs import job_path
from nomad_gpu.nomad.responses import AllocationAnswer, any_server

T = TypeVar("T")


class _Group(msgspec.Struct):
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
    TaskGroups: dict[str, _Group] | None = None

    def group(self, name: str) -> _Group:
        return (self.TaskGroups or {}).get(name, _Group())

    def problem(self, group: str) -> Problem | None:
        """Why it would keep a replacement in that group from waiting for room."""
        name = f"its deployment {self.ID[:8]}"
        target = self.ID[:8]
        if self.Namespace != "default":
            target = f"-namespace {self.Namespace} {target}"
        if self.Status == "failed":
            return Problem(f"{name} has failed", "run a changed version of the job, or revert it")
        if self.Status == "paused":
            return Problem(f"{name} is paused", f"run `nomad deployment resume {target}`")
        if self.Status in ("pending", "initializing"):
            return Problem(f"{name} is {self.Status}", "wait until that runs")
        if self.Status != "successful" and self.group(group).awaits_promotion:
            return Problem(f"{name} awaits promotion", f"run `nomad deployment promote {target}`")
        return None


class _Versions(msgspec.Struct):
    """The versions of a job that Nomad still has."""

    Versions: list[Spec] | None = None


@dataclass(frozen=True)
class OneTry:
    """Why a replacement gets only one try, and the version of the job that Nomad would place."""

    problem: Problem
    spec: Spec | None = None  # None if it could not be read
    doubt: str = ""  # why that version might not run


class Deployments:
    """One job's deployments and versions, each read at most once, and only if it is needed."""

    def __init__(self, http: NomadHttp, namespace: str, job_id: str, stale: bool = False) -> None:
        self._http, self._path = http, job_path(job_id)
        self._query = {"namespace": namespace, **any_server(stale)}
        self._answers: dict[str, object] = {}

    def problem(self, group: str) -> Problem | None:
        """Why a replacement in that group gets only one try. Not to know counts as a reason."""
        try:
            latest = self._latest()
            problem = latest and latest.problem(group)
            if latest and problem and latest.JobVersion == max(self._versions(), default=None):
                return problem
        except NotFoundError:  # the job has been purged
            return None
        except NomadError as error:
            if error.is_transient:
                raise
            return Problem(f"its deployment cannot be read ({error.cause})", error.fix)
        return None

    def one_try(self, allocation: Allocation) -> OneTry | None:
        """None if the allocation's replacement can wait for room."""
        if allocation.kind != "service" or not (problem := self.problem(allocation.group)):
            return None
        try:
            return OneTry(problem, self._version_to_place(allocation), self._doubt(allocation))
        except NomadError as error:
            if error.is_transient:
                raise
            return OneTry(problem)

    def _version_to_place(self, allocation: Allocation) -> Spec:
        """The newest, except that during canaries the others go back to the last promoted one."""
        versions, latest = self._versions(), self._latest()
        newest = versions[max(versions)]
        state = latest.group(allocation.group) if latest else _Group()
        if not state.awaits_promotion or allocation.id in (state.PlacedCanaries or ()):
            return newest
        own = self._version_of(allocation)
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
        if placed != latest.JobVersion or placed == self._version_of(allocation):
            return ""
        return (
            f"its replacement would run version {placed}, whose deployment {latest.ID[:8]} has "
            "failed; run a changed version of the job, or revert it"
        )

    def _version_of(self, allocation: Allocation) -> int:
        stubs = self._read("/allocations", list[AllocationAnswer])
        return next((each.JobVersion for each in stubs if allocation.id == each.ID), 0)

    def _latest(self) -> _Deployment | None:
        deployments = self._read("/deployments", list[_Deployment])
        return max(deployments, key=lambda each: each.CreateIndex, default=None)

    def _versions(self) -> dict[int, Spec]:
        return {each["Version"]: each for each in self._read("/versions", _Versions).Versions or ()}

    def _read(self, route: str, answer: type[T]) -> T:
        if route not in self._answers:
            self._answers[route] = self._http.get(self._path + route, answer, **self._query)
        return self._answers[route]  # type: ignore[return-value]
