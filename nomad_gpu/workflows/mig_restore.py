"""Makes the last applied layouts again, after a reboot, a driver reload or a reset by hand."""

from contextlib import ExitStack, suppress
from dataclasses import replace

from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.mig.restore import applied_to
from nomad_gpu.core.records import AppliedLayout
from nomad_gpu.errors import DriverError, ModePendingError, StateError
from nomad_gpu.nvidia.reshape import rebuild, reshape
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.nvidia.session import Session
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.cordon import cordon
from nomad_gpu.workflows.execution import Execution


def restore(execution: Execution) -> dict[str, str]:
    """Makes the applied layouts again, and cordons a GPU on which that fails. It stops no job.

    One session does it all, and stays open to the end, so that no GPU is woken twice.
    """
    store = execution.local.store
    intent = store.read_intent()
    failures = {}
    with ExitStack() as stack:
        session = None
        with suppress(DriverError):  # each GPU then fails by itself, with its own reason
            session = stack.enter_context(open_only(execution.gpus))
        execution.hooks.before_touching()
        for card in execution.cards:
            try:
                if applied := applied_to(card, intent):
                    _restore_one(store, session, card, applied)
            except StateError as error:
                failures[card.name] = f"it was neither restored nor cordoned: {error}"
        execution.hooks.after_restoring()
    return failures


def _restore_one(
    store: Store, session: Session | None, card: KnownGpu, applied: AppliedLayout
) -> None:
    gpu, layout = card.gpu, applied.layout
    try:
        if session is None or session.is_closed or not rebuild(session, gpu, layout, _quietly):
            reshape(gpu, layout, (), _quietly)
    except DriverError as error:
        if isinstance(error, ModePendingError) and applied.is_inherited and gpu.is_ampere:
            with store.edit_intent() as intent:  # it is made once a reset has turned MIG on
                intent.layouts[gpu.uuid] = replace(applied, is_inherited=False)
            return
        reason = f"could not restore {describe(layout)}: {error}"
        cordon(store, [gpu], reason)
        store.history.record("layout-failed", f"GPU {gpu.index}", reason, gpu=gpu.uuid)
        with store.edit_intent() as intent:
            intent.layouts.pop(gpu.uuid, None)
    else:
        cause = "a reset" if card.emptied else "a reboot or driver reload"
        cause = "a change of card" if applied.is_inherited else cause
        reason = f"made {describe(layout)} again after {cause}"
        store.history.record("restore", f"GPU {gpu.index}", reason, gpu=gpu.uuid)


def _quietly(step: str) -> None:
    """Reports nothing: the history gets one entry for the whole restore, and none for its steps."""
