"""Checks the settings that decide which job gets a GPU: the node's, the teams' and Nomad's."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from nomad_gpu.cluster.explain.finding import some
from nomad_gpu.cluster.teams.settings import LIMIT, Team
from nomad_gpu.config import Config
from nomad_gpu.core.on_demand.ownership import may_be_named
from nomad_gpu.core.on_demand.reporting import is_on_demand
from nomad_gpu.core.records import Observed, PluginStatus
from nomad_gpu.core.sharing.modes import is_ignored
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.namespaces import read_teams
from nomad_gpu.nomad.preemption import preempting_job_types
from nomad_gpu.workflows.doctor.check import Check, Result, warned
from nomad_gpu.workflows.local_node import LocalNode

_ON_DEMAND_BLOCKS = "a mig_on_demand block, or a share block with on_demand = true"


def check_scheduling(
    local: LocalNode, observed: Observed, status: PluginStatus | None
) -> Iterator[Check]:
    """What the token cannot read is passed over, since other checks cover the API."""
    config = local.config
    if not (config.enabled and observed.cards):
        return
    has_on_demand = any(is_on_demand(gpu, config) for gpu in observed.gpus)
    if not has_on_demand:
        yield from _keys_without_effect(config)
    if status is None or status.api_problem:
        return
    if has_on_demand and not config.queue_only:  # with that, every request has a label
        with suppress(NomadError):
            yield from _nomads_preemption(preempting_job_types(local.http))
    with suppress(NomadError):
        yield from check_teams(read_teams(local.http), observed, config)


def _keys_without_effect(config: Config) -> Iterator[Check]:
    keys = {"make_room": config.make_room != "wait", "queue_only": config.queue_only}
    for key in (key for key, is_set in keys.items() if is_set):
        finding = f"{key} has no effect, as no GPU of this node is on demand"
        fix = f"remove it, or have {_ON_DEMAND_BLOCKS}, match the GPUs"
        yield Check("demand", Result.WARN, finding, fix)


def _nomads_preemption(job_types: list[str]) -> Iterator[Check]:
    if job_types:
        finding = (
            f"Nomad's own preemption is on for {' and '.join(job_types)} jobs, so it evicts work "
            "for a device even while an idle card could be divided"
        )
        fix = 'have jobs ask under labels of their own, as in device "nvidia/20GB@LABEL"'
        yield Check("preemption", Result.WARN, finding, fix)


def check_teams(teams: Mapping[str, Team], observed: Observed, config: Config) -> Iterator[Check]:
    """Says what is wrong with the namespaces' meta, and whether their limits hold on this node."""
    yield from (warned("teams", problem) for team in teams.values() for problem in team.problems)
    limited = some(sorted(name for name, team in teams.items() if team.limit is not None))
    if not limited:
        return
    devices = [each for each in observed.devices if not is_ignored(each, config)]
    fixed = [each for each in devices if not may_be_named(each, observed.on_demand.gpus, config)]
    bypassed = f"the {LIMIT} of {limited} can be bypassed here"
    if len(fixed) < len(devices) and not config.queue_only:
        finding = f"{bypassed}, as Nomad gives idle cards to requests that have no label"
        fix = "have jobs ask under a label, and then set queue_only = true"
        yield Check("teams", Result.WARN, finding, fix)
    if fixed:
        which = some(f"GPU {each.gpu.index}" for each in fixed)
        finding = f"{bypassed}, as nothing holds a job back from what is not on demand: {which}"
        fix = f"set queue_only = true, and have {_ON_DEMAND_BLOCKS}, match every GPU"
        yield Check("teams", Result.WARN, finding, fix)
    if config.queue_only and not fixed:
        yield Check("teams", Result.OK, f"the {LIMIT} of {limited} holds on this node")
