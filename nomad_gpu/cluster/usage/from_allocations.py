"""GPU-hours from Nomad's own records, by the rule in parts.py.

An allocation names its ids and their group, and the nodes say what a card of that model has. What
it used is known only while it runs, from its node's plugin.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.usage.hours import Hours, Period
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.offers.groups import hardware_in, hardware_name, model_in, profile_in
from nomad_gpu.core.sharing.modes import share_mode_in
from nomad_gpu.core.usage.activity import holder_key
from nomad_gpu.core.usage.parts import USUAL_SLICES, compute_slices


class Tenure(NamedTuple):
    """An allocation with devices, and when it had them."""

    allocation: Allocation
    began: float
    ended: float | None  # None while it is alive


class TimeUsed(NamedTuple):
    """A holder's GPU-seconds, as its plugin has counted them."""

    used: int
    measured: int  # those that it held meanwhile
    until: float  # by the wall clock


@dataclass
class Sizes:
    """What the fleet's nodes say of the size of each kind of hardware."""

    slices: dict[str, int]  # by model
    units: dict[tuple[str, int], int]  # by hardware and the MiB of a unit: how many it is cut into
    memory_mib: dict[str, int]  # by hardware

    @classmethod
    def of(cls, nodes: Sequence[Node]) -> "Sizes":
        sizes = cls({}, {}, {})
        for node in nodes:
            gpus = node.summary.gpus if node.summary else ()
            sizes.slices |= {gpu.name: gpu.slices for gpu in gpus if gpu.slices}
            for group in node.device_groups:
                hardware = hardware_name(group.model, group.profile)
                if group.unit_mib:
                    most = max(len(group.ids), sizes.units.get((hardware, group.unit_mib), 0))
                    sizes.units[hardware, group.unit_mib] = most
                    sizes.memory_mib.setdefault(hardware, most * group.unit_mib)
                elif group.worth_mib:
                    replicas = share_mode_in(group.ids[0].id).replicas if group.ids else 0
                    sizes.memory_mib[hardware] = group.worth_mib * (replicas or 1)
        return sizes

    def part_of_card(self, grants: Sequence[Grant]) -> float | None:
        """That of some ids of one device. None if no node says how many memory units it has."""
        hardware, mode = hardware_in(grants[0].group), share_mode_in(grants[0].id)
        in_all = mode.replicas or 1
        if mode.unit_mib:
            from_memory = self.memory_mib.get(hardware, 0) // mode.unit_mib
            in_all = self.units.get((hardware, mode.unit_mib), from_memory)
        if not in_all:
            return None
        part = min(len(grants) / in_all, 1.0)
        if hardware != model_in(hardware):
            part *= compute_slices(profile_in(hardware)) / self.slices.get(
                model_in(hardware), USUAL_SLICES
            )
        return min(part, 1.0)


def hours_of(
    tenures: Sequence[Tenure], period: Period, sizes: Sizes, time_used: Mapping[str, TimeUsed]
) -> tuple[list[Hours], list[str]]:
    """The hours of each allocation on each device, and warnings of what was guessed or left out."""
    found, warnings = [], set()
    for allocation, seconds, is_alive, grants in _holdings(tenures, period):
        hardware = hardware_in(grants[0].group)
        model, part = model_in(hardware), sizes.part_of_card(grants)
        if part is None:
            warnings.add(f"memory units of {hardware} are left out, as no node has one now")
            continue
        if hardware != model and model not in sizes.slices:
            warnings.add(f"{model} is taken to have {USUAL_SLICES} slices, as no node says")
        held, measured, used = part * seconds, 0.0, 0.0
        if is_alive and (counted := time_used.get(holder_key(allocation.id, grants[0].uuid))):
            too_late = part * max(counted.until - period.end, 0)
            measured = max(min(counted.measured - too_late, held), 0)
            used = measured * min(counted.used / counted.measured, 1.0)
        hours = (each / 3600 for each in (held, measured, used))
        found.append(Hours(allocation.namespace, allocation.job, model, *hours))
    return found, sorted(warnings)


def _holdings(
    tenures: Sequence[Tenure], period: Period
) -> Iterator[tuple[Allocation, float, bool, list[Grant]]]:
    """For each device: its holder, its seconds in the period, whether it is alive, and its ids."""
    for allocation, began, ended in tenures:
        seconds = min(ended or period.end, period.end) - max(began, period.start)
        if seconds > 0:
            for grants in allocation.grants_by_device.values():
                yield allocation, seconds, ended is None, grants
