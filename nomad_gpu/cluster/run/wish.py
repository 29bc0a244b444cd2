"""What a user wants to run, and on what."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Constraint, DeviceRequest, Job, Task, TaskGroup
from nomad_gpu.core.allocations import Amounts
from nomad_gpu.core.sized_types import LONGEST_LABEL, as_label
from nomad_gpu.text import plural, size

GROUP, TASK = "run", "main"
DISK_MB = 300  # what Nomad sets aside for a group that does not say
_LONGEST_PART = 24  # of a job's id


class Volume(NamedTuple):
    """A folder to mount: a path on the node, or the name of one of Nomad's host volumes."""

    source: str
    target: str
    is_read_only: bool = False

    @property
    def is_path(self) -> bool:
        return self.source.startswith("/")


class Port(NamedTuple):
    """A port that the command listens on, and the node's port for it, or 0 for any."""

    inside: int
    on_node: int = 0


@dataclass(frozen=True)
class Wish:
    """The flags of `run`. Those that are empty or 0 were not given."""

    command: tuple[str, ...] = ()  # none for a shell
    memory: str = ""  # a size
    gpus: int = 0
    nodes: int = 0
    model: str = ""
    image: str = ""
    driver: str = ""
    cores: int = 0
    ram_mib: int = 0
    env: Mapping[str, str] = field(default_factory=dict)
    volumes: tuple[Volume, ...] = ()
    ports: tuple[Port, ...] = ()
    time: str = ""  # a duration, like the next
    idle_limit: str = ""
    priority: int = 0
    name: str = ""
    namespace: str = "default"
    node_pool: str = ""
    only_print: bool = False
    own_label: str = ""  # no other job has it; for a job on several nodes
    team_label: str = ""  # in place of its namespace's name, where other teams may not know that
    has_gpu_limit: bool = False  # its namespace has

    @property
    def label(self) -> str:
        """The label of its request, such as `ml` or `ml.p80`.

        A team's jobs of one priority share it, and so hand devices on at once. Other priorities
        have their own, or Nomad could give an urgent job's device back to its victim.
        """
        priority = f".p{self.priority}" if self.priority else ""
        team = as_label(self.team_label or self.namespace)[: LONGEST_LABEL - len(priority)]
        return self.own_label or team + priority

    @property
    def maps_ports(self) -> bool:
        """Whether it has a network of its own. Parts need their nodes', to reach each other."""
        return bool(self.image) and not self.nodes

    @property
    def drivers(self) -> list[str]:
        """The task drivers that would do, the best first."""
        if self.driver:
            return [self.driver]
        if self.image:
            return ["docker", "podman"]
        return ["exec"] if self.volumes else ["exec", "raw_exec"]

    @property
    def host_volumes(self) -> frozenset[str]:
        return frozenset(each.source for each in self.volumes if not each.is_path)

    @property
    def node_ports(self) -> list[Port]:
        """Its ports. Where none can be mapped, each is the node's own."""
        return [each if self.maps_ports else Port(each.inside, each.inside) for each in self.ports]

    def job_id(self, user: str, unique: str) -> str:
        """Such as `ann-python-k3x9d2mq`, so that every view of a job says who ran it."""
        program = self.command[0].rpartition("/")[2] if self.command else "shell"
        parts = (re.sub(r"[^\w.]+", "-", each) for each in (user, self.name or program, unique))
        return "-".join(filter(None, (part[:_LONGEST_PART].strip("-.") for part in parts)))


@dataclass(frozen=True)
class Choice:
    """What the job asks Nomad for."""

    driver: str
    node_pool: str
    request: DeviceRequest
    cpu_mhz: int = 0  # unless the user has asked for cores
    ram_mib: int = 0
    constraints: tuple[Constraint, ...] = ()  # on nodes
    is_for_free_device: bool = field(default=False, compare=False)  # which another job may take

    def described(self, wish: Wish) -> str:
        """Such as `nvidia/20GB, with 2 cores and 8GiB of RAM, under docker`."""
        count = f"{self.request.count} of " if self.request.count > 1 else ""
        cpu = plural(wish.cores, "core") if wish.cores else f"{self.cpu_mhz} MHz"
        amounts = f"{cpu} and {size(self.ram_mib)} of RAM"
        where = f" on each of {wish.nodes} nodes" if wish.nodes > 1 else ""
        return f"{count}{self.request.name}{where}, with {amounts}, under {self.driver}"

    def ask(self, wish: Wish) -> Ask:
        """The job, as a draft places it."""
        count = wish.nodes or 1
        group = TaskGroup(
            GROUP,
            count,
            (Task(TASK, self.driver, (self.request,)),),
            self.constraints,
            amounts=Amounts(self.cpu_mhz, self.ram_mib, DISK_MB),
            cores=wish.cores,
            ports=frozenset(port.on_node for port in wish.node_ports if port.on_node),
            volumes=wish.host_volumes,
            apart_from=frozenset([GROUP] if wish.nodes else []),
        )
        job = Job("", wish.namespace, "batch", ("*",), self.node_pool, (group,))
        return Ask(job, group, count)
