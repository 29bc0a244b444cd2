"""The node as the plugin would offer it now, for commands that only look."""

from dataclasses import dataclass

from nomad_gpu.core.inventory import Inventory, build_inventory
from nomad_gpu.core.records import Memory, State
from nomad_gpu.core.remarks import remarks
from nomad_gpu.errors import DriverError, StateError
from nomad_gpu.nvidia.scan import scan_once
from nomad_gpu.ops.site import Site


@dataclass(frozen=True)
class Overview:
    memory: Memory
    state: State
    inventory: Inventory
    problems: list[str]  # with the hardware
    warnings: list[str]


def overview(site: Site) -> Overview:
    config, scan, warnings = site.config, scan_once(), []
    try:
        memory, state, status = site.seen(scan), site.store.read_state(), site.store.read_status()
        warnings += site.store.warnings
    except StateError as error:
        memory, state, status = site.updated(Memory(), scan, State()), State(), None
        warnings.append(f"cordons are not shown: {error}")
    if scan.outage and not memory.cards:
        raise DriverError(scan.outage)
    problems = [f"GPU {index} cannot be read: {why}" for index, why in scan.failures.items()]
    problems += [scan.outage] if scan.outage else []
    warnings += remarks(memory.cards, config)
    if not config.enabled:
        warnings.append("the plugin offers nothing, because enabled = false")
    if status and status.api_problem:
        warnings.append(status.api_problem)
    warnings += [
        f"the re-partition of GPU {gpu.index} is unfinished; run `mig apply` again, or uncordon it"
        for gpu in memory.gpus
        if gpu.uuid in state.changes and state.changes[gpu.uuid].stalled
    ]
    return Overview(memory, state, build_inventory(memory, config, state), problems, warnings)
