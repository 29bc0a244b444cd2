"""Decides which GPUs follow the queue. A layout that anyone else has made outranks that.

Such a GPU is left alone until its MIG mode is off, and not only until it is empty: every tool
empties a GPU on the way to its next layout.
"""

from collections.abc import Collection
from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.config.mig_on_demand import MigOnDemand
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig import meta
from nomad_gpu.core.mig.profiles import slices_of
from nomad_gpu.core.records import AppliedLayout, Intent, MadeToOrder, Observed, OnDemand
from nomad_gpu.core.sharing.modes import is_shared_on_demand, matches, offered_mode
from nomad_gpu.core.sharing.naming import Naming
from nomad_gpu.model import Device, Gpu, Partition


def mig_rule_for(gpu: Gpu, config: Config) -> MigOnDemand | None:
    """The first `mig_on_demand` block that matches a GPU with MIG."""
    if gpu.mig_capable and gpu.uuid not in config.ignored_gpu_ids:
        for rule in config.mig_on_demand:
            if any(matches(pattern, Device(gpu)) for pattern in rule.match):
                return rule
    return None


def why_fixed(gpu: Gpu, on_demand: OnDemand, intent: Intent, config: Config) -> str:
    """Why the layout of a GPU that `mig_on_demand` matches is not the planner's, or nothing."""
    if why := _why_an_operators(gpu, intent, config):
        return why
    if gpu.uuid not in on_demand.left_alone:
        return ""
    if not _is_layout_known(gpu):
        return "does not list its MIG instances; see `nomad-gpu mig profiles`"
    if not gpu.mig_enabled:
        return "had a layout before the reboot, and is left to the tool that made it for 2 min"
    how = "removing its instances" if gpu.switches_mode_only_at_a_boot else f"`{_turn_off(gpu)}`"
    return f"has a MIG layout that was not made on demand; {how} hands it over"


def _why_an_operators(gpu: Gpu, intent: Intent, config: Config) -> str:
    if config.mig_from_meta and meta.text_for(gpu, intent.meta_layouts, config):
        return "has its layout from node meta; set that key to off, then remove it, to hand it back"
    if gpu.uuid in intent.layouts:
        return f"has an operator's layout; `{_turn_off(gpu)}` hands it back"
    return ""


def _turn_off(gpu: Gpu) -> str:
    return f"nomad-gpu mig apply --gpu {gpu.index} --layout off"


def _made_on(card: KnownGpu, before: OnDemand, intent: Intent) -> tuple[Partition, ...] | None:
    """The instances that are the planner's on a card. None if its MIG mode is not the planner's."""
    gpu, made = card.gpu, _made_before(card, before)
    change = intent.changes.get(gpu.uuid)
    if change and change.is_on_demand and gpu.uuid in before.gpus:
        new = set() if change.stalled else set(change.target or ()) - set(change.previous or ())
        return tuple(sorted(new.union(made or ())))
    if made is None or card.problem or card.outdated or not _is_layout_known(gpu):
        return made
    if not gpu.mig_enabled:
        return None
    return tuple(part for part in gpu.partitions if _is_among(part, made))


def _made_before(card: KnownGpu, before: OnDemand) -> tuple[Partition, ...] | None:
    gpu = card.gpu
    if before.made is None and gpu.uuid in before.gpus:
        # Release 0.2.0 kept no record, and took for its own whatever was not subdivided.
        return tuple(p for p in gpu.partitions if p.compute in ((), (slices_of(p.profile),)))
    if record := (before.made or {}).get(gpu.uuid):
        return (record.layout or ()) if record.epoch == card.epoch else ()
    if gpu.uuid not in before.gpus | before.left_alone or gpu.switches_mode_only_at_a_boot:
        return ()  # there is no sign that anyone else wants MIG on
    return None


def _is_layout_known(gpu: Gpu) -> bool:
    return gpu.partitions_known and not gpu.mode_guessed


def _is_among(partition: Partition, made: tuple[Partition, ...]) -> bool:
    """Whether it is one of them, with or without the compute instance that is made after it."""
    return any(partition in (each, replace(each, compute=())) for each in made)


def _is_someone_elses(card: KnownGpu, made: tuple[Partition, ...] | None, before: OnDemand) -> bool:
    gpu, was_ours = card.gpu, card.gpu.uuid in before.gpus
    if card.withheld_until and not was_ours:
        return True
    if not _is_layout_known(gpu):
        return not was_ours
    if not gpu.mig_enabled:
        return False
    return made is None or not all(_is_among(part, made) for part in gpu.partitions)


def _handed_over(observed: Observed) -> OnDemand:
    """The last record, in which each card that has a successor stands for that one."""
    before, heirs = observed.on_demand, {u: c.gpu.uuid for u, c in observed.successors.items()}
    return replace(
        before,
        gpus=frozenset(heirs.get(uuid, uuid) for uuid in before.gpus),
        left_alone=frozenset(heirs.get(uuid, uuid) for uuid in before.left_alone),
        made=before.made and {heirs.get(uuid, uuid): each for uuid, each in before.made.items()},
    )


def may_be_named(device: Device, gpus: Collection[str], config: Config) -> bool:
    """Whether the planner gives a device names, and takes them away. `gpus` are the planner's."""
    return device.gpu.uuid in gpus or is_shared_on_demand(device, config)


def _keeps_names(
    device: Device, before: OnDemand, intent: Intent, config: Config, gpus: Collection[str]
) -> bool:
    """Whether a device is still one that can have names.

    One that someone else's layout leaves in place is, as a job may hold it. Its node takes the name
    away once it is idle.
    """
    change = intent.changes.get(device.gpu.uuid)
    if change and change.released and not change.is_on_demand and device.uuid not in change.kept:
        return False
    is_left_over = device.uuid in before.named and bool(mig_rule_for(device.gpu, config))
    return is_left_over or may_be_named(device, gpus, config)


def _named(
    observed: Observed, intent: Intent, config: Config, gpus: set[str], shared: Collection[str]
) -> dict[str, Naming]:
    """The stored names that still hold, by device. None promises more than its device has."""
    named, before = {}, observed.on_demand
    for card in observed.cards:
        for device in card.gpu.devices:
            stored = intent.made_to_order.get(device.uuid)
            if not stored or stored == before.lapsed.get(device.uuid):
                continue
            mode = offered_mode(device, config, shared)
            if (stored.boot, stored.share_mode) != (card.epoch.boot, mode):
                continue
            may_stay = _keeps_names(device, before, intent, config, gpus)
            if may_stay and mode.can_name(device, stored.naming):
                named[device.uuid] = stored.naming
    return named


def _lapsed(observed: Observed, intent: Intent, named: Collection[str]) -> dict[str, MadeToOrder]:
    """The stored names that have lapsed: earlier, or now on a card that has been read."""
    read = (card for card in observed.cards if not (card.problem or card.outdated))
    unnamed = {
        device.uuid for card in read for device in card.gpu.devices if device.uuid not in named
    }
    return {
        uuid: stored
        for uuid, stored in intent.made_to_order.items()
        if uuid in unnamed or stored == observed.on_demand.lapsed.get(uuid)
    }


def with_on_demand(observed: Observed, intent: Intent, config: Config) -> Observed:
    """Notes which GPUs are the planner's, and which devices are shared or named in this boot."""
    before = _handed_over(observed)
    gpus, left_alone, made = set(), set(), {}
    for card in (card for card in observed.cards if mig_rule_for(card.gpu, config)):
        ours = _made_on(card, before, intent)
        if _why_an_operators(card.gpu, intent, config) or _is_someone_elses(card, ours, before):
            left_alone.add(card.gpu.uuid)
            continue
        gpus.add(card.gpu.uuid)
        if ours is not None:
            made[card.gpu.uuid] = AppliedLayout(ours, card.epoch)
    shared = frozenset(
        device.uuid
        for card in observed.cards
        for device in card.gpu.devices
        if intent.shared_on_demand.get(device.uuid) == card.epoch.boot
    )
    # After a reboot, no other tool is expected to partition the planner's GPUs.
    cards = tuple(
        replace(card, withheld_until=None) if card.gpu.uuid in gpus else card
        for card in observed.cards
    )
    named = _named(observed, intent, config, gpus, shared)
    lapsed = _lapsed(observed, intent, named)
    on_demand = OnDemand(
        frozenset(gpus), shared, before.withdrawn, frozenset(left_alone), made, named, lapsed
    )
    return replace(observed, cards=cards, on_demand=on_demand)
