"""Resets GPUs: drain, close, `nvidia-smi -r`, check, restore the MIG layout, return to service.

The GPU's cordon carries the layout to restore, from the first step to the last. So a run that fails
or is killed leaves the GPU out of service, and another run finishes the work.
"""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from nomad_gpu.core.cordons import BEING_RESET, after_reset
from nomad_gpu.core.health.faults import OUTLAST_A_RESET
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.mig.restore import layout_after_reset
from nomad_gpu.core.records import Cordon, Intent, LogPosition, PendingReset, Reset
from nomad_gpu.errors import DriverError, NomadGpuError, OverdueError, RefusedError
from nomad_gpu.model import Gpu
from nomad_gpu.nvidia import driver_files, open_gpus, smi
from nomad_gpu.nvidia.kernel_log import KernelLog
from nomad_gpu.nvidia.reshape import reshape
from nomad_gpu.workflows import reset_checks as checks
from nomad_gpu.workflows.drain import empty
from nomad_gpu.workflows.execution import Execution, names_of
from nomad_gpu.workflows.local_node import LocalNode


def reset(execution: Execution) -> dict[str, str]:
    local, request, observed = execution.local, execution.request, execution.observed
    cards, gpus = execution.cards, execution.gpus
    checks.require_possible(cards)
    nomad = execution.nomad_access()
    users = nomad.users_of(observed.uuids_of(gpus))
    if not request.force:
        checks.require_unblocked(local, cards, users)
    execution.confirm_emptying(nomad, users)
    _begin(execution)
    try:
        empty(execution, nomad, f"resetting {names_of(gpus)}")
    except OverdueError:
        raise  # the GPUs stay cordoned, for another run to go on with
    except BaseException:
        _call_off(local, gpus)
        raise
    try:
        _note_layouts(local, cards)
        execution.hooks.before_touching()
        return _reset_and_return(execution)
    except KeyboardInterrupt:
        local.report(f"The reset of {names_of(gpus)} is unfinished; run this again")
        raise


def _begin(execution: Execution) -> None:
    """Cordons the GPUs for this run, which takes over from one that was not finished."""
    with execution.local.store.edit_intent() as intent:
        for gpu in execution.gpus:
            earlier = intent.cordons.get(gpu.uuid)
            cordon = earlier or Cordon(BEING_RESET, time.time())
            pending = cordon.reset or PendingReset(None, own_cordon=earlier is None)
            intent.cordons[gpu.uuid] = replace(
                cordon,
                reason=BEING_RESET if pending.own_cordon else cordon.reason,
                reset=replace(pending, failed=False, run=execution.run),
            )
    execution.local.report(f"Cordoned {names_of(execution.gpus)}")


def _note_layouts(local: LocalNode, cards: Sequence[KnownGpu]) -> None:
    """Stores the layouts to restore.

    Each GPU is read afresh, since the record of a drained one does not follow its changes.
    """
    fresh = [checks.read_if_sound(card) for card in cards]
    with local.store.edit_intent() as intent:
        for card, gpu in zip(cards, fresh, strict=True):
            cordon = intent.cordons.get(card.gpu.uuid)
            if cordon is None or cordon.reset is None:
                raise RefusedError(f"{card.name} was uncordoned meanwhile, so it was not reset")
            layout = layout_after_reset(card.gpu, gpu, cordon.reset.layout, intent)
            intent.cordons[card.gpu.uuid] = replace(
                cordon, reset=replace(cordon.reset, layout=layout)
            )


def _call_off(local: LocalNode, gpus: Sequence[Gpu]) -> None:
    """Undoes `_begin` on each GPU that was not drained yet, since none has been touched."""
    with local.store.edit_intent() as intent:
        for gpu in gpus:
            if (cordon := intent.cordons.get(gpu.uuid)) and not cordon.released:
                _end_pending(intent, gpu)


def _end_pending(intent: Intent, gpu: Gpu) -> None:
    cordon = intent.cordons.pop(gpu.uuid, None)
    if cordon and (left := after_reset(cordon)):
        intent.cordons[gpu.uuid] = left


def _reset_and_return(execution: Execution) -> dict[str, str]:
    """Resets and checks the GPUs. Returns a message for each that stays out of service."""
    local, observed, cards = execution.local, execution.observed, execution.cards
    for card in cards:
        open_gpus.await_our_sessions(card.gpu)
    local.report(f"Resetting {names_of([card.gpu for card in cards])}")
    failures = {}
    with closing(KernelLog()) as log:
        log.read()
        refusals = _run_smi([card.gpu for card in cards])
        during, after = log.read(), []
        done = Reset(time.time(), LogPosition(driver_files.epoch().boot, log.last_number))
        for card in cards:
            try:
                if refusal := refusals.get(card.gpu.uuid):
                    raise DriverError(f"{refusal}{checks.blockers(card.gpu)}")
                checks.require_clean_answers(card)
                _restore(local, card.gpu)
                after += log.read()
                checks.require_no_xids(card, observed, during, after, local.config.health)
            except NomadGpuError as error:
                failures[card.name] = _failed(local, card.gpu, str(error))
            else:
                _finish(execution, card.gpu, done)
    return failures


def _run_smi(gpus: Sequence[Gpu]) -> dict[str, str]:
    """Why each GPU could not be reset, by UUID. If they fail together, each is tried alone."""
    try:
        smi.reset(gpus)
    except DriverError as error:
        if len(gpus) == 1:
            return {gpus[0].uuid: str(error)}
        return {uuid: why for gpu in gpus for uuid, why in _run_smi([gpu]).items()}
    return {}


def _restore(local: LocalNode, gpu: Gpu) -> None:
    cordon = local.store.read_intent().cordons.get(gpu.uuid)
    if cordon and cordon.reset and (layout := cordon.reset.layout):
        try:
            reshape(gpu, layout, (), local.report)
        except DriverError as error:
            raise DriverError(f"{describe(layout)} could not be restored: {error}") from None


def _finish(execution: Execution, gpu: Gpu, done: Reset) -> None:
    local = execution.local
    with local.store.edit_intent() as intent:
        intent.resets[gpu.uuid] = done
        _end_pending(intent, gpu)
    evidence = {"gpu": gpu.uuid, "asked_by": execution.request.source.value}
    local.store.history.record("reset", f"GPU {gpu.index}", "it answers cleanly", **evidence)
    if cordon := intent.cordons.get(gpu.uuid):
        local.report(
            f"GPU {gpu.index} was reset, and keeps its earlier cordon ({cordon.why}). "
            f"To put it back in service: nomad-gpu uncordon {gpu.index}"
        )
    elif gpu.uuid in intent.changes:
        local.report(
            f"GPU {gpu.index} was reset. Run `mig apply` again to finish its re-partition."
        )
    elif any(fault.signal in OUTLAST_A_RESET for fault in execution.observed.health.of(gpu)):
        local.report(
            f"GPU {gpu.index} was reset. It returns to service once its NVLinks work, "
            "which can take a minute."
        )
    else:
        local.report(f"GPU {gpu.index} was reset, and is back in service.")


def _failed(local: LocalNode, gpu: Gpu, cause: str) -> str:
    """Leaves the GPU drained, with the cause as the reason. Returns the message."""
    with local.store.edit_intent() as intent:
        cordon = intent.cordons.get(gpu.uuid)
        if cordon and cordon.reset and cordon.reset.own_cordon:
            reason, pending = f"its reset failed: {cause}", replace(cordon.reset, failed=True)
            intent.cordons[gpu.uuid] = replace(cordon, reason=reason, reset=pending)
    local.store.history.record("reset-failed", f"GPU {gpu.index}", cause, gpu=gpu.uuid)
    return (
        f"{cause}. It stays drained until `nomad-gpu reset {gpu.index}` "
        "succeeds, or it is uncordoned"
    )
