"""Room is kept for a big job, and instances reach their own jobs, at no cost to anyone's work."""

import json
import signal

import pytest
from support.cluster import device, granted, job
from support.on_demand import (
    H100,
    NO_RETRY,
    ON_DEMAND,
    assert_no_harm,
    at_least,
    batch,
    group_of,
    instance,
    on_node,
    planner,
    sized,
    wait_for_state,
    withdrawn_here,
)

from nomad_gpu.sim.nomad.agent import wait_until

UNITS = [{"memory_unit": "4GiB", "on_demand": True}]


def turned_away(cluster, node):
    return [entry.evidence["allocation"] for entry in cluster.history(node, "turned-away")]


def scale(cluster, name, count):
    cluster.api.write(f"/v1/job/{name}/scale", {"Count": count, "Target": {"Group": "main"}})


def counted(name, wants, tally, count=1):
    """A batch job with no retries, which adds a line to a file each time that it runs."""
    return batch(name, wants, count, script=f"echo run >> {tally}", group=NO_RETRY)


@pytest.mark.long
def test_holders_are_left_alone_and_newcomers_are_turned_away_and_run_later(
    three_servers, tmp_path
):
    cluster, tally = three_servers, tmp_path / "tally"
    cluster.skip_unless_it_keeps_batch_jobs()
    node = cluster.node("h100", make_room_after="1s", **ON_DEMAND)
    holders = cluster.run(batch("holders", instance("3g.40gb"), 2))
    cluster.submit(batch("big", device()))
    wait_for_state(cluster, node, "big", "keeping_room")
    cluster.submit(counted("small", at_least(9), tally, 2))
    wait_for_state(cluster, node, "small", "no_room")
    assert withdrawn_here(node) == set()

    scale(cluster, "holders", 1)
    (stays,) = cluster.running("holders")
    assert stays["ID"] in [each["ID"] for each in holders]
    first, *_ = wait_until("a newcomer to be turned away", lambda: turned_away(cluster, node))
    cluster.kill_leader()
    cluster.wait_for_healthy(node, granted(stays))
    scale(cluster, "holders", 2)
    cluster.wait_until_blocked("holders")
    assert cluster.untouched(stays)

    def reason():
        return "is keeping this GPU's space" in cluster.cli("alloc", "status", first)

    wait_until("the reason in its events", reason)
    cluster.stop("holders")
    cluster.running("big")
    assert not tally.exists()
    assert "to make room for big" in cluster.command(node, "history").stdout

    cluster.stop("big")
    wait_until("the small job", lambda: tally.exists() and tally.read_text() == "run\n" * 2)
    failed = {
        each["ID"] for each in cluster.allocations("small") if each["ClientStatus"] == "failed"
    }
    assert failed == set(turned_away(cluster, node))
    assert "refused a task" not in node.log.read_text()


@pytest.mark.long
def test_only_free_shares_are_withdrawn_and_a_crash_loses_no_newcomer(cluster, tmp_path):
    cluster.skip_unless_it_keeps_batch_jobs()
    node, tally = cluster.node("l40s", make_room_after="1s", share=UNITS), tmp_path / "tally"
    five = device(name="nvidia/gpu-memory", count=5)
    holders = cluster.run(batch("holders", five, 2))
    cluster.submit(batch("big", device()))
    cluster.wait_for_healthy(node, [id_ for each in holders for id_ in granted(each)])
    cluster.submit(counted("small", five, tally))
    cluster.wait_until_blocked("small")

    scale(cluster, "holders", 1)
    wait_until("the newcomer to be turned away", lambda: turned_away(cluster, node))
    node.stop(signal.SIGKILL)  # while its Reserve is held
    cluster.start_client(node)
    (stays,) = cluster.running("holders")
    assert stays["ID"] in [each["ID"] for each in holders]
    cluster.stop("big")
    wait_until("the small job", lambda: tally.exists() and tally.read_text() == "run\n")
    assert cluster.untouched(stays)


@pytest.mark.long
def test_instances_that_are_made_together_each_reach_their_own_job(three_servers):
    cluster, sizes = three_servers, {9: "1g.10gb", 19: "1g.20gb", 39: "3g.40gb"}
    nodes = [cluster.node("h100", **ON_DEMAND) for _ in range(2)]
    planner(cluster)
    for node, order in zip(nodes, (sorted(sizes), sorted(sizes, reverse=True)), strict=True):
        for gib in order:
            cluster.submit(job(f"{node.name}-{gib}", at_least(gib), Constraints=on_node(node)))
    for node in nodes:
        for gib, profile in sizes.items():
            (running,) = cluster.running(f"{node.name}-{gib}")
            assert group_of(running) == [f"{H100} MIG {profile}"]
    assert_no_harm(cluster)


@pytest.mark.long
def test_a_newcomer_that_is_given_the_big_job_s_room_first_does_not_keep_it(cluster, tmp_path):
    cluster.skip_unless_it_keeps_batch_jobs()
    node, tally = cluster.node("l4", "l4", make_room_after="1s", share=UNITS), tmp_path / "t"
    cluster.run(batch("holder", device()))
    # The planner does not judge this constraint, so the big job loses every race until it is met.
    late = [{"LTarget": "${meta.late}", "Operand": "distinct_property"}]
    cluster.submit(batch("big", device(count=2), Constraints=late))
    cluster.wait_for_healthy(node, granted(cluster.running("holder")[0]))
    cluster.stop("holder")
    cluster.wait_for_healthy(node, [node.gpus.uuid(0), node.gpus.uuid(1)])
    cluster.submit(counted("small", device(), tally))
    wait_until("the newcomer to be turned away", lambda: turned_away(cluster, node))
    cluster.set_meta(node, "late=yes")
    cluster.running("big")
    assert not tally.exists()


@pytest.mark.long
def test_a_freed_instance_is_divided_for_small_jobs_that_have_waited_long(cluster):
    cluster.skip_unless_it_keeps_batch_jobs()
    node = cluster.node("h100", make_room_after="1s", **ON_DEMAND)
    # It has its device but waits on a template, so its task has not started.
    holder = batch("holder", instance("7g.80gb"))
    template = {"DestPath": "local/x", "EmbeddedTmpl": '{{ with nomadVar "absent" }}{{ end }}'}
    holder["TaskGroups"][0]["Tasks"][0]["Templates"] = [template]
    cluster.submit(holder)
    wait_until("the holder's place", lambda: cluster.allocations("holder"))
    for name in ("first", "second"):
        cluster.submit(batch(name, at_least(9), group=NO_RETRY))
    orders = f"/v1/var/nomad-gpu/on-demand/orders/{node.node_id}"

    def is_kept_from_both():
        cards = json.loads(cluster.api.get(orders, dict)["Items"]["json"])["cards"].values()
        return [r for card in cards for r in card.get("keep", ()) if len(r["too_large_for"]) == 2]

    wait_until("the order", is_kept_from_both)
    wait_for_state(cluster, node, "second", "no_room")
    assert withdrawn_here(node) == set()
    cluster.stop("holder")
    for name in ("first", "second"):
        assert group_of(cluster.running(name)[0]) == [f"{H100} MIG 1g.10gb"]
    assert "to divide the instance" in cluster.history(node, "turned-away")[0].reason


@pytest.mark.long
def test_room_is_kept_in_the_memory_that_a_service_leaves(cluster, tmp_path):
    cluster.skip_unless_it_keeps_batch_jobs()
    node, tally = cluster.node("l4", make_room_after="1s", share=UNITS), tmp_path / "tally"
    cluster.submit(job("web", sized("2GiB")))
    holders = cluster.run(batch("holders", sized("8GiB"), 2))
    (web,) = cluster.running("web")
    cluster.submit(batch("big", sized("16GiB")))
    wait_for_state(cluster, node, "big", "keeping_room")
    cluster.submit(counted("small", sized("8GiB"), tally))
    cluster.wait_until_blocked("small")

    scale(cluster, "holders", 1)
    wait_until("a newcomer to be turned away", lambda: turned_away(cluster, node))
    (stays,) = (each for each in holders if cluster.untouched(each))
    cluster.wait_for_healthy(node, granted(web) + granted(stays))
    cluster.stop("holders")
    (big,) = cluster.running("big")
    cluster.wait_for_healthy(node, granted(web) + granted(big))
    assert cluster.untouched(web) and not tally.exists()
    cluster.stop("big")
    wait_until("the small job", tally.exists)
