"""Holds the invariants of unit/test_invariants.py under real Nomad, and watches for leaks.

Both nodes get faults, switches, cordons and job churn. Only one has its plugin and agent killed,
so that the other's plugin lives long enough to show a leak.
"""

import argparse
import os
import random
import signal
import statistics
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from support.cluster import HALVES, TestCluster, device, job, only, quick
from support.processes import children, is_running

from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nomad.binary import find_nomad
from nomad_gpu.sim.nvml.codes import Code

MODELS = ("a100", "a100", "l4", "l40s", "t4")
WITNESS = 4  # this GPU is never harmed
LAYOUTS = [None, HALVES, {0: "4g.20gb", 4: "3g.20gb"}, dict.fromkeys(range(4), "1g.5gb")]
DAMAGE = [{"recovery_action": 1}, {"hung": True}, {"errors": {"*": Code.GPU_IS_LOST}}, None]
SHARES = [
    [{"match": ["NVIDIA L4"], "replicas": 2, "mps": True}, {"match": ["3"], "memory_unit": "8GiB"}],
    [{"match": ["NVIDIA L4", "3g.20gb"], "replicas": 3}],
]
CONFIG = {"health": {"on_fault": "evict"}, "drain_deadline": "15s"}


class Subject:
    """One node, and what has been done to it."""

    def __init__(self, cluster, chance):
        self.cluster, self.chance = cluster, chance
        self.node = cluster.node(*MODELS, share=SHARES[0], **CONFIG)
        self.gpus = self.node.gpus
        self.faulty, self.cordoned = set(), set()
        self.harmed_until = {}  # by device UUID
        self.created_at = {}  # by allocation
        self.indexes = {self.gpus.uuid(index): index for index in range(len(MODELS))}
        witness = job(f"witness-{self.node.name}", device(only(self.gpus.uuid(WITNESS))))
        (self.witness,) = cluster.run(witness)
        self.pid = cluster.on_gpu(self.witness)

    def devices(self, index):
        card = self.gpus.read().cards[index]
        uuids = self.gpus.mig_uuids(index) if card.mig else [card.uuid]
        self.indexes |= dict.fromkeys(uuids, index)
        return uuids

    def fault(self):
        index, damage = self.chance.randrange(WITNESS), self.chance.choice(DAMAGE)
        if index not in self.faulty:
            self.faulty.add(index)
            self.harmed_until |= dict.fromkeys(self.devices(index), float("inf"))
            self.gpus.change(index, **damage) if damage else self.gpus.xid(index, 119)

    def heal(self):
        for index in self.faulty:
            self.gpus.change(index, recovery_action=0, hung=False, errors={})

        def cleared():
            self.cluster.command(self.node, "health", "clear", "all", status=None)
            return self.cluster.command(self.node, "health", status=None).returncode == 0

        wait_until("the faults to clear", cleared)
        self.harmed_until = {uuid: min(at, time.time()) for uuid, at in self.harmed_until.items()}
        self.faulty = set()

    def switch(self):
        if (index := self.chance.randrange(2)) not in self.faulty:
            # What the servers place before they hear of it is also on a device that is gone.
            self.harmed_until |= dict.fromkeys(self.devices(index), time.time() + 20)
            self.gpus.partition(index, self.chance.choice(LAYOUTS))

    def toggle_cordon(self):
        index = self.chance.randrange(len(MODELS))
        self.cluster.command(self.node, "uncordon" if index in self.cordoned else "cordon", index)
        self.cordoned ^= {index}

    def application_xid(self):
        self.gpus.xid(WITNESS, self.chance.choice([13, 31, 43]))

    def kill_child(self):
        for pid in children(self.cluster.plugin_pid(self.node), "nvidia.child"):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.await_watching()

    def kill_plugin(self):
        os.kill(self.cluster.plugin_pid(self.node), signal.SIGKILL)
        self.await_watching()

    def kill_agent_and_change_config(self):
        self.node.stop(signal.SIGKILL)
        self.cluster.restart(self.node, share=self.chance.choice(SHARES), **CONFIG)
        self.await_watching()

    def await_watching(self):
        """An Xid that comes while no plugin runs stops no job."""
        log, size = self.node.log, self.node.log.stat().st_size

        def heard():
            self.gpus.xid(WITNESS, self.chance.randrange(200, 999))
            return b"takes nothing out" in log.read_bytes()[size:]

        wait_until("the plugin to listen", heard)

    def check(self):
        def converged():
            present = {uuid for index in range(len(MODELS)) for uuid in self.devices(index)}
            instances = self.cluster.instances(self.node)
            offered = {name.partition("::")[0] for name in instances}
            parents = {self.gpus.uuid(self.indexes[uuid]) for uuid in offered if "MIG" in uuid}
            assert not parents & offered, "a parent and its instances are both offered"
            healthy = {
                name.partition("::")[0] for name, each in instances.items() if each["Healthy"]
            }
            unfit = self.faulty | self.cordoned
            return offered == present and not any(self.indexes[uuid] in unfit for uuid in healthy)

        wait_until("the servers to offer only what is fit", converged)
        assert is_running(self.pid)
        assert self.cluster.untouched(self.witness)

    def check_stops(self):
        stops = self.cluster.history(self.node, "stop")
        for each in self.cluster.api.get("/v1/allocations", list):
            self.created_at[each["ID"]] = each["CreateTime"] / 1e9
        for entry in stops:
            uuids = [name.partition("::")[0] for name in entry.evidence["devices"].split(",")]
            harmed = max(self.harmed_until.get(uuid, 0) for uuid in uuids)
            assert self.created_at[entry.evidence["allocation"]] < harmed, entry
        return len(stops)

    def check_everything_returns(self):
        self.heal()
        self.cluster.command(self.node, "uncordon", "all")
        self.cordoned = set()
        self.check()
        instances = self.cluster.instances
        wait_until(
            "all to return", lambda: all(i["Healthy"] for i in instances(self.node).values())
        )


def footprint(pid):
    status = dict(
        line.split(":\t")
        for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        if ":\t" in line
    )
    descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return int(status["VmRSS"].split()[0]) / 1024, int(status["Threads"]), descriptors


def churn(cluster, chance, jobs, number):
    if len(jobs) >= 12:
        cluster.stop(jobs.pop(chance.randrange(len(jobs))))
    kind = chance.choice(["gpu", "gpu", "gpu-shared", "gpu-memory"])
    jobs.append(f"churn-{number}")
    cluster.submit(job(jobs[-1], device(name=f"nvidia/{kind}"), group=quick()))


def soak(cluster, chance, seconds):
    steady, victim = Subject(cluster, chance), Subject(cluster, chance)
    common = ["fault", "heal", "switch", "toggle_cordon", "application_xid", "kill_child"]
    moves = [(subject, name) for subject in (steady, victim) for name in common]
    moves += [(victim, "kill_plugin"), (victim, "kill_agent_and_change_config")]
    plugin, jobs, samples = cluster.plugin_pid(steady.node), [], []
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        subject, name = chance.choice(moves)
        print(f"{elapsed:5.0f} s  {subject.node.name}  {name}", flush=True)
        churn(cluster, chance, jobs, len(samples))
        getattr(subject, name)()
        subject.check()
        steady.check_stops(), victim.check_stops()
        if len(samples) % 20 == 0:  # the plugin is sent every ended allocation that Nomad keeps
            cluster.api.write("/v1/system/gc", method="PUT")
        samples.append((elapsed / seconds, *footprint(plugin)))
    for name in jobs:
        cluster.stop(name)
    for subject in (steady, victim):
        subject.check_everything_returns()
    print(f"{len(samples)} rounds; {steady.check_stops() + victim.check_stops()} stops, all due")
    names = Counter(
        name.read_text().strip() for name in Path(f"/proc/{plugin}").glob("task/*/comm")
    )
    print("Threads now:", dict(names))
    report_leaks(samples)


def report_leaks(samples):
    """The first quarter is the warm-up. Probes and drains come and go, so the lows count."""
    for column, (name, slack) in enumerate([("RSS MiB", 2), ("threads", 2), ("descriptors", 3)], 1):
        quarters = [[s[column] for s in samples if int(s[0] * 4) == n] or [0] for n in range(4)]
        print(f"{name}, median by quarter:", *(f"{statistics.median(q):.1f}" for q in quarters))
        assert min(quarters[3]) <= statistics.median(quarters[1]) + slack, f"{name} grew"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TestCluster(find_nomad(print)) as cluster:
        cluster.start()
        try:
            soak(cluster, random.Random(options.seed), options.minutes * 60)
        except Exception:
            cluster.print_logs()
            raise
