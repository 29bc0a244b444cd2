"""Which jobs an error stops, once the driver has said how to recover from it."""

from dataclasses import replace
from itertools import permutations

import pytest

from nomad_gpu.config import parse_config
from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.core.advance import News, advance
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.closing import waiting_for_others
from nomad_gpu.core.health import xids
from nomad_gpu.core.health.assess import to_evacuate
from nomad_gpu.core.health.cautions import cautions
from nomad_gpu.core.health.repair import faults_to_repair
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.records import Intent, LastReservation, MpsStatus, Observed
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.model import Event, EventType, Gpu, MigDevice, Scan, Vitals

BOTH = {"MIG-1", "MIG-2"}
ECC = Event("GPU-0", EventType.UNCORRECTABLE_ERROR)


def xid(number, instance=None, **more):
    return Event("GPU-0", EventType.XID, number, instance, **more)


class Node:
    """One card with two instances, under on_fault = "repair"."""

    def __init__(self, recovery_action=0):
        self.observed, self.now = Observed(), 1.0
        self.config = parse_config({"health": {"on_fault": "repair"}})
        self.vitals = Vitals(recovery_action, uncorrectable_errors=0)
        self.allocations = None
        self.see()

    def see(self, *events, seconds=1, **vitals):
        """Makes a pass, and returns the devices whose jobs are then to be moved."""
        self.vitals = replace(self.vitals, **vitals)
        migs = tuple(MigDevice(f"MIG-{n}", n - 1, gpu_instance_id=n) for n in (1, 2))
        gpu = Gpu("GPU-0", 0, mig_enabled=True, mig_devices=migs, vitals=self.vitals)
        held = {"allocations": self.allocations, "all_visible": self.allocations is not None}
        news = News(Scan((gpu,)), events=events, **held)
        self.observed = advance(self.observed, Intent(), news, self.config, self.now).observed
        self.now += seconds
        return set(to_evacuate(self.observed, self.config.health, self.now))

    @property
    def in_service(self):
        inventory = build_inventory(self.observed, self.config, Intent())
        return {grant.id for grant in inventory.schedulable}


@pytest.mark.parametrize("with_xid_94", [True, False])
def test_a_contained_error_stops_no_job_in_whatever_order_it_is_told(with_xid_94):
    signs = [xid(48), ECC, {"uncorrectable_errors": 1}, {"recovery_action": 4}]
    for order in permutations(signs + [xid(94, 1)] * with_xid_94):
        node = Node()
        for sign in order:
            assert not (node.see(**sign) if isinstance(sign, dict) else node.see(sign)), order
        assert not node.see(seconds=10**5), order
        assert not node.in_service
        (card,) = node.observed.cards
        assert faults_to_repair(card, node.observed, Intent(), node.config, node.now)


@pytest.mark.parametrize("error", [xid(48), ECC, xid(149, says_fatal=True)])
@pytest.mark.parametrize(
    ("action", "at_once", "later"),
    [
        (None, BOTH, BOTH),
        (0, set(), BOTH),
        (1, BOTH, BOTH),
        (2, BOTH, BOTH),
        *((action, set(), set()) for action in (3, 4, 5)),
    ],
)
def test_the_recovery_action_decides_what_an_error_stops(error, action, at_once, later):
    node = Node(action)
    assert (node.see(error), node.see(seconds=10)) == (at_once, later)
    assert not node.in_service


@pytest.mark.parametrize(
    ("events", "vitals", "moved"),
    [
        ([xid(48, 1)], {}, {"MIG-1"}),
        ([xid(95)], {}, BOTH),
        ([], {"recovery_action": 1}, BOTH),
        ([], {"recovery_action": 2}, BOTH),
        ([], {"recovery_action": None}, set()),  # the query fails
    ],
)
def test_only_worse_news_moves_work_after_a_contained_error(events, vitals, moved):
    node = Node()
    assert not node.see(xid(48), recovery_action=4, seconds=60)
    assert node.see(*events, **vitals) == moved


HOLDER = Allocation("a", "default", "job", "main", "job.main[0]", grants=(Grant("", "", "MIG-2"),))


@pytest.mark.parametrize(
    ("allocations", "has_mps", "action", "is_let_go"),
    [
        ([HOLDER], False, 4, False),
        ([HOLDER], False, 0, False),  # the action may yet come
        ([HOLDER], True, 1, True),
        ([replace(HOLDER, alive=False)], True, 4, True),
        (None, True, 4, False),
        (None, False, 4, True),
    ],
)
def test_a_card_is_let_go_for_its_reset_only_after_its_sound_work(
    allocations, has_mps, action, is_let_go
):
    node = Node()
    node.allocations = allocations
    daemons = {"MIG-2": MpsStatus("GPU-0", ShareMode())} if has_mps else {}
    handovers = {"MIG-2::1": LastReservation(0, None, None)}
    node.observed = replace(node.observed, mps=daemons, handovers=handovers)
    node.see(xid(48), recovery_action=action)
    assert bool(waiting_for_others(node.observed, node.config)) == is_let_go


def test_a_stored_fault_that_would_stop_jobs_is_judged_again():
    node = Node(4)
    health = node.observed.health
    stored = tuple(replace(fault, spares_jobs=False) for fault in health.faults)
    node.observed = replace(node.observed, health=replace(health, faults=stored))
    assert not node.see()
    assert not node.in_service


def test_an_imex_recovery_is_a_warning_and_hides_no_reset():
    node = Node()
    node.see(xid(48), recovery_action=4)
    node.see(recovery_action=5)
    assert node.in_service == BOTH
    assert "IMEX" in str(cautions(node.observed.cards, node.config))


def test_a_fatal_xid_stays_a_fault_until_the_config_ignores_it():
    node = Node()
    node.see(xid(149))
    assert node.in_service == BOTH
    node.see(xid(149, says_fatal=True, is_repeat=True))
    node.see()
    assert not node.in_service
    assert node.observed.xid_counts == {"GPU-0": {149: 1}}
    node.config = parse_config({"health": {"ignore_xids": [149]}})
    node.see(xid(149, says_fatal=True))
    assert node.in_service == BOTH


def test_the_newer_xids():
    def meanings(*numbers):
        return {xids.judge(number, HealthPolicy()) for number in numbers}

    assert all(remedy for remedy, _ in meanings(167, 169, 173, 175))
    assert meanings(160, 161) == meanings(63)
    assert meanings(135, 139) == meanings(31)
