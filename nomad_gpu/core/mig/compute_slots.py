"""The room for compute instances inside one GPU instance.

A GPU instance has a row of slots, one for each of its slices. A compute instance takes 1, 2, 4 or
8 of them, and starts at a multiple of that number. So one of three slices takes four slots, and
wastes a slice unless it comes last in the row.
"""

from collections.abc import Collection, Sequence


def slots_taken_by(slices: int) -> int:
    """The slots that a compute instance takes: its slices, rounded up to a power of two."""
    return 1 << (slices - 1).bit_length()


def find_starts(
    instance_slices: int, new: Sequence[int], taken: Collection[int] = ()
) -> list[int] | None:
    """Where compute instances with the `new` numbers of slices can start. None if they do not fit.

    `taken` has the slots of those that are there already.
    """
    if not new:
        return []
    if sum(new) > instance_slices - sum(slot < instance_slices for slot in set(taken)):
        return None
    width = slots_taken_by(new[0])
    for start in range(0, instance_slices - new[0] + 1, width):
        slots = set(range(start, start + width))
        if slots.isdisjoint(taken):
            others = find_starts(instance_slices, new[1:], slots.union(taken))
            if others is not None:
                return [start, *others]
    return None
