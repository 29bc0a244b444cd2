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
from nomad_gpu.core.records import AppliedLayout, Change
from nomad_gpu.errors import DriverError, ModePendingError, NomadGpuError, RefusedError
from nomad_gpu.model import IN_USE, Gpu
from nomad_gpu.nvidia import driver_files
from nomad_gpu.nvidia.reshape import reshape
from nomad_gpu.nvidia.scan import open_only
from nomad_gpu.processes import describe_process
from nomad_gpu.state.store import process_identity
from nomad_gpu.workflows.cordon import cordon
from nomad_gpu.workflows.drain import Pace
from nomad_gpu.workflows.local_node import Site
from nomad_gpu.workflows.mig_plan import Chooser, GpuPlan, Plan, make_plan
from nomad_gpu.workflows.migrate import Mover

_PROCESS_EXIT_WAIT = 5.0


def repartition(site: Site, choose: Chooser, pace: Pace, show: Callable[[Plan], None]) -> None:
    with site.store.repartitioning():
        plan = make_plan(site, choose)
        show(plan)
        changing = [each for each in plan.gpus if each.changes]
        _check(plan, pace)
        for each in plan.gpus:
            if not each.changes and each.gpu.mig_capable:
                _finish(site, each)
        failures = []
        if changing:
            _clear(site, plan, changing, pace)
        for each in changing:
            try:
                _reshape_or_undo(site, each)
            except NomadGpuError as error:
                name = f"GPU {each.gpu.index}"
                failures.append(str(error) if str(error).startswith(name) else f"{name}: {error}")
                site.store.history.record("layout-failed", name, str(error))
    site.await_plugin()
    if failures:
        raise RefusedError("\n".join(failures))


def _check(plan: Plan, pace: Pace) -> None:
    plan.nomad.require_all(pace.force)
    for each in plan.gpus:
        if each.obstacles:
            raise RefusedError(_in_the_way(each.gpu, each.obstacles))
        if each.holders and each.moving and not pace.force:
            raise RefusedError(_in_the_way(each.gpu, each.holders))
    users = (user for each in plan.gpus for user in (*each.moving, *each.at_risk))
    moving = {user.id: user for user in users if user.stoppable}
    if moving:
        pace.confirm(list(moving.values()))


def _in_the_way(gpu: Gpu, processes: Sequence[str]) -> str:
    return f"GPU {gpu.index} is in use by {', '.join(processes)}; end that, and run this again"


def _clear(site: Site, plan: Plan, changing: Sequence[GpuPlan], pace: Pace) -> None:
    """Ends with nobody using what is about to change. Only a mode change has the GPU closed."""
    with site.store.edit() as state:
        earlier = dict(state.changes)
        for each in changing:
            change = Change(
                each.target, each.gpu.layout, each.kept, os.getpid(), process_identity(os.getpid())
            )
            change = replace(change, unattended=pace.unattended, keeps_open=not each.changes_mode)
            if begun := earlier.get(each.gpu.uuid):
                change = replace(change, previous=begun.previous, released=begun.released)
            state.changes[each.gpu.uuid] = change
    uuids = [each.gpu.uuid for each in changing]
    try:
        if plan.nomad.node:
            leaving = {uuid for each in changing for uuid in each.leaving}
            reason = "re-partitioning GPU " + ", ".join(str(each.gpu.index) for each in changing)
            mover = Mover(
                site,
                plan.nomad.node,
                leaving,
                Cause.REPARTITION,
                reason,
                pace.seconds,
                pace.unattended,
            )
            mover.run(pace.still_wanted)
        with site.store.edit() as state:
            state.changes |= {uuid: replace(state.changes[uuid], released=True) for uuid in uuids}
        site.await_plugin(released=uuids)
        for each in changing:
            _await_idle(each)
    except BaseException:
        with site.store.edit() as state:  # no GPU was touched: back to how it was
            for uuid in uuids:
                state.changes.pop(uuid, None)
                state.changes |= {uuid: earlier[uuid]} if uuid in earlier else {}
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


def _reshape_or_undo(site: Site, plan: GpuPlan) -> None:
    gpu = plan.gpu
    previous = site.store.read_state().changes[gpu.uuid].previous
    try:
        _reshape(site, plan)
    except DriverError as error:
        holders = [describe_process(pid) for pid in driver_files.pids_holding(gpu)]
        blocked = error.code == IN_USE and holders
        if isinstance(error, ModePendingError) and not blocked:
            raise _left_pending(site, gpu, error) from None
        cause = _in_the_way(gpu, holders) if blocked else str(error)
        site.report(f"GPU {gpu.index}: going back to {describe(previous)}")
        try:
            reshape(gpu, previous, plan.kept, site.report)
            outcome = "The old layout is back"
        except DriverError as second:
            cordon(site.store, [gpu], f"re-partition failed ({cause}), as did going back")
            outcome = f"Going back failed too ({second}), so the GPU is cordoned"
        with site.store.edit() as state:
            state.changes.pop(gpu.uuid, None)
        raise RefusedError(f"{cause}. {outcome}") from None
    _finish(site, plan)


def _reshape(site: Site, plan: GpuPlan) -> None:
    """Some drivers refuse to change an instance while a monitor has the GPU open."""
    gpu = plan.gpu
    try:
        reshape(gpu, plan.target, plan.kept, site.report)
    except DriverError as error:
        if error.code != IN_USE or plan.changes_mode:
            raise
        site.report(f"GPU {gpu.index}: {error}; trying again with the GPU closed")
        with site.store.edit() as state:
            state.changes[gpu.uuid] = replace(state.changes[gpu.uuid], keeps_open=False)
        site.await_plugin(released=[gpu.uuid])
        reshape(gpu, plan.target, plan.kept, site.report)


def _left_pending(site: Site, gpu: Gpu, error: ModePendingError) -> RefusedError:
    reset = f"`nomad-gpu reset {gpu.index}` (which runs nvidia-smi -r -i {gpu.index})"
    note = f"run {reset} or reboot, then apply the layout again"
    with site.store.edit() as state:
        state.changes[gpu.uuid] = replace(state.changes[gpu.uuid], note=note)
    return RefusedError(f"the new MIG mode is set but not active ({error}); {note}")


def _finish(site: Site, plan: GpuPlan) -> None:
    gpu, layout = plan.gpu, describe(plan.target)
    with site.store.edit() as state:
        change = state.changes.pop(gpu.uuid, None)
        state.layouts.pop(gpu.uuid, None)
        if (held := state.cordons.get(gpu.uuid)) and held.reset:  # an unfinished one
            state.cordons[gpu.uuid] = replace(held, reset=replace(held.reset, layout=plan.target))
        if plan.target is not None:
            state.layouts[gpu.uuid] = AppliedLayout(plan.target, driver_files.epoch())
    if change:
        reason = f"from {describe(change.previous)} to {layout}"
        kept = ",".join(sorted(change.kept))
        site.store.history.record("layout", f"GPU {gpu.index}", reason, gpu=gpu.uuid, kept=kept)
        service = "is still cordoned" if gpu.uuid in state.cordons else "is back in service"
        site.report(f"GPU {gpu.index} has the layout {layout}, and {service}")
