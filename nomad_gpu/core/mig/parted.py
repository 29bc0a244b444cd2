"""The configuration format of NVIDIA's mig-parted."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import yaml

from nomad_gpu.core.mig.layout import LayoutRequest, ProfileCount, device_counts
from nomad_gpu.core.mig.profiles import is_profile
from nomad_gpu.errors import ConfigError
from nomad_gpu.model import Gpu
from nomad_gpu.text import did_you_mean

LARGEST_FILE = 256 * 1024
_Count = Annotated[int, msgspec.Meta(ge=0, le=64)]
_Filter = str | int  # YAML reads an unquoted 0x20B010DE as a number


class _Entry(msgspec.Struct, rename="kebab", forbid_unknown_fields=True):
    """One item of a named config: which GPUs, and the MIG devices that they should have."""

    devices: Literal["all"] | list[int]
    mig_enabled: bool
    mig_devices: dict[str, _Count] | None = None
    device_filter: _Filter | list[_Filter] | None = None


class _File(msgspec.Struct, rename="kebab", forbid_unknown_fields=True):
    """A whole file. Only the config that is asked for is checked further."""

    version: Literal["v1"]
    mig_configs: dict[str | int, object]


def read_requests(text: bytes, name: str | None, gpus: Sequence[Gpu]) -> dict[str, LayoutRequest]:
    """What the named config asks of each GPU that it mentions, by UUID. The last match wins."""
    requests: dict[str, LayoutRequest] = {}
    for entry in _entries(text, name):
        request = _request(entry)
        for gpu in gpus:
            listed = entry.devices != "all" and gpu.index in entry.devices
            # A GPU without MIG is an error only where it is named.
            if (listed or (entry.devices == "all" and gpu.mig_capable)) and _passes(entry, gpu):
                requests[gpu.uuid] = request
    return requests


class _Loader(yaml.SafeLoader):
    """A safe YAML loader that refuses a key which is given twice."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:  # PyYAML would silently take the last
                raise ConfigError(f'line {key.start_mark.line + 1}: "{key.value}" is there twice')
            seen.add(key.value)
        return node


def _load(text: bytes) -> object:
    if "\N{NO-BREAK SPACE}".encode() in text.partition(b"#")[0]:
        raise ConfigError("it has non-breaking spaces, as from a web page", fix="use plain ones")
    try:
        document = yaml.load(text, _Loader)
    except (LookupError, AttributeError):
        raise ConfigError("a value does not fit its !! tag", fix="remove the tag") from None
    if document is None:
        raise ConfigError("it is empty", fix="`nomad-gpu mig export` prints an example")
    return document


def _entries(text: bytes, name: str | None) -> list[_Entry]:
    try:
        file = msgspec.convert(_load(text), _File, strict=False)
        configs = {str(key): value for key, value in file.mig_configs.items()}
        if name is None and len(configs) == 1:
            (name,) = configs
        if name not in configs:
            problem = f'no config "{name}"{did_you_mean(name, configs)}' if name else "give --name"
            raise ConfigError(problem, fix=f"it has {', '.join(configs) or 'none'}")
        return msgspec.convert(configs[name], list[_Entry], strict=False)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"line {line}: invalid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ConfigError(f"not in mig-parted's format: {error}".partition("\n")[0]) from None


def _request(entry: _Entry) -> LayoutRequest:
    if not entry.mig_enabled:
        if entry.mig_devices:
            raise ConfigError("an entry has mig-devices although mig-enabled is false")
        return None
    if entry.mig_devices is None:
        raise ConfigError(
            "an entry with mig-enabled: true needs mig-devices", fix="write {} for none"
        )
    for profile in entry.mig_devices:
        if not is_profile(profile):
            raise ConfigError(f'"{profile}" is not a MIG profile such as 3g.20gb')
    if entry.mig_devices and not any(entry.mig_devices.values()):
        raise ConfigError("every count in mig-devices is 0", fix="write {} for no instances")
    return tuple(
        ProfileCount(profile, count) for profile, count in entry.mig_devices.items() if count
    )


def _passes(entry: _Entry, gpu: Gpu) -> bool:
    """Whether the entry's device-filter lets the GPU through."""
    filters = entry.device_filter
    if not filters:
        return True
    for each in filters if isinstance(filters, list) else [filters]:
        try:
            ids = [each] if isinstance(each, int) else [int(part, 0) for part in each.split(":")]
        except ValueError:
            raise ConfigError(
                f'device-filter "{each}" is not a PCI id such as 0x20B010DE'
            ) from None
        if ids in ([gpu.pci_device_id], [gpu.pci_device_id, gpu.pci_subsystem_id]):
            return True
    return False


def export(gpus: Sequence[Gpu], name: str) -> dict[str, object]:
    """The GPUs' present layouts as a mig-parted file, with one entry for each distinct layout."""
    entries: list[tuple[Counter[str] | None, list[int]]] = []
    for gpu in gpus:
        counts = device_counts(gpu.partitions) if gpu.mig_enabled else None
        same = [indexes for other, indexes in entries if other == counts]
        if same:
            same[0].append(gpu.index)
        else:
            entries.append((counts, [gpu.index]))
    config = []
    for counts, indexes in entries:
        entry: dict[str, object] = {"devices": indexes, "mig-enabled": counts is not None}
        if counts is not None:
            entry["mig-devices"] = dict(counts)
        config.append(entry)
    return {"version": "v1", "mig-configs": {name: config}}
