"""The one way to run a long operation, in the CLI or in the plugin.

A run writes itself into the records of its work before it changes anything, and is alive for as
long as it has its lock. So if it ends early, any process can see that, and finish the request.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from nomad_gpu.core.records import Observed
from nomad_gpu.core.requests import Operation, Request, Run
from nomad_gpu.errors import RefusedError
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.drain import drain
from nomad_gpu.workflows.execution import Execution, Hooks
from nomad_gpu.workflows.local_node import LocalNode
from nomad_gpu.workflows.mig_apply import repartition
from nomad_gpu.workflows.mig_restore import restore
from nomad_gpu.workflows.on_demand.apply import change_on_demand
from nomad_gpu.workflows.reset import reset

# Each returns why it failed on some GPUs, by their names, or raises if it failed as a whole.
_OPERATIONS: dict[Operation, Callable[[Execution], dict[str, str]]] = {
    Operation.DRAIN: drain,
    Operation.REPARTITION: repartition,
    Operation.RESTORE: restore,
    Operation.RESET: reset,
    Operation.ON_DEMAND: change_on_demand,
}


class GpusFailedError(RefusedError):
    """A run went through to its end, but failed on some of its GPUs."""

    def __init__(self, by_gpu: dict[str, str]) -> None:
        super().__init__("\n".join(f"{name}: {why}" for name, why in by_gpu.items()))
        self.by_gpu = by_gpu


def run(local: LocalNode, request: Request, observed: Observed, hooks: Hooks) -> None:
    """Carries a request out, and returns once the plugin has taken up the result.

    Raises BusyError if another run is changing the GPUs. Only drains can run beside another.
    """
    operation, store = request.operation, local.store
    if unknown := set(request.gpus) - {gpu.uuid for gpu in observed.gpus}:
        raise RefusedError(f"{min(unknown)} is not on this node", fix="look for it with lspci")
    carry_out = _OPERATIONS[operation]
    if operation is Operation.RESTORE:
        # It stores no run, so it needs no id, and works on a full disk. Nor does it wait for the
        # plugin, since the monitor itself runs it.
        with store.mig_lock(wait=False):
            failures = carry_out(Execution(local, Run("", request), observed, hooks))
    else:
        is_on_demand = operation is Operation.ON_DEMAND
        if not is_on_demand and local.await_change_on_demand():
            observed = local.current_gpus()  # with the devices that the change has made
        with store.runs.new_run() as run_id:
            with ExitStack() as locks:
                if is_on_demand:
                    locks.enter_context(store.on_demand_lock())
                if operation is not Operation.DRAIN:
                    locks.enter_context(store.mig_lock(wait=not is_on_demand))
                failures = carry_out(Execution(local, Run(run_id, request), observed, hooks))
            local.await_plugin()
    if failures:
        raise GpusFailedError(failures)


def unfinished(store: Store) -> list[Request]:
    """The requests whose run ended early, each cut down to the GPUs that are left to do.

    A change on demand is not among them, since the plugin tidies up after it by itself.
    """
    requests: dict[str, Request] = {}
    left: dict[str, list[str]] = {}
    for uuid, begun in store.read_intent().runs():
        if begun.request.operation is not Operation.ON_DEMAND and not store.runs.is_alive(begun.id):
            requests[begun.id] = begun.request
            left.setdefault(begun.id, []).append(uuid)
    return [_only(request, left[run_id]) for run_id, request in requests.items()]


def _only(request: Request, gpus: list[str]) -> Request:
    layouts = {uuid: layout for uuid, layout in request.layouts.items() if uuid in gpus}
    return replace(request, gpus=tuple(gpus), layouts=layouts)
