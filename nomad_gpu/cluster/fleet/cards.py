"""A node's cards and its plugin, as far as Nomad's own data shows them.

Where the plugin sends no summary, as HashiCorp's and release 0.1.0 do not, the cards are pieced
together from the devices. Their trouble is then read from its description, the only sign of it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from nomad_gpu.cluster.node import Host, Pool, Slot
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.mig.layout import describe_devices
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.offers.summary import GpuSummary, NodeSummary, Trouble, summary_in
from nomad_gpu.core.usage.activity import holder_key

HASHICORP = "HashiCorp"
_FIRST_RELEASE = "0.1.0"
_OUR_ATTRIBUTE = "healthy_devices"  # every release has it, and HashiCorp's plugin does not
_STATUS_BY_WORD = {
    "fault": Status.FAULTY,
    "drained": Status.DRAINED,
    "cordoned": Status.CORDONED,
}
_BRIEF_REMEDY = re.compile(r"^fault: .*?\(([^()]*)\)(?:;|$)")


@dataclass(frozen=True)
class RemoteDevice:
    """A whole GPU or a MIG instance, with each id that is made from it."""

    uuid: str
    pool: Pool  # of its first id
    slots: Sequence[Slot]

    @property
    def unavailable(self) -> str | None:
        return self.slots[0].unavailable

    @property
    def holders(self) -> list[Allocation]:
        return list({slot.holder.id: slot.holder for slot in self.slots if slot.holder}.values())


@dataclass(frozen=True)
class RemoteCard:
    """One card of another node, with the devices that it offers."""

    gpu: GpuSummary
    devices: Sequence[RemoteDevice]

    @property
    def name(self) -> str:
        """What to call it, in a form that the commands take."""
        if self.gpu.index is not None:
            return str(self.gpu.index)
        return self.gpu.uuid or self.gpu.pci_bus_id


class Idler(NamedTuple):
    """An allocation that is idle on one device."""

    allocation: Allocation
    device: str  # its UUID
    since: int  # by its node's wall clock


@dataclass(frozen=True, eq=False)
class FleetNode:
    """A Nomad node, as the fleet's views see it."""

    host: Host
    listens: bool = False  # it has, at some time, begun to listen for commands

    @cached_property
    def summary(self) -> NodeSummary | None:
        return summary_in(self.host.summary)

    @property
    def plugin(self) -> str:
        """The version of ours that it runs, or HASHICORP, or nothing if that is not known."""
        if self.summary:
            return self.summary.version
        if self.host.summary or not self.host.pools:
            return ""
        is_ours = any(_OUR_ATTRIBUTE in pool.attributes for pool in self.host.pools)
        return _FIRST_RELEASE if is_ours else HASHICORP

    @property
    def has_opted_in(self) -> bool:
        """Whether it has remote_control. One that offers no device cannot send its summary."""
        if self.summary:
            return self.summary.remote_control
        return self.listens and (bool(self.host.summary) or not self.host.pools)

    @cached_property
    def cards(self) -> list[RemoteCard]:
        gpus = self.summary.gpus if self.summary else ()
        by_bus = {gpu.pci_bus_id: gpu for gpu in gpus if gpu.index is not None and gpu.pci_bus_id}
        by_uuid = {gpu.uuid: gpu for gpu in gpus}
        by_uuid |= {uuid: gpu for gpu in gpus if gpu.trouble for uuid in gpu.trouble.devices}
        known, others = defaultdict(list), defaultdict(list)
        for device in _devices_of(self.host):
            bus = device.slots[0].pci_bus_id.lower()
            if gpu := by_uuid.get(device.uuid) or by_bus.get(bus):
                known[gpu.uuid].append(device)
            else:
                others[bus or device.uuid].append(device)
        cards = [RemoteCard(gpu, known[gpu.uuid]) for gpu in gpus]
        return cards + [_pieced_together(others[key]) for key in sorted(others)]

    @property
    def troubles(self) -> list[tuple[RemoteCard, Trouble]]:
        return [(card, card.gpu.trouble) for card in self.cards if card.gpu.trouble]

    def idle_since(self, allocation: Allocation, device_uuid: str) -> int | None:
        """Since when a holder has been idle, if it is marked so by a node that is up."""
        if not self.summary or self.host.status != "ready":
            return None
        return self.summary.idle.get(holder_key(allocation.id, device_uuid))

    @cached_property
    def idlers(self) -> list[Idler]:
        if not (self.summary and self.summary.idle):
            return []
        return [
            Idler(allocation, uuid, since)
            for allocation in self.host.tenants
            for uuid in allocation.grants_by_device
            if (since := self.idle_since(allocation, uuid))
        ]

    def jobs_in_trouble(self, card: RemoteCard) -> list[Allocation]:
        """The live allocations on the part of a card that is in trouble, whatever their grant."""
        uuids = {card.gpu.uuid, *(card.gpu.trouble.devices if card.gpu.trouble else ())}
        return sorted((each for each in self.host.tenants if each.uses(uuids)), key=str)


def _devices_of(host: Host) -> list[RemoteDevice]:
    pools: dict[str, Pool] = {}
    slots = defaultdict(list)
    for pool in host.pools:
        for slot in pool.slots:
            pools.setdefault(uuid := slot.uuid, pool)
            slots[uuid].append(slot)
    return [RemoteDevice(uuid, pool, slots[uuid]) for uuid, pool in pools.items()]


def _pieced_together(devices: Sequence[RemoteDevice]) -> RemoteCard:
    first = devices[0]
    counts = Counter(each.pool.profile for each in devices if each.pool.profile)
    layout = describe_devices(counts) if counts else "off"
    out = {each.uuid: each.unavailable for each in devices if each.unavailable}
    status, trouble = Status.HEALTHY, None
    if out:
        reasons = dict.fromkeys(out.values())
        words = {reason.partition(":")[0] for reason in reasons}
        status = next((s for word, s in _STATUS_BY_WORD.items() if word in words), Status.HELD)
        reason = "; ".join(reasons)
        remedy = match[1] if (match := _BRIEF_REMEDY.search(reason)) else ""
        trouble = Trouble(reason, remedy, devices=tuple(out))
    uuid, bus = "" if counts else first.uuid, first.slots[0].pci_bus_id.lower()
    gpu = GpuSummary(uuid, None, first.pool.model, layout, bus, status, trouble)
    return RemoteCard(gpu, devices)
