"""Taking GPUs out of service, and back."""

import time
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.core.records import Cordon
from nomad_gpu.errors import BusyError
from nomad_gpu.model import Gpu
from nomad_gpu.state.store import Store


def cordon(store: Store, gpus: Sequence[Gpu], reason: str | None) -> None:
    """With no reason, an existing cordon keeps its own."""
    with store.edit_intent() as intent:
        for gpu in gpus:
            earlier = intent.cordons.get(gpu.uuid) or Cordon("no reason given", time.time())
            # From here on the cordon is the operator's, and outlasts an unfinished reset.
            reset = earlier.reset and replace(earlier.reset, own_cordon=False)
            intent.cordons[gpu.uuid] = replace(
                earlier, reason=reason or earlier.reason, reset=reset
            )
    for gpu in gpus:
        reason = intent.cordons[gpu.uuid].reason
        store.history.record("cordon", f"GPU {gpu.index}", reason, gpu=gpu.uuid)


def _has_running_change(store: Store) -> bool:
    try:
        with store.repartitioning():
            return False
    except BusyError:
        return True


def uncordon(store: Store, gpus: Sequence[Gpu], everything: bool) -> list[Gpu]:
    """Also abandons an unfinished re-partition or reset. Returns the GPUs that this changed."""
    with store.edit_intent() as intent:
        for gpu in gpus:
            if intent.is_resetting(gpu.uuid) and _has_running_change(store):
                raise BusyError(f"GPU {gpu.index} is being reset; wait for that")
            if (change := intent.changes.get(gpu.uuid)) and not change.stalled:
                raise BusyError(
                    f"GPU {gpu.index} is being re-partitioned by pid {change.pid}; wait for that"
                )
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
