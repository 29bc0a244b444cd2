"""The configuration format of NVIDIA's mig-parted."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from nomad_gpu.core.mig.layout import LayoutRequest, ProfileCount, device_counts
from nomad_gpu.core.mig.profiles import is_profile
from nomad_gpu.errors import ConfigError
from nomad_gpu.model import Gpu

_Count = Annotated[int, msgspec.Meta(ge=0, le=64)]
_Filter = str | int  # YAML reads an unquoted 0x20B010DE as a number


class PartedEntry(msgspec.Struct, rename="kebab", omit_defaults=True, forbid_unknown_fields=True):
    """One item of a named config: which GPUs, and the MIG devices that they should have."""

    devices: Literal["all"] | list[int]
    mig_enabled: bool
    mig_devices: dict[str, _Count] | None = None
    device_filter: _Filter | list[_Filter] | None = None


def requests_for(entries: Sequence[PartedEntry], gpus: Sequence[Gpu]) -> dict[str, LayoutRequest]:
    """What a config asks of each GPU that it mentions, by UUID. The last match wins."""
    requests: dict[str, LayoutRequest] = {}
    for entry in entries:
        request = request_of(entry)
        for gpu in gpus:
            listed = entry.devices != "all" and gpu.index in entry.devices
            # A GPU without MIG is an error only where it is named.
            if (listed or (entry.devices == "all" and gpu.mig_capable)) and _passes(entry, gpu):
                requests[gpu.uuid] = request
    return requests


def request_of(entry: PartedEntry) -> LayoutRequest:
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


def _passes(entry: PartedEntry, gpu: Gpu) -> bool:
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
    layouts = {g.index: dict(device_counts(g.partitions)) if g.mig_enabled else None for g in gpus}
    entries: list[PartedEntry] = []
    for counts in layouts.values():
        indexes = [index for index, other in layouts.items() if other == counts]
        if (entry := PartedEntry(indexes, counts is not None, counts)) not in entries:
            entries.append(entry)
    return {"version": "v1", "mig-configs": {name: msgspec.to_builtins(entries)}}
