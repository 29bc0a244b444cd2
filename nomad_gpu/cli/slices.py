"""Draws a GPU's MIG layout to scale."""

from nomad_gpu.core.layout import device_profile
from nomad_gpu.model import Layout, Partition

WIDTH = 64


def draw(layout: Layout, units: int) -> str:
    if layout is None:
        return f"[{'whole GPU':^{WIDTH - 2}}]"
    picture = "." * WIDTH
    for part in layout:
        left, right = (WIDTH * at // units for at in (part.start, part.start + part.size))
        room = right - left - 2
        picture = f"{picture[:left]}[{_label(part, room):^{room}}]{picture[right:]}"
    return picture


def _label(part: Partition, room: int) -> str:
    if not part.compute:
        choices = [f"{part.profile} (empty)", "empty"]
    elif [device_profile(part.profile, slices) for slices in part.compute] == [part.profile]:
        slices, _, rest = part.profile.partition(".")
        choices = [part.profile, slices + rest.partition("gb")[2], slices]
    else:
        inside = "+".join(f"{slices}c" for slices in part.compute)
        choices = [f"{part.profile} as {inside}", inside]
    return next((choice for choice in choices if len(choice) <= room), choices[-1][:room])
