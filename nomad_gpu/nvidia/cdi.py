"""The files of the Container Device Interface: the NVIDIA toolkit's spec, and the plugin's own.

The toolkit's lists the driver's libraries, and the hooks that make them loadable. Its devices are
as they were when it was made, so the plugin's spec takes the rest from it, and has its own devices.
"""

import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml

from nomad_gpu.core.offers.reservation import CDI_KIND
from nomad_gpu.errors import ConfigError, NomadGpuError
from nomad_gpu.nvidia.device_nodes import CDI_SPEC
from nomad_gpu.paths import on_host
from nomad_gpu.reading import as_text, read_regular
from nomad_gpu.state.files import stamp

_FOLDERS = ("/var/run/cdi", "/etc/cdi")  # the first outranks the second
_TOOLKIT_KIND = "nvidia.com/gpu"
_LARGEST = 1 << 20
_OLD_VERSIONS, _FIRST_WITH_HOST_PATHS = ("0.3.0", "0.4.0"), "0.5.0"


class _Mount(msgspec.Struct):
    """One of the driver's files or folders that a container gets."""

    hostPath: str


class _Edits(msgspec.Struct):
    """What is checked of the edits that every container gets."""

    mounts: list[_Mount] = []


class _Spec(msgspec.Struct):
    """What is read of a spec."""

    cdiVersion: str
    kind: str
    containerEdits: dict[str, Any] = {}


@dataclass(frozen=True)
class Toolkit:
    """What the toolkit's spec gives to every container, apart from /dev nodes."""

    path: Path
    version: str
    edits: Mapping[str, Any]
    mounted: Sequence[str]  # the paths on the host


def how_to_make(path: Path) -> str:
    return f"run `nvidia-ctk cdi generate --output={shlex.quote(str(path))}`"


def files_stamp() -> object:
    """A value that changes when a spec other than the plugin's own does."""
    return [(path, stamp(path)) for path in _other_specs()]


def _other_specs() -> list[Path]:
    found = []
    for folder in _FOLDERS:
        with suppress(OSError):
            found += sorted(p for p in on_host(folder).iterdir() if p.suffix in (".yaml", ".json"))
    return [path for path in found if path != on_host(CDI_SPEC)]


def read_toolkit() -> Toolkit:
    """The toolkit's spec. Another vendor's file that cannot be read does not matter."""
    damage = None
    for path in _other_specs():
        try:
            if toolkit := _read(path):
                return toolkit
        except NomadGpuError as error:
            if "nvidia" in path.name:
                damage = damage or ConfigError(error.cause, fix=how_to_make(path))
    raise damage or ConfigError(
        f"neither {' nor '.join(_FOLDERS)} has the NVIDIA Container Toolkit's CDI spec",
        fix=f"install the toolkit, and {how_to_make(Path('/etc/cdi/nvidia.yaml'))}",
    )


def _read(path: Path) -> Toolkit | None:
    try:
        text = as_text(read_regular(path, _LARGEST), path)
        document = msgspec.json.decode(text) if path.suffix == ".json" else yaml.safe_load(text)
        spec = msgspec.convert(document, _Spec)
        mounts = msgspec.convert(spec.containerEdits, _Edits).mounts
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.MsgspecError, yaml.YAMLError) as error:
        raise ConfigError(f"{path} is not a CDI spec ({' '.join(str(error).split())})") from None
    if spec.kind != _TOOLKIT_KIND:
        return None
    if not mounts:
        raise ConfigError(f"{path} lists none of the driver's libraries")
    edits = {name: value for name, value in spec.containerEdits.items() if name != "deviceNodes"}
    return Toolkit(path, spec.cdiVersion, edits, [mount.hostPath for mount in mounts])


def write_own(toolkit: Toolkit, nodes: Mapping[str, Sequence[str]]) -> None:
    """Brings the plugin's spec up to date. `nodes` has the /dev paths of each device, by name.

    No node has its numbers in it: the runtime reads those when it makes a container.
    """
    path = on_host(CDI_SPEC)
    devices = [
        {
            "name": name,
            "containerEdits": {
                "deviceNodes": [{"path": each, "hostPath": str(on_host(each))} for each in paths]
            },
        }
        for name, paths in nodes.items()
    ]
    version = _FIRST_WITH_HOST_PATHS if toolkit.version in _OLD_VERSIONS else toolkit.version
    spec = {"cdiVersion": version, "kind": CDI_KIND, "containerEdits": toolkit.edits}
    draft = path.with_suffix(".new")  # which no runtime reads
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(spec | {"devices": devices})))
        draft.chmod(0o644)  # for rootless Podman
        draft.replace(path)
    except OSError as error:
        raise ConfigError(
            f"cannot write {path}: {error.strerror}", fix="run Nomad as root, with /run writable"
        ) from None
