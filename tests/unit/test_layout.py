"""The solver, against brute force on the simulated hardware's own rules."""

import functools
import random
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nomad_gpu.core.mig.layout import (
    ProfileCount,
    device_counts,
    kept_devices,
    parse_request,
    solve,
)
from nomad_gpu.core.mig.profiles import device_profile
from nomad_gpu.core.mig.steps import AddCompute, AddInstance, RemoveCompute, steps_towards
from nomad_gpu.errors import RefusedError
from nomad_gpu.model import Gpu, MigDevice, Partition, Profile
from nomad_gpu.sim.catalog import MODELS
from nomad_gpu.sim.hardware import SimulatedCard
from nomad_gpu.sim.nvml.codes import CallRefused

MIG_MODELS = [kind for kind, model in MODELS.items() if model.profiles]


def profiles(kind):
    return [
        Profile(p.name, p.id, p.slices, p.most, p.starts, p.size, p.memory_mib)
        for p in MODELS[kind].profiles
    ]


@functools.cache
def every_layout(kind):
    """All that the hardware accepts, as sets of (start, profile)."""

    def grow(card, first):
        yield frozenset((instance.start, instance.profile) for instance in card.instances)
        for profile in card.model.profiles:
            for start in (start for start in profile.starts if start >= first):
                bigger = SimulatedCard(kind, "", 0, True, True, [*card.instances])
                try:
                    bigger.add_instance(profile, start)
                except CallRefused:
                    continue
                yield from grow(bigger, start + 1)

    return sorted(grow(SimulatedCard(kind, "", 0, mig=True), 0), key=sorted)


def gpu_with(kind, layout):
    parts, migs = [], []
    for slot, (start, name) in enumerate(sorted(layout)):
        profile = MODELS[kind].profile(name)
        parts.append(Partition(start, profile.size, profile.id, (profile.slices,), name, start))
        migs.append(MigDevice(f"{start}/{name}", slot, None, name, start, 0, profile.slices))
    return Gpu("GPU-0", 0, mig_enabled=True, mig_devices=tuple(migs), partitions=tuple(parts))


def tally(layout):
    return Counter(name for _, name in layout)


@pytest.mark.parametrize("kind", MIG_MODELS)
@settings(max_examples=150)
@given(data=st.data())
def test_solver_agrees_with_brute_force(kind, data):
    layouts = every_layout(kind)
    names = st.sampled_from([profile.name for profile in profiles(kind)])
    any_counts = st.lists(names, min_size=1, max_size=7).map(Counter)
    wanted = data.draw(any_counts | st.sampled_from(layouts[1:]).map(tally))
    before = data.draw(st.sampled_from(layouts))
    busy = {place for place in sorted(before) if data.draw(st.booleans())}
    gpu, busy_ids = gpu_with(kind, before), {f"{start}/{name}" for start, name in busy}
    request = tuple(ProfileCount(name, count) for name, count in wanted.items())

    possible = [layout for layout in layouts if tally(layout) == wanted]
    if not possible:
        with pytest.raises(RefusedError, match="does not fit"):
            solve(gpu, profiles(kind), request, busy_ids)
        return
    solved = solve(gpu, profiles(kind), request, busy_ids)
    placed = frozenset((part.start, part.profile) for part in solved)
    assert placed in possible
    best = max((len(layout & busy), len(layout & before)) for layout in possible)
    assert (len(placed & busy), len(placed & before)) == best
    assert kept_devices(gpu, solved) == {f"{start}/{name}" for start, name in placed & before}


@pytest.mark.parametrize("kind", MIG_MODELS)
def test_max_is_the_most_that_brute_force_fits_beside_another(kind):
    tallies = {frozenset(tally(layout).items()) for layout in every_layout(kind)}
    for one in profiles(kind):
        for many in (other for other in profiles(kind) if other != one):
            fits = [n for n in range(1, 8) if frozenset({(one.name, 1), (many.name, n)}) in tallies]
            if fits:
                request = parse_request(f"{many.name}:max,{one.name}")
                solved = solve(gpu_with(kind, ()), profiles(kind), request, ())
                assert device_counts(solved) == {one.name: 1, many.name: max(fits)}


def test_compute_instances_share_gpu_instances():
    request = parse_request("1c.3g.20gb:4, 2c.3g.20gb")
    solved = solve(gpu_with("a100", ()), profiles("a100"), request, ())
    assert sorted(part.compute for part in solved) == [(1, 1, 1), (2, 1)]


def as_read(card):
    """The Gpu that a scan of the card would give."""
    migs, parts = [], []
    for instance in card.instances:
        profile = card.model.profile(instance.profile)
        for number, compute in instance.compute.items():
            uuid, slices = card.mig_uuid(instance.id, number), compute.profile.slices
            slots = tuple(compute.slots) if slices < profile.slices else None
            migs.append(MigDevice(uuid, 0, None, None, instance.id, number, slices, 0, slots))
        inside = tuple(sorted((c.profile.slices for c in instance.compute.values()), reverse=True))
        place = instance.start, profile.size, profile.id
        parts.append(Partition(*place, inside, profile.name, instance.id))
    return Gpu("GPU-0", 0, mig_enabled=True, mig_devices=tuple(migs), partitions=tuple(parts))


def take(card, step):
    if isinstance(step, AddInstance):
        card.add_instance(card.model.profile(step.partition.profile), step.partition.start)
        return
    (instance,) = [each for each in card.instances if each.start == step.partition.start]
    if isinstance(step, AddCompute):
        offered = card.model.compute_profiles(instance.profile).values()
        card.add_compute(
            instance, min(p.id for p in offered if p.slices == step.slices), step.start
        )
    elif isinstance(step, RemoveCompute):
        del instance.compute[step.compute_id]
    else:
        card.instances.remove(instance)


@pytest.mark.parametrize("kind", ["h100", "a100", "a30"])
def test_whatever_the_solver_accepts_can_be_made_beside_what_it_keeps(kind):
    chance, made, kept_some = random.Random(kind), 0, 0
    for _ in range(400):
        card = SimulatedCard(kind, "GPU-0", 0, mig=True)
        outer = chance.choice([each for each in card.model.profiles if each.slices > 1])
        instance = card.add_instance(outer, chance.choice(outer.starts))
        offered = list(card.model.compute_profiles(outer.name).values())
        for compute in chance.choices(offered, k=chance.randrange(6)):  # by another tool, anywhere
            with suppress(CallRefused):
                card.add_compute(instance, compute.id, chance.choice(compute.starts))
        gpu = as_read(card)
        busy = {mig.uuid for mig in gpu.mig_devices if chance.random() < 0.5}
        sizes = [each.slices for each in chance.choices(offered, k=chance.randint(1, 4))]
        wanted = Counter(device_profile(outer.name, slices) for slices in sizes)
        request = tuple(ProfileCount(*each) for each in wanted.items())
        try:
            layout = solve(gpu, profiles(kind), request, busy)
        except RefusedError:
            continue
        kept = kept_devices(gpu, layout, busy)
        staying = [
            instance.compute[m.compute_instance_id] for m in gpu.mig_devices if m.uuid in kept
        ]
        for step in steps_towards(gpu, layout, kept):
            take(card, step)
        assert device_counts(as_read(card).partitions) == wanted
        assert all(any(each is c for c in instance.compute.values()) for each in staying)
        made, kept_some = made + 1, kept_some + bool(kept)
    assert made > 100 and kept_some > 40


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("4g.20gb,3g.20gb:2", "What would fit: 3g.20gb:1 or 1g.5gb:3"),
        ("1g.5gb:99", "What would fit: 1g.5gb:7"),
        ("7g.40gb,1g.5gb", "Nothing more would fit"),
        ("3g.40gb", "has no profile 3g.40gb"),
        ("4c.3g.20gb", "can hold 1c.3g.20gb, 2c.3g.20gb, 3g.20gb"),
        ("3g", "cannot read"),
        ("1g.5gb:0", "cannot read"),
        ("off,1g.5gb", "cannot read"),
    ],
)
def test_refusals_say_what_would_work(text, message):
    with pytest.raises(RefusedError, match=message):
        solve(gpu_with("a100", ()), profiles("a100"), parse_request(text), ())
