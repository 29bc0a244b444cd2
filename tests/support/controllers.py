"""Drives a controller by hand, to reach its timers and its error branches.

The node here only notes what it is asked, and fails when told to. It says nothing of how Nomad
behaves: tests/e2e shows that, on real agents.
"""

from collections import defaultdict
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

    def __init__(self):
        self.running, self.offered = [], frozenset()
        self.stopped, self.drains, self.made_eligible = [], [], 0
        self.draining, self.last_drain = False, None
        self.metadata = {}
        self.errors = defaultdict(list)  # what the next calls of a method raise

    def _called(self, method):
        if self.errors[method]:
            raise self.errors[method].pop(0)

    def view(self):
        self._called("view")
        return SimpleNamespace(
            Name="node",
            SchedulingEligibility="eligible",
            DrainStrategy={} if self.draining else None,
            LastDrain=self.last_drain,
            schedulable=lambda: self.offered,
        )

    def allocations(self):
        self._called("allocations")
        return list(self.running)

    def group_of(self, member):
        return [each for each in self.running if each.job == member.job]

    @contextmanager
    def turn_to_move(self, namespace):
        yield True

    def stop(self, victim):
        self._called("stop")
        self.stopped.append(victim.id)
        self.running = [replace(a, moved=True) if a.id == victim.id else a for a in self.running]

    def start_drain(self, seconds, reason):
        self.drains.append(reason)
        self.draining = True

    def make_eligible(self):
        self.made_eligible += 1

    def meta(self):
        self._called("meta")
        return dict(self.metadata)

    def set_meta(self, values):
        self._called("set_meta")
        self.metadata |= values


class Bench:
    """One controller, with a clock that only the test moves."""

    def __init__(self, folder, kind, stored=None, **config):
        self.config = parse_config({"state_dir": str(folder), **config})
        self.local = LocalNode(self.config, report=lambda progress: None)
        self.now, self.facts, self.node = 1000.0, [], ScriptedNode()
        self.observed, self.snapshot = Observed(), Snapshot()
        self.problem = ""
        tools = Tools(self.local, self.facts.append, stored or Observed(), lambda: self.now)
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
