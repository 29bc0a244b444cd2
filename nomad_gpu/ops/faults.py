"""Looking at faults, and clearing them, from outside the plugin."""

from collections.abc import Sequence

from nomad_gpu.core.records import Memory
from nomad_gpu.errors import DriverError
from nomad_gpu.model import Gpu
from nomad_gpu.nvidia.scan import scan_once
from nomad_gpu.ops.site import Site


def present(site: Site) -> tuple[Memory, list[str]]:
    """Also what is wrong with any GPU that has never been readable, and so has no record."""
    if (status := site.store.read_status()) and (memory := site.store.read_memory()).cards:
        failures, notes = status.unreadable, site.store.warnings
    else:
        memory = site.seen(scan := scan_once())
        if scan.outage and not memory.cards:
            raise DriverError(scan.outage)
        failures, notes = dict(scan.failures), site.store.warnings
    known = {gpu.index for gpu in memory.gpus}
    return memory, notes + [
        f"GPU {i} cannot be read: {why}" for i, why in failures.items() if i not in known
    ]


def clear(site: Site, memory: Memory, gpus: Sequence[Gpu]) -> Memory:
    """Returns the picture afterwards."""
    if not site.store.read_status():
        site.store.write_memory(memory)  # so that the plugin finds the faults that this names
    with site.store.edit() as state:
        state.cleared |= {fault.key: fault.since for gpu in gpus for fault in memory.health.of(gpu)}
    site.await_plugin()
    return site.known()
