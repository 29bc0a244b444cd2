"""Random faults, MIG switches, renames, cordons, config changes and restarts, through the pass."""

import os
from dataclasses import dataclass, field

import msgspec
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from nomad_gpu.config import parse_config
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.health.assess import to_evacuate
from nomad_gpu.core.mig.stranded import stranded
from nomad_gpu.core.numbering import name_failures
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.records import Cordon, Intent, Observed
from nomad_gpu.core.sharing.modes import share_mode_in
from nomad_gpu.daemon.facts import Reserved
from nomad_gpu.errors import Problem
from nomad_gpu.model import (
    GPU_IS_LOST,
    Epoch,
    Event,
    EventType,
    Failure,
    Gpu,
    MigDevice,
    Scan,
    Vitals,
)

# It only computes, so it is limited by CPU time and not by the clock.
pytestmark = [pytest.mark.timeout(0), pytest.mark.usefixtures("cpu_time_limit")]

INDEXES = st.integers(0, 2)
LAYOUTS = st.sampled_from([None, (), ("3g.20gb", "3g.20gb"), ("4g.20gb", "3g.20gb"), ("1g.5gb",)])
NAMES = st.sampled_from(["H100", "H100 PCIe", "NVIDIA H100"])
SHARES = st.sampled_from(
    [[], [{"replicas": 2}], [{"memory_unit": "8GiB"}], [{"match": ["3g.*", "0"], "replicas": 3}]]
)


@dataclass
class Hardware:
    """The truth about one GPU, which the rules see only through scans and events."""

    index: int
    layout: tuple | None = None
    name: str = "H100 PCIe"
    suffix: str = ""  # which some drivers leave out of a profile's name
    trouble: str = ""  # "lost", or "unreadable" for a scan that merely fails
    recovery_action: int = 0
    errors: int = 0
    broken: set = field(default_factory=set)  # device UUIDs; None is the whole card

    def read(self):
        migs = tuple(
            MigDevice(
                f"MIG-{self.index}-{slot}",
                slot,
                f"{self.name} MIG {name}",
                name,
                slot,
                memory_mib=20000,
            )
            for slot, name in enumerate(each + self.suffix for each in self.layout or ())
        )
        return Gpu(
            f"GPU-{self.index}",
            self.index,
            self.name,
            memory_mib=40000,
            persistence=True,
            mig_enabled=self.layout is not None,
            mig_devices=migs,
            vitals=Vitals(self.recovery_action, self.errors),
        )

    def is_faulty(self, uuid):
        return self.trouble == "lost" or self.recovery_action or self.broken & {None, uuid}


class Node(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.gpus = [Hardware(index) for index in range(3)]
        self.observed, self.intent, self.config = Observed(), Intent(), parse_config({})
        self.outage, self.boots, self.now = None, 0, 1.0
        self.allocations, self.harmed, self.placed = [], set(), 0
        self.stops_stranded = True
        self.step()

    def step(self, *events, seconds=20):
        """What the monitor and the controllers do between them."""
        self.now += seconds
        failures = [
            Failure(gpu.index, gpu.trouble, GPU_IS_LOST if gpu.trouble == "lost" else None)
            for gpu in self.gpus
            if gpu.trouble
        ]
        scan = Scan(outage=self.outage)
        if not self.outage:
            read = tuple(gpu.read() for gpu in self.gpus if not gpu.trouble)
            named = name_failures(failures, {g.uuid: g.index for g in read}, self.observed.listed)
            scan = Scan(read, named, epoch=Epoch(str(self.boots)))
        # The scan comes before Nomad's answer, as at a start.
        news = News(scan, events=events, awaits_nomad=True)
        observed = advance(self.observed, self.intent, news, self.config, self.now).observed
        self.before_api = build_inventory(observed, self.config, self.intent)
        news = News(allocations=self.allocations, all_visible=True)
        self.observed = advance(observed, self.intent, news, self.config, self.now).observed
        again = advance(self.observed, self.intent, news, self.config, self.now)
        assert (again.observed, again.raised, again.cleared) == (self.observed, [], [])
        self.inventory = build_inventory(self.observed, self.config, self.intent)

        complete = not (self.outage or failures)
        stopped = set(stranded(self.allocations, self.observed, self.intent, self.config, complete))
        assert stopped <= self.harmed, "an allocation on an intact device was called stranded"
        if not self.stops_stranded:
            stopped = set()
        faulty = to_evacuate(self.observed, self.config.health, self.now)
        stopped |= {each.id for each in self.allocations if each.uses(faulty)}
        assert stopped <= self.harmed, "an allocation on an intact device was stopped"
        self.allocations = [each for each in self.allocations if each.id not in stopped]

    def harm(self, uuids):
        self.harmed |= {each.id for each in self.allocations if each.uses(uuids)}

    def harm_all_of(self, index):
        self.harm({f"GPU-{index}", f"MIG-{index}-0", f"MIG-{index}-1"})

    def is_watched(self, index):
        return not (self.outage or self.gpus[index].trouble)

    @rule(pick=st.integers(0, 100))
    def place(self, pick):
        taken = {grant for each in self.allocations for grant in each.grants}
        if free := sorted(self.inventory.schedulable - taken, key=str):
            self.placed += 1
            grants = (free[pick % len(free)],)
            reserved = Reserved([self.inventory.offers[grants[0].id]], self.now, by_index=False)
            self.observed = reserved.applied_to(self.observed)
            self.allocations.append(
                Allocation(str(self.placed), "ns", "j", "g", "n", grants=grants)
            )

    @precondition(lambda self: self.allocations)
    @rule()
    def finish(self):
        self.allocations.pop(0)
        self.step()

    @rule(index=INDEXES, layout=LAYOUTS)
    def switch(self, index, layout):
        gpu = self.gpus[index]
        before = {(device.uuid, device.profile) for device in gpu.read().devices}
        gpu.layout = layout
        gone = {uuid for uuid, _ in before - {(d.uuid, d.profile) for d in gpu.read().devices}}
        self.harm(gone)
        if gpu.broken - {None}:
            self.harm_all_of(index)  # the bad part may now be in any instance
        self.step()

    @rule(name=NAMES, gains_suffix=st.booleans())
    def rename(self, name, gains_suffix):
        """A new driver has other names for the cards or their instances. That harms no job."""
        for gpu in self.gpus:
            gpu.name = name
            if gains_suffix:
                gpu.suffix = "+me"
        self.step()

    @rule(stops=st.booleans())
    def set_on_mig_change(self, stops):
        self.stops_stranded = stops

    @rule(index=INDEXES, xid=st.sampled_from([13, 94, 48, 119]), on_instance=st.booleans())
    def xid(self, index, xid, on_instance):
        gpu = self.gpus[index]
        if self.is_watched(index):
            instance = 0 if on_instance and gpu.layout else None
            gpu.errors += xid in (48, 94)
            if xid in (48, 119):
                gpu.broken.add(None if instance is None else f"MIG-{index}-0")
                self.harm_all_of(index) if instance is None else self.harm(gpu.broken)
            self.step(Event(f"GPU-{index}", EventType.XID, xid, instance))

    @rule(index=INDEXES)
    def ask_for_reset(self, index):
        self.gpus[index].recovery_action = 1
        self.harm_all_of(index)
        self.step()

    @rule(index=INDEXES, trouble=st.sampled_from(["", "", "lost", "unreadable"]))
    def trouble(self, index, trouble):
        self.gpus[index].trouble = trouble
        if trouble == "lost":
            self.harm_all_of(index)
        self.step()

    @rule(outage=st.sampled_from([None, None, Problem("no driver")]))
    def driver(self, outage):
        self.outage = outage
        self.step()

    @rule(index=INDEXES)
    def toggle_cordon(self, index):
        if not self.intent.cordons.pop(f"GPU-{index}", None):
            self.intent.cordons[f"GPU-{index}"] = Cordon("why", self.now)
        self.step()

    @rule(share=SHARES, on_fault=st.sampled_from(["cordon", "evict"]), ignored=st.booleans())
    def restart(self, share, on_fault, ignored):
        self.observed = msgspec.json.decode(msgspec.json.encode(self.observed), type=Observed)
        self.config = parse_config(
            {
                "share": share,
                "health": {"on_fault": on_fault},
                "ignored_gpu_ids": ["GPU-2"] * ignored,
            }
        )
        self.step()

    @rule()
    def reboot(self):
        self.boots += 1
        self.allocations = []
        self.gpus = [Hardware(gpu.index) for gpu in self.gpus]
        self.step()

    @invariant()
    def nothing_unfit_is_offered(self):
        for inventory in (self.before_api, self.inventory):
            offered = {offer.device.uuid for offer in inventory.offers.values()}
            for offer in inventory.offers.values():
                device = offer.device
                assert not (device.mig and device.gpu.uuid in offered)
                if not offer.out_of_service:
                    gpu = self.gpus[device.gpu.index]
                    assert not gpu.is_faulty(device.uuid)
                    assert device.gpu.uuid not in self.intent.cordons
                    assert device.uuid in [each.uuid for each in gpu.read().devices]
                    held = [g for a in self.allocations for g in a.grants if g.uuid == device.uuid]
                    assert all(share_mode_in(grant.id) == offer.share_mode for grant in held)
                    assert all(grant in inventory.health for grant in held), "booked twice"

    @invariant()
    def no_card_is_given_out_both_whole_and_in_instances(self):
        held = {grant.uuid for each in self.allocations for grant in each.grants}
        for offer in self.inventory.offers.values():
            gpu = offer.device.gpu
            instances = {f"MIG-{gpu.index}-0", f"MIG-{gpu.index}-1"}
            if not offer.out_of_service:
                assert not held & ({gpu.uuid} if offer.device.mig else instances)

    def teardown(self):
        """Once the faults end, everything returns."""
        self.gpus = [Hardware(gpu.index, gpu.layout) for gpu in self.gpus]
        self.outage, self.allocations = None, []
        sticky = [f for f in self.observed.health.faults if f.signal.startswith(("xid", "ecc"))]
        self.intent = Intent(cleared={fault.key: fault.since for fault in sticky})
        self.step()
        self.step(seconds=3601)
        assert [
            offer.out_of_service for offer in self.inventory.offers.values() if offer.out_of_service
        ] == []
        present = [
            gpu.read() for gpu in self.gpus if f"GPU-{gpu.index}" not in self.config.ignored_gpu_ids
        ]
        assert {grant.uuid for grant in self.inventory.schedulable} == {
            device.uuid for gpu in present for device in gpu.devices
        }


TestNode = Node.TestCase
TestNode.settings = settings(
    max_examples=int(os.environ.get("EXAMPLES", 100)), stateful_step_count=40
)
