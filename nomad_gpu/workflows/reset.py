"""Resets GPUs: drain, close, `nvidia-smi -r`, check, restore the MIG layout, return to service.

The GPU's cordon carries the layout to restore, from the first step to the last. So a run that fails
or is killed leaves the GPU out of service, and running it again finishes the work.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace

from nomad_gpu.core.known_gpus import Card
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.mig.restore import layout_after_reset
from nomad_gpu.core.records import Cordon, LogPosition, Memory, PendingReset, Reset, State
from nomad_gpu.errors import DriverError, NomadGpuError, RefusedError
from nomad_gpu.model import Gpu
from nomad_gpu.nvidia import driver_files, smi
from nomad_gpu.nvidia.kernel_log import KernelLog
from nomad_gpu.nvidia.reshape import reshape
from nomad_gpu.workflows import reset_checks as checks
from nomad_gpu.workflows.drain import Pace, empty, names_of, reach, users_on
from nomad_gpu.workflows.local_node import Site

_REASON = "being reset"


def reset(
    site: Site,
    memory: Memory,
    gpus: Sequence[Gpu],
    pace: Pace,
    before_touching: Callable[[], None] = lambda: None,
) -> None:
    """An error from before the call of `before_touching` has left the GPUs as they were."""
    cards = [card for card in memory.cards if card.gpu.uuid in {gpu.uuid for gpu in gpus}]
    checks.require_possible(cards)
    with site.store.repartitioning():
        nomad = reach(site, memory)
        nomad.require_all(pace.force)
        users = users_on(nomad, memory, gpus)
        if not pace.force:
            checks.require_unblocked(site, cards, users)
        if stoppable := [each for each in users if each.stoppable]:
            pace.confirm(stoppable)
        _begin(site, gpus)
        try:
            empty(site, nomad, memory, gpus, f"resetting {names_of(gpus)}", pace)
        except BaseException:
            _call_off(site, gpus)
            raise
        try:
            _note_layouts(site, cards)
            before_touching()
            failures = _reset_and_return(site, memory, cards)
        except KeyboardInterrupt:
            site.report(f"The reset of {names_of(gpus)} is unfinished; run this again")
            raise
    site.await_plugin()
    if failures:
        raise RefusedError("\n".join(failures))


def _begin(site: Site, gpus: Sequence[Gpu]) -> None:
    with site.store.edit() as state:
        for gpu in gpus:
            cordon = state.cordons.get(gpu.uuid)
            if cordon is None or cordon.reset is None:
                pending = PendingReset(None, own_cordon=cordon is None)
                cordon = replace(cordon or Cordon(_REASON, time.time()), reset=pending)
            elif cordon.reset.own_cordon:
                cordon = replace(cordon, reason=_REASON, reset=replace(cordon.reset, failed=False))
            state.cordons[gpu.uuid] = cordon
    site.report(f"Cordoned {names_of(gpus)}")


def _note_layouts(site: Site, cards: Sequence[Card]) -> None:
    """Each GPU is read afresh, since the record of a drained one does not follow its changes."""
    fresh = [checks.read_if_sound(card) for card in cards]
    with site.store.edit() as state:
        for card, gpu in zip(cards, fresh, strict=True):
            cordon = state.cordons.get(card.gpu.uuid)
            if cordon is None or cordon.reset is None:
                raise RefusedError(f"{card.name} was uncordoned meanwhile, so it was not reset")
            layout = layout_after_reset(card.gpu, gpu, cordon.reset.layout, state)
            state.cordons[card.gpu.uuid] = replace(
                cordon, reset=replace(cordon.reset, layout=layout)
            )


def _call_off(site: Site, gpus: Sequence[Gpu]) -> None:
    """No GPU was touched, so one that was not drained yet goes back to how it was."""
    with site.store.edit() as state:
        for gpu in gpus:
            if (cordon := state.cordons.get(gpu.uuid)) and not cordon.released:
                _end_pending(state, gpu)


def _end_pending(state: State, gpu: Gpu) -> None:
    """An operator's cordon stays, but no longer keeps the GPU closed."""
    cordon = state.cordons.pop(gpu.uuid, None)
    if cordon and not (cordon.reset and cordon.reset.own_cordon):
        state.cordons[gpu.uuid] = replace(cordon, reset=None, released=False)


def _reset_and_return(site: Site, memory: Memory, cards: Sequence[Card]) -> list[str]:
    """Returns a message for each GPU that stays out of service."""
    for card in cards:
        driver_files.await_our_sessions(card.gpu)
    site.report(f"Resetting {names_of([card.gpu for card in cards])}")
    failures = []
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
                _restore(site, card.gpu)
                after += log.read()
                checks.require_no_xids(card, memory, during, after, site.config.health)
            except NomadGpuError as error:
                failures.append(_failed(site, card.gpu, str(error)))
            else:
                _finish(site, card.gpu, done)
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


def _restore(site: Site, gpu: Gpu) -> None:
    cordon = site.store.read_state().cordons.get(gpu.uuid)
    if cordon and cordon.reset and (layout := cordon.reset.layout):
        try:
            reshape(gpu, layout, (), site.report)
        except DriverError as error:
            raise DriverError(f"{describe(layout)} could not be restored: {error}") from None


def _finish(site: Site, gpu: Gpu, done: Reset) -> None:
    with site.store.edit() as state:
        state.resets[gpu.uuid] = done
        _end_pending(state, gpu)
    site.store.history.record("reset", f"GPU {gpu.index}", "it answers cleanly", gpu=gpu.uuid)
    if cordon := state.cordons.get(gpu.uuid):
        site.report(
            f"GPU {gpu.index} was reset, and keeps its earlier cordon ({cordon.reason}). "
            f"To put it back in service: nomad-gpu uncordon {gpu.index}"
        )
    elif gpu.uuid in state.changes:
        site.report(f"GPU {gpu.index} was reset. Run `mig apply` again to finish its re-partition.")
    else:
        site.report(f"GPU {gpu.index} was reset, and is back in service.")


def _failed(site: Site, gpu: Gpu, cause: str) -> str:
    """Leaves the GPU drained, with the cause as the reason. Returns the message."""
    with site.store.edit() as state:
        cordon = state.cordons.get(gpu.uuid)
        if cordon and cordon.reset and cordon.reset.own_cordon:
            reason, pending = f"its reset failed: {cause}", replace(cordon.reset, failed=True)
            state.cordons[gpu.uuid] = replace(cordon, reason=reason, reset=pending)
    site.store.history.record("reset-failed", f"GPU {gpu.index}", cause, gpu=gpu.uuid)
    return (
        f"GPU {gpu.index}: {cause}. It stays drained until `nomad-gpu reset {gpu.index}` "
        "succeeds, or it is uncordoned"
    )
