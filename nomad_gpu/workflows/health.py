"""Looking at faults, and clearing them, from outside the plugin."""

from collections.abc import Sequence

from nomad_gpu.core.records import Memory
from nomad_gpu.errors import DriverError
from nomad_gpu.model import Gpu
from nomad_gpu.workflows.local_node import Site


def present(site: Site) -> tuple[Memory, list[str]]:
    """The known GPUs, and what is wrong with any that has never been read and so has no record."""
    if (status := site.store.read_status()) and (memory := site.store.read_memory()).cards:
        failures, notes = status.unreadable, site.store.warnings
    else:
        memory, scan = site.scan()
        notes = site.store.warnings
        if scan.outage and not memory.cards:
            raise DriverError(scan.outage)
        failures = {failure.index: failure.why for failure in scan.failures}
    known = {gpu.index for gpu in memory.listed}
    return memory, notes + [
        f"GPU {i} cannot be read: {why}" for i, why in failures.items() if i not in known
    ]


def clear(site: Site, memory: Memory, gpus: Sequence[Gpu]) -> Memory:
    """Forgets the faults, and a missing GPU altogether. Returns the picture afterwards."""
    if not site.store.read_status():
        site.store.write_memory(memory)  # so that the plugin finds the faults that this names
    missing = [card.gpu.uuid for card in memory.cards if card.missing and card.gpu in gpus]
    with site.store.edit() as state:
        state.cleared |= {fault.key: fault.since for gpu in gpus for fault in memory.health.of(gpu)}
        for uuid in missing:
            for records in (
                state.cordons,
                state.changes,
                state.layouts,
                state.resets,
                state.repairs,
            ):
                records.pop(uuid, None)
    site.await_plugin()
    return site.known()
