from hypothesis import given
from hypothesis import strategies as st

from nomad_gpu.config import Config
from nomad_gpu.core.known_gpus import KnownGpu, merge_scan
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.errors import Problem
from nomad_gpu.model import Gpu, MigDevice, Scan


def inventory_of(cards):
    return build_inventory(Observed(tuple(cards)), Config(), Intent())


@st.composite
def machines(draw):
    gpus = []
    for index in range(draw(st.integers(0, 5))):
        profiles = draw(st.none() | st.lists(st.sampled_from(["1g.5gb", "3g.20gb"]), max_size=4))
        migs = tuple(
            MigDevice(f"MIG-{index}-{slot}", slot, profile=profile)
            for slot, profile in enumerate(profiles or ())
        )
        gpus.append(
            Gpu(
                f"GPU-{index}",
                index,
                name=draw(st.sampled_from(["A", "B", None])),
                power_limit_w=draw(st.sampled_from([None, 250, 400])),
                mig_enabled=profiles is not None,
                mig_devices=migs,
            )
        )
    return gpus


@given(machines())
def test_each_device_is_offered_once_and_never_a_parent(gpus):
    inventory = inventory_of([KnownGpu(gpu) for gpu in gpus])
    offered = [offer.id for group in inventory.groups for offer in group.offers]
    whole = [gpu.uuid for gpu in gpus if not gpu.mig_enabled]
    assert sorted(offered) == whole + [mig.uuid for gpu in gpus for mig in gpu.mig_devices]
    names = [group.name for group in inventory.groups]
    assert all(names)
    assert len(set(names)) == len(names)


@given(machines())
def test_a_number_holds_for_every_member(gpus):
    for group in inventory_of([KnownGpu(gpu) for gpu in gpus]).groups:
        limits = [offer.device.gpu.power_limit_w for offer in group.offers]
        power = group.attributes.get("power")
        assert (power and power.value) == (None if None in limits else min(limits))


@given(machines(), st.randoms())
def test_the_order_of_a_scan_does_not_matter(gpus, random):
    shuffled = random.sample(gpus, len(gpus))
    assert merge_scan((), Scan(tuple(shuffled))) == merge_scan((), Scan(tuple(gpus)))


@given(machines())
def test_an_outage_keeps_every_id_and_offers_none_as_healthy(gpus):
    before = merge_scan((), Scan(tuple(gpus)))
    offers = inventory_of(merge_scan(before, Scan(outage=Problem("gone")))).offers
    assert offers.keys() == inventory_of(before).offers.keys()
    assert all(offer.unavailable == "gone" for offer in offers.values())


def test_a_string_that_differs_is_left_out():
    cards = [KnownGpu(Gpu(f"GPU-{n}", n, "A", display=bool(n), persistence=True)) for n in (0, 1)]
    (group,) = inventory_of(cards).groups
    assert "display_state" not in group.attributes
    assert group.attributes["persistence_mode"].value == "Enabled"
