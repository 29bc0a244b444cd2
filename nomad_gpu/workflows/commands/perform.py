"""Carries a command out on this node, and reports what came of it for each GPU."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from nomad_gpu.cluster.remote.commands import Action
from nomad_gpu.cluster.remote.previews import GpuName, Outcome
from nomad_gpu.core.cordons import NO_REASON
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.records import Cordon, Observed
from nomad_gpu.core.requests import Operation, Request, Source
from nomad_gpu.core.selection import ALL, words_of
from nomad_gpu.errors import RefusedError, StateError
from nomad_gpu.model import Device, Gpu
from nomad_gpu.text import plural
from nomad_gpu.workflows import cordon, health, runner
from nomad_gpu.workflows.commands.selection import Selection, deadline_of
from nomad_gpu.workflows.execution import Hooks, names_of
from nomad_gpu.workflows.local_node import LocalNode


def perform(
    local: LocalNode, selection: Selection, source: Source, hooks: Hooks, outcome: Outcome
) -> None:
    """Fills `outcome` in, also if it raises."""
    action = selection.command.action
    with noting_changes(local, selection.gpus, outcome):
        if action in _EDITS:
            _EDITS[action](local, selection)
            return
        earlier = local.store.read_intent().cordons
        runner.run(local, _request(local, selection, source), selection.observed, hooks)
        if action is Action.DRAIN:
            _report_drained(local, selection, earlier)
        elif action is Action.RESET:
            _require_no_faults(local.current_gpus(), selection.gpus)


@contextmanager
def noting_changes(local: LocalNode, gpus: list[Gpu], outcome: Outcome) -> Iterator[None]:
    """Notes the GPUs, and whether they stand differently afterwards or the history has grown."""
    outcome.gpus += [GpuName(gpu.index, gpu.uuid) for gpu in gpus]
    before = local.store.history.written, _standing(local, gpus)
    try:
        yield
    finally:
        with suppress(StateError):
            outcome.changed |= (local.store.history.written, _standing(local, gpus)) != before


def _standing(local: LocalNode, gpus: list[Gpu]) -> object:
    intent, uuids = local.store.read_intent(), {gpu.uuid for gpu in gpus}
    cordons = {
        uuid: (set(each.reasons), each.released, each.reset and each.reset.own_cordon)
        for uuid, each in intent.cordons.items()
        if uuid in uuids
    }
    return cordons, uuids & intent.changes.keys(), intent.cleared, intent.lost


def _cordon(local: LocalNode, selection: Selection) -> None:
    cordon.cordon(local.store, selection.gpus, selection.command.reason)
    _await_plugin(local)
    for gpu in selection.gpus:
        local.report(f"Cordoned GPU {gpu.index}. The servers will know within about 10 s.")


def _uncordon(local: LocalNode, selection: Selection) -> None:
    observed, chosen, reason = selection.observed, selection.gpus, selection.command.reason
    earlier = local.store.read_intent().cordons
    holders: dict[Device, list[str]] = {}
    if reason:
        lifted = cordon.uncordon_by_reason(local.store, chosen, reason)
    else:
        lifted = cordon.uncordon(local.store, chosen, ALL in words_of(selection.command.gpus))
        opened, holders = cordon.end_waits_for_holders(local, observed, chosen)
        lifted = dict.fromkeys(opened, "waiting for jobs from before a change") | lifted
    _await_plugin(local)
    left = local.store.read_intent().cordons
    for gpu in chosen:
        local.report(_after_uncordon(gpu, lifted.get(gpu), left.get(gpu.uuid)))
        old = None if gpu.uuid in left else earlier.get(gpu.uuid)
        if old and old.reset and old.reset.layout:
            local.warn(
                f"the reset of GPU {gpu.index} was unfinished. If its instances are missing, run "
                f"`nomad-gpu mig apply --gpu {gpu.index} --layout {describe(old.reset.layout)}`"
            )
        for fault in observed.health.of(gpu):
            local.warn(f"GPU {gpu.index} has a fault on record: {fault}. See `nomad-gpu health`")
    if reason and not lifted:
        local.warn(f'nothing has exactly the reason "{reason}", so nothing was lifted')
    for device, names in holders.items():
        local.warn(f"GPU {device.selector} still waits for {', '.join(names)} to end")
    for stop in local.store.stops.unconfirmed():
        local.warn(
            f"Nomad has not answered an earlier stop of {stop.subject}, which may yet take effect"
        )


def _after_uncordon(gpu: Gpu, lifted: str | None, left: Cordon | None) -> str:
    if left and lifted:
        return f"GPU {gpu.index} stays cordoned ({left.why}). Lifted: {lifted}"
    if left:
        return f"GPU {gpu.index} stays cordoned ({left.why})."
    if lifted == NO_REASON:
        return f"Uncordoned GPU {gpu.index}."
    if lifted:
        return f"Uncordoned GPU {gpu.index}. Lifted: {lifted}"
    return f"GPU {gpu.index} was not cordoned."


def _await_plugin(local: LocalNode) -> None:
    if not local.await_plugin():
        local.warn(
            f"no plugin is running with state_dir {local.store.folder}; this is stored, "
            "and applies once one starts"
        )


def _clear(local: LocalNode, selection: Selection) -> None:
    after = health.clear(local, selection.observed, selection.gpus)
    for gpu in selection.gpus:
        had, left = selection.observed.health.of(gpu), after.health.of(gpu)
        if left and local.store.read_intent().is_released(gpu.uuid):
            local.warn(f"GPU {gpu.index} is drained, and is read again only after uncordon")
        if gpu.uuid not in {each.uuid for each in after.gpus}:
            local.report(f"Forgot {gpu.uuid}, which is missing.")
        elif had and not left:
            local.report(f"Cleared {plural(len(had), 'fault')} of GPU {gpu.index}.")
        elif not left:
            local.report(f"GPU {gpu.index} had no fault.")
    _require_no_faults(after, selection.gpus)


def _require_no_faults(after: Observed, gpus: list[Gpu]) -> None:
    left = [f"GPU {gpu.index} still has this: {f}" for gpu in gpus for f in after.health.of(gpu)]
    if left:
        raise RefusedError("\n".join(left))


def _report_drained(local: LocalNode, selection: Selection, earlier: dict[str, Cordon]) -> None:
    chosen, reason = selection.gpus, selection.command.reason
    what = "the driver" if all(gpu in chosen for gpu in selection.observed.listed) else "it"
    indexes = " ".join(str(gpu.index) for gpu in chosen)
    local.report(f"Drained GPU {indexes}; the plugin no longer holds {what}.")
    for gpu in chosen:
        reasons = earlier[gpu.uuid].reasons if gpu.uuid in earlier else []
        if others := "; ".join(each for each in reasons if each != reason):
            local.report(f"{names_of([gpu])} also keeps its earlier cordon ({others}).")
    only = f" --reason {shlex.quote(reason)}" if reason else ""
    local.report(f"To put it back in service: nomad-gpu uncordon {indexes}{only}")


def _request(local: LocalNode, selection: Selection, source: Source) -> Request:
    command = selection.command
    deadline = deadline_of(local, command, selection.observed)
    return Request(
        _OPERATIONS[command.action],
        tuple(gpu.uuid for gpu in selection.gpus),
        source,
        may_stop=True,
        seconds=deadline.seconds,
        stops_at_deadline=deadline.is_chosen,
        force=command.force,
        reason=command.reason,
        layouts=selection.layouts,
    )


_EDITS = {Action.CORDON: _cordon, Action.UNCORDON: _uncordon, Action.CLEAR: _clear}
_OPERATIONS = {
    Action.DRAIN: Operation.DRAIN,
    Action.RESET: Operation.RESET,
    Action.APPLY: Operation.REPARTITION,
}
