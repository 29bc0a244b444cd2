"""Random jobs, late placements, rival planners and kills, through the planner and a node.

Only the driver and Nomad are stood in for. The servers hear of the node late, and a scheduler can
place work by what they knew a second ago, as real ones do.
"""

import os
import tempfile
import time
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from support import pools
from support.planning import (
    ON_DEMAND,
    WHOLE_GPU,
    at_least,
    demand,
    gpu,
    host,
    instance,
    limits_of,
    sized,
)
from support.stand_in import NomadStandIn

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.scheduling.matching import matching
from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Allocation, Grant, Newcomer
from nomad_gpu.core.mig.stranded import stranded
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.offers.reservation import claim
from nomad_gpu.core.offers.tasks import DeviceTask
from nomad_gpu.core.on_demand.kept_room import Rooms
from nomad_gpu.core.on_demand.messages import Orders
from nomad_gpu.core.on_demand.recording import note_done
from nomad_gpu.core.records import Cordon, Intent, Observed, Repartition
from nomad_gpu.core.requests import Operation, Request, Run, Source
from nomad_gpu.core.sharing.modes import worth_of
from nomad_gpu.core.usage.parts import part_of_device
from nomad_gpu.daemon.controller import Tools
from nomad_gpu.daemon.controllers.on_demand import OnDemandController
from nomad_gpu.daemon.facts import RoomsKept, WithdrawalsChanged
from nomad_gpu.daemon.snapshot import NomadView, Snapshot
from nomad_gpu.model import Scan
from nomad_gpu.workflows.local_node import LocalNode

# It only computes, so it is limited by CPU time and not by the clock.
pytestmark = [pytest.mark.timeout(0), pytest.mark.usefixtures("cpu_time_limit")]

SECONDS = st.sampled_from([1, 1, 3, 6, 8, 25])
HALF = pools.ask(pools.rule("mig_profile", "=", "3g.40gb"), name="nvidia/gpu-shared")
REQUESTS = st.sampled_from(
    [
        *map(instance, ["1g.10gb", "2g.20gb", "3g.40gb", "7g.80gb"]),
        at_least(5),
        WHOLE_GPU,
        pools.ask(name="nvidia/gpu-shared"),
        HALF,
        *map(sized, ["5GB", "5GB@a", "10GB", "20GB", "20GB@a", "70GB", "gpu@a"]),
        pools.ask(name="nvidia/gpu-memory"),
    ]
)

PARTS_OF_AN_L4 = st.sampled_from(
    [*map(sized, ["4GB", "8GB", "8GB@a", "12GB", "16GB"]), pools.ask(name="nvidia/gpu-memory")]
)


class Controller(OnDemandController):
    """The real one, with the world's orders, and with the world's hands on the hardware."""

    def __init__(self, tools, world):
        super().__init__(tools)
        self._world = world
        self._orders = SimpleNamespace(follow=lambda node_id: None, in_force=world.orders_for)
        self._trials.experience = lambda snapshot, _: limits_of(snapshot.observed.gpus)

    def _send_report(self, node, report):
        self._world.reports = [*self._world.reports[-5:], report]

    def stored_intent(self, intent):
        """The world's intent, with what the controller has adopted, which is then forgotten."""
        stored = self._local.store.read_intent()
        with self._local.store.edit_intent() as own:
            own.shared_on_demand, own.made_to_order = {}, {}
        kept = {"shared_on_demand": stored.shared_on_demand, "made_to_order": stored.made_to_order}
        return replace(intent, revision=self._local.store.read_intent().revision, **kept)

    def _make(self, changes, snapshot):
        for change in changes:
            self._world.change(change)


class World(RuleBasedStateMachine):
    cards = (("GPU-0", "h100"), ("GPU-1", "h100"), ("GPU-2", "l4"))

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        share = [
            {"match": ["NVIDIA L4"], "memory_unit": "4GiB", "on_demand": True},
            {"replicas": 2, "on_demand": True},
        ]
        more = {"state_dir": self.folder.name, "share": share, "make_room_after": "20s"}
        self.config = parse_config(ON_DEMAND | more)
        self.layouts = {uuid: None for uuid, _ in self.cards}
        self.observed, self.intent, self.now = Observed(), Intent(), 1.0
        self.held, self.waiting, self.jobs = [], [], 0
        self.reports, self.orders, self.memory = [], Orders(), PlannerMemory()
        self.dies_in_change, self.has_planner, self.update_at = False, True, None
        self.is_ambushed, self.nomad = False, NomadStandIn()
        self.start_plugin()
        self.at_servers = self.a_second_ago = self.snapshot.inventory

    def start_plugin(self):
        self.rooms = Rooms()
        self.post(WithdrawalsChanged({}))
        local = LocalNode(self.config, report=lambda progress: None)
        self.controller = Controller(Tools(local, self.post, None, None, lambda: self.now), self)

    def gpus(self):
        cards = enumerate(self.cards)
        return tuple(gpu(uuid, n, kind, self.layouts[uuid]) for n, (uuid, kind) in cards)

    def post(self, fact=None):
        """The monitor's pass."""
        if isinstance(fact, RoomsKept):
            self.rooms = fact.rooms
            return
        observed = fact.applied_to(self.observed) if fact else self.observed
        news = News(Scan(self.gpus()), allocations=self.held, all_visible=True)
        self.observed = advance(observed, self.intent, news, self.config, self.now).observed
        inventory = build_inventory(self.observed, self.config, self.intent)
        self.snapshot = Snapshot(inventory, self.observed, self.intent, complete=True)

    def orders_for(self, edition):
        return self.orders if self.orders.edition == edition else Orders()

    def nomad_view(self):
        self.nomad.running, self.nomad.offered = self.held, self.at_servers.schedulable
        self.nomad.withdrawn = {
            Grant(group.type, group.name, offer.id): offer.unavailable
            for group in self.at_servers.groups
            for offer in group.offers
            if offer.unavailable
        }
        return NomadView(self.nomad.node, self.held)

    def change(self, change):
        assert not any(each.uses(change.leaving) for each in self.held), "it is in use"
        assert change.ending.isdisjoint(each.grants[0].id for each in self.held)
        (before,) = (each for each in self.observed.gpus if each.uuid == change.gpu)
        target = change.target and {part.start: part.profile for part in change.target}
        target = None if change.target is None else dict(target)
        kept = frozenset(device.uuid for device in before.devices) - change.leaving
        run = Run("run", Request(Operation.ON_DEMAND, (), Source.ON_DEMAND, False))
        record = Repartition(change.target, before.layout, kept, 0, "", True, run=run)
        self.intent.changes[change.gpu] = record
        self.post()  # a run waits until the monitor has its record
        if self.dies_in_change:
            old = self.layouts[change.gpu] or {}
            if target != self.layouts[change.gpu]:  # it has removed, and not yet made
                self.layouts[change.gpu] = dict(old.items() & (target or {}).items())
            self.intent.changes[change.gpu] = replace(record, stalled=True)
            self.dies_in_change = False
            raise ProcessLookupError
        self.layouts[change.gpu] = target
        (after,) = (each for each in self.gpus() if each.uuid == change.gpu)
        note_done(self.intent, change, before, after, "", self.config)
        self.post()

    def groups_of(self, inventory):
        return [
            DeviceGroup(
                "node",
                g.type,
                g.name,
                g.attributes,
                tuple(DeviceId(o.id, o.unavailable) for o in g.offers),
            )
            for g in inventory.groups
        ]

    def schedule(self, inventory):
        for waiting, kind in list(self.waiting):
            taken = {grant for each in self.held for grant in each.grants}
            free = [
                grant
                for pool in matching(self.groups_of(inventory), waiting.group.requests[0])
                for slot in pool.ids
                if slot.is_free and (grant := Grant(pool.type, pool.name, slot.id)) not in taken
            ]
            if free:
                grant = free[self.jobs % len(free)]
                placed = Allocation(waiting.job.id, "ns", "j", "g", "n", kind, (grant,))
                new = replace(placed, newcomer=Newcomer(50, waiting.job.index))
                if kind == "batch" and self.rooms.turning_away(new, time.time()):
                    continue
                claim(DeviceTask([[grant.id]]), self.snapshot.inventory)  # raises if it is refused
                self.held.append(placed)
                self.waiting.remove((waiting, kind))

    def make_plan(self, report, memory, tenants):
        site = host("node", tenants, self.groups_of(self.at_servers), report=report)
        planned = plan([site], [each for each, _ in self.waiting], memory, self.now)
        self.orders = planned.orders.get("node", Orders())
        return planned.memory

    def ambush(self):
        """A job lands on a device that the servers have only just heard is withdrawn."""
        taken = {grant for each in self.held for grant in each.grants}
        late = self.a_second_ago.schedulable - self.at_servers.schedulable - taken
        for grant in sorted(late, key=str)[:1]:
            claim(DeviceTask([[grant.id]]), self.snapshot.inventory)
            self.held.append(Allocation(f"late-{self.now}", "ns", "j", "g", "n", "batch", (grant,)))
            self.is_ambushed = False

    def tick(self):
        self.now += 1
        if self.is_ambushed:
            self.ambush()
        self.a_second_ago = self.at_servers
        if self.update_at is None and self.snapshot.inventory != self.at_servers:
            self.update_at = self.now + 5
        if self.update_at is not None and self.now >= self.update_at:
            self.at_servers, self.update_at = self.snapshot.inventory, None
        self.schedule(self.at_servers)
        if self.has_planner and self.reports:
            self.memory = self.make_plan(self.reports[-1], self.memory, self.held)
        try:
            self.controller.step(self.snapshot, self.nomad_view())
        except ProcessLookupError:
            self.start_plugin()
        self.no_job_is_harmed()
        offers = self.snapshot.inventory.offers
        assert not any("set aside" in (offers[a.grants[0].id].unavailable or "") for a in self.held)

    @rule(seconds=SECONDS)
    def wait(self, seconds):
        for _ in range(seconds):
            self.tick()

    @rule(request=REQUESTS, kind=st.sampled_from(["batch", "service"]), seconds=st.integers(0, 8))
    def submit(self, request, kind, seconds):
        self.jobs += 1
        waiting = demand(f"job-{self.jobs}", request, since=self.now, index=self.jobs)
        self.waiting.append((waiting, kind))
        self.schedule(self.a_second_ago)
        self.wait(seconds)

    @rule(request=REQUESTS)
    def submit_and_race(self, request):
        self.is_ambushed = True
        self.submit(request, "batch", 12)

    @rule(pick=st.integers(0, 20))
    def finish(self, pick):
        if self.held:
            self.held.pop(pick % len(self.held))
            self.post()

    @rule(age=st.integers(1, 6))
    def a_rival_takes_over_that_sees_an_old_report_and_no_allocation(self, age):
        if self.reports:
            report = self.reports[max(-age, -len(self.reports))]
            memory = self.make_plan(report, PlannerMemory(), [])
            idle_since = dict.fromkeys(memory.idle_since, -100.0)
            self.make_plan(report, replace(memory, idle_since=idle_since), [])
            self.has_planner = False

    @rule()
    def a_new_planner_takes_over(self):
        self.memory, self.has_planner = PlannerMemory(), True

    @rule()
    def lose_the_api(self):
        self.dies_in_change = False
        self.controller.step(self.snapshot, NomadView(problem="it does not answer"))
        assert self.observed.on_demand.withdrawn == {}

    @rule(in_change=st.booleans())
    def kill_plugin(self, in_change):
        self.dies_in_change = in_change
        if not in_change:
            self.start_plugin()

    @rule()
    def lose_the_names_and_shares_as_in_a_reboot(self):
        """The first fingerprint, made without Nomad's word, offers nothing that is held."""
        self.intent.made_to_order, self.intent.shared_on_demand = {}, {}
        first = advance(self.observed, self.intent, News(Scan(self.gpus())), self.config, self.now)
        offered = build_inventory(first.observed, self.config, self.intent).schedulable
        held = {each.grants[0] for each in self.held}
        assert {grant.uuid for grant in offered - held}.isdisjoint(grant.uuid for grant in held)
        self.start_plugin()
        self.controller.step(self.snapshot, self.nomad_view())
        self.intent = self.controller.stored_intent(self.intent)
        self.post()
        self.at_servers = self.a_second_ago = self.snapshot.inventory

    @rule(uuid=st.sampled_from(list(dict(cards))))
    def toggle_cordon(self, uuid):
        if not self.intent.cordons.pop(uuid, None):
            self.intent.cordons[uuid] = Cordon("why", self.now)
        self.post()

    @invariant()
    def no_job_is_harmed(self):
        assert stranded(self.held, self.observed, self.intent, self.config, True) == {}
        # So it has its device, and nothing else has that hardware under another name.
        assert all(each.grants[0] in self.snapshot.inventory.health for each in self.held)

    @invariant()
    def nothing_is_offered_twice_or_smaller_than_its_name(self):
        parts = Counter()
        for offer in self.snapshot.inventory.offers.values():
            parts[offer.device.uuid] += part_of_device([offer.id], offer.device)
            assert not offer.name or worth_of([offer.id], offer.device) >= offer.name.least_mib
        assert all(part <= 1 for part in parts.values())

    def teardown(self):
        """Once the jobs have ended, every card is whole and in service."""
        with self.folder:
            self.held, self.waiting, self.intent.cordons = [], [], {}
            self.dies_in_change = self.is_ambushed = False
            self.a_new_planner_takes_over()
            self.post()
            self.wait(45)
            assert {grant.id for grant in self.at_servers.schedulable} == set(self.layouts)


class SharedCard(World):
    """One card in sized shares and memory units, which are cut again and again beside holders."""

    cards = (("GPU-2", "l4"),)

    @initialize(first=PARTS_OF_AN_L4, second=PARTS_OF_AN_L4)
    def begin_with_two_jobs(self, first, second):
        for request in (first, second):
            self.submit(request, "batch", 20)

    @rule(request=PARTS_OF_AN_L4, kind=st.sampled_from(["batch", "service"]), seconds=SECONDS)
    def submit(self, request, kind, seconds):
        super().submit(request, kind, seconds)

    @rule(request=PARTS_OF_AN_L4)
    def submit_and_race(self, request):
        super().submit_and_race(request)

    @rule(pick=st.integers(0, 20), request=PARTS_OF_AN_L4, is_raced=st.booleans())
    def replace_a_job(self, pick, request, is_raced):
        self.finish(pick)
        self.is_ambushed = is_raced
        self.submit(request, "batch", 20)


TestWorld, TestSharedCard = World.TestCase, SharedCard.TestCase
TestWorld.settings = TestSharedCard.settings = settings(
    max_examples=int(os.environ.get("EXAMPLES", 25)), stateful_step_count=40
)
