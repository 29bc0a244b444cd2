"""GPU-hours from Nomad's own records, by the rule in core/usage/parts.py.

An allocation names its ids and their group, and the nodes say what a card of that model has. What
it used is known only while it runs, from its node's plugin.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.usage.hours import Hours, Period
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.offers.groups import hardware_in, hardware_name, model_in, profile_in
from nomad_gpu.core.sharing.modes import share_mode_in
from nomad_gpu.core.usage.activity import holder_key
from nomad_gpu.core.usage.parts import USUAL_SLICES, compute_slices, part_of_card, part_of_device
from nomad_gpu.model import Device, Gpu, MigDevice


class HeldSpan(NamedTuple):
    """An allocation with devices, and when it had them."""

    allocation: Allocation
    began: float
    ended: float | None  # None while it is alive
    evaluation: str = ""  # the id of the one that placed it


class TimeUsed(NamedTuple):
    """A holder's GPU-seconds, as its plugin has counted them."""

    used: int
    measured: int  # those that it held meanwhile
    until: float  # by the wall clock


class HardwareSizes:
    """What the fleet's nodes say of the size of each kind of hardware."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        gpus = [gpu for node in nodes if node.summary for gpu in node.summary.gpus]
        self.slices = {gpu.name: gpu.slices for gpu in gpus if gpu.slices}  # by model
        # By hardware and the MiB of the units that it is cut into. 0 stands for any other unit.
        self._memory_mib: Counter[tuple[str, int]] = Counter()
        # Where a node says how much can be divided, that holds for units of any size.
        self._usable_mib = {
            hardware_name(gpu.name, each.profile): each.usable_mib
            for gpu in gpus
            for each in gpu.shared
        }
        for group in (group for node in nodes for group in node.device_groups if group.ids):
            if group.sized and group.is_shared:
                continue
            mode = share_mode_in(group.ids[0].id)
            mib = len(group.ids) * mode.unit_mib or group.worth_mib * (mode.replicas or 1)
            for key in ((group.kind, mode.unit_mib), (group.kind, 0)):
                self._memory_mib[key] = max(self._memory_mib[key], mib)

    def device_of(self, grant: Grant) -> Device:
        """A device of the size that a grant's is taken to have. Its memory is 0 if none says."""
        hardware, unit = hardware_in(grant.group), share_mode_in(grant.id).unit_mib
        mib = self._memory_mib[hardware, unit] or self._memory_mib[hardware, 0]
        mib = self._usable_mib.get(hardware, mib)
        if hardware == model_in(hardware):
            return Device(Gpu(grant.uuid, 0, memory_mib=mib))
        own, of_card = compute_slices(profile_in(hardware)), self.slices.get(model_in(hardware))
        mig = MigDevice(grant.uuid, 0, compute_slices=own, memory_mib=mib)
        return Device(Gpu("", 0, mig_devices=(mig,), slices=of_card), mig)


def hours_of(
    spans: Sequence[HeldSpan],
    period: Period,
    sizes: HardwareSizes,
    time_used: Mapping[str, TimeUsed],
) -> tuple[list[Hours], list[str]]:
    """The hours of each allocation on each device, and warnings of what was guessed or left out."""
    found, warnings = [], set()
    holdings = ((span, own) for span in spans for own in span.allocation.grants_by_device.values())
    for (allocation, began, ended, _), grants in holdings:
        seconds = min(ended or period.end, period.end) - max(began, period.start)
        if seconds <= 0:
            continue
        hardware, device = hardware_in(grants[0].group), sizes.device_of(grants[0])
        if not share_mode_in(grants[0].id).count(device):
            warnings.add(f"memory units of {hardware} are left out, as no node has one now")
            continue
        model = model_in(hardware)
        if device.mig and not device.gpu.slices:
            warnings.add(f"{model} is taken to have {USUAL_SLICES} slices, as no node says")
        of_device = part_of_device((grant.id for grant in grants), device)
        part = min(float(of_device), 1.0) * float(part_of_card(device))
        held, measured, used = part * seconds, 0.0, 0.0
        if ended is None and (counted := time_used.get(holder_key(allocation.id, device.uuid))):
            too_late = part * max(counted.until - period.end, 0)
            measured = max(min(counted.measured - too_late, held), 0)
            used = measured * min(counted.used / counted.measured, 1.0)
        hours = (each / 3600 for each in (held, measured, used))
        found.append(Hours(allocation.namespace, allocation.job, model, *hours))
    return found, sorted(warnings)
