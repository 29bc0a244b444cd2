import pytest
from hypothesis import given
from hypothesis import strategies as st

from nomad_gpu.config import parse_config
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.offers.inventory import MOST_IDS, build_inventory
from nomad_gpu.core.offers.reservation import budget_of
from nomad_gpu.core.offers.warnings import warnings_about
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.core.sharing import budgets
from nomad_gpu.core.sharing.modes import share_mode_in
from nomad_gpu.core.sharing.transition import with_config, with_holders
from nomad_gpu.model import Gpu, MigDevice

shares = st.one_of(
    st.fixed_dictionaries({"replicas": st.integers(1, 8), "mps": st.booleans()}),
    st.fixed_dictionaries({"memory_unit": st.sampled_from(["700MiB", "1GiB", "2 GB"])}),
)


def cards(count, mib, reserved=500):
    gpus = (
        Gpu(f"GPU-{n}", n, "NVIDIA L4", memory_mib=mib, reserved_mib=reserved) for n in range(count)
    )
    return tuple(map(KnownGpu, gpus))


def offered(cards, *share):
    return build_inventory(Observed(cards), parse_config({"share": list(share)}), Intent())


@given(st.integers(1, 4), st.integers(4000, 50000), shares)
def test_shares_never_add_up_to_more_than_the_card(count, mib, share):
    inventory = offered(cards(count, mib), share)
    for index in range(count):
        offers = [offer for offer in inventory.offers.values() if offer.device.gpu.index == index]
        assert sum(budget_of([offer])[0] for offer in offers) <= mib - 500
        assert all(share_mode_in(offer.id) == offer.share_mode for offer in offers)
    for group in inventory.groups:
        devices = {offer.device.uuid for offer in group.offers}
        assert len(devices) == (len(group.offers) if "replicas" in share else 1)
    assert len({group.name for group in inventory.groups}) == len(inventory.groups)


def test_compute_instances_divide_the_memory_that_they_share():
    migs = tuple(MigDevice(f"MIG-{n}", n, profile="1c.3g.20gb", memory_mib=19968) for n in range(3))
    card = KnownGpu(Gpu("GPU-0", 0, mig_enabled=True, mig_devices=migs))
    assert len(offered((card,), {"memory_unit": "1GiB"}).offers) == 18


@pytest.mark.parametrize(
    ("entry", "count"),
    [("nvidia l4", 2), ("NVIDIA L", 0), ("*L4", 2), (1, 1), ("GPU-0", 1), ("[01]", 2), ("1g.*", 0)],
)
def test_what_match_takes(entry, count):
    share = {"match": [entry], "replicas": 2}
    inventory = offered(cards(2, 8000), share)
    assert sum(len(g.offers) for g in inventory.groups if g.type == "gpu") == 2 - count
    assert bool(warnings_about(cards(2, 8000), parse_config({"share": [share]}))) == (count == 0)


def test_the_limit_on_ids_names_the_unit_to_use():
    big = cards(8, 288 * 1024, reserved=0)
    assert len(offered(big, {"memory_unit": "1GiB"}).schedulable) == 8 * 288
    inventory = offered(big, {"memory_unit": "256MiB"})
    assert len(inventory.offers) <= MOST_IDS
    assert 'use memory_unit = "1GiB"' in list(inventory.offers.values())[-1].unavailable


def test_a_block_that_can_never_win_is_named():
    config = parse_config({"share": [{"replicas": 2}, {"match": ["0"], "replicas": 4}]})
    assert "share block 2 is never used" in warnings_about(cards(1, 8000), config)[0].cause


def test_a_repeat_offender_is_spared_for_longer_each_time_and_then_forgotten():
    offences, now, respites = {}, 0.0, []
    for _ in range(8):
        offences = budgets.with_offence(offences, "job", now)
        respites.append(budgets.spared_until(offences["job"]) - now)
        now += respites[-1]
    assert respites == [60, 120, 240, 480, 960, 1920, 3600, 3600]
    assert budgets.with_offence(offences, "job", now + 86400)["job"].count == 1


def test_a_renamed_card_waits_for_those_who_have_it_under_its_old_name():
    config = parse_config({})
    observed = with_config(Observed(cards(1, 8000)), Intent(), config, 1)
    for group, free in (("NVIDIA L4", 1), ("L4", 0), ("NVIDIA L40", 0), ("NVIDIA L4", 1)):
        holder = Allocation(
            "id", "default", "job", "g", "n", grants=(Grant("gpu", group, "GPU-0"),)
        )
        observed = with_config(
            with_holders(observed, config, [holder], True, 2), Intent(), config, 3
        )
        assert len(build_inventory(observed, config, Intent()).schedulable) == free
