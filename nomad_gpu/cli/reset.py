"""nomad-gpu reset"""

import click

from nomad_gpu.cli.context import Node, pass_node
from nomad_gpu.cli.options import gpus_argument, pace_from, pace_options
from nomad_gpu.cli.views.output import warn
from nomad_gpu.core.selection import ALL, select_known, words_of
from nomad_gpu.workflows import reset as workflow


@click.command()
@gpus_argument
@pace_options
@pass_node
def reset(
    node: Node, gpus: tuple[str, ...], deadline: float | None, force: bool, yes: bool
) -> None:
    """Drain a GPU (index, UUID or all), reset it, and put it back in service.

    It checks that the GPU answers cleanly afterwards, restores its MIG layout, and clears its
    faults. If this fails or is interrupted, running it again finishes the job.

    \b
    Example:
      nomad-gpu reset 2
    """
    pace = pace_from(node.config, deadline, force, yes)
    memory = node.site.known()
    chosen = select_known(memory, gpus)
    if ALL in words_of(gpus):
        usable = [gpu for gpu in memory.listed if gpu.uuid not in node.config.ignored_gpu_ids]
        chosen = usable or chosen
    workflow.reset(node.site, memory, chosen, pace)
    after = node.site.known()
    left = [(gpu, fault) for gpu in chosen for fault in after.health.of(gpu)]
    for gpu, fault in left:
        warn(f"GPU {gpu.index} still has this: {fault}")
    if left:
        raise SystemExit(1)
