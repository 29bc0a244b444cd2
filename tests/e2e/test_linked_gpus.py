"""Which GPUs jobs get where cards are linked."""

import pytest
from support.cluster import device, granted, job, only, rule
from support.explaining import explain
from support.on_demand import ON_DEMAND, assert_no_harm, batch, instance, layouts

from nomad_gpu.sim.nomad.agent import wait_until

A100 = "NVIDIA A100-SXM4-80GB"
LINKED_PAIR = device(rule("nvlink", "=", "true"), count=2)


def indexes(node, allocation):
    uuids = [card.uuid for card in node.gpus.read().cards]
    return sorted(uuids.index(each) for each in granted(allocation))


def test_jobs_get_bridged_pairs_and_small_ones_can_pack(cluster):
    node = cluster.node("pairs", group_by="nvlink")
    assert set(cluster.groups(node)) == {f"{A100} island 0", f"{A100} island 2"}
    for attempt in range(6):  # at random, all six would be linked one time in 729
        pairs = cluster.run(job(f"pairs-{attempt}", device(count=2), count=2))
        assert sorted(indexes(node, each) for each in pairs) == [[0, 1], [2, 3]]
        cluster.stop(f"pairs-{attempt}")

    for wants, text in [
        (device(count=4), 'group_by = "nvlink" divides the NVIDIA A100-SXM4-80GB into sets of'),
        (device(name=f"nvidia/gpu/{A100}"), f'names are like "{A100} island 0"'),
        (device(rule("model", "=", A100)), f'Use ${{device.attr.model}} = "{A100}"'),
        (device(rule("island", "=", "1")), "There is: 0, 2"),
    ]:
        assert not cluster.can_place(job("probe", wants))
        assert text in explain(cluster, spec=job("probe", wants))
    advice = 'Add the affinity ${device.attr.island} = "0"'
    assert advice in explain(cluster, spec=job("probe", device()), status=None)

    packing = device(affinities=[rule("island", "=", "0", Weight=100)])
    assert advice not in explain(cluster, spec=job("probe", packing), status=None)
    wait_until("all to be free", lambda: cluster.can_place(job("probe", device(), count=4)))
    small = cluster.run(job("small", packing, count=2))
    assert sorted(indexes(node, each) for each in small) == [[0], [1]]
    assert indexes(node, cluster.run(job("big", LINKED_PAIR))[0]) == [2, 3]

    cluster.stop("small")
    cluster.stop("big")
    for island in ("0", "2"):
        cluster.run(job(f"in-{island}", device(rule("island", "=", island))))
    broken = 'has 2 free, but group_by = "nvlink" has them in different sets'
    wait_until("the advice", lambda: broken in explain(cluster, spec=job("probe", LINKED_PAIR)))


@pytest.mark.long
def test_turning_it_on_and_off_under_jobs_books_nothing_twice(cluster):
    node = cluster.node("pairs")
    uuids = [node.gpus.uuid(index) for index in range(4)]
    assert 'set group_by = "nvlink"' in explain(cluster, spec=job("probe", LINKED_PAIR))
    (first,) = cluster.run(job("first", device(only(uuids[0]))))
    if cluster.version() >= (1, 11, 1):  # an older Nomad would place it, with no device
        cluster.submit(job("second", device(only(uuids[0]))))
        cluster.wait_until_blocked("second")

    cluster.restart(node, group_by="nvlink")
    wait_until("the new groups", lambda: len(cluster.groups(node)) == 2)
    cluster.wait_for_healthy(node, uuids[1:])
    assert "in the old one" in cluster.instances(node)[uuids[0]]["HealthDescription"]
    (pair,) = cluster.run(job("pair", LINKED_PAIR))
    assert "made by group_by" in cluster.command(node, "uninstall", status=1).stdout

    cluster.restart(node)
    wait_until("the old group", lambda: len(cluster.groups(node)) == 1)
    cluster.wait_for_healthy(node, uuids[:2])
    assert cluster.allocations("second") == []
    assert cluster.untouched(first)
    assert cluster.untouched(pair)
    cluster.stop("pair")
    cluster.wait_for_healthy(node, uuids)
    assert_no_harm(cluster)


def test_a_linked_pair_is_made_whole_for_a_job_that_waits(cluster):
    node = cluster.node("pairs", group_by="nvlink", **ON_DEMAND)
    cluster.run(batch("slices", instance("7g.80gb"), count=4))
    cluster.submit(job("pair", LINKED_PAIR))
    cluster.wait_until_blocked("pair")
    cluster.stop("slices")
    (pair,) = cluster.running("pair")
    assert indexes(node, pair) in ([0, 1], [2, 3])
    assert [layouts(node)[index] for index in indexes(node, pair)] == [None, None]
    assert_no_harm(cluster)


def test_a_task_with_two_blocks_learns_of_all_its_gpus(cluster):
    node = cluster.node("l4", "t4", "t4")
    spec = job("both", device(name="nvidia/gpu/NVIDIA L4"))
    blocks = spec["TaskGroups"][0]["Tasks"][0]["Resources"]["Devices"]
    blocks.append(device(name="nvidia/gpu/Tesla T4", count=2))
    env = cluster.environment(cluster.run(spec)[0])
    own = {value for name, value in env.items() if name.startswith("NOMAD_GPU_UUID_")}
    assert own == {node.gpus.uuid(index) for index in range(3)}
    assert env["NOMAD_GPU_DOCKER_DEVICE"] == "device=0,1,2"
