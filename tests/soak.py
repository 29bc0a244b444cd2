"""Holds the invariants of unit/test_invariants.py under real Nomad, and watches for leaks.

Both nodes get faults, switches, cordons and job churn. The leader of the three servers is killed
and frozen too, but only one node's plugin and agent are killed, so that the other's plugin lives
long enough to show a leak. Two cards of each follow the queue. Nothing harms those, so work on them
may end only by its owner's will, and every job there must get the runs that it is owed.
"""

import argparse
import os
import random
import signal
import statistics
import time
from collections import Counter
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from support.cluster import HALVES, TestCluster, device, granted, job, only, quick
from support.on_demand import H100, group_of, layouts
from support.owners import ON_H100, Owners
from support.processes import children, is_running

from nomad_gpu.core.allocations import uuid_in
from nomad_gpu.core.offers.groups import hardware_in
from nomad_gpu.core.sharing.modes import ShareMode, counts_as, share_mode_in
from nomad_gpu.nomad.leader_wait import LONGEST_ELECTION
from nomad_gpu.sim.nomad.agent import wait_until
from nomad_gpu.sim.nomad.binary import find_nomad
from nomad_gpu.sim.nvml.codes import Code
from nomad_gpu.state.store import Store
from nomad_gpu.waiting import Retry, wait_for

MODELS = ("a100", "a100", "l4", "l40s", "t4", "h100", "h100")
WITNESS = 4  # this GPU is never harmed
LAYOUTS = [None, HALVES, {0: "4g.20gb", 4: "3g.20gb"}, dict.fromkeys(range(4), "1g.5gb")]
DAMAGE = [{"recovery_action": 1}, {"hung": True}, {"errors": {"*": Code.GPU_IS_LOST}}, None]
SHARES = [
    [{"match": ["NVIDIA L4"], "replicas": 2, "mps": True}, {"match": ["3"], "memory_unit": "8GiB"}],
    [{"match": ["NVIDIA L4", "3g.20gb"], "replicas": 3}],
]
ON_DEMAND = (5, 6)
SHARED_ON_DEMAND = [
    {"match": ["1g.20gb"], "memory_unit": "2GiB", "on_demand": True},
    {"match": ["NVIDIA H100*"], "replicas": 2, "on_demand": True},
]
SHARES = [[*each, *SHARED_ON_DEMAND] for each in SHARES]
CONFIG = {
    "health": {"on_fault": "evict"},
    "drain_deadline": "15s",
    "mig_on_demand": [{"match": ["NVIDIA H100*"]}],
    "make_room_after": "30s",
}


class SoakCluster(TestCluster):
    """On a busy machine an election can come at any time, so every request waits for one."""

    _retry = Retry(LONGEST_ELECTION)

    @property
    def api(self):
        return super().api.waiting_for_leader(LONGEST_ELECTION, print)

    def submit(self, spec):
        self._retry.ask(partial(super().submit, spec))

    def stop(self, name, **options):
        self._retry.ask(partial(super().stop, name, **options))

    def collect_garbage(self):
        self._retry.ask(lambda: self.api.write("/v1/system/gc", method="PUT"))


class Subject:
    """One node, and what has been done to it."""

    def __init__(self, cluster, chance):
        self.cluster, self.chance = cluster, chance
        self.node = cluster.node(*MODELS, share=SHARES[0], **CONFIG)
        self.gpus = self.node.gpus
        self.faulty, self.cordoned = set(), set()
        self.harmed_until = {}  # by device UUID
        self.created_at = {}  # by allocation
        self.outages = []  # from when until when the plugin or the agent was down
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

    def is_cordoned(self, device_id):
        """Whether a device is on a cordoned card, here or as far as the servers know."""
        uuid = device_id.partition("::")[0]
        listed = self.cluster.instances(self.node).get(device_id, {})
        is_still_listed_so = "cordon" in listed.get("HealthDescription", "")
        return is_still_listed_so or any(uuid in self.devices(index) for index in self.cordoned)

    def application_xid(self):
        self.gpus.xid(WITNESS, self.chance.choice([13, 31, 43]))

    def kill_child(self):
        for pid in children(self.cluster.plugin_pid(self.node), "nvidia.child"):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.await_watching()

    def kill_plugin(self):
        with self.outage():
            os.kill(self.cluster.plugin_pid(self.node), signal.SIGKILL)

    def kill_plugin_in_a_change(self):
        """Or else after 15 s, in which nothing was changed."""
        state = Store(self.node.folder / "state")
        wait_for(lambda: state.read_intent().changing, 15, pause=0.02)
        time.sleep(self.chance.uniform(0, 1.5))
        self.kill_plugin()

    def kill_leader(self):
        self.cluster.kill_leader()

    def freeze_leader(self):
        self.cluster.freeze_leader()

    def kill_agent_and_change_config(self):
        with self.outage():
            self.node.stop(signal.SIGKILL)
            self.cluster.restart(self.node, share=self.chance.choice(SHARES), **CONFIG)

    @contextmanager
    def outage(self):
        began = time.time()
        yield
        self.await_watching()
        self.outages.append((began, time.time()))

    def was_down(self, at):
        """A second's margin takes in what was under way."""
        return any(began - 1 <= at <= ended + 1 for began, ended in self.outages)

    def await_watching(self):
        """An Xid that comes while no plugin runs stops no job."""
        log, size = self.node.log, self.node.log.stat().st_size

        def heard():
            self.gpus.xid(WITNESS, self.chance.randrange(200, 999))
            return b"takes nothing out" in log.read_bytes()[size:]

        wait_until("the plugin to listen", heard)

    def check(self):
        def converged():
            fixed = set(range(len(MODELS))) - set(ON_DEMAND)
            present = {uuid for index in fixed for uuid in self.devices(index)}
            groups = self.cluster.groups(self.node)
            instances = {
                each["ID"]: each
                for name, group in groups.items()
                if H100 not in name
                for each in group["Instances"]
            }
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

    def check_on_demand(self):
        """Every job on those cards has a device that is there, and that no other task runs on."""
        before = self.on_demand_holders()
        cards = [self.gpus.read().cards[index] for index in ON_DEMAND]
        present = {card.uuid: H100 for card in cards if not card.mig}
        present |= {
            card.mig_uuid(each.id, 0): f"{H100} MIG {each.profile}"
            for card in cards
            for each in card.instances
        }
        held = [each for name, each in self.on_demand_holders().items() if name in before]
        ids = [granted(each)[0] for each in held]
        # Nomad hands a device on as soon as it has decided to stop the holder. It can also give
        # one out twice, and the plugin then lets only one of the tasks start.
        running = [a for a in held if (a["DesiredStatus"], a["ClientStatus"]) == ("run", "running")]
        assert len(running) == len({granted(each)[0] for each in running}), running
        for each, name in zip(held, ids, strict=True):
            uuid = uuid_in(name)
            assert hardware_in(group_of(each)[0]) == present.get(uuid), each
            beside = {share_mode_in(other) for other in ids if uuid_in(other) == uuid}
            assert beside == {share_mode_in(name)}, each
            if beside == {ShareMode()}:
                assert {other for other in ids if uuid_in(other) == uuid} == {name}, each
        units = Counter()
        for name in {name for each in held for name in granted(each)}:
            units[uuid_in(name)] += counts_as(name) * share_mode_in(name).unit_mib
        assert all(mib <= 20 * 1024 for mib in units.values()), held

    def on_demand_holders(self):
        everything = self.cluster.api.get("/v1/allocations", list, resources="true")
        own = [each for each in everything if each["NodeID"] == self.node.node_id]
        own = [each for each in own if H100 in group_of(each)[0]]
        return {each["ID"]: each for each in own if _has_its_device(each)}

    def end_troubles(self):
        self.heal()
        self.cluster.command(self.node, "uncordon", "all")
        self.cordoned = set()
        self.check()

    def check_everything_returns(self):
        instances = self.cluster.instances
        wait_until("whole cards", lambda: not any(layouts(self.node)[i] for i in ON_DEMAND), 180)
        wait_until(
            "all to return", lambda: all(i["Healthy"] for i in instances(self.node).values())
        )


def _has_its_device(allocation):
    """One that is being turned away is still pending, but will never start."""
    if allocation["ClientStatus"] == "pending":
        is_moved = allocation["DesiredTransition"].get("Migrate")
        return allocation["DesiredStatus"] == "run" and not is_moved
    return allocation["ClientStatus"] == "running"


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
    kind = chance.choice(["gpu", "gpu-mig", "gpu-shared", "gpu-memory"])
    jobs.append(f"churn-{number}")
    cluster.submit(
        job(jobs[-1], device(ON_H100 | {"Operand": "!="}, name=f"nvidia/{kind}"), group=quick())
    )


def soak(cluster, chance, seconds):
    victim = Subject(cluster, chance)  # first, so that it is the first planner
    steady = Subject(cluster, chance)
    common = ["fault", "heal", "switch", "toggle_cordon", "application_xid", "kill_child"]
    moves = [(subject, name) for subject in (steady, victim) for name in common]
    moves += [(victim, "kill_plugin"), (victim, "kill_agent_and_change_config")]
    moves += [(victim, "kill_plugin_in_a_change"), (victim, "kill_leader")]
    moves += [(victim, "freeze_leader")]
    owners = Owners(cluster, chance, [steady, victim])
    made, collected_at = Counter(), 0
    plugin, jobs, samples = cluster.plugin_pid(steady.node), [], []
    start = time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        subject, name = chance.choice(moves)
        print(f"{elapsed:5.0f} s  {subject.node.name}  {name}", flush=True)
        churn(cluster, chance, jobs, len(samples))
        owners.act()
        getattr(subject, name)()
        made[name] += 1
        subject.check()
        for each in (steady, victim):
            each.check_stops()
            each.check_on_demand()
        owners.check()
        # The plugin is sent every ended allocation that Nomad keeps.
        if len(samples) >= collected_at + 20 and not owners.has_dead_job_that_is_owed_a_run():
            cluster.collect_garbage()
            collected_at = len(samples)
        samples.append((elapsed / seconds, *footprint(plugin)))
    for name in jobs:
        cluster.stop(name)
    for subject in (steady, victim):
        subject.end_troubles()
    print("Steps:", ", ".join(f"{name}: {count}" for name, count in sorted(made.items())))
    try:
        owners.finish()
    finally:
        print(owners.summary())
    for subject in (steady, victim):
        subject.check_everything_returns()
    for action in ("on-demand", "on-demand-dropped", "on-demand-failed", "keep-room"):
        entries = [entry for node in cluster.clients for entry in cluster.history(node, action)]
        cut_short = sum("cut short" in entry.reason for entry in entries)
        print(f"{action}: {len(entries)}" + (f", {cut_short} after a kill" if cut_short else ""))
        for entry in entries if action == "on-demand-failed" else ():
            print(f"  {entry.reason}")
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


def main(soak, description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with SoakCluster(find_nomad(print), servers=3) as cluster:
        cluster.start()
        try:
            soak(cluster, random.Random(options.seed), options.minutes * 60)
        except Exception:
            cluster.print_logs()
            raise


if __name__ == "__main__":
    main(soak, __doc__)
