"""Pieces a card together from its devices, where no summary describes it.

HashiCorp's plugin sends none, and one of a newer format cannot be read.
"""

from collections import Counter
from collections.abc import Sequence

from nomad_gpu.cluster.devices import OfferedDevice
from nomad_gpu.core.mig.layout import describe_devices
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.offers.summary import GpuSummary, Trouble


def pieced_together(devices: Sequence[OfferedDevice], has_summary: bool) -> GpuSummary:
    """The card of those devices.

    A summary names every device in trouble. With none, one that is unhealthy may have a fault.
    """
    first = devices[0]
    counts = Counter(each.group.profile for each in devices if each.group.profile)
    layout = describe_devices(counts) if counts else "off"
    status, trouble = Status.HEALTHY, None
    out = {each.uuid: each.unavailable for each in devices if each.unavailable}
    if out and not has_summary:
        status = Status.UNKNOWN
        trouble = Trouble("; ".join(dict.fromkeys(out.values())), devices=tuple(out))
    uuid, bus = "" if counts else first.uuid, first.ids[0].pci_bus_id.lower()
    return GpuSummary(uuid, None, first.group.model, layout, bus, status, trouble)
