"""Times the fleet's commands on a mock of Nomad's API, with 1,000 nodes and 50,000 allocations.

Each node and allocation is a copy of what a real agent answered for one. The mock pages as Nomad
does, but ignores filters, so that the commands get all that they could ever be sent.
"""

import copy
import http.server
import json
import os
import statistics
import subprocess
import sys
import threading
import uuid
from collections import Counter
from urllib.parse import parse_qs, urlsplit

from support.cluster import TestCluster, device, job

from nomad_gpu.sim.nomad.agent import clean_environment, wait_until
from nomad_gpu.sim.nomad.binary import find_nomad

NODES, ALLOCATIONS_EACH, CORES, RUNS = 1000, 50, 128, 3
COMMANDS = ["nodes", "health --cluster", "top --cluster", "devices --cluster", "explain web"]
# A child's peak memory starts from its parent's, so a small process has to stand between.
MEASURE = """
import resource, subprocess, sys, time
began = time.monotonic()
status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode
print(status, time.monotonic() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def real_answers():
    """Those for a node with 56 instances and a faulty GPU, and for a job that runs on it."""
    with TestCluster(find_nomad(print)) as cluster:
        cluster.start()
        sevenths = dict.fromkeys(range(7), "1g.10gb")
        node = cluster.node(*["h100"] * 8, mig=dict.fromkeys(range(8), sevenths))
        on_linux = [{"LTarget": "${attr.kernel.name}", "Operand": "=", "RTarget": "linux"}]
        cluster.run(job("web", device(), Constraints=on_linux))
        node.gpus.xid(0, 119)
        wait_until("the fault", lambda: len(cluster.healthy(node)) == 49)
        spec = cluster.api.get("/v1/job/web", dict)
        return (
            cluster.api.get("/v1/nodes", list, resources="true")[0],
            cluster.api.get("/v1/allocations", list, resources="true", task_states="false")[0],
            {
                "/v1/job/web": spec,
                "/v1/job/web/allocations": [],
                "/v1/job/web/plan": cluster.api.write("/v1/job/web/plan", {"Job": spec}),
                "/v1/acl/token/self": {"Type": "management"},
                "/v1/status/leader": "127.0.0.1:4647",
            },
        )


def multiplied(node, allocation):
    """The items of each list, as JSON."""
    topology = node["NodeResources"]["Processors"]["Topology"]
    topology["Cores"] = topology["Cores"][:1] * CORES
    ids = [each["ID"] for each in node["NodeResources"]["Devices"][0]["Instances"]]
    lists = {"/v1/nodes": [], "/v1/allocations": [], "/v1/vars": []}
    for number in range(NODES):
        node_id = str(uuid.uuid4())
        lists["/v1/nodes"].append(node | {"ID": node_id, "Name": f"gpu-{number:04}"})
        lists["/v1/vars"].append({"Path": f"nomad-gpu/doorbells/{node_id}", "ModifyIndex": 1})
        for device_id in ids[:ALLOCATIONS_EACH]:
            resources = copy.deepcopy(allocation["AllocatedResources"])
            resources["Tasks"]["main"]["Devices"][0]["DeviceIDs"] = [device_id]
            own = {"ID": str(uuid.uuid4()), "NodeID": node_id, "AllocatedResources": resources}
            lists["/v1/allocations"].append(allocation | own)
    return {path: [json.dumps(each).encode() for each in items] for path, items in lists.items()}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url, mock = urlsplit(self.path), self.server
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        self.send_response(200 if url.path in mock.lists | mock.others else 404)
        if items := mock.lists.get(url.path):
            start = int(query.get("next_token", 0))
            end = start + (int(query.get("per_page", 0)) or len(items))
            body = b"[" + b",".join(items[start:end]) + b"]"
            if end < len(items):
                self.send_header("X-Nomad-NextToken", str(end))
        else:
            body = json.dumps(mock.others.get(url.path)).encode()
        mock.load.update(requests=1, bytes=len(body))
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


def main():
    node, allocation, others = real_answers()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.lists, mock.others = multiplied(node, allocation), others
        threading.Thread(target=mock.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{mock.server_address[1]}"
        env = clean_environment() | {"NOMAD_ADDR": address, "NOMAD_GPU_CONFIG": os.devnull}
        for line in COMMANDS:
            cli = [sys.executable, "-m", "nomad_gpu.cli", *line.split()]
            mock.load, runs = Counter(), []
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
        mock.shutdown()


if __name__ == "__main__":
    main()
