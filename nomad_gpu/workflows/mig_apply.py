"""Re-partitions GPUs: withdraw the devices that go, move their work, reshape, return to service.

A Repartition in the stored intent keeps the affected devices out of service from the first step to
the last, even if this process is killed. Another run of the request then finishes the work.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

from nomad_gpu.core.allocations import Cause
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.mig.renumbering import given_by_index, held_by_index
from nomad_gpu.core.on_demand.ownership import mig_rule_for
from nomad_gpu.core.records import AppliedLayout, Repartition
from nomad_gpu.core.requests import Source
from nomad_gpu.errors import (
    BusyError,
    DriverError,
    ModePendingError,
    NomadGpuError,
    OverdueError,
    RefusedError,
)
from nomad_gpu.model import IN_USE, Gpu
from nomad_gpu.nvidia import driver_files, open_gpus
from nomad_gpu.nvidia.reshape import reshape
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.processes import describe_process, process_identity
from nomad_gpu.waiting import wait_for
from nomad_gpu.workflows.cluster.forecaster import require_places
from nomad_gpu.workflows.cordon import cordon
from nomad_gpu.workflows.execution import Execution, names_of
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.mig_plan import GpuPlan, MigPlan, in_use, make_plan

_PROCESS_EXIT_WAIT = 5.0


def repartition(execution: Execution) -> dict[str, str]:
    local, request = execution.local, execution.request
    plan = make_plan(
        local, lambda gpus: request.layouts, execution.retry_seconds, execution.deadline
    )
    execution.hooks.show_plan(plan.preview())
    plan.require_possible(request.force)
    if request.unattended and request.may_stop and plan.forecaster:
        # Nobody is watching, so a change that would cost a job its place is refused.
        plan = replace(plan, forecasts=require_places(plan.forecaster, plan.forecasts))
    execution.confirm_stops(plan.forecasts)
    for each in plan.gpus:
        if not each.changes and each.gpu.mig_capable:
            _finish(execution, each)
    changing = [each for each in plan.gpus if each.changes]
    if changing:
        _clear(execution, plan, changing)
    failures = {}
    for each in changing:
        name = f"GPU {each.gpu.index}"
        try:
            _reshape_or_undo(execution, each)
        except NomadGpuError as error:
            failures[name] = str(error)
            local.store.history.record("layout-failed", name, str(error))
    return failures


def _clear(execution: Execution, plan: MigPlan, changing: Sequence[GpuPlan]) -> None:
    """Stores the records, moves the allocations, and waits until the devices are idle.

    Only a change of MIG mode has the GPU closed.
    """
    local, uuids = execution.local, [each.gpu.uuid for each in changing]
    with local.store.edit_intent() as intent:
        earlier = dict(intent.changes)
        for each in changing:
            intent.changes[each.gpu.uuid] = record_of(execution, each, earlier.get(each.gpu.uuid))
    try:
        leaving = {uuid for each in changing for uuid in each.leaving}
        leaving |= _withdraw_newly_held(execution, plan, changing)
        reason = f"re-partitioning {names_of([each.gpu for each in changing])}"
        if leaving:
            execution.migrate(plan.nomad, leaving, Cause.REPARTITION, reason, plan=plan)
        with local.store.edit_intent() as intent:
            for uuid in uuids:
                intent.changes[uuid] = replace(intent.changes[uuid], released=True)
        local.await_plugin(released=uuids)
        for each in changing:
            await_idle(each)
    except BaseException as error:
        if isinstance(error, OverdueError) and not execution.request.unattended:
            raise  # the records stay, for another run to go on with
        with local.store.edit_intent() as intent:  # no GPU was touched: back to how it was
            for uuid in uuids:
                intent.changes.pop(uuid, None)
                if uuid in earlier:
                    intent.changes[uuid] = earlier[uuid]
        raise


def _withdraw_newly_held(
    execution: Execution, plan: MigPlan, changing: Sequence[GpuPlan]
) -> set[str]:
    """Withdraws the instances that may shift, and were given out by index since the plan was made.

    Once the plugin has the records, it gives out such an instance by its UUID. Returns the UUIDs.
    """
    local = execution.local
    shifting = {uuid for each in changing for uuid in each.renumbered - each.leaving}
    if not shifting:
        return set()
    local.await_plugin()
    handovers = local.store.read_observed().handovers
    if not given_by_index(shifting, handovers):
        return set()
    if plan.nomad.node is None and not execution.request.force:
        raise BusyError("a task has just been given an instance that may get another index")
    held = held_by_index(shifting, plan.nomad.users_of(shifting), handovers, local.config)
    with local.store.edit_intent() as intent:
        for each in changing:
            record = intent.changes[each.gpu.uuid]
            intent.changes[each.gpu.uuid] = replace(record, kept=record.kept - held)
    return held


def record_of(execution: Execution, plan: GpuPlan, unfinished: Repartition | None) -> Repartition:
    """The record of this run's work on one GPU. It takes over from one that was not finished."""
    return Repartition(
        plan.target,
        previous=unfinished.previous if unfinished else plan.gpu.layout,
        kept=plan.kept - plan.leaving,
        pid=os.getpid(),
        started=process_identity(os.getpid()),
        released=unfinished is not None and unfinished.released,
        unattended=execution.request.source is Source.NODE_META,
        keeps_open=not plan.changes_mode,
        run=execution.run,
        renumbered=plan.renumbered,
    )


def await_idle(plan: GpuPlan) -> Gpu:
    """Gives the processes of ended tasks a moment to leave the GPU. Returns it as it is now."""
    gpu = plan.gpu
    if plan.changes_mode:
        open_gpus.await_our_sessions(gpu)
    with open_only([gpu]) as session:
        found = session.find(gpu)

        def pids() -> list[int]:
            return [
                each.pid for each in session.processes(gpu.uuid) if each.device not in plan.kept
            ]

        if not wait_for(lambda: not pids(), _PROCESS_EXIT_WAIT, pause=0.2) and (left := pids()):
            raise in_use(f"GPU {gpu.index}", [describe_process(pid) for pid in left])
    return found


def _reshape_or_undo(execution: Execution, plan: GpuPlan) -> None:
    local, gpu = execution.local, plan.gpu
    previous = local.store.read_intent().changes[gpu.uuid].previous
    try:
        reshape_closed_if_need_be(local, plan)
    except DriverError as error:
        open_by = open_gpus.open_by(gpu)
        blocked = error.code == IN_USE and open_by
        if isinstance(error, ModePendingError) and not blocked:
            raise _left_pending(local, gpu, error) from None
        cause = str(in_use("it", open_by) if blocked else error)
        local.report(f"GPU {gpu.index}: going back to {describe(previous)}")
        try:
            reshape(gpu, previous, plan.kept, local.report)
            outcome = "The old layout is back"
        except DriverError as second:
            why = f"re-partition failed ({cause}), as did going back"
            cordon(local.store, [gpu], why)
            outcome = f"Going back failed too ({second}), so the GPU is cordoned"
        with local.store.edit_intent() as intent:
            intent.changes.pop(gpu.uuid, None)
        raise RefusedError(f"{cause}. {outcome}") from None
    _finish(execution, plan)


def reshape_closed_if_need_be(local: LocalNode, plan: GpuPlan) -> Gpu:
    """Makes the layout. Some drivers refuse that until the plugin has closed the GPU."""
    gpu = plan.gpu
    try:
        return reshape(gpu, plan.target, plan.kept, local.report)
    except DriverError as error:
        if error.code != IN_USE or plan.changes_mode:
            raise
        local.report(f"GPU {gpu.index}: {error}; trying again with the GPU closed")
        with local.store.edit_intent() as intent:
            intent.changes[gpu.uuid] = replace(intent.changes[gpu.uuid], keeps_open=False)
        local.await_plugin(released=[gpu.uuid])
        return reshape(gpu, plan.target, plan.kept, local.report)


def _left_pending(local: LocalNode, gpu: Gpu, error: ModePendingError) -> RefusedError:
    reset = f"`nomad-gpu reset {gpu.index}` (which runs nvidia-smi -r -i {gpu.index})"
    note = f"run {reset} or reboot, then apply the layout again"
    with local.store.edit_intent() as intent:
        intent.changes[gpu.uuid] = replace(intent.changes[gpu.uuid], note=note)
    return RefusedError(f"the new MIG mode is set but not active ({error})", fix=note)


def _finish(execution: Execution, plan: GpuPlan) -> None:
    """Stores the layout as the applied one, which puts the GPU back in service."""
    local, gpu, layout = execution.local, plan.gpu, describe(plan.target)
    with local.store.edit_intent() as intent:
        change = intent.changes.pop(gpu.uuid, None)
        intent.layouts.pop(gpu.uuid, None)
        if (cordoned := intent.cordons.get(gpu.uuid)) and cordoned.reset:  # an unfinished one
            intent.cordons[gpu.uuid] = replace(
                cordoned, reset=replace(cordoned.reset, layout=plan.target)
            )
        if plan.target is not None:
            intent.layouts[gpu.uuid] = AppliedLayout(plan.target, driver_files.epoch())
    if plan.target is not None and mig_rule_for(gpu, local.config):
        local.report(f"GPU {gpu.index} no longer follows the queue; the layout off hands it back")
    if change:
        reason = f"from {describe(change.previous)} to {layout}"
        kept = ",".join(sorted(change.kept))
        evidence = {"gpu": gpu.uuid, "kept": kept, "asked_by": execution.request.source.value}
        local.store.history.record("layout", f"GPU {gpu.index}", reason, **evidence)
        service = "is still cordoned" if gpu.uuid in intent.cordons else "is back in service"
        local.report(f"GPU {gpu.index} has the layout {layout}, and {service}")
