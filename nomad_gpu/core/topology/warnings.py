"""Warnings of NVLinks that are down, and of groups in which only some GPUs are linked."""

import math
from collections.abc import Iterator, Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.health.faults import LINKS
from nomad_gpu.core.records import Observed
from nomad_gpu.core.topology.sets import Topology
from nomad_gpu.core.topology.wiring import TRAINING_WAIT, Wire
from nomad_gpu.errors import Problem
from nomad_gpu.model import SWITCH, Gpu

_SEE_LINKS = "see `nvidia-smi nvlink -s`; after a reset or a change of MIG mode, wait a minute"


def link_problems(observed: Observed, config: Config) -> list[Problem]:
    problems = list(links_down(observed, config))
    offered = [gpu for gpu in observed.listed if gpu.uuid not in config.ignored_gpu_ids]
    for model in dict.fromkeys(gpu.name for gpu in offered):
        alike = [gpu for gpu in offered if gpu.name == model]
        problems += _of_one_model(alike, observed.topology, config)
    return problems


def links_down(
    observed: Observed, config: Config, now: float = math.inf, uuid: str | None = None
) -> Iterator[Problem]:
    """The wires that lack links, of one GPU or of all.

    Given the time, it leaves out those that may still be training.
    """
    if LINKS in config.health.ignore_signals:
        return
    names = {card.gpu.uuid: card.name for card in observed.cards} | {SWITCH: "the switches"}
    for wire in (each for each in observed.wires if uuid is None or uuid in each.ends):
        may_be_training = wire.down_since is not None and now < wire.down_since + TRAINING_WAIT
        if set(wire.ends) <= names.keys() and not may_be_training and (what := _what_is_down(wire)):
            cause = f"{what} down between {' and '.join(sorted(names[end] for end in wire.ends))}"
            yield Problem(cause, _SEE_LINKS)


def _what_is_down(wire: Wire) -> str:
    """The start of a sentence on the links that a wire lacks. Nothing if it has them all."""
    if wire.is_down:
        return "NVLink is"
    down = wire.most_links - wire.links
    return f"{down} of {wire.most_links} NVLinks {'is' if down == 1 else 'are'}" if down > 0 else ""


def _of_one_model(gpus: Sequence[Gpu], topology: Topology, config: Config) -> Iterator[Problem]:
    if any(topology.wire(gpu.uuid, SWITCH) for gpu in gpus):
        return
    if config.group_by != "nvlink" and topology.are_partly_linked(gpus):
        yield Problem(
            f"the {gpus[0].name} cards are only partly linked, so a job with count = 2 can get "
            "two that have no NVLink between them",
            'if jobs use several GPUs, set group_by = "nvlink" in the plugin\'s config',
        )
    unseen = [str(gpu.index) for gpu in gpus if gpu.mig_enabled and gpu.links is None]
    whole = [gpu for gpu in gpus if not gpu.mig_enabled and gpu.uuid not in topology.islands]
    if config.group_by == "nvlink" and unseen and len(whole) > 1:
        yield Problem(
            f"MIG mode has so far hidden any links of GPU {', '.join(unseen)}, so the whole "
            f"{gpus[0].name} cards are one group, in which none is known to be linked",
            "if they are bridged, turn MIG off once, so that the plugin sees the links",
        )
