"""Taking GPUs out of service, and back."""

import time
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.core.records import Cordon, Observed
from nomad_gpu.core.requests import Run
from nomad_gpu.core.sharing.transition import old_holders
from nomad_gpu.errors import BusyError
from nomad_gpu.model import Device, Gpu
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.local_node import LocalNode


def cordon(store: Store, gpus: Sequence[Gpu], reason: str | None, drain: Run | None = None) -> None:
    """Places no new work on the GPUs. With no reason, an existing cordon keeps its own."""
    with store.edit_intent() as intent:
        for gpu in gpus:
            earlier = intent.cordons.get(gpu.uuid) or Cordon("no reason given", time.time())
            # From here on the cordon is the operator's, and outlasts an unfinished reset.
            reset = earlier.reset and replace(earlier.reset, own_cordon=False)
            intent.cordons[gpu.uuid] = replace(
                earlier, reason=reason or earlier.reason, reset=reset, drain=drain or earlier.drain
            )
    for gpu in gpus:
        reason = intent.cordons[gpu.uuid].reason
        store.history.record("cordon", f"GPU {gpu.index}", reason, gpu=gpu.uuid)


def uncordon(store: Store, gpus: Sequence[Gpu], everything: bool) -> list[Gpu]:
    """Lifts the cordons, and abandons unfinished work. Returns the GPUs that this changed."""
    with store.edit_intent() as intent:
        for gpu in gpus:
            reset = intent.cordons[gpu.uuid].reset if intent.is_resetting(gpu.uuid) else None
            if reset and reset.run and store.runs.is_alive(reset.run.id):
                raise BusyError(f"GPU {gpu.index} is being reset", fix="wait for that")
            if intent.is_changing(gpu.uuid):
                pid = intent.changes[gpu.uuid].pid
                cause = f"GPU {gpu.index} is being re-partitioned by pid {pid}"
                raise BusyError(cause, fix="wait for that")
        withdrawn = {*intent.cordons, *intent.changes}
        lifted = [gpu for gpu in gpus if gpu.uuid in withdrawn or (everything and intent.lost)]
        for gpu in gpus:
            intent.cordons.pop(gpu.uuid, None)
            intent.changes.pop(gpu.uuid, None)
        if everything:
            intent.lost = ""
    for gpu in lifted:
        store.history.record("uncordon", f"GPU {gpu.index}", "on request", gpu=gpu.uuid)
    return lifted


def end_waits_for_holders(
    local: LocalNode, observed: Observed, gpus: Sequence[Gpu]
) -> tuple[list[Gpu], dict[Device, list[str]]]:
    """Takes the operator's word that no job has an old grant, unless Nomad shows one that does.

    Returns the GPUs that this changed, and the allocations that other devices still wait for.
    """
    # `cleared` must have the plugin's own `outdated_since`, so the stored records are read.
    stored = local.store.read_observed().schemes
    waiting = {
        device: since
        for gpu in gpus
        for device in gpu.devices
        if device.uuid in stored and (since := stored[device.uuid].outdated_since)
    }
    if not waiting:
        return [], {}
    node = local.check_nomad_access(observed).node
    found = old_holders(observed, local.config, node.allocations() if node else [])
    holders = {
        device: sorted({str(allocation) for allocation, _ in found[device.uuid]})
        for device in waiting
        if device.uuid in found
    }
    opened = [device for device in waiting if device not in holders]
    with local.store.edit_intent() as intent:
        intent.cleared |= {device.uuid: waiting[device] for device in opened}
    for device in opened:
        local.store.history.record("uncordon", f"GPU {device.selector}", "new sharing, on request")
    return [device.gpu for device in opened], holders
