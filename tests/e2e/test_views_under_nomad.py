"""Under real Nomad, the views count alike, and a card that is being reshaped is no trouble."""

import json

import pytest
from support.cluster import HALVES, device, job, only
from support.laptop import Laptop
from support.on_demand import batch, instance, wait_for_state

from nomad_gpu.sim.nomad.agent import wait_until

STATES = ("used", "free", "set_aside", "out_of_service")


def counts_in(gpus):
    """For each GPU, how many of its ids are in each state."""
    return [[sum(d["counts"][state] for d in gpu["devices"]) for state in STATES] for gpu in gpus]


def assert_views_agree(cluster, node, counts, busy, activity):
    """Every view has those counts, and says `activity` of GPU `busy`. Only GPU 2 is in trouble."""
    laptop = Laptop(cluster)

    def remote():
        return laptop.json(f"devices --node {node.name}")["nodes"][0]["gpus"]

    def local(command):
        return json.loads(cluster.command(node, command, "--json").stdout)["gpus"]

    wait_until("the servers to hear", lambda: counts_in(remote()) == counts)
    there, here = remote(), local("devices")
    assert counts_in(here) == counts
    for gpus in (there, here):
        assert [gpu["status"] for gpu in gpus] == ["healthy", "healthy", "cordoned"]
    for gpus in (there, here, local("health")):
        assert activity in gpus[busy]["activity"]
    (row,), capacity = laptop.json("nodes")["nodes"], laptop.json("devices --cluster")["capacity"]
    in_all = list(map(sum, zip(*counts, strict=True)))
    assert [sum(row[state].values()) for state in STATES] == in_all
    assert [sum(each[state] for each in capacity) for state in STATES] == in_all
    assert (row["trouble"], row["behind"]) == (["GPU 2: cordoned: fan"], False)
    health = laptop.json("health --cluster")
    assert [gpu["index"] for gpu in health["gpus"]] == [2] and activity in health["activity"][0]
    top = laptop.run("top --cluster").stdout
    assert "[#~]" in top or "[~#]" in top


@pytest.mark.long
def test_devices_that_are_cordoned_kept_or_being_re_partitioned(cluster):
    on_demand = {"mig_on_demand": [{"match": ["0"]}], "make_room_after": "1s"}
    node = cluster.node("h100", "a100", "l4", mig={1: HALVES}, **on_demand)
    cluster.submit(batch("halves", instance("3g.40gb"), 2))
    cluster.submit(batch("slow", device(only(node.gpus.mig_uuids(1)[0]), name="nvidia/gpu-mig")))
    cluster.submit(job("web", device(only(node.gpus.uuid(2)))))
    for name, count in (("slow", 1), ("web", 1), ("halves", 2)):
        cluster.running(name, count)
    cluster.command(node, "cordon", "2", "--reason", "fan")
    cluster.submit(batch("big", device()))
    wait_for_state(cluster, node, "big", "keeping_room")
    cluster.api.write("/v1/job/halves/scale", {"Count": 1, "Target": {"Group": "main"}})
    assert_views_agree(cluster, node, [[1, 0, 1, 0], [1, 1, 0, 0], [1, 0, 0, 1]], 0, "set aside")

    cluster.stop("big")
    with cluster.spawn(node, "mig", "apply", "--gpu", "1", "--layout", "7g.40gb", "-y") as apply:
        try:
            counts = [[1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 0, 1]]
            assert_views_agree(cluster, node, counts, 1, "re-partitioning to 7g.40gb")
        finally:
            cluster.stop("slow")
        assert apply.wait() == 0, apply.stdout.read()
