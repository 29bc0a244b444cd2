"""Lets an operator's command wait for a change on demand, which takes only a few seconds."""

from nomad_gpu.errors import BusyError
from nomad_gpu.waiting import wait_for
from nomad_gpu.workflows.local_node import LocalNode

_LONGEST_CHANGE = 180.0


def await_change_on_demand(local: LocalNode) -> bool:
    """Waits for a change that is under way, and for the plugin to see it. False if there is none.

    It takes no lock, so any user can call it, and it holds up no later change.
    """

    def is_over() -> bool:
        intent = local.store.read_intent()
        return not any(intent.changes[uuid].is_on_demand for uuid in intent.changing)

    if is_over():
        return False
    local.report("Waiting for a change on demand to end")
    if not wait_for(is_over, _LONGEST_CHANGE):
        cause = f"a change on demand has not ended after {_LONGEST_CHANGE:g} s"
        raise BusyError(cause, fix="Nomad's log may say why")
    local.await_plugin()
    return True
