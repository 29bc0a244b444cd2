"""Draws a GPU's MIG layout to scale."""

from nomad_gpu.core.mig.profiles import device_profile, slices_of, without_suffix
from nomad_gpu.model import Layout, Partition

_PLAN_WIDTH = 64


def draw(layout: Layout, units: int) -> str:
    """A layout as one line, on a card with that many placement units."""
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
