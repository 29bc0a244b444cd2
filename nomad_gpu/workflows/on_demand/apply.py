"""Makes the changes that the planner has ordered. It moves no work, and takes a few seconds.

The caller has withdrawn the devices that leave, seen the servers have that, and found them idle.
"""

from dataclasses import replace

from nomad_gpu.config import Config
from nomad_gpu.core.on_demand.change import Change, tidied
from nomad_gpu.core.on_demand.ownership import why_fixed
from nomad_gpu.core.on_demand.recording import note_done
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.errors import BusyError, DriverError, ModePendingError, NomadGpuError, RefusedError
from nomad_gpu.model import IN_USE, Gpu
from nomad_gpu.nvidia import driver_files, open_gpus
from nomad_gpu.nvidia.reshape import reshape
from nomad_gpu.nvidia.scan import read_again
from nomad_gpu.workflows import mig_apply
from nomad_gpu.workflows.execution import Execution
from nomad_gpu.workflows.mig_plan import GpuPlan, in_use


def change_on_demand(execution: Execution) -> dict[str, str]:
    """Makes the request's changes. It returns no failures, as each goes to `on_failure`."""
    local, gpus = execution.local, {gpu.uuid: gpu for gpu in execution.gpus}
    begun, released = [], []
    with local.store.edit_intent() as intent:
        for change in execution.request.changes:
            gpu = gpus[change.gpu]
            kept = frozenset(device.uuid for device in gpu.devices) - change.leaving
            plan = GpuPlan(gpu, change.target, kept, change.leaving)
            if not _is_still_ours(plan, execution.observed, intent, local.config):
                continue
            begun.append((plan, change))
            if change.leaving or _changes_hardware(plan):  # shares are cut while the card serves
                record = mig_apply.record_of(execution, plan, None)
                intent.changes[change.gpu] = replace(record, released=True)
                released.append(change.gpu)
    local.await_plugin(released=released)
    for plan, change in begun:
        try:
            _finish(execution, plan.gpu, change, _reshaped(execution, plan))
        except (DriverError, RefusedError) as error:
            _give_up(execution, plan.gpu, error)
    return {}


def _changes_hardware(plan: GpuPlan) -> bool:
    return plan.gpu.partitions_known and plan.changes


def _is_still_ours(plan: GpuPlan, observed: Observed, intent: Intent, config: Config) -> bool:
    """Whether no operator has taken the card since the change was decided on."""
    uuid, other = plan.gpu.uuid, intent.changes.get(plan.gpu.uuid)
    if uuid in intent.cordons or intent.lost or (other and not other.is_on_demand):
        return False
    if other or not _changes_hardware(plan):
        return True
    on_demand = observed.on_demand
    return uuid in on_demand.gpus and not why_fixed(plan.gpu, on_demand, intent, config)


def _reshaped(execution: Execution, plan: GpuPlan) -> Gpu:
    """Gives the card its new layout, and returns it as it then is."""
    if not _changes_hardware(plan):
        return plan.gpu
    try:
        found = mig_apply.await_idle(plan)
    except RefusedError as error:  # a process is still on a device that is to go
        raise BusyError(error.cause) from None
    if found.layout != plan.gpu.layout:  # only the devices that were known have been withdrawn
        raise RefusedError("another tool has just changed it")
    return mig_apply.reshape_closed_if_need_be(execution.local, plan)


def _finish(execution: Execution, before: Gpu, change: Change, after: Gpu) -> None:
    """Stores the result in one edit, so that no device is offered half way."""
    store = execution.local.store
    with store.edit_intent() as intent:
        note_done(intent, change, before, after, driver_files.epoch().boot, execution.local.config)
    reason = change.summary + (f", for {', '.join(change.jobs)}" if change.jobs else "")
    evidence = {"gpu": change.gpu, "jobs": ",".join(change.jobs)}
    store.history.record("on-demand", f"GPU {before.index}", reason, **evidence)


def _give_up(execution: Execution, gpu: Gpu, error: NomadGpuError) -> None:
    """Puts a card that could not be changed back in service, with the devices that it has.

    If that fails too, the record stays, as after a kill, and the plugin tidies up later.
    """
    if isinstance(error, ModePendingError) and error.code == IN_USE:
        others = open_gpus.open_by(gpu)
        error = ModePendingError(in_use("it", others or ["another process"]).cause, IN_USE)
    local, reason = execution.local, error.cause
    try:
        if isinstance(error, DriverError):
            # Nobody has been offered the instances of a card that was whole.
            layout = tidied(read_again(gpu)) if gpu.mig_enabled else None
            reshape(gpu, layout, (), local.report)
    except DriverError as second:
        reason += f". Going back failed too ({second})"
    else:
        with local.store.edit_intent() as intent:
            intent.changes.pop(gpu.uuid, None)
    local.store.history.record("on-demand-failed", f"GPU {gpu.index}", reason, gpu=gpu.uuid)
    execution.hooks.on_failure(gpu, error)
