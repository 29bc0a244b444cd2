"""MIG layouts as people ask for them, and the solver that places them.

Solving needs only the card's profiles, so an impossible layout is refused before anything
is touched.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from nomad_gpu.core.mig.compute_slots import find_starts
from nomad_gpu.core.mig.profiles import device_profile, is_profile, slices_of, split_profile
from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Gpu, Layout, MigDevice, Partition, Profile
from nomad_gpu.text import did_you_mean

# The compute instances that a GPU instance offers, both in slices.
_COMPUTE_SIZES = {1: (1,), 2: (1, 2), 3: (1, 2, 3), 4: (1, 2, 4), 7: (1, 2, 3, 4, 7)}
_MOST_DEVICES = 64


@dataclass(frozen=True)
class ProfileCount:
    """One item of a requested layout: a profile, and how many devices of it."""

    profile: str  # of a MIG device: 3g.20gb, or 1c.3g.20gb
    count: int | None  # None is as many as fit


LayoutRequest = tuple[ProfileCount, ...] | None  # None is MIG off
_Shape = tuple[Profile, tuple[int, ...]]  # a GPU instance, and the compute instances in it


def parse_request(text: str) -> LayoutRequest:
    """Read `off`, or PROFILE[:COUNT] joined by commas."""
    if text.strip().lower() == "off":
        return None
    request = []
    for part in text.lower().strip().removesuffix(",").split(",", _MOST_DEVICES):
        profile, colon, count = (word.strip() for word in part.partition(":"))
        if not is_profile(profile) or (colon and not re.fullmatch("max|[1-9][0-9]?", count)):
            raise RefusedError(
                f'cannot read "{part.strip()[:60]}": a layout is "off", or PROFILE[:COUNT] joined '
                'by commas, such as "3g.20gb,1g.5gb:3" or "1g.10gb:max"'
            )
        request.append(ProfileCount(profile, None if count == "max" else int(count or 1)))
    return tuple(request)


def device_counts(partitions: Sequence[Partition]) -> Counter[str]:
    return Counter(device_profile(p.profile, slices) for p in partitions for slices in p.compute)


def describe(layout: Layout) -> str:
    if layout is None:
        return "off"
    return describe_devices(device_counts(layout))


def describe_devices(counts: Counter[str]) -> str:
    """The layout that has that many MIG devices of each profile."""
    items = (name if count == 1 else f"{name}:{count}" for name, count in counts.items())
    return ",".join(items) or "no instances"


def kept_devices(gpu: Gpu, layout: Layout, prefer: Collection[str] = ()) -> frozenset[str]:
    """The UUIDs of the devices that a change to this layout need not touch."""
    if layout is None and not gpu.mig_enabled:
        return frozenset([gpu.uuid])
    if layout is None or not gpu.mig_enabled:
        return frozenset()
    wanted = {(part.start, part.profile_id): part for part in layout}
    kept: list[MigDevice] = []
    for part in gpu.partitions:
        if target := wanted.get((part.start, part.profile_id)):
            inside = [mig for mig in gpu.mig_devices if mig.gpu_instance_id == part.id]
            kept += _best_to_keep(inside, target, prefer)
    return frozenset(mig.uuid for mig in kept)


def _best_to_keep(
    present: Sequence[MigDevice], target: Partition, prefer: Collection[str]
) -> Sequence[MigDevice]:
    """The most preferred compute instances, then the most others, that leave room for the rest.

    If no choice does, the target is one that only another tool could make, and all that it has
    in common with the present instances is kept.
    """
    if tuple(mig.compute_slices for mig in present) == target.compute:
        return present
    choices = [
        choice
        for count in range(len(present), -1, -1)
        for choice in combinations(present, count)
        if Counter(mig.compute_slices for mig in choice) <= Counter[int | None](target.compute)
    ]
    choices.sort(key=lambda choice: -sum(mig.uuid in prefer for mig in choice))
    return next((each for each in choices if starts_beside(each, target) is not None), choices[0])


def missing_compute(kept: Sequence[MigDevice], target: Partition) -> list[int]:
    """The slices of each compute instance that has to be added to the kept ones, largest first."""
    missing = Counter(target.compute) - Counter(mig.compute_slices or 0 for mig in kept)
    return sorted(missing.elements(), reverse=True)


def starts_beside(kept: Sequence[MigDevice], target: Partition) -> list[int] | None:
    """The first slot of each missing compute instance, or None if the kept ones leave no room."""
    slices = slices_of(target.profile)
    taken = {slot for mig in kept for slot in mig.compute_slots or range(slices)}
    return find_starts(slices, missing_compute(kept, target), taken)


def solve(
    gpu: Gpu, profiles: Sequence[Profile], request: LayoutRequest, busy: Collection[str]
) -> Layout:
    """The placement that keeps the most busy instances, then others, then the most room."""
    if request is None:
        return None
    counts = _counts(gpu, profiles, request)
    if counts == device_counts(gpu.partitions) and all(part.compute for part in gpu.partitions):
        return gpu.partitions

    def merit(layout: tuple[Partition, ...]) -> tuple[int, int, int]:
        kept = kept_devices(gpu, layout, busy)
        room = sum(p.slices for p in profiles for start in p.starts if _is_free(layout, start, p))
        return len(kept.intersection(busy)), len(kept), room

    return max(_placements(_shapes(profiles, counts)), key=merit)


def most_that_fit(profiles: Sequence[Profile], beside: Counter[str], name: str) -> int:
    more = 0
    while _fits(profiles, beside + Counter({name: more + 1})):
        more += 1
    return more


def room_beside(placed: Sequence[Partition], profiles: Sequence[Profile], profile: Profile) -> int:
    """How many more of a profile fit without moving anything."""
    present = [each for part in placed for each in profiles if each.id == part.profile_id]
    added: list[Partition] = []
    for start in profile.starts:
        allowed = can_coexist(present + [profile] * (len(added) + 1))
        if allowed and _is_free([*placed, *added], start, profile):
            added.append(Partition(start, profile.size, profile.id, (), profile.name))
    return len(added)


def _counts(gpu: Gpu, profiles: Sequence[Profile], request: Sequence[ProfileCount]) -> Counter[str]:
    """How many of each device, with `max` worked out in the order given."""
    names = [_canonical(gpu, profiles, wanted.profile) for wanted in request]
    counts: Counter[str] = Counter()
    for name, wanted in zip(names, request, strict=True):
        least = wanted.count or 1
        if not _fits(profiles, counts + Counter({name: least})):
            raise RefusedError(_why_not(gpu, profiles, counts, name, least))
        counts[name] += least
    for name, wanted in zip(names, request, strict=True):
        if wanted.count is None:
            counts[name] += most_that_fit(profiles, counts, name)
    return counts


def _canonical(gpu: Gpu, profiles: Sequence[Profile], name: str) -> str:
    slices, instance = split_profile(name)
    known = [profile.name for profile in profiles]
    if not known:
        raise RefusedError(f"GPU {gpu.index} ({gpu.name}) has no MIG profiles")
    if instance not in known:
        raise RefusedError(
            f"GPU {gpu.index} ({gpu.name}) has no profile {instance}"
            f"{did_you_mean(instance, known)}. It has {', '.join(known)}"
        )
    sizes = _COMPUTE_SIZES.get(slices_of(instance), (1, slices_of(instance)))
    if slices not in sizes:
        choices = ", ".join(device_profile(instance, size) for size in sizes)
        raise RefusedError(f"there is no {name}. A {instance} instance can hold {choices}")
    return device_profile(instance, slices)


def _why_not(
    gpu: Gpu, profiles: Sequence[Profile], placed: Counter[str], name: str, count: int
) -> str:
    beside = ""
    if placed:
        beside = " beside " + ",".join(f"{other}:{n}" for other, n in placed.items())
    names = dict.fromkeys([name, *(profile.name for profile in profiles)])
    options = [f"{other}:{n}" for other in names if (n := most_that_fit(profiles, placed, other))]
    would_fit = f"What would fit: {' or '.join(options)}" if options else "Nothing more would fit"
    return f"{name}:{count} does not fit on GPU {gpu.index}{beside}. {would_fit}"


def _fits(profiles: Sequence[Profile], counts: Counter[str]) -> bool:
    return next(_placements(_shapes(profiles, counts)), None) is not None


def _shapes(profiles: Sequence[Profile], counts: Counter[str]) -> list[_Shape]:
    """Pack compute instances into as few GPU instances as possible, largest first."""
    by_name = {profile.name: profile for profile in profiles}
    bins: list[tuple[Profile, list[int]]] = []
    for slices, instance in sorted(map(split_profile, counts.elements()), reverse=True):
        profile = by_name[instance]
        for other, inside in bins:
            if other == profile and find_starts(profile.slices, [*inside, slices]) is not None:
                inside.append(slices)
                break
        else:
            bins.append((profile, [slices]))
    shapes = [(profile, tuple(inside)) for profile, inside in bins]
    return sorted(shapes, key=lambda shape: (-shape[0].size, shape[0].name, shape[1]))


def can_coexist(profiles: Sequence[Profile]) -> bool:
    """Whether a card can have all these instances, wherever they are placed."""
    names = [profile.name for profile in profiles]
    # One instance takes the card's extra media engines, or with +me.all every one of them.
    if sum("+me" in name for name in names) > 1:
        return False
    if any("+me.all" in name for name in names) and sum("-me" not in name for name in names) > 1:
        return False
    return all(names.count(profile.name) <= profile.most for profile in profiles)


def _is_free(placed: Sequence[Partition], start: int, profile: Profile) -> bool:
    return all(start + profile.size <= p.start or p.start + p.size <= start for p in placed)


def _placements(shapes: Sequence[_Shape]) -> Iterator[tuple[Partition, ...]]:
    def extend(placed: tuple[Partition, ...]) -> Iterator[tuple[Partition, ...]]:
        if len(placed) == len(shapes):
            yield tuple(sorted(placed))
            return
        profile, compute = shape = shapes[len(placed)]
        # Equal shapes go in rising order, so that each arrangement comes once.
        after = placed[-1].start if placed and shapes[len(placed) - 1] == shape else -1
        for start in profile.starts:
            if start > after and _is_free(placed, start, profile):
                partition = Partition(start, profile.size, profile.id, compute, profile.name)
                yield from extend((*placed, partition))

    if can_coexist([profile for profile, _ in shapes]):
        yield from extend(())
