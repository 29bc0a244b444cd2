"""Which instances a new layout may renumber, against what the simulated hardware then does."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.planning import profiles_of

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.mig.layout import kept_devices, parse_request, solve
from nomad_gpu.core.mig.renumbering import held_by_index, renumbered
from nomad_gpu.core.records import LastReservation
from nomad_gpu.model import Gpu, MigDevice, Partition
from nomad_gpu.sim.catalog import MODELS
from nomad_gpu.sim.hardware import SimulatedCard, SimulatedInstance
from nomad_gpu.sim.nvml.codes import CallRefused


def as_read(card):
    migs = [
        MigDevice(card.mig_uuid(gi, ci), slot, None, None, gi, ci, card.instance(gi).compute[ci])
        for slot, (gi, ci) in enumerate(card.slots())
    ]
    parts = []
    for each in card.instances:
        profile, compute = card.model.profile(each.profile), tuple(each.compute.values())
        parts.append(
            Partition(each.start, profile.size, profile.id, compute, each.profile, each.id)
        )
    return Gpu("GPU-0", 0, mig_enabled=True, mig_devices=tuple(migs), partitions=tuple(parts))


def card_with(kind, placed):
    """A card with as many of these (start, profile) as fit."""
    card = SimulatedCard(kind, "GPU-0", 0, mig=True)
    for start, name in placed:
        try:
            instance = card.add_instance(card.model.profile(name), start)
        except CallRefused:
            continue
        instance.compute[0] = card.model.profile(name).slices
    return card


@st.composite
def changes(draw):
    kind = draw(st.sampled_from(["a100", "a30", "h100", "rtxpro6000"]))
    places = [(start, each.name) for each in MODELS[kind].profiles for start in each.starts]
    old, new = (draw(st.lists(st.sampled_from(places), max_size=8)) for _ in range(2))
    staying = draw(st.lists(st.sampled_from(old))) if old else []
    return card_with(kind, old), card_with(kind, staying + new)


@settings(max_examples=300)
@given(changes())
def test_every_instance_whose_index_shifts_is_foreseen(change):
    before, after = map(as_read, change)
    kept = kept_devices(before, after.partitions)
    half_way = [mig for mig in before.mig_devices if mig.uuid in kept]  # after the removals
    shifted = {mig.uuid for slot, mig in enumerate(half_way) if slot != mig.slot}
    slots = {mig.uuid: mig.slot for mig in after.mig_devices}
    shifted |= {mig.uuid for mig in half_way if slots[mig.uuid] != mig.slot}
    assert (
        shifted <= renumbered(before, profiles_of(change[0].kind), after.partitions, kept) <= kept
    )


@pytest.mark.parametrize(
    ("present", "layout", "slots"),
    [
        ({0: "3g.20gb"}, "3g.20gb,1g.5gb:3", []),
        ({0: "3g.20gb"}, "3g.20gb:2", []),
        ({4: "3g.20gb"}, "3g.20gb:2", [0]),
        ({0: "1g.5gb"}, "3g.20gb,1g.5gb", [0]),
        ({0: "1g.5gb", 1: "1g.5gb"}, "1g.5gb:7", []),
        ({0: "3g.20gb", 4: "2g.10gb", 6: "1g.5gb"}, "4g.20gb,2g.10gb,1g.5gb", [1, 2]),
        ({0: "3g.20gb", 4: "2g.10gb", 6: "1g.5gb"}, "3g.20gb,2g.10gb", []),
        ({0: "3g.20gb", 4: "2g.10gb", 6: "1g.5gb"}, "3g.20gb,1g.5gb", [2]),
    ],
)
def test_an_index_that_cannot_shift_is_not_in_doubt(present, layout, slots):
    gpu, profiles = as_read(card_with("a100", present.items())), profiles_of("a100")
    target = solve(gpu, profiles, parse_request(layout), ())
    found = renumbered(gpu, profiles, target, kept_devices(gpu, target))
    assert [mig.slot for mig in gpu.mig_devices if mig.uuid in found] == slots


@pytest.mark.parametrize(("compute_id", "shifts"), [(0, False), (1, True)])
def test_a_new_compute_instance_can_come_before_an_old_one(compute_id, shifts):
    card = SimulatedCard(
        "a100", "GPU-0", 0, True, instances=[SimulatedInstance(1, "3g.20gb", 0, {compute_id: 1})]
    )
    gpu, profiles = as_read(card), profiles_of("a100")
    gpu = replace(gpu, mig_devices=(replace(gpu.mig_devices[0], compute_slots=(compute_id,)),))
    target = solve(gpu, profiles, parse_request("1c.3g.20gb:2"), ())
    assert bool(renumbered(gpu, profiles, target, kept_devices(gpu, target))) == shifts


@pytest.mark.parametrize(
    ("is_confined", "record", "strategy", "is_affected"),
    [
        (False, LastReservation(0, None, None), "uuid", True),
        (True, LastReservation(0, None, None), "uuid", False),
        (False, LastReservation(0, None, None, ignores_docker_index=True), "uuid", False),
        (True, LastReservation(0, None, "0:0", ignores_docker_index=True), "uuid", True),
        (False, None, "uuid", True),
        (True, None, "uuid", False),
        (True, None, "index", True),
    ],
)
def test_a_holder_is_affected_unless_it_cannot_use_the_index(
    is_confined, record, strategy, is_affected
):
    grants, confined = (Grant("gpu", "", "MIG-1"),), frozenset(["MIG-1"] if is_confined else [])
    holder = Allocation("id", "default", "j", "g", "j.g[0]", grants=grants, confined_ids=confined)
    records, config = {"MIG-1": record} if record else {}, Config(device_id_strategy=strategy)
    assert bool(held_by_index({"MIG-1"}, [holder], records, config)) == is_affected
