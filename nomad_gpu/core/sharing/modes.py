"""The share modes: a device goes to one job, or is divided into replicas or memory units.

Every id spells out its share mode, so an allocation from before a config change can be told apart.
"""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

from nomad_gpu.config import Config
from nomad_gpu.config.share import Share
from nomad_gpu.core.allocations import SHARE_SEPARATOR
from nomad_gpu.core.mig.profiles import PROFILE
from nomad_gpu.model import Device
from nomad_gpu.text import size

EXCLUSIVE, SHARED, MEMORY = "gpu", "gpu-shared", "gpu-memory"  # the device types
MIG_TYPE = "gpu-mig"  # in place of EXCLUSIVE for MIG instances, where the config says so
UNSHARED_TYPES = (EXCLUSIVE, MIG_TYPE)

_ID_SUFFIX = re.compile(
    r"(?P<mps>mps-)?(?:(?P<replica>\d+)-of-(?P<replicas>\d+)|(?P<unit_mib>\d+)mib-(?P<unit>\d+))"
)


@dataclass(frozen=True)
class ShareMode:
    """One way to divide a device. The default is not to. It is stored, like records.py."""

    replicas: int = 0
    unit_mib: int = 0
    mps: bool = False

    @property
    def type(self) -> str:
        """The device type that jobs ask for, but see `device_type`."""
        if self.replicas:
            return SHARED
        return MEMORY if self.unit_mib else EXCLUSIVE

    def count(self, device: Device) -> int:
        """How many ids the device has."""
        if self.unit_mib:
            return (usable_mib(device) or 0) // self.unit_mib
        return self.replicas or 1

    def worth_mib(self, device: Device) -> int | None:
        """The memory that one id stands for."""
        if self.replicas:
            usable = usable_mib(device)
            return None if usable is None else usable // self.replicas
        return self.unit_mib or device.memory_mib

    def thread_percentage(self, device: Device, ids: int) -> int:
        """The part of the device's threads that MPS gives a task with that many ids."""
        return math.ceil(100 * ids / self.count(device))

    def id(self, device: Device, number: int) -> str:
        if self.type == EXCLUSIVE:
            return device.uuid
        part = f"{number}-of-{self.replicas}" if self.replicas else f"{self.unit_mib}mib-{number}"
        if self.mps:
            part = f"mps-{part}"
        return f"{device.uuid}{SHARE_SEPARATOR}{part}"

    def __str__(self) -> str:
        if self.type == EXCLUSIVE:
            return "exclusive"
        parts = f"{self.replicas} replicas" if self.replicas else f"{size(self.unit_mib)} units"
        return f"{parts} under MPS" if self.mps else parts


def _suffix_of(device_id: str) -> re.Match[str] | None:
    return _ID_SUFFIX.fullmatch(device_id.partition(SHARE_SEPARATOR)[2])


def share_mode_in(device_id: str) -> ShareMode:
    """The share mode under which an id was made."""
    suffix = _suffix_of(device_id)
    if suffix is None:
        return ShareMode()
    return ShareMode(
        int(suffix["replicas"] or 0), int(suffix["unit_mib"] or 0), bool(suffix["mps"])
    )


def number_in(device_id: str) -> int:
    """Which replica or memory unit an id is. A device that is not shared has only number 1."""
    suffix = _suffix_of(device_id)
    return int(suffix["replica"] or suffix["unit"]) if suffix else 1


def usable_mib(device: Device) -> int | None:
    """The memory that can be divided between shares."""
    if device.memory_mib is None:
        return None
    if device.mig is None:
        return device.memory_mib - (device.gpu.reserved_mib or 0)
    # Compute instances each report the whole memory of the GPU instance that they share.
    profile = PROFILE.match(device.profile or "")
    if profile and profile["compute"]:
        return device.memory_mib * int(profile["compute"]) // int(profile["slices"])
    return device.memory_mib


def matches(pattern: str, device: Device) -> bool:
    """Whether a `share.match` entry names a device. What names a card covers its instances."""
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
    """The first `share` block that matches a device."""
    for rule in config.share:
        if any(matches(pattern, device) for pattern in rule.match):
            return rule
    return None


def share_mode_for(device: Device, config: Config) -> ShareMode:
    """How the config divides a device, whether always or on demand."""
    rule = rule_for(device, config)
    return ShareMode(rule.replicas, rule.memory_unit, rule.mps) if rule else ShareMode()


def is_shared_on_demand(device: Device, config: Config) -> bool:
    rule = rule_for(device, config)
    return rule is not None and rule.on_demand


def offered_mode(device: Device, config: Config, shared_now: Collection[str]) -> ShareMode:
    """How a device is divided at present. `shared_now` has those that are shared on demand."""
    if is_shared_on_demand(device, config) and device.uuid not in shared_now:
        return ShareMode()
    return share_mode_for(device, config)


def device_type(device: Device, share_mode: ShareMode, config: Config) -> str:
    """The type under which a device's ids are offered."""
    if device.mig and share_mode.type == EXCLUSIVE:
        return config.mig_device_type
    return share_mode.type


def is_ignored(device: Device, config: Config) -> bool:
    return device.uuid in config.ignored_gpu_ids or device.gpu.uuid in config.ignored_gpu_ids
