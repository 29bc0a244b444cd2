"""Reads and clears this node's faults, for `health` and `health clear`."""

from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.core.offers.warnings import count_problems
from nomad_gpu.core.records import Observed
from nomad_gpu.model import Gpu
from nomad_gpu.state.store import CANNOT_STORE
from nomad_gpu.workflows.local_node import LocalNode


def present(local: LocalNode) -> tuple[Observed, list[str]]:
    """The known GPUs, and what is wrong with state_dir or with a GPU that has never been read."""
    observed, failures = local.current_gpus_and_failures()
    notes, status = local.store.warnings, local.store.read_status()
    if status and status.state_problem:
        notes = [str(status.state_problem.within(CANNOT_STORE))]
    known = {gpu.index for gpu in observed.listed}
    notes = notes + [f"GPU {i} cannot be read: {w}" for i, w in failures.items() if i not in known]
    return observed, [*notes, *map(str, count_problems(observed, local.config).values())]


def clear(local: LocalNode, observed: Observed, gpus: Sequence[Gpu]) -> Observed:
    """Forgets the faults, and a missing GPU altogether. Returns the picture afterwards."""
    if not local.store.read_status():
        # The faults are stored, so that the plugin finds those that this clears. Only the plugin
        # can tell how devices are held, so those records stay as it left them.
        stored = local.store.read_observed()
        local.store.write_observed(replace(observed, schemes=stored.schemes, names=stored.names))
    missing = [card.gpu.uuid for card in observed.cards if card.missing and card.gpu in gpus]
    with local.store.edit_intent() as intent:
        intent.cleared |= {
            fault.key: fault.since for gpu in gpus for fault in observed.health.of(gpu)
        }
        for uuid in missing:
            intent.forget(uuid)
    with local.store.stops.locked():  # so that no job is stopped for these faults from here on
        pass
    local.await_plugin()
    return local.current_gpus()
