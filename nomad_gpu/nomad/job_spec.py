"""A job in Nomad's JSON, and its translation into our own values.

The classes have the field names of that JSON. Nomad matches those in any case, and silently ignores
a key that it does not know.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, get_args

import msgspec

from nomad_gpu.cluster import job as ours
from nomad_gpu.core.allocations import TaskAmounts, peak_amounts
from nomad_gpu.core.offers.inventory import VENDOR
from nomad_gpu.errors import RefusedError
from nomad_gpu.text import did_you_mean

Spec = dict[str, Any]
_CPU_MHZ, _MEMORY_MB, _DISK_MB = 100, 300, 300  # what Nomad gives a job that does not say
_OTHER_MAKERS = ("amd", "intel", "apple")
_OTHER_TYPES = ("fpga", "tpu", "usb")
# Keys that look like part of a request, and that people misname or put at the wrong level.
_REQUEST_KEYS = ("device", "devices", "constraint", "affinity", "resource", "gpu", "gpus")


class _Constraint(msgspec.Struct):
    """A `constraint` block."""

    LTarget: str | None = None
    Operand: str | None = None
    RTarget: str | None = None

    def rule(self) -> ours.Constraint:
        return ours.Constraint(self.LTarget or "", self.Operand or "=", self.RTarget or "")


class _Affinity(_Constraint):
    """An `affinity` block."""

    Weight: int | None = None

    def translated(self) -> ours.Affinity:
        if self.Weight is None:
            return ours.Affinity(self.rule())
        return ours.Affinity(self.rule(), self.Weight)


class _Constrained(msgspec.Struct, kw_only=True):
    """A part of a job that can have constraints and affinities."""

    Constraints: list[_Constraint] | None = None
    Affinities: list[_Affinity] | None = None

    def rules(self) -> tuple[ours.Constraint, ...]:
        return tuple(each.rule() for each in self.Constraints or ())

    def preferences(self) -> tuple[ours.Affinity, ...]:
        return tuple(each.translated() for each in self.Affinities or ())

    def has_distinct_hosts(self) -> bool:
        return any(r.operator == "distinct_hosts" and r.right != "false" for r in self.rules())


class _DeviceBlock(_Constrained):
    """A `device` block."""

    Name: str
    Count: int | None = None

    def translated(self) -> ours.DeviceRequest:
        count = 1 if self.Count is None else self.Count
        return ours.DeviceRequest(self.Name, count, self.rules(), self.preferences())


class _Resources(msgspec.Struct):
    """A task's `resources` block."""

    Devices: list[_DeviceBlock] | None = None
    CPU: int | None = None
    Cores: int | None = None
    MemoryMB: int | None = None
    SecretsMB: int | None = None


class LifecycleSpec(msgspec.Struct):
    """A task's `lifecycle` block."""

    Hook: str | None = None
    Sidecar: bool | None = None

    def of(self, cpu_mhz: int, memory_mb: int) -> TaskAmounts:
        """Those amounts, for a task with this lifecycle."""
        return TaskAmounts(cpu_mhz, memory_mb, self.Hook or "", bool(self.Sidecar))


class _TemplateBlock(msgspec.Struct):
    """A `template` block, which can set a task's environment variables."""

    EmbeddedTmpl: str | None = None
    Envvars: bool | None = None


class _Task(_Constrained):
    """A `task` block."""

    Name: str
    Driver: str
    Config: dict[str, Any] | None = None
    Env: dict[str, str] | None = None
    Resources: _Resources | None = None
    Templates: list[_TemplateBlock] | None = None
    VolumeMounts: list[Any] | None = None
    Lifecycle: LifecycleSpec | None = None
    Meta: dict[str, str] | None = None

    @property
    def resources(self) -> _Resources:
        return self.Resources or _Resources()

    def amounts(self) -> TaskAmounts:
        asked = self.resources
        cpu = 0 if asked.Cores else asked.CPU or _CPU_MHZ
        memory = (asked.MemoryMB or _MEMORY_MB) + (asked.SecretsMB or 0)
        return (self.Lifecycle or LifecycleSpec()).of(cpu, memory)

    def translated(self) -> ours.Task:
        devices, templates = self.resources.Devices or (), self.Templates or ()
        return ours.Task(
            self.Name,
            self.Driver,
            tuple(filter(_is_ours, (each.translated() for each in devices))),
            self.Env or {},
            "\n".join(each.EmbeddedTmpl or "" for each in templates if each.Envvars),
            _driver_config(self.Config or {}),
            "\n".join(each.EmbeddedTmpl or "" for each in templates if not each.Envvars),
            bool(self.VolumeMounts),
        )


class _Scaling(msgspec.Struct):
    """A group's `scaling` block, whose minimum is the count of a group that gives none."""

    Min: int | None = None


class PortSpec(msgspec.Struct):
    """A port on the host, as a job asks for it or an allocation has it."""

    Value: int | None = None
    HostNetwork: str | None = None


class _Network(msgspec.Struct):
    """A `network` block."""

    Mode: str | None = None
    ReservedPorts: list[PortSpec] | None = None
    DynamicPorts: list[PortSpec] | None = None


class _Volume(msgspec.Struct):
    """A `volume` block."""

    Type: str | None = None
    Source: str | None = None
    PerAlloc: bool | None = None
    Sticky: bool | None = None


class DiskSpec(msgspec.Struct):
    """An `ephemeral_disk` block."""

    SizeMB: int | None = None
    Sticky: bool | None = None
    Migrate: bool | None = None


class _Update(msgspec.Struct):
    """An `update` block."""

    Canary: int | None = None


class _Group(_Constrained):
    """A `group` block."""

    Name: str
    Count: int | None = None
    Scaling: _Scaling | None = None
    Tasks: list[_Task] | None = None
    Networks: list[_Network] | None = None
    Volumes: dict[str, _Volume] | None = None
    EphemeralDisk: DiskSpec | None = None
    Update: _Update | None = None
    Meta: dict[str, str] | None = None

    def translated(self, job: "_Job", unknown_key: str) -> ours.TaskGroup:
        counts = (self.Count, self.Scaling.Min if self.Scaling else None, 1)
        tasks, disk = self.Tasks or (), (self.EphemeralDisk or DiskSpec()).SizeMB
        levels = (job, self, *tasks)
        canaries = (each.Canary for each in (self.Update, job.Update) if each)
        ports = (port for each in self.Networks or () for port in each.ReservedPorts or ())
        volumes = (v for v in (self.Volumes or {}).values() if v.Type == "host" and not v.PerAlloc)
        keys = (key for meta in (self.Meta, *(task.Meta for task in tasks)) for key in meta or ())
        apart_from = [self] if self.has_distinct_hosts() else []
        if job.has_distinct_hosts():
            apart_from = job.TaskGroups or []
        return ours.TaskGroup(
            self.Name,
            next(count for count in counts if count is not None),
            tuple(task.translated() for task in tasks),
            tuple(rule for level in levels for rule in level.rules()),
            tuple(affinity for level in levels for affinity in level.preferences()),
            peak_amounts([task.amounts() for task in tasks], _DISK_MB if disk is None else disk),
            cores=sum(task.resources.Cores or 0 for task in tasks),
            ports=frozenset(port.Value for port in ports if port.Value),
            volumes=frozenset(volume.Source or "" for volume in volumes),
            apart_from=frozenset(group.Name for group in apart_from),
            canaries=next((count for count in canaries if count is not None), 0),
            unchecked=self._unchecked(job),
            unknown_key=unknown_key,
            meta_keys=frozenset(key for key in keys if key.startswith("gpu_")),
        )

    def _unchecked(self, job: "_Job") -> str:
        """A need of the group that only Nomad can check, if it has any."""
        for volume in (self.Volumes or {}).values():
            if volume.Type != "host":
                return "a CSI volume"
            if volume.PerAlloc or volume.Sticky:
                return "a host volume of its own"
        for network in self.Networks or ():
            if (network.Mode or "").startswith("cni/"):
                return "a CNI network"
            for port in (*(network.ReservedPorts or ()), *(network.DynamicPorts or ())):
                if port.HostNetwork not in (None, "", "default"):
                    return f'the host network "{port.HostNetwork}"'
        if any(rule.operator == "distinct_property" for rule in (*job.rules(), *self.rules())):
            return "a distinct_property"
        devices = (each for task in self.Tasks or () for each in task.resources.Devices or ())
        return "" if all(_is_ours(d.translated()) for d in devices) else "another maker's device"


class _Job(_Constrained):
    """A whole job, as far as placing it depends on it."""

    ID: Annotated[str, msgspec.Meta(min_length=1)]
    Namespace: str
    Region: str | None = None
    Stop: bool | None = None
    Type: str | None = None
    Priority: int | None = None
    Version: int | None = None
    JobModifyIndex: int | None = None
    Datacenters: list[str] | None = None
    NodePool: str | None = None
    Meta: dict[str, str] | None = None
    Update: _Update | None = None
    TaskGroups: list[_Group] | None = None


def translated(spec: Spec) -> ours.Job:
    try:
        job = msgspec.convert(spec, _Job)
    except msgspec.ValidationError as error:
        raise RefusedError(
            f"that is not a job as `nomad job run -output` prints it: {error}"
        ) from None
    groups = zip(job.TaskGroups or (), spec.get("TaskGroups") or (), strict=True)
    return ours.Job(
        job.ID,
        job.Namespace,
        job.Type or "service",
        tuple(job.Datacenters or ["*"]),
        job.NodePool or "default",
        tuple(group.translated(job, _unknown_key(given)) for group, given in groups),
        job.Region or "",
        job.Priority or 50,
        job.Version or 0,
        job.JobModifyIndex or 0,
        {key: value for key, value in (job.Meta or {}).items() if key.startswith("gpu_")},
    )


def _unknown_key(group: Spec) -> str:
    """The first key that is set in one of a group's `device` blocks, and that is not known here."""
    for task in group.get("Tasks") or ():
        for device in (task.get("Resources") or {}).get("Devices") or ():
            for key, value in device.items():
                if value and key not in _DeviceBlock.__struct_fields__:
                    return str(key)
    return ""


def _is_ours(ask: ours.DeviceRequest) -> bool:
    """Whether the request is meant for an NVIDIA device, even if its vendor is misspelt."""
    vendor, kind, _ = ask.parts
    if not vendor:
        return kind not in _OTHER_TYPES
    if vendor.lower().startswith("gpu"):  # as in gpu/a100
        return kind.lower() not in _OTHER_MAKERS
    is_gpu = kind.lower().startswith("gpu") and vendor.lower() not in _OTHER_MAKERS
    return is_gpu or bool(did_you_mean(vendor.lower(), [VENDOR]))


def _driver_config(config: Mapping[str, Any]) -> ours.DriverConfig:
    """Only the task's driver checks this block, so its values can be of any type."""
    words = [word for key in ("command", "args") for word in _as_list(config.get(key))]
    return ours.DriverConfig(
        str(config.get("runtime") or ""),
        config.get("privileged") in (True, "true"),
        tuple(_host_devices(config.get("devices"))),
        " ".join(word for word in words if isinstance(word, str)),
        tuple(_writable_paths(config.get("unveil"))),
    )


def _writable_paths(unveil: object) -> Iterator[str]:
    for entry in _as_list(unveil):
        mode, _, path = str(entry).partition(":")
        if "r" in mode and "w" in mode:
            yield path


def _host_devices(devices: object) -> Iterator[str]:
    for device in _as_list(devices):
        if isinstance(device, dict):  # Docker's
            yield str(device.get("host_path", ""))
        elif isinstance(device, str):  # Podman's: a CDI name, or host[:container][:permissions]
            yield device.partition(":")[0] if device.startswith("/") else device


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_nomad_reads(document: Spec) -> tuple[Spec, list[str]]:
    """The job in a JSON file, with its keys in Nomad's own case, and the paths of ignored keys.

    Only those keys are listed that look like part of a request for devices.
    """
    wrapped = [value for key, value in document.items() if key.lower() == "job"]
    job = wrapped[-1] if wrapped and isinstance(wrapped[-1], dict) else document
    ignored: list[str] = []
    return _recased(job, _Job, "Job", ignored), ignored


def _recased(value: Any, shape: type[msgspec.Struct], path: str, ignored: list[str]) -> Any:
    if not isinstance(value, dict):
        return value
    fields = {field.name.lower(): field for field in msgspec.structs.fields(shape)}
    result = {}
    for key, member in value.items():
        field = fields.get(key.lower())
        if field is None:
            result[key] = member
            has_every_key = issubclass(shape, _DeviceBlock | _Constraint)
            if member and (has_every_key or key.lower() in _REQUEST_KEYS):
                ignored.append(f"{path}.{key}")
        elif (inner := _struct_in(field.type)) is None:
            result[field.name] = member
        elif isinstance(member, list):
            result[field.name] = [
                _recased(each, inner, f"{path}.{key}[{at}]", ignored)
                for at, each in enumerate(member)
            ]
        else:
            result[field.name] = _recased(member, inner, f"{path}.{key}", ignored)
    return result


def _struct_in(annotation: object) -> type[msgspec.Struct] | None:
    """The class in a type such as `list[_Task] | None`."""
    if arguments := get_args(annotation):
        return _struct_in(arguments[0])
    if isinstance(annotation, type) and issubclass(annotation, msgspec.Struct):
        return annotation
    return None
