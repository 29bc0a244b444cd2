"""Checks that tasks outside containers can be given their own GPUs."""

from collections.abc import Iterator

from nomad_gpu.agent.client_state import stored_task_with
from nomad_gpu.config import Config
from nomad_gpu.core.records import Observed, PluginStatus
from nomad_gpu.errors import StateError
from nomad_gpu.nvidia.device_nodes import dev_file_problems
from nomad_gpu.processes import parent_of
from nomad_gpu.workflows.doctor.check import Check, Result, warned
from nomad_gpu.workflows.host_watch import readable_devices


def check_exec_nodes(observed: Observed, config: Config, plugin_runs: bool) -> Iterator[Check]:
    """Warns of /dev nodes that exec tasks lack. If containers need them too, `tasks` fails."""
    if config.containers_need_dev_files:
        return
    devices = readable_devices(observed, config)
    problems = dev_file_problems(devices, before_mending=not plugin_runs)
    for problem in dict.fromkeys(problems.values()):
        yield warned("exec", problem.within("its tasks are refused"))


def check_task_lookup(status: PluginStatus | None) -> Iterator[Check]:
    """Warns if the plugin has neither of its ways to learn a task's driver."""
    if status is None or not status.api_problem:
        return
    try:
        stored_task_with(["no device"], parent_of(status.pid))
    except StateError as error:
        finding = f"Docker tasks get CUDA_VISIBLE_DEVICES too, as no task can be looked up: {error}"
        yield Check("tasks", Result.WARN, finding, "give the plugin access to Nomad's API")
