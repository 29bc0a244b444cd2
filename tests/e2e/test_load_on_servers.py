"""How much the plugin and a drain download, on a node with many allocations."""

import time

from support.cluster import device, job, short_job
from support.faulty_proxy import faulty_proxy

from nomad_gpu.sim.nomad.agent import wait_until

MB = 1_000_000


def whole_lists(requests):
    """How many of these are for the node's allocations, and no blocking queries."""
    lists = [each for each in requests if "/v1/node/" in each and "/allocations" in each]
    return sum("index=" not in each for each in lists)


def test_churn_and_a_waiting_drain_do_not_download_the_node_s_list_again_and_again(
    cluster, tmp_path
):
    node, done = cluster.node("l4", start=False), tmp_path / "done"
    with faulty_proxy(node) as proxy:
        node.configure_plugin({"nomad": {"address": proxy.address}})
        cluster.start_client(node)
        # Nomad sends the whole job with each allocation, so these weigh what 200 usual ones do.
        cluster.submit(short_job("heavy", count=20, template_bytes=270_000))
        cluster.wait_until_complete("heavy", 20)
        cluster.run(
            job("train", device(), script=f"until [ -e {done} ]; do sleep 0.2; done", Type="batch")
        )
        before, began = proxy.sent.copy(), time.monotonic()
        for number in range(10):
            cluster.submit(short_job(f"short-{number}"))
            cluster.wait_until_complete(f"short-{number}", 1)
        assert (proxy.sent - before).total() < 12 * MB + (time.monotonic() - began) * 0.05 * MB

        proxy.requests.clear()
        proxy.given_up.clear()
        drain = cluster.spawn(node, "drain", "0", "--yes")
        wait_until("it to wait", lambda: sum("prefix=" in each for each in proxy.requests) >= 5)
        done.touch()
        output = drain.communicate()[0]
        assert drain.returncode == 0, output
    assert whole_lists(proxy.requests) - whole_lists(proxy.given_up) == 3
    assert all("stale" in each for each in proxy.requests if "prefix=" in each)
