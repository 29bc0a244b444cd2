"""Draws a GPU's MIG layout to scale."""

from itertools import groupby

from nomad_gpu.core.mig.profiles import device_profile, slices_of, without_suffix
from nomad_gpu.model import Device, Gpu, Layout, Partition

_PLAN_WIDTH = 64
_UNITS = (4, 8, 12)  # how many placement units a card has, depending on its model


def draw(layout: Layout, units: int) -> str:
    if layout is None:
        return f"[{'whole GPU':^{_PLAN_WIDTH - 2}}]"
    line = "." * _PLAN_WIDTH
    for part in layout:
        left, right = (_PLAN_WIDTH * at // units for at in (part.start, part.start + part.size))
        room = right - left - 2
        line = f"{line[:left]}[{_label(part, room):^{room}}]{line[right:]}"
    return line


def _label(part: Partition, room: int) -> str:
    """The longest name for a GPU instance that fits in `room` columns."""
    if not part.compute:
        choices = [f"{part.profile} (empty)", "empty"]
    elif [device_profile(part.profile, slices) for slices in part.compute] == [part.profile]:
        short = f"{slices_of(part.profile)}g"
        suffix = part.profile.removeprefix(without_suffix(part.profile))
        choices = [part.profile, short + suffix, short]
    else:
        inside = "+".join(f"{slices}c" for slices in part.compute)
        choices = [f"{part.profile} as {inside}", inside]
    return next((choice for choice in choices if len(choice) <= room), choices[-1][:room])


def spans(gpu: Gpu, width: int) -> list[tuple[Device, int, int]]:
    """The columns that each device takes. Where the driver hides placements, they are in a row."""
    if not gpu.mig_enabled:
        return [(Device(gpu), 0, width)]
    places = {part.id: part for part in gpu.partitions}
    found, edge = [], 0
    by_instance = sorted(gpu.mig_devices, key=lambda mig: mig.gpu_instance_id or 0)
    for instance, members in groupby(by_instance, lambda mig: mig.gpu_instance_id or mig.uuid):
        migs = list(members)
        share = (migs[0].memory_mib or 0) / (gpu.memory_mib or 1) or 1 / 8
        if isinstance(instance, int) and (part := places.get(instance)):
            units = min(_UNITS, key=lambda units: abs(part.size / units - share) / share)
            left, right = (width * at // units for at in (part.start, part.start + part.size))
        else:
            left, right = edge, edge + max(round(share * 8), 1) * width // 8
        edge = right
        total = sum(mig.compute_slices or 1 for mig in migs)
        done = 0
        for mig in migs:
            start = left + (right - left) * done // total
            done += mig.compute_slices or 1
            end = left + (right - left) * done // total
            found.append((Device(gpu, mig), start, end))
    return sorted(found, key=lambda span: span[1])
