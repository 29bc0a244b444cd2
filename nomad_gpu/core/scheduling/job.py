"""A job, as far as its placement on GPUs goes."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Constraint:
    left: str
    operator: str
    right: str

    def __str__(self) -> str:
        return f"{self.left} {self.operator}" + f' "{self.right}"' * ("_set" not in self.operator)


@dataclass(frozen=True)
class DeviceRequest:
    """One `device` block."""

    name: str
    count: int = 1
    constraints: tuple[Constraint, ...] = ()

    @property
    def parts(self) -> tuple[str, str, str]:
        """Vendor, type and name. An empty one matches anything."""
        words = self.name.split("/", 2)
        vendor, kind, name = ["", *words, ""] if len(words) == 1 else [*words, ""][:3]
        return vendor, kind, name


@dataclass(frozen=True)
class Task:
    name: str
    driver: str
    asks: tuple[DeviceRequest, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    env_templates: str = ""


@dataclass(frozen=True)
class TaskGroup:
    name: str
    count: int
    tasks: tuple[Task, ...]
    constraints: tuple[Constraint, ...] = ()  # on nodes: the job's and the tasks' too

    @property
    def asks(self) -> list[DeviceRequest]:
        return [ask for task in self.tasks for ask in task.asks]


@dataclass(frozen=True)
class Job:
    id: str
    namespace: str
    kind: str
    datacenters: tuple[str, ...]
    node_pool: str
    groups: tuple[TaskGroup, ...]

    @property
    def runs_everywhere(self) -> bool:
        return self.kind in ("system", "sysbatch")
