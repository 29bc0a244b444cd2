"""The demo's story: a card that reshapes itself, an urgent job, a live switch, a mended fault."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from nomad_gpu.errors import NomadGpuError
from nomad_gpu.nomad.cluster import read_nodes
from nomad_gpu.nomad.releases import lost_batch_problem
from nomad_gpu.sim.node import SimulatedNode
from nomad_gpu.sim.nomad.agent import clean_environment, wait_until
from nomad_gpu.sim.nomad.cluster import Cluster

_CONFIG = {"remote_control": True}
_ON_DEMAND = {
    "mig_on_demand": [{"match": ["NVIDIA H100*"]}],
    "make_room": "preempt",
    "min_run_time": "1s",
}
_RUN = "run --memory 10GB --driver raw_exec -- printenv NOMAD_GPU_MEMORY_MIB"
_URGENT = "run --model *H100* --priority 100 --driver raw_exec -- printenv NOMAD_GPU_UUIDS"
_JOB = """\
job "demo" {
  type = "batch"
  group "demo" {
    task "demo" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "env | grep -E '^(NVIDIA_VIS|NOMAD_GPU_(UUIDS|DOCKER))'; exec sleep 86400"]
      }
      resources {
        device "nvidia/40GB" {}
      }
    }
  }
}
"""


class Demo:
    """The demo's two nodes in a cluster, and the steps that are shown on them."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._gpus = SimulatedNode.create(cluster.folder / "gpus", ["a100"] * 3 + ["h100"])
        self._client = cluster.add_client(self._gpus.env, {**_CONFIG, **_ON_DEMAND})
        self._other_gpus = SimulatedNode.create(cluster.folder / "other-gpus", ["l4"] * 2)
        self._other = cluster.add_client(self._other_gpus.env, _CONFIG)
        self.tools = cluster.folder / "bin"
        self.tools.mkdir()
        (self.tools / "nomad").symlink_to(cluster.nomad)
        command = self.tools / "nomad-gpu"
        command.write_text(
            f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -I -m nomad_gpu.cli "$@"\n'
        )
        command.chmod(0o755)

    def exports(self) -> dict[str, str]:
        config = str(self._client.config_dir)
        return {"NOMAD_ADDR": self._client.address, "NOMAD_GPU_CONFIG": config, **self._gpus.env}

    def tell(self) -> Iterator[tuple[str, str]]:
        """Each step's heading and output, as it happens."""
        gpus = "three A100s, and an H100 that follows the queue"
        yield f"Starting Nomad on simulated GPUs: {gpus}.", ""
        self._cluster.start()
        self._other.start()
        self._cluster.start_client(self._client)
        yield "$ nomad-gpu devices", self._nomad_gpu("devices")
        yield 'A job asks for device "nvidia/40GB" {}.', ""
        with self._driver_held_up():  # or the job might start before the queue has been read
            self._cluster.cli("job", "run", "-detach", "-", stdin=_JOB)
            queue = wait_until("the planner", lambda: self._showing("queue", "making"))
        yield "$ nomad-gpu queue", queue
        variables = wait_until("the job", self._task_output)
        yield "The H100 reshapes itself. The task received:", variables
        yield "$ nomad-gpu history", self._nomad_gpu("history")
        yield "A command needs no job file.", ""
        yield f"$ nomad-gpu {_RUN}", self._nomad_gpu(*_RUN.split())
        yield "$ nomad node status", wait_until("the stats", lambda: self._node_status("3g.40gb"))
        yield from self._tell_of_an_urgent_job()
        yield "Now a layout by hand: GPU 0 becomes seven small instances.", ""
        switch = ("mig", "apply", "--gpu", "0", "--layout", "1g.5gb:max")
        yield f"$ nomad-gpu {' '.join(switch)}", self._nomad_gpu(*switch)
        yield "$ nomad node status", wait_until("the switch", lambda: self._node_status("1g.5gb"))
        yield from self._tell_of_the_fleet()

    def _tell_of_an_urgent_job(self) -> Iterator[tuple[str, str]]:
        version = self._cluster.cli("version").removeprefix("Nomad v")
        if problem := lost_batch_problem(version):
            yield "The demo leaves out preemption, which could lose a job.", f"{problem.cause}."
            return
        yield "An urgent job needs all of the H100, and this node may preempt for it.", ""
        yield f"$ nomad-gpu {shlex.join(_URGENT.split())}", self._nomad_gpu(*_URGENT.split())
        yield "The first job was stopped for it, and runs again afterwards.", ""
        yield "$ nomad-gpu history --last 3", self._nomad_gpu("history", "--last", "3")

    def _tell_of_the_fleet(self) -> Iterator[tuple[str, str]]:
        yield "Now the fleet, from a laptop that has only NOMAD_ADDR. A second node's L4 fails.", ""
        self._cluster.await_client(self._other)
        self._other_gpus.xid(1, 119)
        wait_until("the servers to hear of the fault", self._servers_show_a_fault)
        laptop = {**self._cluster.env, "NOMAD_GPU_CONFIG": os.devnull}
        for line, status in (
            ("nodes", 0),
            ("health --cluster", 1),
            ("reset 1 --node gpu-node-2", 0),
        ):
            yield f"$ nomad-gpu {line}", self._nomad_gpu(*line.split(), env=laptop, status=status)

    @contextmanager
    def _driver_held_up(self) -> Iterator[None]:
        """Makes the next change of MIG on the first node wait until the block ends."""
        with self._gpus.edit() as machine:
            machine.hanging_write = machine.writes + 1
        try:
            yield
        finally:
            with self._gpus.edit() as machine:
                machine.hanging_write = None

    def _showing(self, command: str, text: str) -> str | None:
        output = self._nomad_gpu(command)
        return output if text in output else None

    def _servers_show_a_fault(self) -> bool:
        groups = (group for node in read_nodes(self._cluster.api) for group in node.device_groups)
        return any(device_id.unavailable for group in groups for device_id in group.ids)

    def _nomad_gpu(
        self, *arguments: str, env: Mapping[str, str] | None = None, status: int = 0
    ) -> str:
        """What a command prints: on the first node, unless `env` is another machine's."""
        columns = {"COLUMNS": str(shutil.get_terminal_size().columns)}
        result = subprocess.run(
            [str(self.tools / "nomad-gpu"), *arguments],
            env={**clean_environment(), **columns, **(env or self.exports())},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        if result.returncode != status:
            raise NomadGpuError(f"nomad-gpu {arguments[0]} failed: {result.stdout}")
        return result.stdout

    def _node_status(self, showing: str) -> str | None:
        status = self._cluster.cli("node", "status", self._client.node_id)
        lines = [line for line in status.splitlines() if line.startswith("nvidia/")]
        if showing not in status or not all(line.endswith("MiB") for line in lines):
            return None
        return "\n".join(["Device Resource Utilization", *lines])

    def _task_output(self) -> str | None:
        allocations = self._cluster.api.get("/v1/job/demo/allocations", list[dict[str, Any]])
        for allocation in allocations:
            if (allocation["ClientStatus"], allocation["DesiredStatus"]) == ("running", "run"):
                logs = self._client.folder / "data/alloc" / allocation["ID"] / "alloc/logs"
                return "".join(file.read_text() for file in logs.glob("demo.stdout.*"))
        return None
