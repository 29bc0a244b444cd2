"""Cordons GPUs and lifts cordons, by editing the stored intent."""

import time
from collections.abc import Callable, Sequence

from nomad_gpu.core import cordons
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.records import Cordon, Intent, Observed
from nomad_gpu.core.requests import Run
from nomad_gpu.core.sharing.transition import old_holders
from nomad_gpu.errors import BusyError
from nomad_gpu.model import Device, Gpu
from nomad_gpu.state.store import Store
from nomad_gpu.waiting import SHORT_OUTAGE
from nomad_gpu.workflows.local_node import LocalNode


def cordon(store: Store, gpus: Sequence[Gpu], reason: str | None) -> None:
    """Places no new work on the GPUs. An existing cordon keeps its reasons too."""
    _set(store, gpus, lambda earlier: cordons.cordoned(earlier, reason, time.time()))


def cordon_for_drain(store: Store, gpus: Sequence[Gpu], drain: Run) -> None:
    _set(store, gpus, lambda earlier: cordons.drained(earlier, drain, time.time()))


def _set(store: Store, gpus: Sequence[Gpu], change: Callable[[Cordon | None], Cordon]) -> None:
    """Changes each GPU's cordon. Only one that gains a reason or a drain goes in the history."""
    with store.edit_intent() as intent:
        earlier = dict(intent.cordons)
        for gpu in gpus:
            intent.cordons[gpu.uuid] = change(earlier.get(gpu.uuid))
    for gpu in gpus:
        old, new = earlier.get(gpu.uuid), intent.cordons[gpu.uuid]
        if (
            old is None
            or set(old.reasons) != set(new.reasons)
            or old.drained_for != new.drained_for
        ):
            store.history.record("cordon", f"GPU {gpu.index}", new.why, gpu=gpu.uuid)


def uncordon(store: Store, gpus: Sequence[Gpu], everything: bool) -> dict[Gpu, str]:
    """Lifts the cordons, and abandons unfinished work. Returns what was lifted from each GPU."""
    lifted = {}
    with store.on_demand_lock(), store.edit_intent() as intent:
        for gpu in gpus:
            require_at_rest(store, intent, gpu)
            reasons = [intent.lost] if everything and intent.lost else []
            if old := intent.cordons.pop(gpu.uuid, None):
                reasons.append(old.why)
            if change := intent.changes.pop(gpu.uuid, None):
                reasons.append(f"unfinished re-partition to {describe(change.target)}")
            if reasons:
                lifted[gpu] = "; ".join(reasons)
        if everything:
            intent.lost = ""
    return _recorded(store, lifted)


def uncordon_by_reason(store: Store, gpus: Sequence[Gpu], reason: str) -> dict[Gpu, str]:
    """Lifts only the cordons and drains that have this very reason."""
    lifted = {}
    with store.on_demand_lock(), store.edit_intent() as intent:
        for gpu in gpus:
            if gpu.uuid in intent.cordons and reason in intent.cordons[gpu.uuid].reasons:
                require_at_rest(store, intent, gpu)
                if left := cordons.without_reason(intent.cordons.pop(gpu.uuid), reason):
                    intent.cordons[gpu.uuid] = left
                lifted[gpu] = reason
    return _recorded(store, lifted)


def require_at_rest(store: Store, intent: Intent, gpu: Gpu) -> None:
    reset = intent.cordons[gpu.uuid].reset if intent.is_resetting(gpu.uuid) else None
    if reset and reset.run and store.runs.is_alive(reset.run.id):
        raise BusyError(f"GPU {gpu.index} is being reset", fix="wait for that")
    if intent.is_changing(gpu.uuid) and not intent.changes[gpu.uuid].is_on_demand:
        cause = f"GPU {gpu.index} is being re-partitioned by pid {intent.changes[gpu.uuid].pid}"
        raise BusyError(cause, fix="wait for that")


def _recorded(store: Store, lifted: dict[Gpu, str]) -> dict[Gpu, str]:
    """Writes the history, once no stop that was decided on under the old intent can be sent."""
    with store.stops.locked():
        for gpu, what in lifted.items():
            evidence = {"gpu": gpu.uuid, "lifted": what}
            store.history.record("uncordon", f"GPU {gpu.index}", "on request", **evidence)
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
    allocations = local.check_nomad_access(observed, SHORT_OUTAGE).holders()
    found = old_holders(observed, local.config, allocations)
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
