"""Warnings for a task that picks GPUs past Nomad, and so can use those of other jobs."""

import re
from collections.abc import Iterator, Sequence

from nomad_gpu.cluster.devices import DeviceGroup
from nomad_gpu.cluster.explain.finding import Finding, some
from nomad_gpu.cluster.job import Task
from nomad_gpu.core.offers.tasks import CONTAINER_DRIVERS, UNCONFINED_DRIVERS, is_confined

NVIDIA_VARIABLE, CUDA_VARIABLE = "NVIDIA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"
_NO_GPU = ("", "void", "none", "-1")
_PLUGIN_VARIABLES = re.compile(r"NOMAD_GPU_|[{$\"](?:NVIDIA|CUDA)_VISIBLE_DEVICES")
_GPU_NODE = re.compile(r"/dev/?|/dev/nvidia\d+|(nvidia\.com|nomad-gpu\.local)/gpu=.*")
_DOCKER_RUN = re.compile(r"\b(?:docker|podman|nerdctl) (?:container )?run\b([^;&|]*)")
_GPUS_FLAG = re.compile(r"--gpus[= ]+[\\\"']*([\w$=,:{-]{1,60})")
_FIXED_GPUS = re.compile(r"all|\d+|device=[\w,:-]+")
_VALUE = r"(?:\{\{[^{}\n]{0,200}\}\}|[^\s;]){0,400}"  # a space ends it, except within {{ }}
_RISK = "so it can use other jobs' GPUs"
_ADD_BLOCK = 'add device "nvidia/gpu" to its resources'
_BLOCK_CHANGES = "It then gets one device, or as many as count says, and waits until they are free."


def bypasses(task: Task, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    """The warnings for a task whose requests match those groups."""
    yield from _by_config(task)
    if task.requests:
        yield from _over_the_plugin(task, groups)
    else:
        yield from _without_a_block(task)


def assigned_in(text: str, variable: str) -> str | None:
    """What a template or a script last sets a variable to, outside comments."""
    lines = [line for line in text.splitlines() if not line.lstrip().startswith("#")]
    values = re.findall(rf"\b{variable}(?:[ \t]+=[ \t]*|=)({_VALUE})", "\n".join(lines))
    return str(values[-1]).strip("\"'") if values else None


def scripts_of(task: Task) -> str:
    return f"{task.file_templates}\n{task.config.command}"


def docker_gpus(task: Task) -> list[str]:
    """The value of each --gpus with which the task starts a container itself."""
    commands = _DOCKER_RUN.findall(scripts_of(task))
    return [value for command in commands for value in _GPUS_FLAG.findall(command)]


def _own_value(task: Task, variable: str) -> str | None:
    """What the task starts with, if no plugin sets the variable."""
    templated = assigned_in(task.env_templates, variable)
    return task.env.get(variable) if templated is None else templated


def _is_own_choice(value: str | None) -> bool:
    """Whether a variable's value names GPUs, other than by passing on what the plugin set."""
    return value is not None and value not in _NO_GPU and not _PLUGIN_VARIABLES.search(value)


def _remove(task: Task, what: str, problem: str) -> Finding:
    if task.requests:
        return Finding(problem, f"Remove {what}; choose GPUs by constraints.")
    return Finding(problem, f"Remove {what}, and {_ADD_BLOCK}.", changes=_BLOCK_CHANGES)


def _by_config(task: Task) -> Iterator[Finding]:
    if task.driver in CONTAINER_DRIVERS:
        if task.config.privileged:
            yield Finding(
                f"It is privileged and can open every device of its node, {_RISK}.",
                "Remove privileged = true; a GPU does not need it.",
                changes="It loses every other privilege too.",
            )
        if paths := some(filter(_GPU_NODE.fullmatch, task.config.devices)):
            yield _remove(task, "that", f"Its config passes in {paths} past Nomad, {_RISK}.")
    if task.driver == "raw_exec" and (
        own := some(filter(_FIXED_GPUS.fullmatch, docker_gpus(task)))
    ):
        fix = 'Pass --gpus "\\"$NOMAD_GPU_DOCKER_DEVICE\\""'
        problem = f"It starts a container with a --gpus of its own choice ({own}), {_RISK}."
        if task.requests:
            yield Finding(problem, f"{fix}.")
        else:
            yield Finding(problem, f"{fix}, and {_ADD_BLOCK}.", changes=_BLOCK_CHANGES)
    if task.driver == "raw_exec" and task.requests:
        runs = "\n".join(_DOCKER_RUN.findall(scripts_of(task)))
        if _is_own_choice(assigned_in(runs, NVIDIA_VARIABLE)):
            problem = f"It starts a container with an {NVIDIA_VARIABLE} of its own choice, {_RISK}."
            yield Finding(problem, f"Pass -e {NVIDIA_VARIABLE} with no value, to hand on its own.")


def _without_a_block(task: Task) -> Iterator[Finding]:
    visible = _own_value(task, NVIDIA_VARIABLE)
    if task.driver in CONTAINER_DRIVERS:
        if _is_own_choice(visible):
            problem = f"It sets {NVIDIA_VARIABLE} and has no device block, {_RISK}"
            if not task.config.runtime.startswith("nvidia"):
                problem += " wherever nvidia is the default runtime, and gets none elsewhere"
            yield _remove(task, "the variable", f"{problem}.")
        elif task.config.runtime.startswith("nvidia") and visible not in _NO_GPU:
            runtime = f'runtime = "{task.config.runtime}"'
            problem = f"It has {runtime} and no device block, {_RISK}: CUDA images ask for all."
            yield _remove(task, "runtime", problem)
        elif _is_own_choice(_own_value(task, CUDA_VARIABLE)) and not task.config.devices:
            problem = f"It sets {CUDA_VARIABLE} and has no device block, so Nomad gives it no GPU."
            yield _remove(task, "the variable", problem)
        return
    for variable in (CUDA_VARIABLE, NVIDIA_VARIABLE):
        values = (_own_value(task, variable), assigned_in(scripts_of(task), variable))
        if any(map(_is_own_choice, values)):
            effect = _RISK if task.driver in UNCONFINED_DRIVERS else "so Nomad gives it no GPU"
            problem = f"It sets {variable} and has no device block, {effect}."
            yield _remove(task, "the variable", problem)
            return


def _over_the_plugin(task: Task, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    nodes = some(group.node for group in groups if group.text("device_delivery") == "nodes")
    by_nodes = f'Under device_delivery = "nodes" on {nodes}'
    templated = assigned_in(task.env_templates, NVIDIA_VARIABLE)
    if templated is not None and not _PLUGIN_VARIABLES.search(templated):
        problem = f"It sets {NVIDIA_VARIABLE} in a template, which overrides the plugin"
        if task.driver in CONTAINER_DRIVERS:
            problem += ", so it may get no GPU" if templated in _NO_GPU else f", {_RISK}"
        yield _remove(task, "it", f"{problem}.")
    elif NVIDIA_VARIABLE in task.env and templated is None:
        problem = f"It sets {NVIDIA_VARIABLE} itself, and the plugin overrides that."
        if nodes:
            problem += f" {by_nodes}, the task's own value stands instead."
        if not nodes or task.env[NVIDIA_VARIABLE] not in _NO_GPU:
            yield _remove(task, "it", problem)
    elif nodes and task.driver in CONTAINER_DRIVERS and task.config.runtime.startswith("nvidia"):
        problem = f"It chooses the nvidia runtime itself. {by_nodes}, the image picks the GPUs"
        yield Finding(
            f"{problem}, {_RISK}.",
            "Remove runtime: Nomad sets it where the plugin uses it.",
            changes='With "nodes", the image or a volume must then bring the driver\'s libraries.',
        )
    yield from _own_cuda_devices(task, groups)


def _own_cuda_devices(task: Task, groups: Sequence[DeviceGroup]) -> Iterator[Finding]:
    """The warnings for a task's own CUDA_VISIBLE_DEVICES, which counts the GPUs it can open."""
    value = assigned_in(f"{task.env_templates}\n{scripts_of(task)}", CUDA_VARIABLE)
    if value is None and CUDA_VARIABLE in task.env:
        value = task.env[CUDA_VARIABLE]
        is_set = groups and all("cuda_visible_devices" in group.attributes for group in groups)
        if is_set and not is_confined(task.driver):
            problem = f"It sets {CUDA_VARIABLE} itself, and the plugin overrides that."
            yield _remove(task, "it", problem)
            return
        if _PLUGIN_VARIABLES.search(value):
            yield Finding(
                f"Nomad fills in an env block before the plugin's variables exist, so "
                f"{CUDA_VARIABLE} stays as it is written, and CUDA finds no GPU.",
                "Remove it; the plugin sets the variable for the tasks that need it.",
            )
            return
    if value is None or _PLUGIN_VARIABLES.search(value):
        return
    count = sum(request.count for request in task.requests)
    indexes = {int(each) for each in re.findall(r"\b\d{1,4}\b", value)}
    problem = f'It sets {CUDA_VARIABLE} to "{value[:60]}"'
    if value in _NO_GPU:
        yield _remove(task, "it", f"{problem}, which hides the GPUs that it holds.")
    elif not is_confined(task.driver):
        yield _remove(task, "it", f"{problem}, whichever GPUs it is given, {_RISK}.")
    elif re.fullmatch(r"[\d, ]+", value) and max(indexes, default=0) >= count:
        yield _remove(task, "it", f"{problem}, but its own GPUs are numbered from 0 inside it.")
