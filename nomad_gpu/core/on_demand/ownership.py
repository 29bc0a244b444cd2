"""Decides which GPUs follow the queue. An operator's layout, typed or in meta, outranks that."""

from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.config.mig_on_demand import MigOnDemand
from nomad_gpu.core.mig import meta
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing.modes import matches
from nomad_gpu.model import Device, Gpu


def mig_rule_for(gpu: Gpu, config: Config) -> MigOnDemand | None:
    """The first `mig_on_demand` block that matches a GPU with MIG."""
    if gpu.mig_capable and gpu.uuid not in config.ignored_gpu_ids:
        for rule in config.mig_on_demand:
            if any(matches(pattern, Device(gpu)) for pattern in rule.match):
                return rule
    return None


def why_fixed(gpu: Gpu, intent: Intent, config: Config) -> str:
    """Why the layout of a GPU that `mig_on_demand` matches is an operator's instead."""
    if config.mig_from_meta and meta.text_for(gpu, intent.meta_layouts, config):
        return "has its layout from node meta; remove that key to hand it back"
    if gpu.uuid in intent.layouts:
        command = f"nomad-gpu mig apply --gpu {gpu.index} --layout off"
        return f"has an operator's layout; `{command}` hands it back"
    return ""


def follows_the_queue(gpu: Gpu, intent: Intent, config: Config) -> bool:
    """Whether the planner decides the GPU's MIG layout."""
    return bool(mig_rule_for(gpu, config)) and not why_fixed(gpu, intent, config)


def with_on_demand(observed: Observed, intent: Intent, config: Config) -> Observed:
    """Notes which GPUs are the planner's, and which devices are shared on demand in this boot."""
    gpus = frozenset(gpu.uuid for gpu in observed.gpus if follows_the_queue(gpu, intent, config))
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
    on_demand = replace(observed.on_demand, gpus=gpus, shared=shared)
    return replace(observed, cards=cards, on_demand=on_demand)
