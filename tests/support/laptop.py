"""An operator's own machine: no agent config and no GPU, only Nomad's variables."""

import json
import os
import signal
import subprocess
import sys
from subprocess import PIPE, STDOUT

from nomad_gpu.sim.nomad.agent import wait_until
from support.processes import nomad_gpu


class Laptop:
    def __init__(self, cluster, token=None, address=None):
        self._cluster = cluster
        self.env = dict(cluster.env)
        self.env |= {"NOMAD_TOKEN": token} if token else {}
        self.env |= {"NOMAD_ADDR": address} if address else {}

    def run(self, line, *more, status=0, **env):
        return nomad_gpu(*line.split(), *more, env=self.env | env, status=status)

    def json(self, line, *more, status=0):
        return json.loads(self.run(line, *more, "--json", status=status).stdout)

    def results(self, line, *more, status=0):
        """What came of each node's part, and whether it changed."""
        answer = self.json(line, *more, status=status)
        assert answer["changed"] == any(node["changed"] for node in answer["nodes"])
        assert (answer["error"] is None) == (status == 0)
        return [(node["result"], node["changed"]) for node in answer["nodes"]]

    def spawn(self, line, stdin=subprocess.DEVNULL):
        return subprocess.Popen(
            [sys.executable, "-m", "nomad_gpu.cli", *line.split()],
            env={**os.environ, **self.env, "NOMAD_GPU_CLUSTER": str(self._cluster.folder)},
            stdin=stdin,
            stdout=PIPE,
            stderr=STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )


def read_until(process, text):
    seen = ""
    while text not in seen:
        character = process.stdout.read(1)
        assert character, f"it ended without saying {text!r}:\n{seen}"
        seen += character
    return seen


def variables(cluster, prefix):
    return [
        each["Path"] for each in cluster.api.get("/v1/vars", list, prefix=f"nomad-gpu/{prefix}")
    ]


def wait_until_listening(cluster, *nodes):
    def listen():
        bells = "".join(variables(cluster, "doorbells"))
        return all(node.node_id in bells and cluster.groups(node) for node in nodes)

    wait_until("the nodes to listen", listen)
