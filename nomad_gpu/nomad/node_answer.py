"""The parts that are used of a node, as Nomad's API gives it. Empty fields may be left out."""

from collections import defaultdict
from typing import Any

import msgspec

from nomad_gpu.core.allocations import (
    Amounts,
    Grant,
    uuid_in,
)
from nomad_gpu.core.offers.inventory import VENDOR


class _PciLocality(msgspec.Struct):
    """Where a device is on the PCI bus."""

    PciBusID: str = ""


class _NodeDevice(msgspec.Struct):
    """One device id that a node offers."""

    ID: str
    Healthy: bool = False
    HealthDescription: str = ""
    Locality: _PciLocality | None = None


class DevicesAnswer(msgspec.Struct):
    """A device group, as a node offers it or as an allocation holds part of it."""

    Vendor: str
    Type: str
    Name: str
    Instances: list[_NodeDevice] | None = None  # on a node
    Attributes: dict[str, dict[str, Any]] | None = None  # likewise
    DeviceIDs: list[str] | None = None  # in an allocation


class _Amount(msgspec.Struct):
    """An amount of CPU, memory or disk. Each of those blocks has only its own fields."""

    CpuShares: int = 0
    TotalCpuCores: int = 0
    ReservedCores: list[int] | None = None
    MemoryMB: int = 0
    DiskMB: int = 0


class ResourcesAnswer(msgspec.Struct):
    """The resources of a node or a task, or those that a node keeps for itself."""

    Devices: list[DevicesAnswer] | None = None
    Cpu: _Amount = msgspec.field(default_factory=_Amount)
    Memory: _Amount = msgspec.field(default_factory=_Amount)
    Disk: _Amount = msgspec.field(default_factory=_Amount)

    def amounts(self) -> Amounts:
        return Amounts(self.Cpu.CpuShares, self.Memory.MemoryMB, self.Disk.DiskMB)

    def ours(self) -> list[DevicesAnswer]:
        return [group for group in self.Devices or () if group.Vendor == VENDOR]


class _LastDrain(msgspec.Struct):
    """A node's most recent drain."""

    Status: str = ""
    Meta: dict[str, str] | None = None


class _DrainStrategy(msgspec.Struct):
    """The drain that a node is in."""

    Deadline: int = 0  # in nanoseconds; 0 is never, and -1 is now


class NodeAnswer(msgspec.Struct):
    """A node, as the servers have it."""

    Name: str
    SchedulingEligibility: str
    NodeResources: ResourcesAnswer
    DrainStrategy: _DrainStrategy | None = None
    LastDrain: _LastDrain | None = None
    StatusUpdatedAt: int = 0  # in seconds, by the leader's clock; a change of devices moves it too

    def health(self) -> dict[Grant, bool]:
        return {
            Grant(group.Type, group.Name, instance.ID): instance.Healthy
            for group in self.NodeResources.ours()
            for instance in group.Instances or ()
        }

    def reasons(self) -> dict[str, list[str]]:
        """By an id, or a device's UUID, why each such id is out of service, or nothing if not."""
        found = defaultdict(list)
        for group in self.NodeResources.ours():
            for each in group.Instances or ():
                for key in {each.ID, uuid_in(each.ID)}:
                    found[key].append("" if each.Healthy else each.HealthDescription)
        return dict(found)

    def schedulable(self) -> frozenset[Grant]:
        return frozenset(grant for grant, healthy in self.health().items() if healthy)
