"""The share modes: a device goes to one job, or is divided into replicas or memory units.

Every id spells out its share mode, so an allocation from before a config change can be told apart.

    GPU-5c0f...::2-of-4                  a replica
    GPU-5c0f...::mps-1024mib-7           a memory unit, here under MPS
    GPU-5c0f...::1024mib:10GB@sweep:2    a share that was made to order from such units
    MIG-91be...::20GB:1                  all of a device that was made to order
"""

import math
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from fractions import Fraction
from functools import lru_cache

from nomad_gpu.config import Config
from nomad_gpu.config.share import Share
from nomad_gpu.core.allocations import SHARE_SEPARATOR
from nomad_gpu.core.mig.profiles import PROFILE
from nomad_gpu.core.sharing.naming import MOST_NAMES, NO_NAMES, DeviceName, Naming
from nomad_gpu.core.sized_types import sized_type
from nomad_gpu.model import Device
from nomad_gpu.text import size

EXCLUSIVE, SHARED, MEMORY = "gpu", "gpu-shared", "gpu-memory"  # the device types
MIG_TYPE = "gpu-mig"  # in place of EXCLUSIVE for MIG instances, where the config says so
UNSHARED_TYPES = (EXCLUSIVE, MIG_TYPE)

_ID_SUFFIX = re.compile(
    r"(?P<mps>mps-)?(?:(?P<replica>\d+)-of-(?P<replicas>\d+)|(?P<unit_mib>\d+)mib-(?P<unit>\d+))"
)
_NAMED_SUFFIX = re.compile(
    r"(?:(?P<mps>mps-)?(?P<unit_mib>\d+)mib:)?(?P<type>[^:]+):(?P<number>[1-9]\d{0,2})"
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

    def thread_percentage(self, device: Device, ids: int | Fraction) -> int:
        """The part of the device's threads that MPS gives a task with that many ids."""
        return math.ceil(100 * ids / self.count(device))

    def id(self, device: Device, number: int) -> str:
        if self.type == EXCLUSIVE:
            return device.uuid
        part = f"{number}-of-{self.replicas}" if self.replicas else f"{self.unit_mib}mib-{number}"
        if self.mps:
            part = f"mps-{part}"
        return f"{device.uuid}{SHARE_SEPARATOR}{part}"

    def named_id(self, device: Device, name: DeviceName) -> str:
        """The id of the device, or of a share of it, that was made to order."""
        units = f"{self.unit_mib}mib:" if self.unit_mib else ""
        mps = "mps-" if self.mps else ""
        return f"{device.uuid}{SHARE_SEPARATOR}{mps}{units}{name.type}:{name.number}"

    def numbers(self, device: Device, naming: Naming) -> Iterable[int]:
        """The numbers of the device's ids that have their usual type."""
        return naming.units if naming.names else range(1, self.count(device) + 1)

    def ids(self, device: Device, naming: Naming) -> list[str]:
        """All of the device's ids."""
        usual = [self.id(device, number) for number in self.numbers(device, naming)]
        return usual + [self.named_id(device, name) for name in naming.names]

    def can_name(self, device: Device, naming: Naming) -> bool:
        """Whether that device can be offered so."""
        memory_mib = own_mib(device.profile or "", device.memory_mib or 0)
        return self.can_have(naming, self.count(device), memory_mib, is_whole=not device.mig)

    def can_have(self, naming: Naming, ids: int, memory_mib: int, is_whole: bool) -> bool:
        """Whether a device can be offered so. Without names, it has that many ids."""
        names, units = naming.names, naming.units
        if not names or self.replicas:
            return naming == NO_NAMES
        if not self.unit_mib:
            asked = names[0].least_mib
            is_enough = asked <= memory_mib if asked else is_whole
            return is_enough and len(names) == 1 and not units
        if len(set(names)) < len(names) or len(set(units)) < len(units):
            return False
        if len(names) > MOST_NAMES or not all(name.least_mib for name in names):
            return False
        in_all = sum(name.share_mib for name in names) + len(units) * self.unit_mib
        return in_all <= ids * self.unit_mib and all(1 <= number <= ids for number in units)

    def __str__(self) -> str:
        if self.type == EXCLUSIVE:
            return "exclusive"
        parts = f"{self.replicas} replicas" if self.replicas else f"{size(self.unit_mib)} units"
        return f"{parts} under MPS" if self.mps else parts


def _suffix_of(device_id: str) -> re.Match[str] | None:
    return _ID_SUFFIX.fullmatch(device_id.partition(SHARE_SEPARATOR)[2])


def _named_suffix_of(device_id: str) -> re.Match[str] | None:
    return _NAMED_SUFFIX.fullmatch(device_id.partition(SHARE_SEPARATOR)[2])


def share_mode_in(device_id: str) -> ShareMode:
    """The share mode under which an id was made."""
    if named := _named_suffix_of(device_id):
        return ShareMode(0, int(named["unit_mib"] or 0), bool(named["mps"]))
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


@lru_cache(maxsize=1 << 16)
def name_in(device_id: str) -> DeviceName | None:
    """The name in the id of a device that was made to order."""
    named = _named_suffix_of(device_id)
    if named is None or sized_type(named["type"]) is None:
        return None
    return DeviceName(named["type"], int(named["number"]))


def has_label(device_id: str) -> bool:
    """Whether an id was made for a request that has a label."""
    name = name_in(device_id)
    return name is not None and name.has_label


def naming_in(ids: Collection[str]) -> Naming:
    """The naming of a device that has just these ids."""
    if not (names := {name for each in ids if (name := name_in(each))}):
        return NO_NAMES
    units = {number_in(each) for each in ids if not name_in(each)}
    return Naming(tuple(sorted(names)), tuple(sorted(units)))


def counts_as(device_id: str) -> Fraction:
    """How many of its device's usual ids an id stands for. That is 1, but for a sized share."""
    name, unit_mib = name_in(device_id), share_mode_in(device_id).unit_mib
    return Fraction(name.share_mib, unit_mib) if name and unit_mib else Fraction(1)


def worth_of(ids: Collection[str], device: Device) -> int | None:
    """The MiB that some ids of one device stand for together."""
    worths = [(share_mode_in(each).worth_mib(device) or 0) * counts_as(each) for each in ids]
    return int(sum(worths)) if all(worths) else None


@lru_cache(maxsize=1 << 16)
def unit_mib_in(device_id: str) -> int:
    """The memory of a unit or a sized share. 0 for any other id."""
    return int(share_mode_in(device_id).unit_mib * counts_as(device_id))


def unoffered_mib(ids: Sequence[str], usable: int) -> int:
    """The memory in none of a device's ids, if it has sized shares and that much to divide."""
    unit = share_mode_in(ids[0]).unit_mib
    if not (unit and any(map(name_in, ids))):
        return 0
    return max(usable // unit * unit - sum(map(unit_mib_in, ids)), 0)


def usable_mib(device: Device) -> int | None:
    """The memory that can be divided between shares."""
    if device.memory_mib is None:
        return None
    if device.mig is None:
        return device.memory_mib - (device.gpu.reserved_mib or 0)
    return own_mib(device.profile or "", device.memory_mib)


def own_mib(profile: str, reported_mib: int) -> int:
    """A device's own memory. A compute instance reports all that its GPU instance has."""
    parts = PROFILE.match(profile)
    if parts and parts["compute"]:
        return reported_mib * int(parts["compute"]) // int(parts["slices"])
    return reported_mib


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
