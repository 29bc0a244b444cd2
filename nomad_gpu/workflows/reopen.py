"""Opens a device's new shares on the operator's word, unless Nomad shows an old holder."""

from collections.abc import Sequence

from nomad_gpu.core.records import Memory
from nomad_gpu.core.sharing.transition import old_holders
from nomad_gpu.model import Device, Gpu
from nomad_gpu.workflows.drain import reach
from nomad_gpu.workflows.local_node import Site


def reopen(
    site: Site, memory: Memory, gpus: Sequence[Gpu]
) -> tuple[list[Gpu], dict[Device, list[str]]]:
    """The GPUs that this changed, and the allocations that other devices still wait for."""
    waiting = {
        device: since
        for gpu in gpus
        for device in gpu.devices
        if (known := memory.schemes.get(device.uuid)) and (since := known.outdated_since)
    }
    if not waiting:
        return [], {}
    node = reach(site, memory).node
    allocations = node.allocations() if node else []
    holders = {
        device: sorted({str(allocation) for allocation, _ in found})
        for device in waiting
        if (found := old_holders(device, site.config, allocations))
    }
    opened = [device for device in waiting if device not in holders]
    with site.store.edit() as state:
        state.cleared |= {device.uuid: waiting[device] for device in opened}
    for device in opened:
        site.store.history.record("uncordon", f"GPU {device.selector}", "new sharing, on request")
    return [device.gpu for device in opened], holders
