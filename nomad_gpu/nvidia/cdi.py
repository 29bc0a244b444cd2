"""The files of the Container Device Interface: the NVIDIA toolkit's spec, and the plugin's own.

The toolkit's lists the driver's libraries, and the hooks that make them loadable. Its devices are
as they were when it was made, so the plugin's spec takes the rest from it, and has its own devices.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import yaml

from nomad_gpu.core.driver_edits import DriverEdits, Edits
from nomad_gpu.core.offers.reservation import CDI_KIND
from nomad_gpu.errors import ConfigError, NomadGpuError, RefusedError
from nomad_gpu.model import Device
from nomad_gpu.nvidia.device_nodes import CDI_FOLDERS, CDI_SPEC, device_nodes
from nomad_gpu.paths import on_host
from nomad_gpu.state.files import stamp
from nomad_gpu.user_files import as_text, read_regular

TOOLKIT_KIND = "nvidia.com/gpu"
_OWN_NODE = re.compile(r"/dev/nvidia\d+|/dev/nvidia-caps/.*")  # of one device, and not of all
_LARGEST = 1 << 20


class _CdiDevFile(msgspec.Struct):
    """A /dev node."""

    path: str


class _DeviceEdits(msgspec.Struct):
    """What is read of the edits for one device."""

    deviceNodes: list[_CdiDevFile] = []


class _CdiDevice(msgspec.Struct):
    """What is read of a device."""

    name: str | int  # YAML reads a bare 0 as a number
    containerEdits: _DeviceEdits = msgspec.field(default_factory=_DeviceEdits)


class _Spec(msgspec.Struct):
    """What is read of a spec."""

    cdiVersion: str
    kind: str
    devices: list[_CdiDevice] = []
    containerEdits: Edits = msgspec.field(default_factory=Edits)


@dataclass(frozen=True)
class ToolkitSpec:
    """One spec of the toolkit's."""

    driver: DriverEdits
    nodes: Mapping[str, Sequence[str]]  # the /dev paths of each device, by name

    @property
    def path(self) -> Path:
        return Path(self.driver.source)


def how_to_make(path: Path | str) -> str:
    return f"run `nvidia-ctk cdi generate --output={shlex.quote(str(path))}`"


def files_stamp() -> object:
    """A value that changes when a spec other than the plugin's own does."""
    return [(path, stamp(path)) for path in _other_specs(CDI_FOLDERS)]


def _other_specs(folders: Sequence[str]) -> list[Path]:
    found = []
    for folder in reversed(folders):
        with suppress(OSError):
            found += sorted(p for p in on_host(folder).iterdir() if p.suffix in (".yaml", ".json"))
    return [path for path in found if path != on_host(CDI_SPEC)]


def read_toolkit_specs(
    folders: Sequence[str] = CDI_FOLDERS, kind: str = TOOLKIT_KIND
) -> list[ToolkitSpec]:
    """The toolkit's specs, the highest in rank first. Raises unless there is one.

    Another vendor's file that cannot be read does not matter.
    """
    specs, damage = [], None
    for path in _other_specs(folders):
        try:
            if spec := _read(path, kind):
                specs.append(spec)
        except NomadGpuError as error:
            if "nvidia" in path.name:
                damage = damage or ConfigError(error.cause, fix=how_to_make(path))
    if specs:
        return specs
    raise damage or ConfigError(
        f"the NVIDIA Container Toolkit's CDI spec is not in {' or '.join(folders)}",
        fix=f"install the toolkit, and {how_to_make('/etc/cdi/nvidia.yaml')}",
    )


def are_its_nodes(paths: Iterable[str], device: Device) -> bool:
    """False only if the device's own nodes are known, and are others."""
    try:
        own = device_nodes([device])
    except RefusedError:
        return True
    return set(filter(_OWN_NODE.fullmatch, paths)) == set(filter(_OWN_NODE.fullmatch, own))


def has_others_at_indexes_of(devices: Sequence[Device]) -> bool:
    """Whether one of the toolkit's specs gives other /dev nodes for the index of one of these."""
    try:
        specs = read_toolkit_specs()
    except ConfigError:
        return False
    listed = ((spec.nodes.get(each.selector), each) for spec in specs for each in devices)
    return any(paths is not None and not are_its_nodes(paths, each) for paths, each in listed)


def _read(path: Path, kind: str) -> ToolkitSpec | None:
    try:
        text = as_text(read_regular(path, _LARGEST), path)
        document = msgspec.json.decode(text) if path.suffix == ".json" else yaml.safe_load(text)
        spec = msgspec.convert(document, _Spec)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.MsgspecError, yaml.YAMLError) as error:
        raise ConfigError(f"{path} is not a CDI spec ({' '.join(str(error).split())})") from None
    if spec.kind != kind:
        return None
    if not spec.containerEdits.mounts:
        raise ConfigError(f"{path} lists none of the driver's libraries")
    nodes = {
        str(device.name): [node.path for node in device.containerEdits.deviceNodes]
        for device in spec.devices
    }
    return ToolkitSpec(DriverEdits(str(path), spec.containerEdits), nodes)


def driver_edits(kept: DriverEdits | None) -> DriverEdits:
    """The edits of the toolkit's spec, or else the kept ones, if all their files still exist.

    The toolkit makes no spec at a boot where every GPU has MIG on, and so has no instance yet.
    """
    try:
        return read_toolkit_specs()[0].driver
    except ConfigError:
        if kept and not missing_files(kept):
            return kept
        raise


def missing_files(driver: DriverEdits) -> list[str]:
    """The files that these edits mount, and that have gone, as they do in a driver upgrade."""
    return [each.hostPath for each in driver.edits.mounts if not Path(each.hostPath).exists()]


def own_spec(edits: Edits, nodes: Mapping[str, Iterable[str]]) -> bytes:
    """The text of the plugin's spec. `nodes` has the /dev paths of each device, by name.

    It declares the lowest version that has its fields, as a runtime refuses one that is too new.
    No node has its numbers or owner in it: the runtime reads the numbers when it makes a container,
    and gives the node to the container's user.
    """
    entries = {name: [_node_entry(path) for path in paths] for name, paths in nodes.items()}
    version = "0.3.0"
    if any(mount.type for mount in edits.mounts):
        version = "0.4.0"
    if any("hostPath" in entry for each in entries.values() for entry in each):
        version = "0.5.0"
    devices = [
        {"name": name, "containerEdits": {"deviceNodes": each}} for name, each in entries.items()
    ]
    spec = {"cdiVersion": version, "kind": CDI_KIND, "containerEdits": edits, "devices": devices}
    return msgspec.json.format(msgspec.json.encode(spec))


def _node_entry(path: str) -> dict[str, str]:
    host_path = str(on_host(path))  # which differs only on a simulated machine
    return {"path": path} if host_path == path else {"path": path, "hostPath": host_path}


def write_own(edits: Edits, nodes: Mapping[str, Iterable[str]]) -> None:
    """Brings the plugin's spec up to date."""
    path = on_host(CDI_SPEC)
    draft = path.with_suffix(".new")  # which no runtime reads
    with suppress(OSError):  # Podman 4.1 and 4.2 look no further if the first folder is missing
        on_host(CDI_FOLDERS[0]).mkdir(parents=True, exist_ok=True)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(own_spec(edits, nodes))
        draft.chmod(0o644)  # for rootless Podman
        draft.replace(path)
    except OSError as error:
        raise ConfigError(
            f"cannot write {path}: {error.strerror}", fix="run Nomad as root, with /run writable"
        ) from None
