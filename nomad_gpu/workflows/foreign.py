"""Finds processes of no allocation that fill a free device. They are named, and never touched."""

import time
from collections.abc import Collection, Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.records import Observed
from nomad_gpu.model import Device, Process
from nomad_gpu.nvidia import mps_control
from nomad_gpu.processes import allocation_of, describe_process

_SERVERS_LAG = 30.0  # a task can reserve a device before its allocation shows in the API


class ForeignWatch:
    """Looks for such processes again and again.

    It believes its first look. After that it takes two, which spares a task that is ending.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._last_found: Collection[str] | None = None

    def look(
        self,
        observed: Observed,
        processes: Sequence[Process],
        allocations: Sequence[Allocation] | None,
    ) -> dict[str, str]:
        found = _find_foreign(observed, processes, allocations, self._config)
        earlier = found if self._last_found is None else self._last_found
        self._last_found = found
        return {uuid: reason for uuid, reason in found.items() if uuid in earlier}


def _find_foreign(
    observed: Observed,
    processes: Sequence[Process],
    allocations: Sequence[Allocation] | None,
    config: Config,
) -> dict[str, str]:
    """The reason for each such device, by UUID. `allocations` is None if Nomad cannot say."""
    if not (processes or observed.foreign):
        return {}
    found = {}
    for card in observed.cards:
        for device in card.gpu.devices:
            here = [process for process in processes if process.device == device.uuid]
            if card.closed or card.problem:
                reason = observed.foreign.get(device.uuid, "")
            elif here and _is_free(device, observed, allocations):
                reason = _reason(device, here, allocations, config)
            else:
                reason = ""
            if reason:
                found[device.uuid] = reason
    return found


def _is_free(device: Device, observed: Observed, allocations: Sequence[Allocation] | None) -> bool:
    """Whether no allocation has the device.

    A task's processes can look like nobody's, as when it starts a container of its own.
    """
    handed_at = [
        reserved.at for id_, reserved in observed.handovers.items() if id_.startswith(device.uuid)
    ]
    if allocations is None:
        return not handed_at or device.uuid in observed.foreign
    just_handed = any(abs(time.time() - at) < _SERVERS_LAG for at in handed_at)
    return not (just_handed or any(a.alive and a.uses([device.uuid]) for a in allocations))


def _reason(
    device: Device,
    processes: Collection[Process],
    allocations: Sequence[Allocation] | None,
    config: Config,
) -> str:
    if allocations is None and any(allocation_of(process.pid) for process in processes):
        return ""  # it is not free after all
    daemons = mps_control.root_folder(config.state_dir)
    strangers = [process for process in processes if not mps_control.is_ours(process.pid, daemons)]
    used = sum(process.memory_mib or 0 for process in strangers)
    if not device.memory_mib or used * 2 <= device.memory_mib:
        return ""
    largest = max(strangers, key=lambda process: process.memory_mib or 0)
    return f"{describe_process(largest.pid)} holds most of its memory, with no allocation there"
