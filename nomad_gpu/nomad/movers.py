"""Reads what the replacements of some allocations will ask for, from their jobs as they are now."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from nomad_gpu.cluster.job import TaskGroup
from nomad_gpu.cluster.scheduling.booking import Mover, Needs
from nomad_gpu.core.allocations import Allocation, Amounts
from nomad_gpu.nomad.deployments import Deployments
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.job_spec import Spec, translated
from nomad_gpu.nomad.queue import read_job
from nomad_gpu.nomad.responses import PortAnswer


class _Rule(msgspec.Struct):
    """A `constraint` block. This class and those below have the field names of Nomad's JSON."""

    Operand: str = ""
    RTarget: str = ""


class _Network(msgspec.Struct):
    """A `network` block."""

    Mode: str = ""
    ReservedPorts: list[PortAnswer] | None = None
    DynamicPorts: list[PortAnswer] | None = None


class _Volume(msgspec.Struct):
    """A `volume` block."""

    Type: str = ""
    Source: str = ""
    PerAlloc: bool = False
    Sticky: bool = False


class _Resources(msgspec.Struct):
    """A task's `resources` block."""

    Devices: list[object] | None = None
    CPU: int | None = None
    MemoryMB: int | None = None


class _Disk(msgspec.Struct):
    """An `ephemeral_disk` block."""

    SizeMB: int | None = None


class _Task(msgspec.Struct):
    """A `task` block."""

    Resources: _Resources | None = None


class _Group(msgspec.Struct):
    """A `group` block."""

    Name: str
    Constraints: list[_Rule] | None = None
    Networks: list[_Network] | None = None
    Volumes: dict[str, _Volume] | None = None
    Tasks: list[_Task] | None = None
    EphemeralDisk: _Disk | None = None


class _Job(msgspec.Struct):
    """A job, as far as `Needs` depends on it."""

    TaskGroups: list[_Group]
    Constraints: list[_Rule] | None = None


def read_movers(http: NomadHttp, allocations: Sequence[Allocation], stale: bool) -> list[Mover]:
    """Leaves out an allocation whose job or group is gone, since Nomad is ending it anyway."""
    specs: dict[tuple[str, str], Spec | None] = {}
    deployments: dict[tuple[str, str], Deployments] = {}
    movers = []
    for allocation in allocations:
        key = allocation.namespace, allocation.job
        if key not in specs:
            specs[key] = read_job(http, *key, stale)
            deployments[key] = Deployments(http, *key, stale)
        one_try = deployments[key].one_try(allocation)
        if spec := (one_try and one_try.spec) or specs[key]:
            job = translated(spec)
            for group in (each for each in job.groups if each.name == allocation.group):
                mover = Mover(_as_large_as(allocation, spec), job, group, needs_of(spec, group))
                if one_try:
                    mover = replace(mover, deployment_problem=one_try.problem, doubt=one_try.doubt)
                movers.append(mover)
    return movers


def _as_large_as(allocation: Allocation, spec: Spec) -> Allocation:
    """The allocation, with more CPU, memory or disk where that version of its job asks for more."""
    groups = msgspec.convert(spec, _Job).TaskGroups
    (group,) = (each for each in groups if each.Name == allocation.group)
    tasks = [task.Resources for task in group.Tasks or () if task.Resources]
    asked = Amounts(
        sum(each.CPU or 0 for each in tasks),
        sum(each.MemoryMB or 0 for each in tasks),
        (group.EphemeralDisk or _Disk()).SizeMB or 0,
    )
    return replace(allocation, amounts=Amounts(*map(max, allocation.amounts, asked)))


def needs_of(spec: Spec, ours: TaskGroup) -> Needs:
    job = msgspec.convert(spec, _Job)
    (group,) = (each for each in job.TaskGroups if each.Name == ours.name)
    apart_from = set()
    if _has_distinct_hosts(job.Constraints):
        apart_from = {each.Name for each in job.TaskGroups}
    elif _has_distinct_hosts(group.Constraints):
        apart_from = {group.Name}
    volumes = (group.Volumes or {}).values()
    return Needs(
        frozenset(port.Value for each in group.Networks or () for port in each.ReservedPorts or ()),
        frozenset(each.Source for each in volumes if each.Type == "host" and not each.PerAlloc),
        frozenset(apart_from),
        _unjudged(group, ours),
    )


def _has_distinct_hosts(rules: list[_Rule] | None) -> bool:
    return any(r.Operand == "distinct_hosts" and r.RTarget != "false" for r in rules or ())


def _unjudged(group: _Group, ours: TaskGroup) -> str:
    """A need of the group that the outlook cannot check on another node."""
    for volume in (group.Volumes or {}).values():
        if volume.Type != "host":
            return "a CSI volume"
        if volume.PerAlloc or volume.Sticky:
            return "a host volume of its own"
    for network in group.Networks or ():
        if network.Mode.startswith("cni/"):
            return "a CNI network"
        for port in (*(network.ReservedPorts or ()), *(network.DynamicPorts or ())):
            if port.HostNetwork not in (None, "", "default"):
                return f'the host network "{port.HostNetwork}"'
    if any(rule.operator == "distinct_property" for rule in ours.constraints):
        return "a distinct_property"
    asks = sum(len(task.Resources.Devices or ()) for task in group.Tasks or () if task.Resources)
    return "another maker's device" if asks > len(ours.requests) else ""
