"""Room that is kept for a big job is lent to work that will end in time, and to no other."""

import pytest
from support.on_demand import ON_DEMAND, assert_no_harm, batch, sized, wait_for_state


def limited(name, wants, limit, **more):
    return batch(name, wants, Meta={"gpu_time_limit": limit}, **more)


@pytest.mark.long
def test_a_short_job_borrows_kept_room_and_the_big_job_still_gets_it(three_servers):
    cluster = three_servers
    node = cluster.node("h100", "h100", make_room_after="1s", **ON_DEMAND)
    cluster.node("l4")
    (holder,) = cluster.run(limited("holder", sized("gpu@holder"), "1h"))
    cluster.submit(batch("big", sized("gpu@big", count=2)))
    wait_for_state(cluster, node, "big", "keeping_room")
    cluster.submit(limited("long", sized("40GB@long"), "2h"))
    (short,) = cluster.run(limited("short", sized("40GB@short"), "10m"))
    assert [each["ID"] for each in cluster.allocations("short")] == [short["ID"]]
    wait_for_state(cluster, node, "long", "no_room")
    wait_for_state(cluster, node, "big", "keeping_room")
    assert cluster.untouched(holder) and cluster.untouched(short)

    cluster.stop("holder")
    cluster.stop("short")
    cluster.running("big")
    assert cluster.allocations("long") == []
    assert_no_harm(cluster)
