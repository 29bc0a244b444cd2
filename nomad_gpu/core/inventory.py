"""Decides what Nomad is offered: ids, groups and attributes.

A MIG parent is never offered, a device is in exactly one group, and the order is stable.
Names and ids of exclusive devices are those of HashiCorp's plugin, so allocations survive a swap.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.availability import Hold, hold_on
from nomad_gpu.core.records import State
from nomad_gpu.core.survey import Card
from nomad_gpu.model import Device

VENDOR = "nvidia"
EXCLUSIVE = "gpu"

Scalar = bool | int | float | str


@dataclass(frozen=True)
class Offer:
    """One id in the fingerprint."""

    id: str
    device: Device
    hold: Hold | None = None

    @property
    def unavailable(self) -> str | None:
        return self.hold.reason if self.hold else None


@dataclass(frozen=True)
class Attribute:
    value: Scalar
    unit: str = ""


@dataclass(frozen=True)
class Group:
    type: str
    name: str
    offers: tuple[Offer, ...]
    attributes: Mapping[str, Attribute]


@dataclass(frozen=True)
class Inventory:
    groups: tuple[Group, ...] = ()
    # Any change in a fingerprint makes Nomad evaluate the node's jobs. That brings stopped system
    # jobs back, where the API would need a token that can also submit jobs.
    evaluation_asked: float = 0.0

    @cached_property
    def offers(self) -> dict[str, Offer]:
        return {offer.id: offer for group in self.groups for offer in group.offers}

    @cached_property
    def schedulable(self) -> frozenset[Grant]:
        return frozenset(
            Grant(group.type, group.name, offer.id)
            for group in self.groups
            for offer in group.offers
            if not offer.hold
        )


def _switch(state: bool | None) -> str | None:
    return None if state is None else "Enabled" if state else "Disabled"


_ATTRIBUTES: dict[str, tuple[str, Callable[[Device], Scalar | None]]] = {
    "memory": ("MiB", lambda device: device.memory_mib),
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


def is_ignored(device: Device, config: Config) -> bool:
    return device.uuid in config.ignored_gpu_ids or device.gpu.uuid in config.ignored_gpu_ids


def build_inventory(cards: Sequence[Card], config: Config, state: State) -> Inventory:
    members: dict[str, list[Offer]] = defaultdict(list)
    for card in cards:
        for device in card.gpu.devices:
            if not is_ignored(device, config):
                hold = hold_on(card, device, state, config)
                members[device.name].append(Offer(device.uuid, device, hold))
    return Inventory(
        tuple(
            Group(EXCLUSIVE, name, tuple(offers), _attributes(offers))
            for name, offers in sorted(members.items())
        )
    )


def _attributes(offers: Sequence[Offer]) -> dict[str, Attribute]:
    attributes = {
        name: Attribute(value, unit)
        for name, (unit, read) in _ATTRIBUTES.items()
        if (value := _true_of_all(read(offer.device) for offer in offers)) is not None
    }
    # Nomad wakes blocked jobs when an attribute changes, but not when health does.
    healthy = sum(offer.unavailable is None for offer in offers)
    return attributes | {"healthy_devices": Attribute(healthy)}


def _true_of_all(values: Iterable[Scalar | None]) -> Scalar | None:
    """What a constraint may rely on whichever member it gets."""
    distinct = set(values)
    if len(distinct) == 1:
        return distinct.pop()
    numbers = [value for value in distinct if isinstance(value, int | float)]
    return min(numbers) if len(numbers) == len(distinct) else None


def remarks(cards: Sequence[Card], config: Config) -> list[str]:
    """Why the inventory may not be what the operator expects."""
    notes = [
        f"GPU {card.gpu.index} has MIG on but no instances, so it offers nothing; "
        "create instances or turn MIG off"
        for card in cards
        if not card.gpu.devices and card.gpu.uuid not in config.ignored_gpu_ids
    ]
    for card in cards:
        profiles = {(device.name, device.profile) for device in card.gpu.devices}
        if len(profiles) > len({name for name, _ in profiles}):
            notes.append(
                f"the driver gives different MIG profiles of GPU {card.gpu.index} the same name, "
                "so their group has no mig_profile; jobs can choose by ${device.ids}"
            )
    present = {card.gpu.uuid for card in cards}
    present |= {device.uuid for card in cards for device in card.gpu.devices}
    notes += [
        f'ignored_gpu_ids entry "{entry}" matches nothing here; '
        "entries are whole UUIDs, with their GPU- or MIG- prefix"
        for entry in config.ignored_gpu_ids
        if cards and entry not in present
    ]
    return notes
