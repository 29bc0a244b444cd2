"""Group names, and the guard against one piece of hardware being booked under two of them."""

from dataclasses import replace

import pytest
from support.controllers import ON_WHOLE, PARTITIONED, WHOLE, allocation

from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Grant
from nomad_gpu.core.offers import groups
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.daemon.facts import Reserved
from nomad_gpu.model import MigDevice, Scan

SHARES = [[], [{"replicas": 3, "mps": False}], [{"memory_unit": "8GiB"}]]


def after(observed, gpu, share=(), **news):
    config = parse_config({"share": list(share)})
    observed = advance(observed, Intent(), News(Scan((gpu,)), **news), config, 1).observed
    return observed, build_inventory(observed, config, Intent())


def with_instance(profile):
    instance = MigDevice("MIG-0", 0, f"A100 MIG {profile}", profile, memory_mib=20000)
    return replace(PARTITIONED, mig_devices=(instance,))


@pytest.mark.parametrize("share", SHARES)
@pytest.mark.parametrize(
    ("was", "now"),
    [
        (replace(WHOLE, name="NVIDIA H100 PCIe"), replace(WHOLE, name="NVIDIA H100")),
        (replace(WHOLE, name="NVIDIA H100"), replace(WHOLE, name="NVIDIA H100 PCIe")),
        (with_instance("1g.5gb"), with_instance("1g.5gb+me")),
        (with_instance("3g.20gb"), with_instance("4g.20gb")),
        (WHOLE, with_instance("7g.40gb")),
        (with_instance("7g.40gb"), WHOLE),
    ],
)
def test_hardware_waits_for_whoever_has_it_under_an_old_grant(share, was, now):
    observed, inventory = after(Observed(), was, share)
    offered = inventory.schedulable
    holder = allocation("old", max(offered, key=str))
    observed, inventory = after(observed, was, share, allocations=[holder], all_visible=True)
    assert inventory.schedulable == offered

    observed, inventory = after(observed, now, share, allocations=[holder], all_visible=True)
    assert inventory.offers
    assert not inventory.schedulable
    assert not after(observed, now, share)[1].schedulable
    # Another holder of the same UUID may be hidden. A MIG switch waits only for those in view.
    switched = was.mig_enabled != now.mig_enabled
    assert bool(after(observed, now, share, allocations=[])[1].schedulable) == switched
    ended = [replace(holder, alive=False)]
    assert after(observed, now, share, allocations=ended, all_visible=True)[1].schedulable


def test_a_memory_unit_that_is_no_longer_offered_keeps_its_card_out():
    observed, _ = after(Observed(), WHOLE, SHARES[2])
    last = Grant("gpu-memory", "A100 GPU-0", "GPU-0::8192mib-4")
    news = {"allocations": [allocation("old", last)], "all_visible": True}
    assert after(observed, WHOLE, SHARES[2], **news)[1].schedulable
    smaller = replace(WHOLE, reserved_mib=8000)
    assert not after(observed, smaller, SHARES[2], **news)[1].schedulable


def test_an_instance_does_not_wait_for_the_holder_of_a_neighbour_that_is_gone():
    gone = allocation("old", Grant("gpu", "A100 MIG 3g.20gb", "MIG-1"))
    observed = Observed(parents={"MIG-1": "GPU-0"})
    assert after(observed, PARTITIONED, allocations=[gone], all_visible=True)[1].schedulable


def test_a_renamed_card_that_was_given_out_waits_until_nomad_answers_or_is_given_up_on():
    observed, inventory = after(Observed(), WHOLE)
    renamed = replace(WHOLE, name="NVIDIA A100")
    assert after(observed, renamed, awaits_nomad=True)[1].schedulable
    observed = Reserved([inventory.offers[ON_WHOLE.id]], 1, by_index=False).applied_to(observed)
    observed, inventory = after(observed, renamed, awaits_nomad=True)
    assert "asking Nomad" in inventory.offers["GPU-0"].unavailable
    assert after(observed, renamed)[1].schedulable


@pytest.mark.parametrize("not_knowing", [{}, {"allocations": []}], ids=["away", "narrow token"])
def test_a_renamed_card_goes_on_waiting_while_its_holder_could_be_hidden(not_knowing):
    observed, inventory = after(Observed(), WHOLE, allocations=[])
    observed = Reserved([inventory.offers[ON_WHOLE.id]], 1, by_index=False).applied_to(observed)
    renamed = replace(WHOLE, name="NVIDIA A100")
    for _ in range(2):
        observed, inventory = after(observed, renamed, **not_knowing)
        assert "uncordon it then" in inventory.offers["GPU-0"].unavailable
    assert after(observed, renamed, allocations=[], all_visible=True)[1].schedulable

    config, uncordoned = parse_config({}), Intent(cleared={"GPU-0": 1})
    observed = advance(observed, uncordoned, News(**not_knowing), config, 2).observed
    assert build_inventory(observed, config, uncordoned).schedulable


def test_a_card_that_was_renamed_while_ignored_waits_when_it_is_offered_again():
    held = {"allocations": [allocation("old")], "all_visible": True}
    observed, _ = after(Observed(), WHOLE, **held)
    renamed = replace(WHOLE, name="NVIDIA A100")
    ignoring = parse_config({"ignored_gpu_ids": ["GPU-0"]})
    observed = advance(observed, Intent(), News(Scan((renamed,)), **held), ignoring, 1).observed
    assert not after(observed, renamed, awaits_nomad=True)[1].schedulable


@pytest.mark.parametrize("share", SHARES)
def test_the_profile_can_be_read_back_from_every_name(share):
    for gpu, profile in ((WHOLE, ""), (with_instance("1c.3g.20gb"), "1c.3g.20gb")):
        names = [group.name for group in after(Observed(), gpu, share)[1].groups]
        assert {groups.profile_in(name) for name in names} == {profile}
