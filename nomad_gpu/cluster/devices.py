"""A node's devices as Nomad's servers have them: ids, in groups, each with its holder."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec

from nomad_gpu.core.allocations import Allocation, uuid_in, with_namespace
from nomad_gpu.core.offers.groups import hardware_name, model_in, profile_in, set_in, without_set
from nomad_gpu.core.offers.inventory import VENDOR, Attribute
from nomad_gpu.core.offers.summary import GpuSummary
from nomad_gpu.core.sharing.modes import (
    MEMORY,
    UNSHARED_TYPES,
    ShareMode,
    name_in,
    share_mode_in,
    unit_mib_in,
    unoffered_mib,
)
from nomad_gpu.core.sized_types import SizedType, sized_type
from nomad_gpu.core.topology.sets import NUMA
from nomad_gpu.core.usage.activity import holder_key
from nomad_gpu.text import Timestamp


@dataclass(frozen=True, slots=True)
class DeviceId:
    """One id, which is what Nomad counts: a device, or one share of it."""

    id: str
    unavailable: str | None = None
    holder: Allocation | None = None
    pci_bus_id: str = ""
    may_be_held: bool = False  # by an allocation that is hidden from the token

    @property
    def uuid(self) -> str:
        return uuid_in(self.id)

    @property
    def is_free(self) -> bool:
        return not (self.unavailable or self.holder)


@dataclass(frozen=True, eq=False)
class DeviceGroup:
    """A device group on one node. Nomad fills a request from one of these."""

    node: str
    type: str
    name: str
    attributes: Mapping[str, Attribute]
    ids: tuple[DeviceId, ...]

    @property
    def full_name(self) -> str:
        return f"{VENDOR}/{self.type}/{self.name}"

    @property
    def sized(self) -> SizedType | None:
        """Its size and label, if its devices were made to order."""
        return sized_type(self.type)

    @property
    def is_shared(self) -> bool:
        if self.sized:
            return any(share_mode_in(each.id) != ShareMode() for each in self.ids)
        return self.type not in UNSHARED_TYPES

    @cached_property
    def id_list(self) -> str:
        return ",".join(device_id.id for device_id in self.ids)

    @cached_property
    def unit_mib(self) -> int:
        """What one id stands for, in a group of memory units. Otherwise 0."""
        return share_mode_in(self.ids[0].id).unit_mib if self.ids and not self.sized else 0

    @property
    def worth_mib(self) -> int:
        """The memory that one of the group's ids stands for, or 0 if the driver does not say."""
        memory = self.attributes.get("memory")
        return memory.value if memory and isinstance(memory.value, int) else 0

    @property
    def model(self) -> str:
        return self.text("model") or model_in(self.name)

    @property
    def profile(self) -> str:
        return self.text("mig_profile") or profile_in(self.name)

    @property
    def kind(self) -> str:
        """The hardware, without what makes each set, or each group of shares, unique."""
        if not (self.is_shared or self.sized):
            return without_set(self.name)
        return hardware_name(self.model, self.profile)

    @property
    def set_name(self) -> str:
        """What `group_by` has added to its name, such as `island 2`."""
        return set_in(self.name)

    @property
    def group_by(self) -> str:
        """For a group that has a set's name, the setting that made it, as a config has it."""
        return 'group_by = "numa"' if self.set_name.startswith(NUMA) else 'group_by = "nvlink"'

    def text(self, attribute: str) -> str:
        return str(self.attributes[attribute].value) if attribute in self.attributes else ""


class OfferedDevice(NamedTuple):
    """A whole GPU or a MIG instance, with each id that is made from it."""

    uuid: str
    group: DeviceGroup  # of its first id
    ids: Sequence[DeviceId]

    @property
    def unavailable(self) -> str | None:
        return self.ids[0].unavailable

    @property
    def holders(self) -> list[Allocation]:
        return list({each.holder.id: each.holder for each in self.ids if each.holder}.values())

    @property
    def ids_by_type(self) -> dict[str, list[DeviceId]]:
        """Its ids by their device type. Only a device with sized shares has more than one."""
        usual, found = MEMORY if self.group.sized else self.group.type, defaultdict(list)
        for each in self.ids:
            found[name.type if (name := name_in(each.id)) else usual].append(each)
        return found

    def memory_mib(self, gpu: GpuSummary) -> int | None:
        """All of its memory. If it is shared and its node does not say, that of all its shares."""
        if not self.group.is_shared:
            return self.group.worth_mib or None
        if known := gpu.size_of(self.group.profile):
            return known.memory_mib
        return sum(unit_mib_in(each.id) or self.group.worth_mib for each in self.ids) or None

    def unoffered_mib(self, gpu: GpuSummary) -> int:
        """The memory that is in none of its ids, beside its sized shares."""
        known = gpu.size_of(self.group.profile)
        return unoffered_mib([each.id for each in self.ids], known.usable_mib) if known else 0


class DeviceHolder(msgspec.Struct):
    """An allocation on one device. Its field names are JSON output."""

    id: str
    namespace: str
    job: str
    name: str
    device_uuid: str
    device_ids: list[str]
    idle: bool
    idle_since: Timestamp | None
    node: str | None = None  # by name; None for this machine, which alone knows the memory
    used_mib: int | None = None
    budget_mib: int | None = None  # None unless it holds shares
    busy_percent: int | None = None
    since: Timestamp | None = None  # when Nomad placed it; None if that is hidden from the token

    @property
    def is_over_budget(self) -> bool:
        return self.budget_mib is not None and (self.used_mib or 0) > self.budget_mib

    def __str__(self) -> str:
        return f"{with_namespace(self.namespace, self.name)} ({self.id[:8]})"


def holder_of(
    allocation: Allocation, uuid: str, idle: Mapping[str, int], node: str | None = None
) -> DeviceHolder:
    """An allocation on one of its devices. `idle` is as in the node's summary."""
    names = allocation.id, allocation.namespace, allocation.job, allocation.name
    ids = [grant.id for grant in allocation.grants if grant.uuid == uuid]
    idle_at = idle.get(holder_key(allocation.id, uuid))
    idle_since = Timestamp(idle_at) if idle_at else None
    since = Timestamp(allocation.created_at) if allocation.created_at else None
    return DeviceHolder(*names, uuid, ids, bool(idle_at), idle_since, node, since=since)


def devices_in(groups: Sequence[DeviceGroup]) -> list[OfferedDevice]:
    """The devices that the ids of one node's groups are made from."""
    first: dict[str, DeviceGroup] = {}
    ids = defaultdict(list)
    for group in groups:
        for each in group.ids:
            first.setdefault(uuid := each.uuid, group)
            ids[uuid].append(each)
    return [OfferedDevice(uuid, group, ids[uuid]) for uuid, group in first.items()]
