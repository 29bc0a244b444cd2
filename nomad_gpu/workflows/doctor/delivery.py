"""Checks that jobs can get the GPUs that they expect: linked ones, and in a Podman container."""

from collections.abc import Iterator
from pathlib import Path

from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.config import Config
from nomad_gpu.core.records import Observed
from nomad_gpu.errors import NomadGpuError
from nomad_gpu.model import SWITCH
from nomad_gpu.nvidia import cdi
from nomad_gpu.workflows.doctor.check import Check, Result, failed


def check_links(observed: Observed, config: Config) -> Iterator[Check]:
    topology = observed.topology
    names = {card.gpu.uuid: card.name for card in observed.cards} | {SWITCH: "the switches"}
    for wire in observed.wires:
        if wire.is_down:
            finding = f"NVLink is down between {' and '.join(names[end] for end in wire.ends)}"
            fix = "see `nvidia-smi nvlink -s`; after a change of MIG mode, wait a minute"
            yield Check("links", Result.WARN, finding, fix)
    direct = {end for wire in observed.wires if SWITCH not in wire.ends for end in wire.ends}
    partly = [gpu for gpu in observed.gpus if gpu.uuid in direct and topology.is_partly_linked(gpu)]
    if partly and config.group_by != "nvlink":
        finding = (
            f"the {partly[0].name} cards are only partly linked, so a job with count = 2 can get "
            "two that have no NVLink between them"
        )
        fix = 'if jobs use several GPUs, set group_by = "nvlink" in the plugin\'s config'
        yield Check("links", Result.WARN, finding, fix)
    elif observed.wires and not any(wire.is_down for wire in observed.wires):
        yield Check("links", Result.OK, "no group mixes linked GPUs with others")


def check_podman(agent: AgentConfig, config: Config) -> Iterator[Check]:
    if not config.cdi:
        if any("podman" in label for label in agent.plugins):
            fix = "set cdi = true in the plugin's config, and restart Nomad"
            yield Check("podman", Result.WARN, "its tasks cannot open their GPUs", fix)
        return
    try:
        toolkit = cdi.read_toolkit()
    except NomadGpuError as error:
        yield failed("podman", error.problem)
        return
    if missing := [path for path in toolkit.mounted if not Path(path).exists()]:
        finding = f"{toolkit.path} is out of date: {missing[0]} does not exist"
        yield Check("podman", Result.FAIL, finding, cdi.GENERATE)
    else:
        yield Check("podman", Result.OK, f"its tasks get the driver's files from {toolkit.path}")
