"""Jobs and questions for a real Nomad cluster."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from subprocess import PIPE, STDOUT

import pytest

from nomad_gpu.sim.node import SimulatedNode
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nomad.cluster import Cluster
from nomad_gpu.state.store import Store
from nomad_gpu.workflows.booked_twice import WHY_BOOKED_TWICE
from support.processes import REPOSITORY, children, nomad_gpu
from support.timers import set_timers

A100 = "NVIDIA A100-SXM4-40GB"
HALVES = {0: "3g.20gb", 4: "3g.20gb"}
REPORT = 'env; echo "PID=$$"; echo DONE=1; exec sleep 3600'
KEEPS_BATCH_JOBS = (1, 10, 3)


def release_in(text):
    return tuple(map(int, re.search(r"(\d+)\.(\d+)\.(\d+)", text).groups()))


def rule(target, operator, value, **more):
    target = target if target in ("ids", "model") else f"attr.{target}"
    return {"LTarget": f"${{device.{target}}}", "Operand": operator, "RTarget": value, **more}


def only(device_id):
    return rule("ids", "set_contains", device_id)


def device(*constraints, name="nvidia/gpu", count=1, affinities=()):
    return {"Name": name, "Count": count, "Constraints": constraints, "Affinities": affinities}


def job(name, wants, count=1, driver="raw_exec", script=REPORT, config=None, group=None, **more):
    task = {
        "Name": "main",
        "Driver": driver,
        "Config": {"command": "/bin/sh", "args": ["-c", script], **(config or {})},
        "Resources": {"CPU": 20, "MemoryMB": 64, "Devices": [wants]},
        "LogConfig": {"MaxFiles": 1, "MaxFileSizeMB": 1},
    }
    group = {"Name": "main", "Count": count, "Tasks": [task], **(group or {})}
    group["EphemeralDisk"] = {"SizeMB": 10}
    return {"ID": name, "Namespace": "default", "TaskGroups": [group], **more}


def short_job(name, count=1, template_bytes=0):
    """A batch job that uses no GPU, and ends at once."""
    spec = job(name, None, count, script="true", Type="batch")
    (task,) = spec["TaskGroups"][0]["Tasks"]
    task["Resources"]["Devices"] = None
    if template_bytes:
        task["Templates"] = [{"DestPath": "local/file", "EmbeddedTmpl": "x" * template_bytes}]
    return spec


def quick(max_parallel=1, healthy_after=1):
    """A group whose replacements count as healthy soon."""
    times = {"MinHealthyTime": healthy_after * 10**9, "HealthyDeadline": 120 * 10**9}
    migrate = {"MaxParallel": max_parallel, "HealthCheck": "task_states", **times}
    return {"Migrate": migrate, "Update": {"MaxParallel": 0}}


def granted(allocation):
    """The device ids that Nomad gave an allocation."""
    tasks = allocation["AllocatedResources"]["Tasks"].values()
    return [id_ for task in tasks for each in task["Devices"] or () for id_ in each["DeviceIDs"]]


def place_of(gpus, uuid):
    """The index of a simulated device's GPU, and its own on that GPU if it is a MIG instance."""
    for index, card in enumerate(gpus.read().cards):
        if uuid == card.uuid:
            return index, None
        if uuid in gpus.mig_uuids(index):
            return index, gpus.mig_uuids(index).index(uuid)
    raise LookupError(uuid)


class TestCluster(Cluster):
    """A throwaway cluster, with the steps and the questions that tests need."""

    __test__ = False

    def node(self, *models, mig=None, start=True, settings=None, timers=(), **config):
        """A client on its own simulated GPUs, which are its `gpus`."""
        gpus = SimulatedNode.create(self.folder / f"gpus-{len(self.clients)}", models)
        for index, layout in (mig or {}).items():
            gpus.partition(index, layout)
        set_timers(gpus, *timers)
        client = self.add_client(gpus.env, config)
        client.gpus = gpus
        client.configure("more", settings or {})
        if start:
            self.start_client(client)
            # On a busy machine, Nomad can register a node a moment before it has its devices.
            if re.search(r"offering \d", client.log.read_text()):
                wait_until("the node's devices", lambda: self.groups(client))
        return client

    def command(self, client, *arguments, **options):
        env = {**client.gpus.env, "NOMAD_ADDR": client.address, **options.pop("env", {})}
        return nomad_gpu("--config", client.config_dir, *arguments, env=env, **options)

    def leader(self):
        """The server that leads, once all that are up agree on one of themselves."""

        def find():
            up = {f"127.0.0.1:{each.ports['rpc']}": each for each in self.servers if each.is_up}
            named = {self.api_of(each).get("/v1/status/leader", str) for each in up.values()}
            return up.get(named.pop()) if len(named) == 1 else None

        return wait_until("a leader", find)

    def kill_leader(self):
        """Kills the leader, waits for another, and starts it again. Returns the one killed."""
        killed = self.leader()
        killed.stop(signal.SIGKILL)
        self.leader()
        self.start()
        return killed

    def freeze_leader(self):
        """Suspends the leader until another leads. Returns the one suspended."""
        suspended = self.leader()
        with suspended.frozen():
            self.leader()
        return suspended

    def schedulers(self):
        """How many scheduler workers run on each server."""

        def running(server):
            workers = self.api_of(server).get("/v1/agent/schedulers", dict)["schedulers"]
            return sum(each["status"] == "Started" for each in workers)

        return [running(each) for each in self.servers]

    def version(self):
        return release_in(self.cli("version"))

    def keeps_batch_jobs(self):
        """An older Nomad loses a batch job that is stopped with no room."""
        return self.version() >= KEEPS_BATCH_JOBS

    def skip_unless_it_keeps_batch_jobs(self):
        if not self.keeps_batch_jobs():
            pytest.skip("on this Nomad, no batch job is preempted or turned away")

    def plugin_pid(self, client):
        pids = wait_until("the plugin", lambda: children(client.process.pid, "nomad_gpu.plugin"))
        return pids[0]

    def _groups(self, client):
        return self.api.get(f"/v1/node/{client.node_id}", dict)["NodeResources"]["Devices"] or ()

    def groups(self, client):
        """By their names, which groups of different sized types can have in common."""
        return {group["Name"]: group for group in self._groups(client)}

    def instances(self, client):
        groups = self._groups(client)
        return {each["ID"]: each for group in groups for each in group["Instances"]}

    def healthy(self, client):
        return {name for name, each in self.instances(client).items() if each["Healthy"]}

    def wait_for_healthy(self, client, ids):
        ids = set(ids)
        wait_until(f"the servers to offer exactly {ids}", lambda: self.healthy(client) == ids)

    def wait_for_status(self, client, text, *flags):
        def status():
            printed = self.cli("node", "status", *flags, client.node_id)
            return printed if text in printed else None

        return wait_until(f"node status to show {text!r}", status)

    def meta(self, client):
        return self.api.get("/v1/client/metadata", dict, node_id=client.node_id)["Meta"]

    def set_meta(self, client, *pairs):
        self.cli("node", "meta", "apply", "-node-id", client.node_id, *pairs)

    def submit(self, spec):
        self.api.write("/v1/jobs", {"Job": spec}, namespace=spec["Namespace"])

    def run(self, spec, count=None):
        """Submit a job, and return its allocations once they run."""
        self.submit(spec)
        return self.running(spec["ID"], count or spec["TaskGroups"][0]["Count"])

    def run_example(self, name, count):
        self.cli("job", "run", "-detach", str(REPOSITORY / f"example-jobs/{name}.nomad.hcl"))
        return self.running(name, count)

    def wait_until_blocked(self, name):
        def statuses():
            return [each["Status"] for each in self.api.get(f"/v1/job/{name}/evaluations", list)]

        wait_until(f"{name} to block", lambda: "blocked" in statuses())

    def wait_until_complete(self, name, count):
        def completed():
            summary = self.api.get(f"/v1/job/{name}/summary", dict)["Summary"]
            return summary["main"]["Complete"] == count

        wait_until(f"{name} to finish", completed)

    def restart(self, client, **config):
        client.stop()
        client.configure_plugin(config)
        self.start_client(client)

    def stop(self, name, namespace="default", purge=False):
        query = {"namespace": namespace, "purge": str(purge).lower()}
        self.api.write(f"/v1/job/{name}", method="DELETE", **query)

    def allocations(self, name):
        everything = self.api.get("/v1/allocations", list, namespace="*", resources="true")
        return [allocation for allocation in everything if allocation["JobID"] == name]

    def running(self, name, count=1, besides=(), seconds=90):
        def probe():
            live = [
                allocation
                for allocation in self.allocations(name)
                if (allocation["DesiredStatus"], allocation["ClientStatus"]) == ("run", "running")
                and allocation["ID"] not in [other["ID"] for other in besides]
            ]
            return live if len(live) == count else None

        return wait_until(f"{count} of {name} to run", probe, seconds)

    def refreshed(self, allocation):
        path = f"/v1/allocation/{allocation['ID']}"
        return self.api.get(path, dict, namespace=allocation["Namespace"])

    def can_place(self, spec):
        plan = self.api.write(f"/v1/job/{spec['ID']}/plan", {"Job": spec})
        return not plan["FailedTGAllocs"]

    def output(self, allocation, until):
        (client,) = (each for each in self.clients if each.node_id == allocation["NodeID"])
        logs = client.folder / "data/alloc" / allocation["ID"] / "alloc/logs"

        def read():
            text = "".join(file.read_text() for file in sorted(logs.glob("*.std*.0")))
            return text if until in text else None

        return wait_until(f"the task to print {until}", read)

    def environment(self, allocation):
        lines = self.output(allocation, "PID=").splitlines()
        return dict(line.split("=", 1) for line in lines if "=" in line)

    def on_gpu(self, allocation, memory_mib=100, mps=False, **more):
        """Have the task's process count as running on its device. Returns its pid."""
        (client,) = (each for each in self.clients if each.node_id == allocation["NodeID"])
        env = self.environment(allocation)
        index, slot = place_of(client.gpus, env["NOMAD_GPU_UUIDS"])
        client.gpus.start_process(index, int(env["PID"]), memory_mib, slot, mps, **more)
        return int(env["PID"])

    def untouched(self, allocation):
        now = self.refreshed(allocation)
        moved = now.get("DesiredTransition", {}).get("Migrate")
        return (now["DesiredStatus"], now["ClientStatus"]) == ("run", "running") and not moved

    def failures(self):
        """The failed allocations, but for those whose device Nomad had given out twice."""
        everything = self.api.get("/v1/allocations", list, namespace="*")
        failed = (each for each in everything if each["ClientStatus"] == "failed")
        return [each["Name"] for each in failed if WHY_BOOKED_TWICE not in str(each["TaskStates"])]

    def history(self, client, action):
        entries = Store(client.folder / "state").history.entries()
        return [entry for entry in entries if entry.action == action]

    def wait_for_log(self, client, text):
        wait_until(f"the log to say {text!r}", lambda: text in client.log.read_text())

    def spawn(self, client, *arguments):
        """The CLI, in the background."""
        command = [sys.executable, "-m", "nomad_gpu.cli", "--config", client.config_dir, *arguments]
        env = {**os.environ, **client.gpus.env, "NOMAD_GPU_CLUSTER": str(self.folder)}
        return subprocess.Popen(command, env=env, stdout=PIPE, stderr=STDOUT, text=True)

    def print_logs(self):
        """pytest shows this when a test fails."""
        for client in self.clients:
            with suppress(OSError):
                lines = client.log.read_text().splitlines()
                print(*[line for line in lines if "device_mgr" in line][-60:], sep="\n")
