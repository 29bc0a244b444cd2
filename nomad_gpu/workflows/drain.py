"""Empties GPUs: cordon them, move the allocations, and have the plugin close them."""

from dataclasses import replace

from nomad_gpu.core.allocations import Cause
from nomad_gpu.errors import RefusedError
from nomad_gpu.workflows.cordon import cordon
from nomad_gpu.workflows.execution import Execution, names_of
from nomad_gpu.workflows.local_node import NomadAccessResult


def drain(execution: Execution) -> dict[str, str]:
    local, request, gpus = execution.local, execution.request, execution.gpus
    nomad = local.check_nomad_access(execution.observed)
    nomad.require_all(request.force)
    execution.get_leave_to_stop(nomad.users_of(execution.observed.uuids_of(gpus)))
    cordon(local.store, gpus, request.reason, drain=execution.run)
    local.report(f"Cordoned {names_of(gpus)}")
    why = f"draining {names_of(gpus)}"
    if request.reason:
        why += f" ({request.reason})"
    empty(execution, nomad, why)
    if nomad.problem:
        raise RefusedError(
            f"{names_of(gpus)} is cordoned and the plugin has let go of it, but allocations may "
            f"remain: {nomad.problem}"
        )
    return {}


def empty(execution: Execution, nomad: NomadAccessResult, why: str) -> None:
    """Moves the allocations off GPUs that are cordoned, and has the plugin close them."""
    store, uuids = execution.local.store, {gpu.uuid for gpu in execution.gpus}

    def are_still_cordoned() -> bool:
        return store.read_intent().cordons.keys() >= uuids

    # MIG devices that appear from here on are cordoned from their birth.
    devices = execution.observed.uuids_of(execution.gpus)
    execution.migrate(nomad, devices, Cause.DRAIN, why, are_still_cordoned)
    with store.edit_intent() as intent:
        for uuid in intent.cordons.keys() & uuids:
            intent.cordons[uuid] = replace(intent.cordons[uuid], released=True, drain=None)
    execution.local.await_plugin(released=uuids)
