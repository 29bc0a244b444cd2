"""Ways in which a task that is placed still does not get the GPUs that its author expects."""

import re
from collections.abc import Iterator, Sequence

from nomad_gpu.core.explain.finding import Finding, some
from nomad_gpu.core.scheduling.cluster import Pool
from nomad_gpu.core.scheduling.job import Task
from nomad_gpu.core.scheduling.placement import matching

_VISIBLE = "NVIDIA_VISIBLE_DEVICES"


def pitfalls(task: Task, pools: Sequence[Pool]) -> Iterator[Finding]:
    if len(task.requests) > 1:
        yield Finding(
            f"It has {len(task.requests)} device blocks, and sees only the last one's GPUs.",
            "Use one block with a count, or a task for each block.",
        )
    if _in_template(task, _VISIBLE) or task.env.get(_VISIBLE, "void") not in ("", "void", "none"):
        yield _own_devices(task)
    fitting = [pool for request in task.requests for pool in matching(pools, request)]
    if task.driver in ("exec", "java") and (nodes := _without("device_nodes", fitting)):
        yield Finding(
            f"With the {task.driver} driver, it cannot open its GPU on {nodes}.",
            'Set device_delivery = "both" in the plugin\'s config there.',
        )
    confined = "CUDA_VISIBLE_DEVICES" in task.env or _in_template(task, "CUDA_VISIBLE_DEVICES")
    nodes = _without("cuda_visible_devices", fitting)
    if task.driver == "raw_exec" and nodes and not confined:
        yield Finding(
            f"With the raw_exec driver, it sees every card on {nodes}.",
            "Set set_cuda_visible_devices = true in the plugin's config there.",
        )


def _in_template(task: Task, variable: str) -> bool:
    return bool(re.search(rf"\b{variable}\s*=", task.env_templates))


def _own_devices(task: Task) -> Finding:
    if not task.requests:
        return Finding(
            f"It sets {_VISIBLE} and has no device block, so it can use other jobs' GPUs.",
            'Remove the variable, and add device "nvidia/gpu" to its resources.',
        )
    if _in_template(task, _VISIBLE):
        effect = "in a template, which overrides the plugin, so it can use other jobs' GPUs"
    else:
        effect = "itself, and the plugin overrides that"
    return Finding(f"It sets {_VISIBLE} {effect}.", "Remove it; choose GPUs by constraints.")


def _without(attribute: str, pools: Sequence[Pool]) -> str:
    """The names of the nodes that have a group without this attribute."""
    return some(pool.node for pool in pools if attribute not in pool.attributes)
