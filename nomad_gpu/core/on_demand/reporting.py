"""A node's report: its on-demand cards, and the groups that each could be made into.

Those groups are described by the code that makes the fingerprint, so the two cannot differ.
"""

import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import msgspec

from nomad_gpu.config import Config
from nomad_gpu.config.mig_on_demand import MigOnDemand
from nomad_gpu.core.allocations import uuid_in
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.profiles import without_suffix
from nomad_gpu.core.offers.availability import withdrawn_devices
from nomad_gpu.core.offers.inventory import (
    Attribute,
    Inventory,
    Offer,
    attributes_of,
    deciding_devices,
    misfit_devices,
)
from nomad_gpu.core.on_demand.messages import (
    FORMAT,
    WHOLE,
    CardDevice,
    CardModel,
    CardReport,
    DeviceKind,
    Locality,
    NodeReport,
)
from nomad_gpu.core.on_demand.ownership import mig_rule_for, why_fixed
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import (
    ShareMode,
    device_type,
    is_ignored,
    is_shared_on_demand,
    share_mode_for,
)
from nomad_gpu.core.topology.sets import PLACE_ATTRIBUTES
from nomad_gpu.model import DEFAULT_MODE, Device, Gpu, MigDevice, Profile

# Each is true of one device or one moment. The planner fills in those that a job can rely on.
_OWN_ATTRIBUTES = ("healthy_devices", "replica", "uuid", "index", *PLACE_ATTRIBUTES)
_PLANNED = "MIG-planned"  # in place of the UUID of an instance that is not there


@dataclass
class CardLimits:
    """What a node has learnt of its cards by asking and by trying. Each is by a card's UUID."""

    profiles: dict[str, Sequence[Profile]] = field(default_factory=dict)
    stuck_modes: dict[str, str] = field(default_factory=dict)  # why MIG cannot be turned on or off
    failures: dict[str, str] = field(default_factory=dict)  # why it is left alone for a while
    no_mps: dict[str, str] = field(default_factory=dict)  # why MPS could not start on it
    # Just changed, so that a device may be out of service only until MPS has started or stopped.
    settling: Collection[str] = ()
    held: Collection[str] = ()  # the UUIDs of the devices that live allocations have
    is_busy: bool = False  # an operator's run has the node's GPUs
    state_problem: str = ""  # why no change could be stored


def report_of(
    observed: Observed,
    intent: Intent,
    inventory: Inventory,
    config: Config,
    limits: CardLimits,
    life: str,
) -> NodeReport:
    """The node's report. `life` is new after each start of the plugin or outage of the API."""
    models: dict[CardModel, int] = {}
    cards = []
    for card in observed.cards:
        gpu = card.gpu
        if not is_on_demand(gpu, config) or card.unlisted:
            continue
        kinds = _KindList(observed, intent, config, limits)
        limit = _why_not_reshaped(gpu, observed, intent, config, limits)
        if limit or gpu.uuid not in observed.on_demand.gpus:
            devices = kinds.of_fixed_card(gpu)
        else:
            limit = _why_mode_is_stuck(gpu, limits)
            devices = kinds.of_changing_card(gpu, can_switch=not limit)
        model = CardModel(
            tuple(kinds.listed),
            _renumbers(gpu, observed, config),
            takes_names=True,
            queue_only=config.queue_only,
        )
        withdrawn = withdrawn_devices(gpu, observed)
        cards.append(
            CardReport(
                gpu.uuid,
                gpu.index,
                models.setdefault(model, len(models)),
                tuple(sorted(devices, key=lambda device: device.start)),
                tuple(each.uuid for each in devices if each.uuid in withdrawn),
                _obstacle(card, observed, intent, inventory, limits),
                limit or kinds.limit,
                _locality(Device(gpu), observed, intent, config),
                _locality(Device(gpu, MigDevice(_PLANNED, -1)), observed, intent, config),
            )
        )
    edition = f"{life}-{zlib.crc32(msgspec.json.encode(list(models))):08x}"
    return NodeReport(
        FORMAT,
        edition,
        config.make_room_after,
        tuple(models),
        tuple(cards),
        config.make_room,
        config.min_run_time,
        config.queue_only,
    )


def is_on_demand(gpu: Gpu, config: Config) -> bool:
    """Whether the config has the card's layout, or the sharing of a device, follow the queue."""
    devices = [device for device in gpu.devices if not is_ignored(device, config)]
    return bool(mig_rule_for(gpu, config)) or any(is_shared_on_demand(d, config) for d in devices)


def gone_from(gpu: Gpu, observed: Observed) -> set[str]:
    """The UUIDs of the devices that a card once had, and has no longer."""
    return observed.uuids_of([gpu]) - {device.uuid for device in gpu.devices}


def _locality(device: Device, observed: Observed, intent: Intent, config: Config) -> Locality:
    shown = _of_its_set(device, observed, intent, config)
    return Locality(
        observed.topology.set_name(device, config.group_by),
        tuple((name, shown[name]) for name in PLACE_ATTRIBUTES if name in shown),
    )


def _of_its_set(
    device: Device, observed: Observed, intent: Intent, config: Config
) -> dict[str, Attribute]:
    """The topology's attributes, for a group with such a device of every card that can be in it."""
    topology = observed.topology
    own = topology.set_name(device, config.group_by)
    devices = [
        Device(gpu, device.mig)
        for gpu in topology.same_model(device.gpu)
        if topology.set_name(Device(gpu, device.mig), config.group_by) == own
        if gpu.uuid not in config.ignored_gpu_ids
    ]
    gpus = [each.gpu for each in deciding_devices(devices, observed, intent, config)]
    shown = topology.attributes(gpus, are_whole=not device.mig)
    return {name: Attribute(value) for name, value in shown.items()}


def _renumbers(gpu: Gpu, observed: Observed, config: Config) -> bool:
    """Whether a task may know an instance by its index, also from before a change of config."""
    by_index = {
        uuid_in(device_id)
        for device_id, reserved in observed.handovers.items()
        if reserved.selector
    }
    is_known_so = config.hands_out_indexes or any(mig.uuid in by_index for mig in gpu.mig_devices)
    return is_known_so and gpu.uuid in observed.on_demand.gpus


def allowed_profiles(profiles: Sequence[Profile], rule: MigOnDemand) -> list[Profile]:
    if rule.profiles:
        return [profile for profile in profiles if profile.name in rule.profiles]
    return [profile for profile in profiles if profile.name == without_suffix(profile.name)]


def _why_not_reshaped(
    gpu: Gpu, observed: Observed, intent: Intent, config: Config, limits: CardLimits
) -> str:
    """Why a card that `mig_on_demand` matches keeps the layout that it has."""
    if not (rule := mig_rule_for(gpu, config)):
        return ""
    if why := why_fixed(gpu, observed.on_demand, intent, config):
        return why
    profiles = limits.profiles.get(gpu.uuid)
    if not profiles or not gpu.partitions_known:
        return "does not list its MIG profiles and instances; see `nomad-gpu mig profiles`"
    if not allowed_profiles(profiles, rule):
        return f"has none of mig_on_demand.profiles; it has {', '.join(p.name for p in profiles)}"
    if any(is_ignored(device, config) for device in gpu.devices):
        return "has an instance that is in ignored_gpu_ids"
    return ""


def _why_mode_is_stuck(gpu: Gpu, limits: CardLimits) -> str:
    why = limits.stuck_modes.get(gpu.uuid, "")
    if gpu.switches_mode_only_at_a_boot:
        why = "in a VM, that takes a reboot"
    if not why:
        return ""
    if gpu.mig_enabled:
        return f"cannot turn MIG off ({why}), so it cannot be whole"
    return f"cannot turn MIG on ({why}), so it stays whole"


def _obstacle(
    card: KnownGpu, observed: Observed, intent: Intent, inventory: Inventory, limits: CardLimits
) -> str:
    uuid = card.gpu.uuid
    if observed.health.of(card.gpu):
        return "is faulty"
    if card.problem or card.gpu.mode_guessed:
        return "cannot be read"
    if uuid in intent.cordons or intent.lost:
        return "is cordoned"
    if uuid in intent.changes and not intent.changes[uuid].is_on_demand:
        return "is being re-partitioned"
    if card.gpu.mig_pending:
        return "waits for a reset"
    if limits.state_problem:
        return f"cannot be changed ({limits.state_problem})"
    if failure := limits.failures.get(uuid):
        return f"failed to change ({failure}), and is left alone for a while"
    if limits.is_busy:
        return "waits for a re-partition or a reset on its node to end"
    if uuid in limits.settling:
        return ""
    if not gone_from(card.gpu, observed).isdisjoint(limits.held):
        return "has a job that holds a device which is gone"
    for offer in inventory.offers_of(card.gpu):
        if offer.is_in_trouble and not _is_held_under_old_name(offer, observed, limits):
            return f"is out of service ({offer.unavailable})"
    return ""


def _is_held_under_old_name(offer: Offer, observed: Observed, limits: CardLimits) -> bool:
    """Whether a job has all of an instance under its old type or name, which hinders no other."""
    known = observed.schemes.get(offer.device.uuid)
    if known is None or known.outdated_since is None or offer.device.uuid not in limits.held:
        return False
    return known.scheme == offer.share_mode == ShareMode()


class _KindList:
    """The kinds of device that one card can have. Each `of_` method fills it for a sort of card."""

    def __init__(
        self, observed: Observed, intent: Intent, config: Config, limits: CardLimits
    ) -> None:
        self.listed: list[DeviceKind] = []
        self.limit = ""
        self._observed, self._intent, self._config, self._limits = observed, intent, config, limits

    def of_fixed_card(self, gpu: Gpu) -> list[CardDevice]:
        """The present devices of a card on which only the sharing can change."""
        devices = []
        for start, device in enumerate(gpu.devices):
            if is_shared_on_demand(device, self._config) and not is_ignored(device, self._config):
                profile = WHOLE
                if device.mig:
                    profile = Profile(device.profile or "MIG", -1, 1, 1, (), 1, 0)
                devices.append(self._card_device(self._add(device, profile, False), start, device))
        return devices

    def of_changing_card(self, gpu: Gpu, can_switch: bool) -> list[CardDevice]:
        rule, profiles = mig_rule_for(gpu, self._config), self._limits.profiles[gpu.uuid]
        allowed = allowed_profiles(profiles, rule) if rule else []
        if unknown := sorted(set(rule.profiles if rule else ()) - {each.name for each in profiles}):
            self.limit = f"has no profile {unknown[0]}, which mig_on_demand.profiles names"
        whole = self._add(Device(gpu), WHOLE, can_switch or not gpu.mig_enabled)
        kinds = {}
        for profile in profiles:
            can_be_made = profile in allowed and (can_switch or gpu.mig_enabled)
            mig = MigDevice(_PLANNED, -1, profile=profile.name, memory_mib=profile.memory_mib)
            kinds[profile.id] = self._add(Device(gpu, mig), profile, can_be_made)
        if not gpu.mig_enabled:
            return [self._card_device(whole, 0, Device(gpu))]
        return [
            self._card_device(kinds[part.profile_id], part.start, device)
            for part in gpu.partitions
            for device in gpu.devices
            if device.mig and device.mig.gpu_instance_id == part.id
        ]

    def _card_device(self, kind: int, start: int, device: Device) -> CardDevice:
        twin = self.listed[kind].twin
        if twin is not None and device.uuid in self._observed.on_demand.shared:
            kind = twin
        return CardDevice(kind, start, device.uuid, self._observed.on_demand.naming_of(device.uuid))

    def _add(self, device: Device, profile: Profile, can_be_made: bool) -> int:
        """Adds the device's usual kind and any that is shared on demand. Returns the usual one."""
        usual, mode = len(self.listed), share_mode_for(device, self._config)
        if not is_shared_on_demand(device, self._config):
            is_sound = not misfit_devices([device], self._config)
            self.listed.append(self._kind(device, profile, mode, can_be_made and is_sound))
            return usual
        alone = self._kind(device, profile, ShareMode(), can_be_made)
        if self._can_share(device, mode) or device.uuid in self._observed.on_demand.shared:
            shared = self._kind(device, profile, mode, can_be_made)
            self.listed.append(msgspec.structs.replace(alone, twin=usual + 1))
            self.listed.append(
                msgspec.structs.replace(shared, twin=usual, is_shared_on_demand=True)
            )
        else:
            self.listed.append(alone)
        return usual

    def _can_share(self, device: Device, mode: ShareMode) -> bool:
        gpu = device.gpu
        if mode.mps and gpu.uuid in self._limits.no_mps:
            self.limit = f"cannot be shared: {self._limits.no_mps[gpu.uuid]}"
            return False
        if not (mode.mps or device.mig) and gpu.vitals.compute_mode not in (None, DEFAULT_MODE):
            self.limit = "cannot be shared, as its compute mode lets only one process in"
            return False
        others = [each for each in self._observed.devices if each.gpu.index < gpu.index]
        return device.uuid not in misfit_devices([*others, device], self._config)

    def _kind(
        self, device: Device, profile: Profile, mode: ShareMode, can_be_made: bool
    ) -> DeviceKind:
        observed, offer = self._observed, Offer(device.uuid, device, None, mode)
        attributes = attributes_of([offer], [device], observed.topology, self._config)
        attributes |= _of_its_set(device, observed, self._intent, self._config)
        return DeviceKind(
            profile,
            device.name,
            device_type(device, mode, self._config),
            mode,
            mode.count(device),
            tuple(sorted(each for each in attributes.items() if each[0] not in _OWN_ATTRIBUTES)),
            can_be_made,
        )
