"""Applies a plan: withdraw the devices that go, move their work, reshape, return to service.

A Change in the stored state keeps the affected devices out of service from the first step to the
last, even if this process is killed. Running the same command again then finishes the work.
"""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from nomad_gpu.core.allocations import Cause
from nomad_gpu.core.mig.layout import describe
from nomad_gpu.core.records import AppliedLayout, Repartition
from nomad_gpu.errors import DriverError, ModePendingError, NomadGpuError, RefusedError
from nomad_gpu.model import IN_USE, Gpu
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.reshape import reshape
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.processes import describe_process, process_identity
from nomad_gpu.workflows.cordon import cordon
from nomad_gpu.workflows.drain import Pace
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.mig_plan import Chooser, GpuPlan, Plan, make_plan
from nomad_gpu.workflows.migrate import Migration

_PROCESS_EXIT_WAIT = 5.0


def repartition(
    local: LocalNode, choose: Chooser, pace: Pace, show: Callable[[Plan], None]
) -> None:
    with local.store.repartitioning():
        plan = make_plan(local, choose)
        show(plan)
        changing = [each for each in plan.gpus if each.changes]
        _check(plan, pace)
        for each in plan.gpus:
            if not each.changes and each.gpu.mig_capable:
                _finish(local, each)
        failures = []
        if changing:
            _clear(local, plan, changing, pace)
        for each in changing:
            try:
                _reshape_or_undo(local, each)
            except NomadGpuError as error:
                name = f"GPU {each.gpu.index}"
                failures.append(str(error) if str(error).startswith(name) else f"{name}: {error}")
                local.store.history.record("layout-failed", name, str(error))
    local.await_plugin()
    if failures:
        raise RefusedError("\n".join(failures))


def _check(plan: Plan, pace: Pace) -> None:
    plan.nomad.require_all(pace.force)
    for each in plan.gpus:
        if each.obstacles:
            raise RefusedError(_in_the_way(each.gpu, each.obstacles))
        if each.open_by and each.moving and not pace.force:
            raise RefusedError(_in_the_way(each.gpu, each.open_by))
    users = (user for each in plan.gpus for user in (*each.moving, *each.at_risk))
    moving = {user.id: user for user in users if user.stoppable}
    if moving:
        pace.confirm(list(moving.values()))


def _in_the_way(gpu: Gpu, processes: Sequence[str]) -> str:
    return f"GPU {gpu.index} is in use by {', '.join(processes)}; end that, and run this again"


def _clear(local: LocalNode, plan: Plan, changing: Sequence[GpuPlan], pace: Pace) -> None:
    """Ends with nobody using what is about to change. Only a mode change has the GPU closed."""
    with local.store.edit_intent() as intent:
        earlier = dict(intent.changes)
        for each in changing:
            change = Repartition(
                each.target, each.gpu.layout, each.kept, os.getpid(), process_identity(os.getpid())
            )
            change = replace(change, unattended=pace.unattended, keeps_open=not each.changes_mode)
            if begun := earlier.get(each.gpu.uuid):
                change = replace(change, previous=begun.previous, released=begun.released)
            intent.changes[each.gpu.uuid] = change
    uuids = [each.gpu.uuid for each in changing]
    try:
        if plan.nomad.node:
            leaving = {uuid for each in changing for uuid in each.leaving}
            reason = "re-partitioning GPU " + ", ".join(str(each.gpu.index) for each in changing)
            migration = Migration(
                local,
                plan.nomad.node,
                leaving,
                Cause.REPARTITION,
                reason,
                pace.seconds,
                pace.unattended,
            )
            migration.run(pace.still_wanted)
        with local.store.edit_intent() as intent:
            intent.changes |= {uuid: replace(intent.changes[uuid], released=True) for uuid in uuids}
        local.await_plugin(released=uuids)
        for each in changing:
            _await_idle(each)
    except BaseException:
        with local.store.edit_intent() as intent:  # no GPU was touched: back to how it was
            for uuid in uuids:
                intent.changes.pop(uuid, None)
                intent.changes |= {uuid: earlier[uuid]} if uuid in earlier else {}
        raise


def _await_idle(plan: GpuPlan) -> None:
    deadline = time.monotonic() + _PROCESS_EXIT_WAIT
    if plan.changes_mode:
        driver_files.await_our_sessions(plan.gpu)
    with open_only([plan.gpu]) as session:
        session.find(plan.gpu)
        while pids := [
            p.pid for p in session.processes(plan.gpu.uuid) if p.device not in plan.kept
        ]:
            if time.monotonic() > deadline:
                raise RefusedError(_in_the_way(plan.gpu, [describe_process(pid) for pid in pids]))
            time.sleep(0.2)


def _reshape_or_undo(local: LocalNode, plan: GpuPlan) -> None:
    gpu = plan.gpu
    previous = local.store.read_intent().changes[gpu.uuid].previous
    try:
        _reshape(local, plan)
    except DriverError as error:
        open_by = [describe_process(pid) for pid in driver_files.pids_with_open(gpu)]
        blocked = error.code == IN_USE and open_by
        if isinstance(error, ModePendingError) and not blocked:
            raise _left_pending(local, gpu, error) from None
        cause = _in_the_way(gpu, open_by) if blocked else str(error)
        local.report(f"GPU {gpu.index}: going back to {describe(previous)}")
        try:
            reshape(gpu, previous, plan.kept, local.report)
            outcome = "The old layout is back"
        except DriverError as second:
            cordon(local.store, [gpu], f"re-partition failed ({cause}), as did going back")
            outcome = f"Going back failed too ({second}), so the GPU is cordoned"
        with local.store.edit_intent() as intent:
            intent.changes.pop(gpu.uuid, None)
        raise RefusedError(f"{cause}. {outcome}") from None
    _finish(local, plan)


def _reshape(local: LocalNode, plan: GpuPlan) -> None:
    """Some drivers refuse to change an instance while a monitor has the GPU open."""
    gpu = plan.gpu
    try:
        reshape(gpu, plan.target, plan.kept, local.report)
    except DriverError as error:
        if error.code != IN_USE or plan.changes_mode:
            raise
        local.report(f"GPU {gpu.index}: {error}; trying again with the GPU closed")
        with local.store.edit_intent() as intent:
            intent.changes[gpu.uuid] = replace(intent.changes[gpu.uuid], keeps_open=False)
        local.await_plugin(released=[gpu.uuid])
        reshape(gpu, plan.target, plan.kept, local.report)


def _left_pending(local: LocalNode, gpu: Gpu, error: ModePendingError) -> RefusedError:
    reset = f"`nomad-gpu reset {gpu.index}` (which runs nvidia-smi -r -i {gpu.index})"
    note = f"run {reset} or reboot, then apply the layout again"
    with local.store.edit_intent() as intent:
        intent.changes[gpu.uuid] = replace(intent.changes[gpu.uuid], note=note)
    return RefusedError(f"the new MIG mode is set but not active ({error}); {note}")


def _finish(local: LocalNode, plan: GpuPlan) -> None:
    gpu, layout = plan.gpu, describe(plan.target)
    with local.store.edit_intent() as intent:
        change = intent.changes.pop(gpu.uuid, None)
        intent.layouts.pop(gpu.uuid, None)
        if (
            earlier_cordon := intent.cordons.get(gpu.uuid)
        ) and earlier_cordon.reset:  # an unfinished one
            intent.cordons[gpu.uuid] = replace(
                earlier_cordon, reset=replace(earlier_cordon.reset, layout=plan.target)
            )
        if plan.target is not None:
            intent.layouts[gpu.uuid] = AppliedLayout(plan.target, driver_files.epoch())
    if change:
        reason = f"from {describe(change.previous)} to {layout}"
        kept = ",".join(sorted(change.kept))
        local.store.history.record("layout", f"GPU {gpu.index}", reason, gpu=gpu.uuid, kept=kept)
        service = "is still cordoned" if gpu.uuid in intent.cordons else "is back in service"
        local.report(f"GPU {gpu.index} has the layout {layout}, and {service}")
