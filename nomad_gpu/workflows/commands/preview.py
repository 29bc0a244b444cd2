"""Works out what a command would do on this node, and whether it is done already."""

from dataclasses import replace
from functools import partial

from nomad_gpu.cluster.remote.commands import Action, Command
from nomad_gpu.cluster.remote.previews import GpuName, MigTable, Preview, moves_of
from nomad_gpu.core import cordons
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.records import Intent
from nomad_gpu.errors import RefusedError
from nomad_gpu.waiting import SHORT_OUTAGE
from nomad_gpu.workflows import reset_checks
from nomad_gpu.workflows.cluster.forecaster import of_a_drain, require_leave_to_stop
from nomad_gpu.workflows.commands.selection import (
    Selection,
    choose_layouts,
    deadline_of,
    select_gpus,
)
from nomad_gpu.workflows.cordon import require_at_rest
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.mig_plan import GpuPlan, make_plan, read_tables


def preview(local: LocalNode, command: Command, seconds: float = SHORT_OUTAGE) -> Preview:
    """What a command would do here. Transient errors from Nomad are borne for `seconds`."""
    if command.action not in (Action.CORDON, Action.CLEAR):  # which no change is in the way of
        local.await_change_on_demand()
    return replace(_preview(local, command, seconds), spares_work=True)


def _preview(local: LocalNode, command: Command, seconds: float) -> Preview:
    # These two read the GPUs anyway, and choose among what they find.
    if command.action is Action.APPLY:
        return _apply(local, command, seconds)
    if command.action is Action.PROFILES:
        return _profiles(local, command)
    selection = select_gpus(local, command)
    if command.action is Action.DRAIN:
        return _drain(local, selection, seconds)
    if command.action is Action.RESET:
        return _reset(local, selection, seconds)
    return Preview(selection.names, is_done=_is_done(local, selection))


def _is_done(local: LocalNode, selection: Selection) -> bool:
    """Whether a command that moves no allocation would change nothing."""
    command, gpus = selection.command, selection.gpus
    if command.action is Action.CLEAR:
        return not any(selection.observed.health.of(gpu) for gpu in gpus)
    if command.action is Action.CORDON:
        present = local.store.read_intent().cordons
        return all(cordons.covers(present.get(gpu.uuid), command.reason) for gpu in gpus)
    return _has_nothing_to_lift(local, selection)


def _has_nothing_to_lift(local: LocalNode, selection: Selection) -> bool:
    intent, reason = local.store.read_intent(), selection.command.reason
    present = {g: intent.cordons[g.uuid] for g in selection.gpus if g.uuid in intent.cordons}
    meant = [g for g in present if reason in present[g].reasons] if reason else selection.gpus
    for gpu in meant:
        require_at_rest(local.store, intent, gpu)
    if reason and not meant:
        for gpu, cordon in present.items():
            local.warn(f'GPU {gpu.index} stays cordoned ({cordon.why}): that is not "{reason}"')
    if reason:
        return not meant
    devices, schemes = selection.observed.uuids_of(selection.gpus), selection.observed.schemes
    waits = any(schemes[uuid].outdated_since for uuid in devices & schemes.keys())
    return not (present or intent.lost or waits or any(gpu.uuid in intent.changes for gpu in meant))


def _drain(local: LocalNode, selection: Selection, seconds: float) -> Preview:
    result, _ = _emptying(local, selection, seconds)
    present, reason = local.store.read_intent().cordons, selection.command.reason
    drained = [cordons.is_drained_for(present.get(gpu.uuid), reason) for gpu in selection.gpus]
    return replace(result, is_done=all(drained) and not (result.moves or result.nomad_problem))


def _reset(local: LocalNode, selection: Selection, seconds: float) -> Preview:
    cards = [card for card in selection.observed.cards if card.gpu in selection.gpus]
    reset_checks.require_possible(cards)
    if obstacle := _other_change(local, local.store.read_intent()):
        return Preview(selection.names, obstacle=obstacle)
    result, users = _emptying(local, selection, seconds)
    if not (selection.command.force or result.obstacle):
        reset_checks.require_unblocked(local, cards, users)
    return result


def _emptying(
    local: LocalNode, selection: Selection, seconds: float
) -> tuple[Preview, list[Allocation]]:
    """What moving all work off the GPUs would do, and the allocations that are on them."""
    nomad = local.check_nomad_access(selection.observed, seconds)
    devices = selection.observed.uuids_of(selection.gpus)
    users = nomad.users_of(devices)
    deadline = deadline_of(local, selection.command, selection.observed)
    is_reset = selection.command.action is Action.RESET
    forecasts = of_a_drain(nomad, devices, users, deadline, is_reset)
    result = Preview(selection.names, moves=moves_of(forecasts), nomad_problem=nomad.problem)
    try:
        nomad.require_all(selection.command.force)
        if is_reset:
            require_leave_to_stop(forecasts, deadline)
    except RefusedError as error:
        result = replace(result, obstacle=str(error))
    return result, users


def _apply(local: LocalNode, command: Command, seconds: float) -> Preview:
    deadline = deadline_of(local, command, local.store.read_observed())
    plan = make_plan(local, partial(choose_layouts, local, command), seconds, deadline)
    intent = local.store.read_intent()
    obstacle = _other_change(local, intent)
    try:
        plan.require_possible(command.force)
        require_leave_to_stop(plan.forecasts, deadline)
    except RefusedError as error:
        obstacle = obstacle or str(error)
    is_done = all(_is_applied(each, intent) for each in plan.gpus)
    return replace(plan.preview(), is_done=is_done, obstacle=obstacle)


def _is_applied(plan: GpuPlan, intent: Intent) -> bool:
    """Whether the GPU has its layout, and would be given it again after a reboot."""
    is_stored = intent.applied_layout(plan.gpu.uuid) == plan.target
    return is_stored and not plan.changes and plan.gpu.uuid not in intent.changes


def _other_change(local: LocalNode, intent: Intent) -> str:
    resets = [each.reset.run for each in intent.cordons.values() if each.reset and each.reset.run]
    is_changing = any(not intent.changes[uuid].is_on_demand for uuid in intent.changing)
    if is_changing or any(local.store.runs.is_alive(run.id) for run in resets):
        return "a re-partition or a reset is still running; wait for its end in `nomad-gpu history`"
    return ""


def _profiles(local: LocalNode, command: Command) -> Preview:
    _, tables = read_tables(local, partial(choose_layouts, local, command))
    found = [MigTable(table.gpu, list(table.profiles)) for table in tables]
    names = [GpuName(each.gpu.index, each.gpu.uuid) for each in found]
    return Preview(names, is_done=True, tables=found)
