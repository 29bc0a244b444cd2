"""Devices that are made to order, such as `nvidia/20GB@sweep`, under real Nomad."""

import shutil

import pytest
from support.cluster import device, granted, job, place_of, rule
from support.on_demand import (
    H100,
    ON_DEMAND,
    SOON_GIVEN_BACK,
    UNITS_ON_DEMAND,
    assert_no_harm,
    batch,
    group_of,
    layouts,
    sized,
    wait_for_state,
)

from nomad_gpu.core.allocations import uuid_in
from nomad_gpu.core.offers.groups import profile_in
from nomad_gpu.sim.nomad.agent import wait_until

LIKES_H100 = [rule("model", "regexp", "H100", Weight=50)]


def hardware_of(allocation):
    return sorted(uuid_in(each) for each in granted(allocation))


@pytest.mark.long
def test_one_request_gets_an_instance_a_share_or_a_card_and_each_is_given_back(cluster):
    big = cluster.node("h100", "h100", **ON_DEMAND, **SOON_GIVEN_BACK)
    small = cluster.node("l4", **UNITS_ON_DEMAND, **SOON_GIVEN_BACK)
    cluster.submit(job("card", sized("70GB")))
    cluster.submit(job("keen", sized("20GB", affinities=LIKES_H100), 5))
    (card,), keen = cluster.running("card"), cluster.running("keen", 5)
    assert group_of(card) == [H100]
    assert sorted(layouts(big), key=bool) == [None, ["1g.20gb"] * 4]
    told = {group_of(each)[0]: cluster.environment(each) for each in keen}
    share, instance = told["NVIDIA L4 share 1"], told[f"{H100} MIG 1g.20gb instance 1"]
    assert (share["NOMAD_GPU_MEMORY_MIB"], share["TF_FORCE_GPU_ALLOW_GROWTH"]) == ("19073", "true")
    assert share["NOMAD_GPU_UUIDS"] == small.gpus.uuid(0)
    assert int(instance["NOMAD_GPU_MEMORY_MIB"]) >= 19073
    assert "TF_FORCE_GPU_ALLOW_GROWTH" not in instance
    assert int(cluster.environment(card)["NOMAD_GPU_MEMORY_MIB"]) > 80_000

    # What is left of the L4 serves memory units and another size, and no more than it has.
    (units,) = cluster.run(job("units", device(name="nvidia/gpu-memory", count=2)))
    (crumb,) = cluster.run(job("crumb", sized("1GiB@web")))
    assert hardware_of(units)[0] == hardware_of(crumb)[0] == small.gpus.uuid(0)
    cluster.submit(job("too-much", sized("1GiB")))
    wait_for_state(cluster, big, "too-much", "no_room")
    cluster.stop("too-much")

    # A freed device goes to its own name at once, and to another only once it is renamed.
    cluster.submit(job("labelled", sized("70GB@train"), Priority=90))
    cluster.submit(job("same", sized("70GB"), Priority=10))
    wait_for_state(cluster, big, "same", "no_room")
    cluster.stop("card")
    assert granted(cluster.running("same")[0]) == granted(card)
    cluster.stop("same")
    assert hardware_of(cluster.running("labelled")[0]) == hardware_of(card)
    assert all(map(cluster.untouched, [*keen, units, crumb]))

    for name in ("labelled", "keen", "units", "crumb"):
        cluster.stop(name)
    cluster.wait_for_healthy(big, [big.gpus.uuid(0), big.gpus.uuid(1)])
    cluster.wait_for_healthy(small, [small.gpus.uuid(0)])
    assert_no_harm(cluster)


@pytest.mark.long
def test_no_job_takes_a_device_of_another_size_though_schedulers_race(three_servers):
    cluster = three_servers
    for _ in range(2):
        cluster.node("h100", "h100", **ON_DEMAND)
    least = {"10GB": "1g.10gb", "20GB": "1g.20gb", "40GB": "3g.40gb", "80GB": ""}
    sizes = ["80GB", *["10GB", "20GB", "10GB", "40GB"] * 2, "20GB", "10GB"]
    for number, size in enumerate(sizes):
        cluster.submit(batch(f"job-{number}", sized(size), Priority=90 if size == "10GB" else 10))
    for number, size in enumerate(sizes):
        # Nomad tries a job that has lost a race again once a minute, and it may lose again.
        (allocation,) = cluster.running(f"job-{number}", seconds=240)
        assert profile_in(group_of(allocation)[0]) == least[size]
    assert_no_harm(cluster)


@pytest.mark.long
def test_a_count_is_of_different_gpus_and_a_constraint_insists_on_isolation(cluster):
    shares = [
        {"match": ["2"], "memory_unit": "1GiB", "on_demand": True},
        {"match": ["3"], "memory_unit": "1GiB", "on_demand": True, "mps": True},
    ]
    node = cluster.node("h100", "h100", "l4", "l4", share=shares, **ON_DEMAND)
    cluster.submit(job("pairs", sized("10GB", rule("isolation", "=", "mig"), count=2), 2))
    cluster.submit(job("hard", sized("8GiB", rule("isolation", "=", "mps")), 2))
    cluster.submit(job("whole", sized("gpu@train")))
    for pair in cluster.running("pairs", 2):
        assert sorted(place_of(node.gpus, uuid)[0] for uuid in hardware_of(pair)) == [0, 1]
    for each in cluster.running("hard", 2):
        told = cluster.environment(each)
        assert told["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "0=8192M"
        assert told["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] == "37"
    assert hardware_of(cluster.running("whole")[0]) == [node.gpus.uuid(2)]
    assert_no_harm(cluster)


@pytest.mark.long
def test_nothing_is_booked_twice_across_a_restart_a_reboot_lost_state_or_a_new_config(cluster):
    config = ON_DEMAND | UNITS_ON_DEMAND
    node = cluster.node("h100", "l4", **config)
    cluster.submit(job("card", sized("gpu@train", rule("model", "regexp", "H100"))))
    cluster.submit(job("share", sized("10GB", rule("model", "regexp", "L4"))))
    holders = [*cluster.running("card"), *cluster.running("share")]
    held = [device_id for each in holders for device_id in granted(each)]
    cluster.submit(batch("plain", device()))
    cluster.submit(batch("units", device(name="nvidia/gpu-memory", count=20)))

    def assert_still_theirs(is_healthy):
        wait_for_state(cluster, node, "plain", "no_room" if is_healthy else "unplanned")
        cluster.wait_for_healthy(node, held if is_healthy else [])
        assert not cluster.allocations("plain") + cluster.allocations("units")

    cluster.restart(node, **config)
    assert_still_theirs(is_healthy=True)
    node.stop()
    wait_until("the driver to be free", lambda: not node.gpus.is_open("driver"))
    node.gpus.reboot()
    cluster.start_client(node)
    assert_still_theirs(is_healthy=True)
    for each in holders:
        cluster.on_gpu(each)
    node.stop()
    shutil.rmtree(node.folder / "state")
    cluster.start_client(node)
    assert_still_theirs(is_healthy=True)
    cluster.restart(node, share=[{"match": ["NVIDIA L4"], "memory_unit": "1GiB"}])
    assert_still_theirs(is_healthy=False)
    assert all(map(cluster.untouched, holders))

    cluster.stop("card")
    cluster.stop("share")
    cluster.running("plain")
    cluster.running("units")
    assert_no_harm(cluster)


@pytest.mark.long
def test_an_instance_that_an_operators_layout_keeps_has_its_name_for_as_long_as_it_is_held(cluster):
    node = cluster.node("h100", **ON_DEMAND)
    cluster.submit(job("gone", sized("10GB")))
    (web,) = cluster.run(job("web", sized("40GB")))
    cluster.running("gone")
    cluster.stop("gone")
    cluster.command(node, "mig", "apply", "--gpu", "0", "--layout", "3g.40gb,2g.20gb", "--yes")
    instances = node.gpus.mig_uuids(0)
    cluster.wait_for_healthy(node, {*granted(web), *instances} - set(hardware_of(web)))
    assert cluster.untouched(web)
    cluster.stop("web")
    cluster.wait_for_healthy(node, instances)
    assert layouts(node) == [["2g.20gb", "3g.40gb"]]
    assert_no_harm(cluster)
