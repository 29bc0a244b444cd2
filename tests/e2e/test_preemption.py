"""The planner and the nodes make room for an urgent job, and stop no more than they may."""

import pytest
from support.cluster import device, granted, job, quick
from support.on_demand import NO_RETRY, ON_DEMAND, POLITE, batch, on_node, sized, wait_for_state
from support.processes import nomad_gpu

from nomad_gpu.sim.nomad.agent import wait_until

PREEMPT = {"make_room": "preempt", **ON_DEMAND}


def stopped(cluster):
    entries = (each for node in cluster.clients for each in cluster.history(node, "stop"))
    return sorted(each.evidence["allocation"] for each in entries)


def ids(allocations):
    return sorted(each["ID"] for each in allocations)


@pytest.mark.long
def test_an_urgent_job_takes_a_card_from_instances_that_may_be_preempted(three_servers):
    cluster = three_servers
    node = cluster.node("h100", "h100", min_run_time="1s", **PREEMPT)
    patient = cluster.node("h100", min_run_time="1h", **PREEMPT)
    here = {"Constraints": on_node(node)}
    low = {"Priority": 10, "script": POLITE, "group": NO_RETRY}
    cluster.submit(batch("low", sized("40GB@low"), 2, **low, **here))
    # Either of these would be cheaper to stop.
    cluster.submit(batch("fixed", device(), Priority=1, Meta={"gpu_movable": "false"}, **here))
    cluster.submit(batch("young", device(), Priority=1, Constraints=on_node(patient)))
    victims, spared = cluster.running("low", 2), cluster.running("fixed") + cluster.running("young")

    cluster.submit(batch("urgent", sized("gpu@urgent"), Priority=100))
    if not cluster.keeps_batch_jobs():
        wait_until("the node to decline", lambda: cluster.history(node, "eviction-declined"))
        assert (stopped(cluster), all(map(cluster.untouched, victims))) == ([], True)
        assert "a sweep keeps its devices" in " ".join(
            cluster.command(node, "doctor", status=None).stdout.split()
        )
        return
    cluster.running("urgent")
    for victim in victims:
        cluster.output(victim, "saved")
    said = " ".join(nomad_gpu("explain", "low", env=cluster.env, status=None).stdout.split())
    assert said.count('preempted for job "urgent", which has priority 100') == 2

    cluster.submit(batch("second", sized("gpu@second"), Priority=100))
    wait_for_state(cluster, node, "second", "no_room")
    cluster.stop("second")
    cluster.stop("urgent")
    cluster.running("low", 2, besides=victims)
    assert (stopped(cluster), all(map(cluster.untouched, spared))) == (ids(victims), True)
    assert cluster.failures() == []


@pytest.mark.long
def test_a_preempted_service_does_not_get_back_a_device_of_the_same_name(three_servers, tmp_path):
    cluster, tally = three_servers, tmp_path / "tally"
    for _ in range(2):
        cluster.node("h100", min_run_time="1s", **PREEMPT)
    script = f"echo run >> {tally}; exec sleep 3600"
    services = cluster.run(job("web", device(), 2, script=script, group=quick(), Priority=10))

    cluster.submit(batch("urgent", device(), Priority=100))
    (urgent,) = cluster.running("urgent", seconds=240)  # Nomad may first pick the service again
    (victim,) = (each for each in services if granted(each) == granted(urgent))
    assert (stopped(cluster), tally.read_text()) == (ids([victim]), "run\n" * 2)
    cluster.stop("urgent")
    cluster.running("web", 2)

    # Another team gets its half back, with no higher priority.
    cluster.api.write("/v1/namespace/ml", {"Name": "ml"})
    cluster.submit(batch("theirs", sized("gpu@ml"), 2, Namespace="ml", Priority=10))
    cluster.running("theirs")
    cluster.running("web")
    said = " ".join(nomad_gpu("explain", "web", env=cluster.env, status=None).stdout.split())
    assert "another team's job, since namespace default holds more than its share" in said
    assert len(stopped(cluster)) == 2


@pytest.mark.long
def test_a_service_is_moved_out_of_the_way_and_stays_up(three_servers):
    cluster, config = three_servers, {"make_room": "move", "make_room_after": "1s", **ON_DEMAND}
    first, second = (cluster.node("h100", **config) for _ in range(2))
    eligibility = "node", "eligibility"
    cluster.cli(*eligibility, "-disable", second.node_id)
    replicas = cluster.run(job("web", sized("20GB@web"), 2, group=quick()))
    cluster.cli(*eligibility, "-enable", second.node_id)
    (fixed,) = cluster.run(batch("fixed", sized("20GB@fixed"), Constraints=on_node(second)))

    cluster.submit(batch("big", sized("gpu@big")))
    up = []

    def has_started():
        web = cluster.allocations("web")
        up.append(sum((e["DesiredStatus"], e["ClientStatus"]) == ("run", "running") for e in web))
        return any(each["ClientStatus"] == "running" for each in cluster.allocations("big"))

    wait_until("the big job", has_started, 240)
    assert min(up) == 1
    assert {each["NodeID"] for each in cluster.running("web", 2)} == {second.node_id}
    assert (stopped(cluster), cluster.untouched(fixed)) == (ids(replicas), True)
    assert cluster.history(first, "stop")[0].reason == 'moved to make room for job "big"'
    assert cluster.failures() == []
