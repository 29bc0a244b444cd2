"""Warnings that a job for several GPUs could get some that have no NVLink between them."""

from collections.abc import Iterator, Sequence

from nomad_gpu.config import Config
from nomad_gpu.core.records import Observed
from nomad_gpu.core.topology.sets import Topology
from nomad_gpu.errors import Problem
from nomad_gpu.model import SWITCH, Gpu


def link_problems(observed: Observed, config: Config) -> list[Problem]:
    names = {card.gpu.uuid: card.name for card in observed.cards} | {SWITCH: "the switches"}
    problems = [
        Problem(
            f"NVLink is down between {' and '.join(names[end] for end in wire.ends)}",
            "see `nvidia-smi nvlink -s`; after a change of MIG mode, wait a minute",
        )
        for wire in observed.wires
        if wire.is_down and set(wire.ends) <= names.keys()
    ]
    offered = [gpu for gpu in observed.listed if gpu.uuid not in config.ignored_gpu_ids]
    for model in dict.fromkeys(gpu.name for gpu in offered):
        alike = [gpu for gpu in offered if gpu.name == model]
        problems += _of_one_model(alike, observed.topology, config)
    return problems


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
