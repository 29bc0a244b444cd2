"""Warnings for a job or a node that lacks what the task's driver needs to reach its GPUs."""

import re
from collections.abc import Iterator, Sequence

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain.bypasses import CUDA_VARIABLE, assigned_in, docker_gpus, scripts_of
from nomad_gpu.cluster.explain.finding import Finding, some
from nomad_gpu.cluster.job import Task
from nomad_gpu.core.offers.reservation import CDI_VARIABLE
from nomad_gpu.core.offers.tasks import CHROOT_DRIVERS, UNCONFINED_DRIVERS

_CONTROL_NODES = {"/dev/nvidiactl", "/dev/nvidia-uvm"}
_UPGRADE = "Install this release of nomad-gpu there."
_CDI_DEVICE = f"${{{CDI_VARIABLE}}}"


def of_the_driver(task: Task, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    """The warnings for a task whose requests match those groups."""
    if task.driver in CHROOT_DRIVERS and (nodes := _without("device_nodes", groups)):
        yield Finding(
            f"With the {task.driver} driver, it cannot open its GPU on {nodes}.", _UPGRADE
        )
    if task.driver == "docker":
        yield from _of_docker(task, groups)
    if task.driver == "podman":
        yield from _of_podman(task, groups)
    if task.driver == "exec2" and task.requests:
        yield from _of_exec2(task)
    if task.driver in UNCONFINED_DRIVERS:
        yield from _of_unconfined(task, groups)


def _of_docker(task: Task, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    runtime = task.config.runtime
    nodes = some(group.node for group in groups if group.text("device_delivery") != "nodes")
    if runtime not in ("", "nvidia") and nodes:
        yield Finding(
            f'With runtime = "{runtime}" it fails to start on {nodes}, unless that is the Docker '
            "driver's nvidia_runtime there.",
            'Remove runtime, or set device_delivery = "nodes" in the plugin\'s config there.',
            changes="Without runtime it runs in the nvidia runtime.",
        )


def _of_podman(task: Task, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    names_its_device = _CDI_DEVICE in task.config.devices
    if not task.requests:
        if names_its_device:
            yield Finding(
                f"It has no device block, so {CDI_VARIABLE} is not set, and it fails to start.",
                'Add device "nvidia/gpu" to its resources.',
            )
        return
    if not names_its_device:
        yield Finding(
            "The podman driver ignores the devices that Nomad gives a task, so it cannot open "
            "its GPU.",
            f'Add devices = ["{_CDI_DEVICE}"] to its config.',
        )
    if nodes := _without("cdi", groups):
        yield Finding(
            f"With the podman driver, it cannot be given its GPU on {nodes}.",
            "Set cdi = true in the plugin's config there.",
        )


def _of_exec2(task: Task) -> Iterator[Finding]:
    paths = {path.rstrip("/") for path in task.config.unveiled}
    has_a_card = any(re.fullmatch(r"/dev/nvidia\d+", path) for path in paths)
    if paths.isdisjoint(["", "/dev"]) and not (has_a_card and paths >= _CONTROL_NODES):
        yield Finding(
            "With the exec2 driver, it cannot open its GPU, unless that driver's unveil_paths "
            "has the GPU's nodes.",
            'Add unveil = ["rw:/dev", "r:/proc", "r:/sys"] to its config.',
            changes="The driver then needs unveil_by_task = true, and the task can open every GPU.",
        )


def _of_unconfined(task: Task, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    """The warning for a driver under which only a variable points CUDA at the task's GPUs."""
    scripts = f"{task.env_templates}\n{scripts_of(task)}"
    chooses = CUDA_VARIABLE in task.env or assigned_in(scripts, CUDA_VARIABLE) is not None
    nodes = _without("cuda_visible_devices", groups)
    if nodes and not chooses and not docker_gpus(task):
        yield Finding(f"With the {task.driver} driver, it sees every card on {nodes}.", _UPGRADE)


def _without(attribute: str, groups: Sequence[DeviceGroup]) -> str:
    """The names of the nodes that have a group without this attribute."""
    return some(group.node for group in groups if attribute not in group.attributes)
