"""Checks that jobs can get the GPUs that they expect: linked ones, and those that a spec names."""

from collections.abc import Iterator

from nomad_gpu.config import Config
from nomad_gpu.core.records import Observed
from nomad_gpu.core.topology.warnings import link_problems
from nomad_gpu.workflows.doctor.check import Check, Result, warned
from nomad_gpu.workflows.doctor.toolkit import stale_instances


def check_links(observed: Observed, config: Config) -> Iterator[Check]:
    if problems := link_problems(observed, config):
        yield from (warned("links", problem) for problem in problems)
    elif observed.wires:
        yield Check("links", Result.OK, "no group mixes linked GPUs with others")


def check_toolkit_specs(observed: Observed) -> Iterator[Check]:
    yield from (warned("cdi", problem) for problem in stale_instances(observed))
