"""The requests about a job that this process submits, and that has one main task."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from urllib.parse import quote

import msgspec

from nomad_gpu.cluster.run.wish import TASK
from nomad_gpu.core.run_limits import MEETING_TASK
from nomad_gpu.errors import NomadError, NotFoundError
from nomad_gpu.nomad.allocation_answer import ALIVE_STATUSES
from nomad_gpu.nomad.http import NomadHttp, Watched
from nomad_gpu.nomad.job_spec import Spec
from nomad_gpu.nomad.jobs import job_path

_LOGS = "alloc/logs"


class TaskEvent(msgspec.Struct):
    """An event in a task's life. Nomad keeps the last ten."""

    Type: str
    Time: int  # in nanoseconds since 1970, by the node's clock
    DisplayMessage: str = ""
    ExitCode: int = 0
    Signal: int = 0
    Details: dict[str, str] | None = None


class TaskState(msgspec.Struct):
    """What has happened to a task so far."""

    StartedAt: datetime | None = None
    Events: list[TaskEvent] | None = None


class Attempt(msgspec.Struct):
    """One of the job's allocations."""

    ID: str
    NodeName: str
    CreateIndex: int
    DesiredStatus: str
    ClientStatus: str
    DesiredDescription: str = ""
    NodeID: str = ""
    TaskStates: dict[str, TaskState] | None = None
    Name: str = ""  # such as job.group[0]
    ModifyIndex: int = 0

    @property
    def task(self) -> TaskState:
        return (self.TaskStates or {}).get(TASK, TaskState())

    @property
    def meeting(self) -> TaskState:
        """The task in which it waits for the job's other parts, if there are any."""
        return (self.TaskStates or {}).get(MEETING_TASK, TaskState())

    @property
    def has_met(self) -> bool:
        """Whether it has found the job's other parts, so that its command starts."""
        exits = [each.ExitCode for each in self.meeting.Events or () if each.Type == "Terminated"]
        return bool(self.started_at) or exits == [0]

    @property
    def rank(self) -> int:
        """Its index in its group."""
        return int(self.Name.rpartition("[")[2].removesuffix("]") or 0)

    @property
    def events(self) -> list[TaskEvent]:
        return self.task.Events or []

    @property
    def started_at(self) -> float | None:
        """When its task started, by the node's clock, if it has."""
        started = self.task.StartedAt
        return started.timestamp() if started and started.year > 1 else None

    @property
    def was_cut_off(self) -> bool:
        """Whether its task was gone when its agent started again, as it is after a reboot."""
        return any(each.Type == "Failed Restoring Task" for each in self.events)

    @property
    def is_wanted(self) -> bool:
        return self.DesiredStatus == "run"

    @property
    def has_ended(self) -> bool:
        return self.ClientStatus not in ALIVE_STATUSES


class Standing(msgspec.Struct):
    """Whether a job is still to run."""

    Stop: bool
    Status: str


class _Evaluation(msgspec.Struct):
    """One look that a scheduler takes at a job."""

    Status: str


class _File(msgspec.Struct):
    """A file in an allocation's folder."""

    Name: str
    Size: int


class _MappedPort(msgspec.Struct):
    """A port that an allocation has on its node."""

    Value: int
    To: int = 0
    HostIP: str = ""


class _Shared(msgspec.Struct):
    """The resources of a task group."""

    Ports: list[_MappedPort] | None = None


class _Resources(msgspec.Struct):
    """The resources of an allocation."""

    Shared: _Shared


class _WithResources(msgspec.Struct):
    """An allocation, as far as its resources go."""

    AllocatedResources: _Resources


@dataclass(frozen=True)
class OwnJob:
    """A job by its name. It is harmless to send any of its requests twice."""

    http: NomadHttp
    namespace: str
    id: str

    def submit(self, spec: Spec, source: str) -> None:
        body = {"Job": spec, "Submission": {"Source": source, "Format": "hcl2"}}
        self.http.write("/v1/jobs", body, namespace=self.namespace)

    def stop(self) -> None:
        with suppress(NotFoundError):
            self.http.write(job_path(self.id), method="DELETE", namespace=self.namespace)

    def standing(self) -> Standing:
        """A job that has been purged counts as stopped."""
        with suppress(NotFoundError):
            return self.http.get(job_path(self.id), Standing, namespace=self.namespace)
        return Standing(Stop=True, Status="dead")

    def is_scheduled(self) -> bool:
        """Whether the scheduler has placed it by now, or has found that it cannot."""
        path = f"{job_path(self.id)}/evaluations"
        evaluations = self.http.get(path, list[_Evaluation], namespace=self.namespace)
        return all(each.Status != "pending" for each in evaluations)

    def attempts(self, index: int, seconds: float) -> Watched[list[Attempt]]:
        """Its allocations, once they are newer than `index`, or after that long."""
        path = f"{job_path(self.id)}/allocations"
        return self.http.watch(path, list[Attempt], index, seconds, namespace=self.namespace)

    def addresses(self, attempt: Attempt) -> dict[int, str]:
        """By each port that the task listens on, where that is reached."""
        path = f"/v1/allocation/{quote(attempt.ID)}"
        answer = self.http.get(path, _WithResources, namespace=self.namespace)
        found = {}
        for port in answer.AllocatedResources.Shared.Ports or ():
            host = f"[{port.HostIP}]" if ":" in port.HostIP else port.HostIP
            found[port.To or port.Value] = f"{host}:{port.Value}"
        return found

    def signal(self, attempt: Attempt, name: str) -> None:
        path = f"/v1/client/allocation/{quote(attempt.ID)}/signal"
        self.http.write(path, {"Signal": name}, namespace=self.namespace)

    def log_sizes(self, attempt: Attempt) -> dict[str, int]:
        """The size of each log file, by its name, such as `main.stdout.0`."""
        route, query = f"/v1/client/fs/ls/{quote(attempt.ID)}", {"namespace": self.namespace}
        return {f.Name: f.Size for f in self.http.get(route, list[_File], path=_LOGS, **query)}

    def read_log(self, attempt: Attempt, name: str, offset: int, count: int) -> bytes:
        """Exactly those bytes of a log file."""
        query = {"path": f"{_LOGS}/{name}", "offset": offset, "limit": count}
        route = f"/v1/client/fs/readat/{quote(attempt.ID)}"
        data = self.http.get_bytes(route, namespace=self.namespace, **query)
        if len(data) != count:  # an agent that loses the node midway ends with the error's text
            raise NomadError(f"the reading of {name} broke off", is_transient=True)
        return data
