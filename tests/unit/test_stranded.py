"""What counts as evidence that a job's device is gone."""

from dataclasses import replace

import pytest

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation, Grant
from nomad_gpu.core.card_count import UncountedCard
from nomad_gpu.core.known_gpus import KnownGpu
from nomad_gpu.core.mig.stranded import stranded
from nomad_gpu.core.records import Cordon, Intent, LastReservation, Observed, Repartition
from nomad_gpu.model import Gpu, MigDevice


def card(*profiles, **more):
    migs = tuple(
        MigDevice(f"MIG-{p[0]}", n, f"A MIG {p[1:]}", p[1:]) for n, p in enumerate(profiles)
    )
    return KnownGpu(Gpu("GPU-0", 0, "A", mig_enabled=bool(profiles), mig_devices=migs), **more)


def verdict(device_id, group, now, intent=None, config=None, complete=True, **observed):
    grants = (Grant("gpu", group, device_id),)
    allocation = Allocation("a", "default", "j", "g", "j.g[0]", "service", grants, {device_id: 100})
    observed = Observed(**{"parents": {"MIG-a": "GPU-0", "MIG-b": "GPU-0"}, **observed})
    observed = replace(observed, cards=tuple(now))
    return stranded([allocation], observed, intent or Intent(), config or Config(), complete).get(
        "a"
    )


GONE = [
    ("GPU-0", "A", card("a3g.20gb"), "now in MIG mode"),
    ("MIG-a", "A MIG 3g.20gb", card(), "no longer on GPU 0"),
    ("MIG-a", "A MIG 3g.20gb", card("b3g.20gb"), "no longer on GPU 0"),
    ("MIG-a", "A MIG 3g.20gb", card("a1c.3g.20gb"), "was 3g.20gb and is now 1c.3g.20gb"),
    ("MIG-a", "A MIG 1g.5gb+me", card("a1g.5gb"), "is now 1g.5gb"),
    ("MIG-z", "A MIG 3g.20gb", card(), "on none of this node's GPUs"),
]


@pytest.mark.parametrize(("device_id", "group", "now", "evidence"), GONE)
def test_gone_but_only_on_a_settled_card(device_id, group, now, evidence):
    assert evidence in verdict(device_id, group, [now])

    assert not verdict(device_id, group, [replace(now, problem="the driver does not answer")])
    assert not verdict(device_id, group, [replace(now, withheld_until=1.0)])
    assert not verdict(device_id, group, [replace(now, gpu=replace(now.gpu, mode_guessed=True))])
    assert not verdict(device_id, group, [now], config=Config(ignored_gpu_ids=("GPU-0",)))
    assert not verdict(device_id, group, [])
    for intent in (
        Intent(changes={"GPU-0": Repartition(None, None, frozenset(), 1, "")}),
        Intent(cordons={"GPU-0": Cordon("", 0, released=True)}),
        Intent(lost="damaged"),
    ):
        assert not verdict(device_id, group, [now], intent)


def test_what_is_no_evidence():
    assert not verdict("MIG-a", "Old name MIG 3g.20gb", [card("a3g.20gb")])
    assert not verdict("MIG-a", "A MIG 1g.5gb", [card("a1g.5gb+me")])
    assert not verdict("GPU-other", "A", [card()])
    assert not verdict("MIG-z", "A MIG 3g.20gb", [card()], complete=False)
    assert not verdict("GPU-0", "A", [card()], Intent(cordons={"GPU-0": Cordon("", 0)}))


OLD = "GPU-00000000-1111-2222-3333-444444444444"


@pytest.mark.parametrize("device_id", [OLD, f"{OLD}::2", "MIG-old"])
def test_a_gpu_that_went_with_a_reboot_is_gone_whatever_else_is_wrong(device_id):
    lost = KnownGpu(Gpu(OLD, 1, "A"), problem="gone", silent=True, unlisted=True)
    known = {"parents": {"MIG-old": OLD}, "complete": False}
    for cards in ([card(), replace(lost, missing=True)], [card(predecessor=OLD)]):
        assert "no longer in this machine" in verdict(device_id, "A", cards, **known)
        out_of_reach = (UncountedCard("0000:08:00.0", None, ""),)
        assert not verdict(device_id, "A", cards, uncounted=out_of_reach, **known)
    assert not verdict(device_id, "A", [card(), lost], uncounted=(), parents={"MIG-old": OLD})


def test_an_unknown_gpu_is_gone_only_if_every_card_is_accounted_for():
    assert verdict(OLD, "A", [card()], uncounted=())
    assert not verdict(OLD, "A", [card()], uncounted=None)
    assert not verdict(OLD, "A", [card()], uncounted=(), complete=False)
    assert not verdict(OLD, "A", [card()], uncounted=(UncountedCard("0000:08:00.0", None, "dead"),))
    assert not verdict(f"{OLD}-3", "A", [card()], uncounted=())  # another plugin's share


@pytest.mark.parametrize(
    ("at", "selector", "shifted"),
    [(101, "0:1", True), (101, "0:0", False), (101, None, False), (99, "0:1", False)],
)
def test_an_index_counts_only_if_this_task_was_given_it(at, selector, shifted):
    handovers = {"MIG-b": LastReservation(at, "3g.20gb", selector)}
    evidence = verdict("MIG-b", "A MIG 3g.20gb", [card("b3g.20gb")], handovers=handovers)
    assert bool(evidence) == shifted
