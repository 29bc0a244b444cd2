"""Pieces a card together from its devices, where no summary describes it.

HashiCorp's plugin sends none.
"""

import re
from collections import Counter
from collections.abc import Sequence

from nomad_gpu.cluster.devices import OfferedDevice
from nomad_gpu.core.mig.layout import describe_devices
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.offers.summary import GpuSummary, Trouble

_STATUS_BY_WORD = {
    "fault": Status.FAULTY,
    "drained": Status.DRAINED,
    "cordoned": Status.CORDONED,
}
_BRIEF_REMEDY = re.compile(r"^fault: .*?\(([^()]*)\)(?:;|$)")


def pieced_together(devices: Sequence[OfferedDevice]) -> GpuSummary:
    first = devices[0]
    counts = Counter(each.group.profile for each in devices if each.group.profile)
    layout = describe_devices(counts) if counts else "off"
    out = {each.uuid: each.unavailable for each in devices if each.unavailable}
    status, trouble = Status.HEALTHY, None
    if out:
        reasons = dict.fromkeys(out.values())
        words = {reason.partition(":")[0] for reason in reasons}
        status = next((s for word, s in _STATUS_BY_WORD.items() if word in words), Status.HELD)
        reason = "; ".join(reasons)
        remedy = match[1] if (match := _BRIEF_REMEDY.search(reason)) else ""
        trouble = Trouble(reason, remedy, devices=tuple(out))
    uuid, bus = "" if counts else first.uuid, first.ids[0].pci_bus_id.lower()
    return GpuSummary(uuid, None, first.group.model, layout, bus, status, trouble)
