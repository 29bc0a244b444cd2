"""Drives a controller by hand, to reach its timers and its error branches.

The node here only notes what it is asked, and fails when told to. It says nothing of how Nomad
behaves: tests/e2e shows that, on real agents.
"""

import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.model import Gpu, MigDevice, Scan
from nomad_gpu.nomad.job_answer import GroupAnswer
from nomad_gpu.nomad.node import DRAIN_MARK
from nomad_gpu.workflows.local_node import LocalNode

WHOLE = Gpu("GPU-0", 0, "A100", memory_mib=40000, mig_capable=True)
PARTITIONED = replace(
    WHOLE, mig_enabled=True, mig_devices=(MigDevice("MIG-0", 0, "A100 MIG 7g.40gb", "7g.40gb"),)
)
ON_WHOLE = Grant("gpu", "A100", "GPU-0")


def allocation(name, grant=ON_WHOLE, **more):
    return Allocation(name, "default", name, "g", f"{name}.g[0]", grants=(grant,), **more)


class ScriptedNode:
    id = "node"
    lost_batch_problem = None
    clock = SimpleNamespace(now=time.time)

    def __init__(self):
        self.running, self.offered = [], frozenset()
        self.stopped, self.drains, self.made_eligible = [], [], 0
        self.draining, self.eligible, self.last_drain = False, True, None
        self.metadata = {}
        self.calls = Counter()
        self.errors = defaultdict(list)  # what the next calls of a method raise

    def _called(self, method):
        self.calls[method] += 1
        if self.errors[method]:
            raise self.errors[method].pop(0)

    def view(self, stale=False):
        self._called("view")
        return SimpleNamespace(
            Name="node",
            SchedulingEligibility="eligible" if self.eligible else "ineligible",
            DrainStrategy=SimpleNamespace(Deadline=0) if self.draining else None,
            LastDrain=self.last_drain,
            schedulable=lambda: self.offered,
        )

    def allocations(self, stale=False):
        self._called("allocations")
        return list(self.running)

    every_allocation = allocations

    def status_of(self, allocation_id, namespace, stale=False):
        self._called("status_of")
        return next((each for each in self.running if each.id == allocation_id), None)

    def group_of(self, member, stale=False):
        return [each for each in self.running if each.job == member.job]

    def settings_of(self, member, stale=False):
        return GroupAnswer(member.group, Count=len(self.group_of(member)))

    def deployment_problem(self, member, stale=False):
        return None

    @contextmanager
    def turn_to_move(self, namespace):
        yield True

    def stop(self, victim, skip_delay=False):
        self._called("stop")
        self.stopped.append(victim.id)
        self.running = [replace(a, moved=True) if a.id == victim.id else a for a in self.running]

    def start_drain(self, reason):
        self._called("start_drain")
        self.drains.append(reason)
        self.draining, self.eligible = True, False
        self.last_drain = SimpleNamespace(Status="draining", Meta={DRAIN_MARK: "true"})

    def cancel_drain(self, reason, make_eligible):
        self.draining, self.eligible, self.last_drain.Status = False, make_eligible, "canceled"

    def make_eligible(self):
        self.made_eligible += 1
        self.eligible = True

    def meta(self):
        self._called("meta")
        return dict(self.metadata)

    def set_meta(self, values):
        self._called("set_meta")
        self.metadata = {k: v for k, v in (self.metadata | values).items() if v is not None}


class Bench:
    """One controller, with a clock that only the test moves."""

    def __init__(self, folder, kind, stored=None, **config):
        self.config = parse_config({"state_dir": str(folder), **config})
        self.local = LocalNode(self.config, report=lambda progress: None)
        self.now, self.facts, self.node = 1000.0, [], ScriptedNode()
        self.observed, self.snapshot = Observed(), Snapshot()
        self.problem = ""
        latest, stored = lambda: self.snapshot, stored or Observed()
        tools = Tools(self.local, self.facts.append, latest, stored, lambda: self.now)
        self.controller = kind(tools)

    def sees(self, *gpus, events=(), servers_know=True, intent=None):
        """The monitor publishes a scan, which it made under that intent."""
        intent = intent or Intent()
        news = News(Scan(gpus), events=events)
        self.observed = advance(self.observed, intent, news, self.config, self.now).observed
        inventory = build_inventory(self.observed, self.config, intent)
        self.snapshot = Snapshot(inventory, self.observed, intent, complete=True)
        if servers_know:
            self.node.offered = inventory.schedulable

    def step(self):
        view = NomadView(self.node, list(self.node.running), self.problem)
        return self.controller.step(self.snapshot, view)

    def run(self, seconds):
        """Steps whenever the controller asks to. Returns None if it has stopped asking."""
        end = self.now + seconds
        while (wait := self.step()) is not None and self.now + wait <= end:
            self.now += wait
        self.now = end
        return wait

    def history(self, action):
        return [each for each in self.local.store.history.entries() if each.action == action]
