"""How a device is divided between jobs.

Every id spells out its scheme, so an allocation from before a config change can be told apart.
"""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase

from nomad_gpu.config import Config
from nomad_gpu.config.share import Share
from nomad_gpu.core.allocations import SHARE_SEPARATOR
from nomad_gpu.model import Device
from nomad_gpu.text import size

EXCLUSIVE, SHARED, MEMORY = "gpu", "gpu-shared", "gpu-memory"

_SUFFIX = re.compile(r"(mps-)?(?:\d+-of-(\d+)|(\d+)mib-\d+)")


@dataclass(frozen=True)
class ShareMode:
    replicas: int = 0
    unit_mib: int = 0
    mps: bool = False

    @property
    def type(self) -> str:
        return SHARED if self.replicas else MEMORY if self.unit_mib else EXCLUSIVE

    def count(self, device: Device) -> int:
        return (usable_mib(device) or 0) // self.unit_mib if self.unit_mib else self.replicas or 1

    def worth_mib(self, device: Device) -> int | None:
        """Of one id."""
        if self.replicas:
            return (usable := usable_mib(device)) and usable // self.replicas
        return self.unit_mib or device.memory_mib

    def id(self, device: Device, number: int) -> str:
        if self.type == EXCLUSIVE:
            return device.uuid
        part = f"{number}-of-{self.replicas}" if self.replicas else f"{self.unit_mib}mib-{number}"
        return f"{device.uuid}{SHARE_SEPARATOR}{'mps-' * self.mps}{part}"

    def group(self, device: Device, number: int) -> str:
        """Nomad fills a request from one group, so this decides what `count` means."""
        name = device.name + " MPS" * self.mps
        if self.replicas:
            return f"{name} replica {number} of {self.replicas}"
        return f"{name} {device.uuid}" if self.unit_mib else name

    def __str__(self) -> str:
        if self.type == EXCLUSIVE:
            return "exclusive"
        parts = f"{self.replicas} replicas" if self.replicas else f"{size(self.unit_mib)} units"
        return parts + " under MPS" * self.mps


def share_mode_in(device_id: str) -> ShareMode:
    match = _SUFFIX.fullmatch(device_id.partition(SHARE_SEPARATOR)[2])
    return (
        ShareMode(int(match[2] or 0), int(match[3] or 0), bool(match[1])) if match else ShareMode()
    )


def usable_mib(device: Device) -> int | None:
    if device.memory_mib is None:
        return None
    if device.mig is None:
        return device.memory_mib - (device.gpu.reserved_mib or 0)
    # Compute instances each report the whole memory of the GPU instance that they share.
    part = re.match(r"(\d+)c\.(\d+)g", device.profile or "")
    return device.memory_mib * int(part[1]) // int(part[2]) if part else device.memory_mib


def matches(pattern: str, device: Device) -> bool:
    """What names a card also covers its MIG instances."""
    gpu = device.gpu
    names = (
        gpu.name,
        device.name,
        device.profile,
        gpu.index,
        device.selector,
        gpu.uuid,
        device.uuid,
    )
    pattern = pattern.strip().lower()
    return any(fnmatchcase(str(name).lower(), pattern) for name in names if name is not None)


def rule_for(device: Device, config: Config) -> Share | None:
    return next((r for r in config.share if any(matches(each, device) for each in r.match)), None)


def share_mode_for(device: Device, config: Config) -> ShareMode:
    rule = rule_for(device, config)
    return ShareMode(rule.replicas, rule.memory_unit, rule.mps) if rule else ShareMode()


def is_ignored(device: Device, config: Config) -> bool:
    return device.uuid in config.ignored_gpu_ids or device.gpu.uuid in config.ignored_gpu_ids
