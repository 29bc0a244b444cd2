"""Measures what one node's plugin downloads from Nomad's servers, idle and under churn."""

import itertools
import os
import signal
import time
from contextlib import contextmanager

from support.cluster import TestCluster, device, job, short_job
from support.faulty_proxy import faulty_proxy

from nomad_gpu.config import NomadAccess
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.processes import stat_fields
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nomad.binary import find_nomad

IDLE, CHURN = 840, 360  # seconds, each long enough for a few lists
NUMBERS = itertools.count()


@contextmanager
def measured(what, proxy):
    before, requests, began = proxy.sent.copy(), len(proxy.requests), time.monotonic()
    yield
    sent, seconds = proxy.sent - before, time.monotonic() - began
    print(
        f"{what}: {seconds:.0f} s, {len(proxy.requests) - requests} requests, "
        f"{sent['leader'] / 1e6:.2f} MB from the leader, {sent['any server'] / 1e6:.2f} MB from "
        f"any server, {sent.total() / seconds / 1e3:.1f} kB/s",
        flush=True,
    )


def churn(cluster, seconds):
    """Runs one short job that uses no GPU every two seconds."""
    for _ in range(round(seconds / 2)):
        cluster.submit(short_job(f"short-{next(NUMBERS)}"))
        time.sleep(2)


def server_cpu_seconds(cluster):
    fields = stat_fields(cluster.server.process.pid)
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def cost_of_one_list(cluster, node):
    """Asks as the plugin does: through the client agent, which gets the list from the server."""
    api = NomadHttp(NomadAccess(address=node.address), {})
    path = f"/v1/node/{node.node_id}/allocations"
    before = server_cpu_seconds(cluster)
    sizes = [api.watch(path, list, 0, 0).size for _ in range(50)]
    cpu = (server_cpu_seconds(cluster) - before) / len(sizes)
    print(f"One list: {sizes[0] / 1e6:.2f} MB, and {cpu * 1000:.0f} ms of the server's CPU")


def measure(cluster, proxy, node):
    for number in range(10):  # ended allocations stay in the list, and need no memory
        cluster.submit(short_job(f"filler-{number}", count=20, template_bytes=20_000))
        cluster.wait_until_complete(f"filler-{number}", 20)
    cluster.run(job("train", device(), count=8, Type="batch"))
    cost_of_one_list(cluster, node)
    time.sleep(120)  # until the plugin waits for news again, which is the worst time for some
    with measured("Ten short jobs", proxy):
        churn(cluster, 20)
    time.sleep(120)
    with measured("Idle", proxy):
        time.sleep(IDLE)
    with measured("Constant churn", proxy):
        churn(cluster, CHURN)
    with measured("drain --dry-run", proxy):
        cluster.command(node, "drain", "all", "--dry-run")
    with cluster.spawn(node, "drain", "all", "--yes") as drain:
        wait_until("the drain to wait", lambda: "to finish" in drain.stdout.readline())
        with measured("A drain that waits for 8 batch jobs", proxy):
            time.sleep(60)
        drain.kill()
    for path, query in (("/v1/nodes", {}), ("/v1/allocations", {"task_states": "false"})):
        answer = cluster.api.watch(path, list, 0, 0, resources="true", **query)
        print(f"{path}: {answer.size / len(answer.value) / 1e3:.1f} kB for each")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TestCluster(find_nomad(print)) as cluster:
        cluster.start()
        keep_ended = {"client": {"gc_max_allocs": 10_000}}
        node = cluster.node(*["h100"] * 8, start=False, settings=keep_ended)
        with faulty_proxy(node) as proxy:
            node.configure_plugin({"nomad": {"address": proxy.address}})
            cluster.start_client(node)
            measure(cluster, proxy, node)
