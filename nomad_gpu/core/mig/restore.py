"""Decides which MIG layout to make again on a GPU that has lost its instances."""

from dataclasses import replace
from enum import Enum, auto

from nomad_gpu.config import Config
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.steps import AddCompute, AddInstance, SetMode, steps_towards
from nomad_gpu.core.records import AppliedLayout, Intent
from nomad_gpu.model import Gpu, Layout


class LayoutVerdict(Enum):
    """What to do with the layout that was last applied to a GPU."""

    RESTORE = auto()
    CONFIRM = auto()  # it is there in this epoch too
    FORGET = auto()


def applied_to(card: KnownGpu, intent: Intent) -> AppliedLayout | None:
    """The card's applied layout or, until that is stored as its own, its predecessor's."""
    if own := intent.layouts.get(card.gpu.uuid):
        return own
    inherited = intent.layouts.get(card.predecessor)
    return replace(inherited, is_inherited=True) if inherited else None


def judge(card: KnownGpu, intent: Intent, config: Config) -> LayoutVerdict | None:
    gpu, applied = card.gpu, applied_to(card, intent)
    unsure = card.problem or card.needs_reset or gpu.mode_guessed or not gpu.partitions_known
    taken = gpu.uuid in intent.changes or intent.is_drained(gpu.uuid)
    if applied is None or unsure or taken or gpu.uuid in config.ignored_gpu_ids:
        return None
    if not steps_towards(gpu, applied.layout):
        return None if applied.epoch == card.epoch else LayoutVerdict.CONFIRM
    is_off = gpu.is_ampere and not gpu.mig_enabled
    if is_off and gpu.mig_pending:
        return None  # it is judged after the reset or reboot that turns MIG on
    turned_off = is_off and not applied.is_inherited  # no reboot does that: someone chose it
    wiped = applied.epoch != card.epoch or card.emptied  # by a reboot or reload, or by a reset
    if wiped and config.mig_restore and _only_adds(gpu, applied.layout) and not turned_off:
        return LayoutVerdict.RESTORE
    return LayoutVerdict.FORGET


def _only_adds(gpu: Gpu, layout: Layout) -> bool:
    steps = steps_towards(gpu, layout)
    return all(isinstance(step, SetMode | AddInstance | AddCompute) for step in steps)


def layout_after_reset(stored: Gpu, fresh: Gpu | None, noted: Layout, intent: Intent) -> Layout:
    """The instances that `reset` makes again, whoever made them. None if there are none to make.

    `fresh` is None for a GPU that cannot be read, and `noted` is from a run that did not finish.
    """
    applied = intent.applied_layout(stored.uuid)
    if stored.uuid in intent.changes or (fresh or stored).mig_pending:
        return None  # the reset is for a change, which has a layout of its own
    if fresh is None:
        return noted or applied or stored.layout or None
    if not fresh.mig_enabled:
        return None
    if noted and _only_adds(fresh, noted):
        return noted
    return fresh.partitions or applied


def awaits_restore(card: KnownGpu, intent: Intent, config: Config) -> bool:
    return judge(card, intent, config) is LayoutVerdict.RESTORE
