"""Where on its card each device lies, for drawing it to scale."""

from itertools import groupby

from nomad_gpu.model import Gpu

_UNITS = (4, 8, 12)  # how many placement units a card has, depending on its model


def spans(gpu: Gpu) -> dict[str, tuple[float, float]]:
    """Each device's two ends, from 0 to 1. Where the driver hides placements, they are in a row."""
    places = {part.id: part for part in gpu.partitions}
    found, right = {gpu.uuid: (0.0, 1.0)}, 0.0
    by_instance = sorted(gpu.mig_devices, key=lambda mig: mig.gpu_instance_id or 0)
    for instance, members in groupby(by_instance, lambda mig: mig.gpu_instance_id or mig.uuid):
        migs = list(members)
        share = (migs[0].memory_mib or 0) / (gpu.memory_mib or 1) or 1 / 8
        left, width = right, max(round(share * 8), 1) / 8
        if isinstance(instance, int) and (part := places.get(instance)):
            units = min(_UNITS, key=lambda units: abs(part.size / units - share) / share)
            left, width = part.start / units, part.size / units
        total = sum(mig.compute_slices or 1 for mig in migs)
        for mig in migs:
            right = left + width * (mig.compute_slices or 1) / total
            found[mig.uuid], left = (round(left, 6), round(right, 6)), right
    return found
