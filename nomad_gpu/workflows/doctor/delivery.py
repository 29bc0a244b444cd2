"""Checks that jobs can get the GPUs that they expect: linked ones, and in a Podman container."""

from collections.abc import Iterator
from pathlib import Path

from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.config import Config
from nomad_gpu.core.records import Observed
from nomad_gpu.core.topology.warnings import link_problems
from nomad_gpu.errors import NomadGpuError
from nomad_gpu.nvidia import cdi
from nomad_gpu.workflows.doctor.check import Check, Result, failed, warned


def check_links(observed: Observed, config: Config) -> Iterator[Check]:
    if problems := link_problems(observed, config):
        yield from (warned("links", problem) for problem in problems)
    elif observed.wires:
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
        yield Check("podman", Result.FAIL, finding, cdi.how_to_make(toolkit.path))
    else:
        yield Check("podman", Result.OK, f"its tasks get the driver's files from {toolkit.path}")
