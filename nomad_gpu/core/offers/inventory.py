"""Decides what Nomad is offered: ids, groups and attributes.

A MIG parent is never offered, a device is in exactly one group, and the order is stable.
Names and ids of exclusive devices are those of HashiCorp's plugin, so allocations survive a swap.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.offers.availability import (
    OutOfService,
    is_out_until_mended,
    why_id_is_out,
    why_out_of_service,
)
from nomad_gpu.core.offers.groups import group_name, named_group_name, set_of
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import (
    EXCLUSIVE,
    MIG_TYPE,
    ShareMode,
    device_type,
    is_ignored,
    offered_mode,
    share_mode_for,
    usable_mib,
)
from nomad_gpu.core.sharing.naming import SMALLEST_SHARE_MIB, DeviceName
from nomad_gpu.core.topology.sets import Topology
from nomad_gpu.errors import Problem
from nomad_gpu.model import Device, Gpu
from nomad_gpu.text import size

VENDOR = "nvidia"
# Nomad leaves an attribute with this prefix out of the class by which it treats nodes alike.
SUMMARY_ATTRIBUTE = "unique.nomad_gpu"
MOST_IDS = 4096  # on a node: each one is in every fingerprint and every stats message

Scalar = bool | int | float | str


@dataclass(frozen=True)
class Offer:
    """One id in the fingerprint."""

    id: str
    device: Device
    out_of_service: OutOfService | None = None
    share_mode: ShareMode = ShareMode()
    number: int = 1  # which replica or unit
    name: DeviceName | None = None  # if it was made to order

    @property
    def unavailable(self) -> str | None:
        return self.out_of_service.reason if self.out_of_service else None

    @property
    def can_serve(self) -> bool:
        """Whether a job could get it now, if need be by asking under a label."""
        return self.out_of_service is None or self.out_of_service.is_spare

    @property
    def is_in_trouble(self) -> bool:
        return self.out_of_service is not None and not self.out_of_service.is_routine


@dataclass(frozen=True)
class Attribute:
    """The value of a group's attribute, which a job's constraints can test."""

    value: Scalar
    unit: str = ""


@dataclass(frozen=True)
class Group:
    """One device group in the fingerprint."""

    type: str
    name: str
    offers: tuple[Offer, ...]
    attributes: Mapping[str, Attribute]


@dataclass(frozen=True)
class Inventory:
    """Everything that this node offers: what a fingerprint says."""

    groups: tuple[Group, ...] = ()
    # Any change in a fingerprint makes Nomad evaluate the node's jobs. That brings stopped system
    # jobs back, where the API would need a token that can also submit jobs.
    evaluation_asked: float = 0.0
    summary: str = ""  # of the node, as core/offers/summary.py writes it

    @cached_property
    def offers(self) -> dict[str, Offer]:
        return {offer.id: offer for group in self.groups for offer in group.offers}

    @cached_property
    def types(self) -> dict[str, str]:
        """The type of each device, by its UUID."""
        return {offer.device.uuid: group.type for group in self.groups for offer in group.offers}

    def offers_of(self, gpu: Gpu) -> list[Offer]:
        return [offer for offer in self.offers.values() if offer.device.gpu.uuid == gpu.uuid]

    @cached_property
    def health(self) -> dict[Grant, bool]:
        return {
            Grant(group.type, group.name, offer.id): not offer.out_of_service
            for group in self.groups
            for offer in group.offers
        }

    @cached_property
    def schedulable(self) -> frozenset[Grant]:
        return frozenset(grant for grant, healthy in self.health.items() if healthy)


def one_for_each_device(offers: Iterable[Offer]) -> list[Offer]:
    """The last offer of each device. A device that is shared has many."""
    return list({offer.device.uuid: offer for offer in offers}.values())


def _switch(is_on: bool | None) -> str | None:
    if is_on is None:
        return None
    return "Enabled" if is_on else "Disabled"


_ATTRIBUTES: dict[str, tuple[str, Callable[[Device], Scalar | None]]] = {
    "power": ("W", lambda device: device.gpu.power_limit_w),
    "bar1": ("MiB", lambda device: device.gpu.bar1_mib),
    "cores_clock": ("MHz", lambda device: device.gpu.cores_clock_mhz),
    "memory_clock": ("MHz", lambda device: device.gpu.memory_clock_mhz),
    "pci_bandwidth": ("MB/s", lambda device: device.gpu.pci_bandwidth_mb_s),
    "driver_version": ("", lambda device: device.gpu.driver_version),
    "display_state": ("", lambda device: _switch(device.gpu.display)),
    "persistence_mode": ("", lambda device: _switch(device.gpu.persistence)),
    "model": ("", lambda device: device.gpu.name),
    "compute_capability": ("", lambda device: device.gpu.compute_capability),
    "mig": ("", lambda device: device.mig is not None),
    "mig_profile": ("", lambda device: device.profile),
}


def build_inventory(observed: Observed, config: Config, intent: Intent) -> Inventory:
    members: dict[tuple[str, str], list[Offer]] = defaultdict(list)
    misfits = misfit_devices(observed.devices, config)
    for card in observed.cards:
        for device in (each for each in card.gpu.devices if not is_ignored(each, config)):
            why = why_out_of_service(card, device, observed, intent, config)
            for kind, name, offer in _offers(
                device, why, misfits.get(device.uuid), observed, config
            ):
                members[kind, name].append(offer)
    groups = []
    for (kind, name), offers in sorted(members.items()):
        devices = [offer.device for offer in one_for_each_device(offers)]
        deciding = deciding_devices(devices, observed, intent, config)
        attributes = attributes_of(offers, deciding, observed.topology, config)
        groups.append(Group(kind, name, tuple(offers), attributes))
    return Inventory(tuple(groups))


def _offers(
    device: Device,
    out_of_service: OutOfService | None,
    misfit: Problem | None,
    observed: Observed,
    config: Config,
) -> Iterator[tuple[str, str, Offer]]:
    """A device's ids, each after the type and the name of its group."""
    mode = offered_mode(device, config, observed.on_demand.shared)
    naming = observed.on_demand.naming_of(device.uuid)
    kind, set_name = (
        device_type(device, mode, config),
        set_of(device, mode, observed.topology, config),
    )
    numbers, names = mode.numbers(device, naming), naming.names
    if misfit and mode.type != EXCLUSIVE:  # one id remains, to carry the reason
        out_of_service, numbers, names = OutOfService(str(misfit)), [1], ()
    for number in numbers:
        device_id = mode.id(device, number)
        why = why_id_is_out(device_id, out_of_service, observed)
        group = group_name(device, mode, number, set_name)
        yield kind, group, Offer(device_id, device, why, mode, number)
    for name in names:
        device_id = mode.named_id(device, name)
        why = why_id_is_out(device_id, out_of_service, observed)
        group = named_group_name(device, mode, name, set_name)
        yield name.type, group, Offer(device_id, device, why, mode, name=name)


def deciding_devices(
    devices: Sequence[Device], observed: Observed, intent: Intent, config: Config
) -> Sequence[Device]:
    """The devices of a group that its attributes must be true of: all that a job could soon get.

    One that is faulty, cordoned or gone has no say, or it would keep jobs off the good ones. One
    that is only set aside on demand keeps its say, so that the attributes do not come and go.
    """
    usable = [each for each in devices if not is_out_until_mended(each, observed, intent, config)]
    listed = {gpu.uuid for gpu in observed.listed}
    return usable or [each for each in devices if each.gpu.uuid in listed] or devices


def misfit_devices(devices: Sequence[Device], config: Config) -> dict[str, Problem]:
    """Why a share block cannot be met, by device UUID."""
    modes = {each: share_mode_for(each, config) for each in devices if not is_ignored(each, config)}
    shared = {device: mode for device, mode in modes.items() if mode.type != EXCLUSIVE}
    room, misfits = MOST_IDS - len(modes) + len(shared), {}
    for device, mode in shared.items():
        count, worth = mode.count(device), mode.worth_mib(device) or 0
        if device.memory_mib is None and mode.unit_mib:
            cause, fix = "the driver does not report its memory", "share it by replicas"
        elif count == 0:
            cause, fix = f"memory_unit is more than its {usable_mib(device)} MiB", "lower it"
        elif mode.mps and mode.replicas and 0 < worth < SMALLEST_SHARE_MIB:
            cause = f"under MPS, {worth} MiB each is too little to start CUDA"
            fix = "use fewer replicas"
        elif count > room:
            cause = f"a node can offer at most {MOST_IDS} ids"
            fix = _larger_unit(modes) if mode.unit_mib else "use fewer replicas"
        else:
            room -= count
            continue
        misfits[device.uuid] = Problem(cause, fix)
    return misfits


def _larger_unit(modes: Mapping[Device, ShareMode]) -> str:
    """The advice that brings a node's ids within the limit."""
    for unit in (1 << power for power in range(5, 20)):
        ids = 0
        for device, mode in modes.items():
            larger = ShareMode(unit_mib=max(unit, mode.unit_mib)) if mode.unit_mib else mode
            ids += larger.count(device)
        if ids <= MOST_IDS:
            return f'use memory_unit = "{size(unit)}"'
    return "use fewer replicas"


def attributes_of(
    offers: Sequence[Offer], devices: Sequence[Device], topology: Topology, config: Config
) -> dict[str, Attribute]:
    """The attributes of the group with those offers. `devices` are its `deciding_devices`."""
    share_mode, first = offers[0].share_mode, offers[0].device
    readers = _ATTRIBUTES | {"memory": ("MiB", share_mode.worth_mib)}
    attributes = {
        name: Attribute(value, unit)
        for name, (unit, read) in readers.items()
        if (value := _true_of_all(map(read, devices))) is not None
    }
    # Nomad wakes blocked jobs when an attribute changes, but not when health does.
    in_service = [offer for offer in offers if not offer.out_of_service]
    more: dict[str, Scalar] = {"healthy_devices": len(in_service)}
    more |= topology.attributes([device.gpu for device in devices], are_whole=not first.mig)
    if config.cdi:
        more["cdi"] = True
    # These say that exec and raw_exec tasks get their own GPUs, as they do not under every plugin.
    more |= {"device_nodes": True, "cuda_visible_devices": True}
    if config.device_delivery != "runtime":
        more["device_delivery"] = config.device_delivery
    if config.mig_device_type == MIG_TYPE:
        more["mig_device_type"] = MIG_TYPE
    if made_to_order := offers[0].name:
        attributes |= named_attributes(made_to_order, share_mode, is_whole=not first.mig)
    elif share_mode.replicas:
        more |= {
            "mps": share_mode.mps,
            "replica": offers[0].number,
            "replicas": share_mode.replicas,
        }
    elif share_mode.unit_mib:
        # Nomad reads "3" in a constraint as a number and "3:0" as a string.
        index = first.selector if first.mig else first.gpu.index
        more |= {"mps": share_mode.mps, "uuid": first.uuid, "index": index}
    return attributes | {name: Attribute(value) for name, value in more.items()}


def named_attributes(
    name: DeviceName, share_mode: ShareMode, is_whole: bool
) -> dict[str, Attribute]:
    """The attributes that a group has for being made to order."""
    own = {"mps": Attribute(share_mode.mps)}
    if share_mode.unit_mib:
        own["memory"] = Attribute(name.share_mib, "MiB")
        return own | {"isolation": Attribute("mps" if share_mode.mps else "none")}
    return own | {"isolation": Attribute("whole" if is_whole else "mig")}


def _true_of_all(values: Iterable[Scalar | None]) -> Scalar | None:
    """What a constraint may rely on whichever member it gets."""
    distinct = set(values)
    if len(distinct) == 1:
        return distinct.pop()
    numbers = [value for value in distinct if isinstance(value, int | float)]
    return min(numbers) if len(numbers) == len(distinct) else None
