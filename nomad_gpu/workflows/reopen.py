"""Opens a device's new shares on the operator's word, unless Nomad shows an old holder."""

from collections.abc import Sequence

from nomad_gpu.core.records import Observed
from nomad_gpu.core.sharing.transition import old_holders
from nomad_gpu.model import Device, Gpu
from nomad_gpu.workflows.drain import check_nomad_access
from nomad_gpu.workflows.local_node import LocalNode


def reopen(
    local: LocalNode, observed: Observed, gpus: Sequence[Gpu]
) -> tuple[list[Gpu], dict[Device, list[str]]]:
    """The GPUs that this changed, and the allocations that other devices still wait for."""
    waiting = {
        device: since
        for gpu in gpus
        for device in gpu.devices
        if (known := observed.schemes.get(device.uuid)) and (since := known.outdated_since)
    }
    if not waiting:
        return [], {}
    node = check_nomad_access(local, observed).node
    allocations = node.allocations() if node else []
    found = old_holders(observed, local.config, allocations)
    holders = {
        device: sorted({str(allocation) for allocation, _ in found[device.uuid]})
        for device in waiting
        if device.uuid in found
    }
    opened = [device for device in waiting if device not in holders]
    with local.store.edit_intent() as intent:
        intent.cleared |= {device.uuid: waiting[device] for device in opened}
    for device in opened:
        local.store.history.record("uncordon", f"GPU {device.selector}", "new sharing, on request")
    return [device.gpu for device in opened], holders
