"""Empties GPUs: cordon them, move the allocations, and have the plugin close them."""

from dataclasses import replace

from nomad_gpu.core.allocations import Cause
from nomad_gpu.core.records import Intent
from nomad_gpu.errors import CalledOffError, RefusedError
from nomad_gpu.workflows.cordon import cordon_for_drain
from nomad_gpu.workflows.execution import Execution, names_of
from nomad_gpu.workflows.local_node import NomadAccessResult


def drain(execution: Execution) -> dict[str, str]:
    local, request, gpus = execution.local, execution.request, execution.gpus
    nomad = execution.nomad_access()
    execution.confirm_emptying(nomad, nomad.users_of(execution.observed.uuids_of(gpus)))
    cordon_for_drain(local.store, gpus, execution.run)
    local.report(f"Cordoned {names_of(gpus)}")
    why = f"draining {names_of(gpus)}"
    if request.reason:
        why += f" ({request.reason})"
    # A drain holds no lock, so instances may have been made on demand during its prompt.
    local.await_change_on_demand()
    empty(replace(execution, observed=local.current_gpus()), nomad, why)
    if nomad.problem:
        raise RefusedError(
            f"{names_of(gpus)} is cordoned and the plugin has let go of it, but allocations may "
            f"remain: {nomad.problem}"
        )
    return {}


def empty(execution: Execution, nomad: NomadAccessResult, why: str) -> None:
    """Moves the allocations off GPUs that are cordoned, and has the plugin close them."""
    store, uuids = execution.local.store, {gpu.uuid for gpu in execution.gpus}
    began = {uuid: cordon.since for uuid, cordon in store.read_intent().cordons.items()}

    def is_wanted(intent: Intent) -> bool:
        """Whether each GPU has the cordon that it had at the start, and is still to be emptied."""
        cordons = {uuid: intent.cordons.get(uuid) for uuid in uuids}
        return all(
            each and each.since == began.get(uuid) and (each.drain or each.reset or each.released)
            for uuid, each in cordons.items()
        )

    # MIG devices that appear from here on are cordoned from their birth.
    devices = execution.observed.uuids_of(execution.gpus)
    execution.migrate(nomad, devices, Cause.DRAIN, why, lambda: is_wanted(store.read_intent()))
    with store.edit_intent() as intent:
        if not is_wanted(intent):
            raise CalledOffError
        for uuid in uuids:
            intent.cordons[uuid] = replace(intent.cordons[uuid], released=True, drain=None)
    execution.local.await_plugin(released=uuids)
