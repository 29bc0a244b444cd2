"""Times the fleet's commands and its web page, with 1,000 nodes and 50,000 allocations.

Each node and allocation is a copy of what a real agent answered for one.
"""

import copy
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import urllib3
from playwright.sync_api import expect
from support.browser import chromium, open_page, served
from support.cluster import TestCluster, device, job
from support.many_nodes import many_nodes, node_and_allocations

from nomad_gpu.cli.top import _FleetScreen
from nomad_gpu.cluster.fleet.targets import Targets
from nomad_gpu.config import NomadAccess
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.sim.nomad.agent import clean_environment, wait_until
from nomad_gpu.sim.nomad.binary import find_nomad

NODES, ALLOCATIONS_EACH, CORES, RUNS = 1000, 50, 128, 3
COMMANDS = ["nodes", "health --cluster", "devices --cluster", "explain web", "top --cluster"]
# A child's peak memory starts from its parent's, so a small process has to stand between.
MEASURE = """
import resource, subprocess, sys, time
began = time.monotonic()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(status, time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def busy_node(cluster):
    """A node with 56 instances and a faulty GPU, and the allocations that nearly fill it."""
    sevenths = dict.fromkeys(range(7), "1g.10gb")
    client = cluster.node(*["h100"] * 8, mig=dict.fromkeys(range(8), sevenths))
    on_linux = [{"LTarget": "${attr.kernel.name}", "Operand": "=", "RTarget": "linux"}]
    cluster.run(job("web", device(), Constraints=on_linux))
    client.gpus.xid(0, 119)
    wait_until("the fault", lambda: len(cluster.healthy(client)) == 49)
    node, (allocation,) = node_and_allocations(cluster, client)
    topology = node["NodeResources"]["Processors"]["Topology"]
    topology["Cores"] = topology["Cores"][:1] * CORES
    allocations = []
    for instance in node["NodeResources"]["Devices"][0]["Instances"][:ALLOCATIONS_EACH]:
        allocations.append(copy.deepcopy(allocation))
        resources = allocations[-1]["AllocatedResources"]["Tasks"]["main"]
        resources["Devices"][0]["DeviceIDs"] = [instance["ID"]]
    return node, allocations


def time_command(mock, line):
    env = clean_environment() | {"NOMAD_ADDR": mock.address, "NOMAD_GPU_CONFIG": os.devnull}
    cli, runs = [sys.executable, "-m", "nomad_gpu.cli", *line.split()], []
    mock.load.clear()
    for _ in range(RUNS):
        said = subprocess.check_output([sys.executable, "-c", MEASURE, *cli], env=env)
        runs.append(tuple(map(float, said.split())))
    statuses, seconds, kib = zip(*runs, strict=True)
    print(
        f"{line}: exit {max(statuses):.0f}, {statistics.median(seconds):.1f} s, "
        f"{max(kib) / 1024:.0f} MiB, {mock.load['requests'] // RUNS} requests, "
        f"{mock.load['bytes'] / RUNS / 1e6:.0f} MB",
        flush=True,
    )


def time_page(mock, browser):
    """From opening the page of a server that has read nothing, until it shows every node."""
    seconds = []
    for _ in range(RUNS):
        with served({"NOMAD_ADDR": mock.address}) as ui:
            began = time.monotonic()
            page = open_page(browser, ui.url)
            page.wait_for_function("() => document.getElementById('tiles')", timeout=90_000)
            seconds.append(time.monotonic() - began)
            expect(page.locator(".tile")).to_have_count(NODES)
            page.close()
    print(f"ui: {statistics.median(seconds):.1f} s, and at most {max(seconds):.1f} s", flush=True)


def count_load(mock, what, look):
    """Prints what Nomad is asked in a minute, in which `look` is called each second."""
    mock.load.clear()
    end = time.monotonic() + 60
    while time.monotonic() < end:
        look()
        time.sleep(1)
    lists, requests, size = (mock.load[key] for key in ("readings", "requests", "bytes"))
    print(f"{what}: {lists} lists of nodes, {requests} requests, {size / 1e6:.0f} MB")


def fetch(url, times):
    for _ in range(times):
        urllib3.request("GET", f"{url}view")


def compare_load(mock):
    screen = _FleetScreen(NomadHttp(NomadAccess(), {"NOMAD_ADDR": mock.address}), Targets())
    count_load(mock, "top --cluster", screen.update)
    for viewers in (1, 10):
        with served({"NOMAD_ADDR": mock.address}) as ui:
            count_load(mock, f"ui with {viewers} looking", partial(fetch, ui.url, viewers))


def main():
    with TestCluster(find_nomad(print)) as cluster, chromium() as browser:
        cluster.start()
        node = busy_node(cluster)
        with many_nodes(cluster, [node] * NODES) as mock:
            for line in COMMANDS:
                time_command(mock, line)
            time_page(mock, browser)
            print("With a job that waits:")
            cluster.submit(job("late", device(count=50)))
            cluster.wait_until_blocked("late")
            for line in ("queue", "top --cluster"):
                time_command(mock, line)
            time_page(mock, browser)
        print("With 50 nodes:")
        with many_nodes(cluster, [node] * 50) as mock:
            compare_load(mock)


if __name__ == "__main__":
    main()
