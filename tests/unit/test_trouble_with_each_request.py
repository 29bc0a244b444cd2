"""A drain and a layout outlast each kind of trouble with each of their requests.

tests/e2e/test_unreliable_nomad.py has one run of each under real Nomad.
"""

import time
from dataclasses import replace

import pytest
from support.cluster import HALVES
from support.controllers import allocation
from support.stand_in import LATE, NO_LEADER, UNANSWERED, NomadStandIn
from support.unreliable import THIRDS, apply_unattended, call_site, run_drain

from nomad_gpu.config import parse_config
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.workflows import migrate, stops
from nomad_gpu.workflows.local_node import LocalNode


class Troubled(NomadStandIn):
    """It spoils each request the first time that its code sends it, and schedules after each."""

    def __init__(self, local, trouble):
        self._local, self._trouble, self._observed = local, trouble, local.current_gpus()
        self._sites, self.spoiled, self._tries_for_lock = set(), [], 0
        self.is_calm = True
        super().__init__()
        self.is_calm, local.http = False, self.http
        self.schedule()

    def trouble_for(self, request):
        if self.is_calm:
            return None
        self.schedule()
        self._tries_for_lock += "lock-acquire" in request.query
        if "lock-acquire" in request.query and self._tries_for_lock % 3 == 0:
            self.variables.expire_locks()  # one whose answer or whose release was lost
        if (site := call_site()) in self._sites:
            return None
        self._sites.add(site)
        self.spoiled.append(request)
        return self._trouble

    def schedule(self):
        """Offers what the plugin would, ends what was stopped, and replaces it if there is room."""
        intent = self._local.store.read_intent()
        self.offered = build_inventory(self._observed, self._local.config, intent).schedulable
        for each in self.running:
            if each.moved:
                self.change(each.id, alive=False, wanted=False)
        for old in self.running.copy():
            live = [each for each in self.running if each.alive]
            free = self.offered - {grant for each in live for grant in each.grants}
            if free and all(each.name != old.name for each in live):
                self.place(f"new-{old.id}", old.job, old.name, old.kind, min(free, key=str))

    def place(self, id_, job, name, kind, grant):
        self.running.append(replace(allocation(id_, grant, kind=kind), job=job, name=name))

    def place_on(self, uuids, *jobs):
        grants = {grant.id: grant for grant in self.offered}
        for number, (uuid, job) in enumerate(zip(uuids, jobs, strict=True)):
            kind = "system" if job == "system" else "service"
            self.place(f"{job}-{number}", job, f"{job}.g[{number}]", kind, grants[uuid])
            self.counts[job] = jobs.count(job)


@pytest.fixture(params=[NO_LEADER, UNANSWERED, LATE], ids=["refused", "unanswered", "late"])
def troubled(request, tmp_path, monkeypatch):
    """Makes a LocalNode of the simulated GPUs, and its Nomad. Nothing waits long."""
    sleep, made = time.sleep, []
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.002)))
    monkeypatch.setattr(migrate, "LATE_PLACEMENTS", 0)

    def make():
        local = LocalNode(parse_config({"state_dir": str(tmp_path / "state")}), report=print)
        made.append(Troubled(local, request.param))
        return local, made[0]

    yield make
    assert any(each.is_for(NomadStandIn.STOP) for each in made[0].spoiled)


def stopped(local):
    entries = local.store.history.entries()
    return sorted(each.evidence["allocation"] for each in entries if each.action == "stop")


def test_a_drain(simulate, troubled):
    gpus = simulate("a100", "a100", mig={0: THIRDS, 1: THIRDS})
    local, nomad = troubled()
    nomad.place_on(gpus.mig_uuids(0), "web", "web", "system")
    run_drain(local, gpus.uuid(0))
    nomad.is_calm = True
    stops.settle(local.store, nomad.node)  # as the plugin does
    assert stopped(local) == ["system-2", "web-0", "web-1"]
    assert {each.grants[0].id for each in nomad.running if each.alive} == set(gpus.mig_uuids(1))
    assert local.store.stops.unconfirmed() == []


def test_an_unattended_layout(simulate, troubled):
    gpus = simulate("a100", mig={0: HALVES})
    local, nomad = troubled()
    nomad.place_on(gpus.mig_uuids(0), "web", "web")
    result = apply_unattended(local, gpus.uuid(0), "2g.10gb:3")
    assert (result.failure, len(result.layout), len(gpus.mig_uuids(0))) == ("", 3, 3)
    assert stopped(local) == ["web-0", "web-1"]
