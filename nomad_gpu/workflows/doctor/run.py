"""Runs all of `doctor`'s checks, from the driver to the scheduler. One failure hides no other."""

from collections.abc import Callable, Iterator

from nomad_gpu.agent.config import AgentConfig
from nomad_gpu.agent.plugin_block import config_of, find_block, usable_config
from nomad_gpu.config import Config
from nomad_gpu.core.offers.warnings import count_problems
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.errors import ConfigError, StateError
from nomad_gpu.nvidia.scan import scan_once
from nomad_gpu.waiting import SHORT_OUTAGE
from nomad_gpu.workflows.doctor import delivery, fitness, machine, setup, task_drivers
from nomad_gpu.workflows.doctor.check import Check, Result, failed
from nomad_gpu.workflows.doctor.docker import check_docker
from nomad_gpu.workflows.doctor.on_demand import check_on_demand
from nomad_gpu.workflows.doctor.podman import check_podman
from nomad_gpu.workflows.doctor.readings import check_readings
from nomad_gpu.workflows.doctor.running import check_running
from nomad_gpu.workflows.doctor.scheduling import check_scheduling
from nomad_gpu.workflows.local_node import LocalNode


def examine(read_agent: Callable[[], AgentConfig]) -> Iterator[Check]:
    setup_checks: list[Check] = []
    # The config is read first, since it says which GPUs to leave closed.
    agent, config = _check_setup(read_agent, setup_checks)
    local = LocalNode(config or Config(), report=lambda progress: None)
    local.http = local.http.waiting_for_leader(SHORT_OUTAGE, local.report)
    try:
        observed, scan = local.scan()
        intent, status = local.store.read_intent(), local.store.read_status()
    except StateError:  # check_state says why
        scan, intent, status = scan_once(), Intent(), None
        observed = local.with_scan(Observed(), scan, intent, plugin_runs=False)
    yield from machine.check_driver(scan)
    yield from (failed("driver", each) for each in count_problems(observed, local.config).values())
    yield from setup_checks
    if observed.cards:
        yield from machine.check_gpus(observed, intent, local.config)
        hiding_problem = status.hiding_problem if status else scan.hiding_problem
        yield from fitness.check_fitness(observed, hiding_problem, local.config)
        yield from check_readings(scan, intent, local.config)
        yield from task_drivers.check_exec_nodes(observed, local.config, status is not None)
        yield from task_drivers.check_task_lookup(status)
        yield from delivery.check_links(observed, local.config)
        yield from delivery.check_toolkit_specs(observed)
    if agent.files:
        yield from check_docker(agent, observed, local.config)
        yield from check_podman(agent, local.config, local.store)
    if config is None:
        yield Check("agent", Result.SKIP, "the state folder and the agent wait for a valid config")
        return
    yield machine.check_state(local.store, status)
    try:
        yield from check_running(local, observed, status, scan.is_complete)
        yield from check_on_demand(local, status)
        yield from check_scheduling(local, observed, status)
    except StateError:
        yield Check("servers", Result.SKIP, "the stored state cannot be read")


def _check_setup(
    read_agent: Callable[[], AgentConfig], checks: list[Check]
) -> tuple[AgentConfig, Config | None]:
    """Adds its findings to `checks`. The config is None unless it is valid."""
    agent, block = AgentConfig(), None
    try:
        agent = read_agent()
        if not agent.files:
            fix = "name it with `nomad-gpu --config PATH doctor`"
            raise ConfigError("no agent config was found", fix=fix)
        checks += [Check("config", Result.FAIL, each.cause, each.fix) for each in agent.refusals]
        block = find_block(agent)
        checks += [setup.check_launcher(agent, block), setup.check_label(agent, block)]
        checks += setup.check_rivals(agent)
        if block is None:
            return agent, None
        config = config_of(block)
    except ConfigError as error:
        for problem in dict.fromkeys([error.problem, *usable_config(block)[1]]):
            checks.append(failed("config", problem, "correct that, and restart Nomad"))
        return agent, None
    if not config.enabled:
        fix = f"remove it from {block.source}, and restart Nomad"
        checks.append(Check("config", Result.FAIL, "enabled = false", fix))
    elif not agent.is_on("client", "enabled"):
        fix = "add `client { enabled = true }`, unless the agent is started with -client"
        checks.append(Check("config", Result.WARN, "this agent is not configured as a client", fix))
    elif not agent.refusals:
        checks.append(Check("config", Result.OK, "every key is known and valid"))
    return agent, config
