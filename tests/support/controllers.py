"""Drives a controller by hand, to reach its timers and its error branches."""

from dataclasses import replace

from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.records import Intent, Observed
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.model import Gpu, MigDevice, Scan
from nomad_gpu.workflows.local_node import LocalNode
from support.stand_in import NomadStandIn

WHOLE = Gpu("GPU-0", 0, "A100", memory_mib=40000, mig_capable=True)
PARTITIONED = replace(
    WHOLE, mig_enabled=True, mig_devices=(MigDevice("MIG-0", 0, "A100 MIG 7g.40gb", "7g.40gb"),)
)
ON_WHOLE = Grant("gpu", "A100", "GPU-0")


def allocation(name, grant=ON_WHOLE, **more):
    return Allocation(name, "default", name, "g", f"{name}.g[0]", grants=(grant,), **more)


class Bench:
    """One controller, with the stand-in for Nomad, and a clock that only the test moves."""

    def __init__(self, folder, kind, stored=None, **config):
        self.config = parse_config({"state_dir": str(folder), **config})
        self.local = LocalNode(self.config, report=lambda progress: None)
        self.now, self.facts, self.nomad = 1000.0, [], NomadStandIn()
        self.local.http, self.node = self.nomad.http, self.nomad.node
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
            self.nomad.offered = inventory.schedulable

    def step(self):
        view = NomadView(self.node, list(self.nomad.running), self.problem)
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
