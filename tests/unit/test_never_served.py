"""Why a sized request is never served, and what `explain` says of one that can be."""

import random
from dataclasses import replace

import pytest
from support.planning import demand
from support.pools import ask, rule
from support.sized import BOTH, UNDER_MPS, machine, naming, of_an_older_release

from nomad_gpu.cluster.explain.never_served import why_never_served
from nomad_gpu.cluster.explain.verdicts import explain
from nomad_gpu.cluster.job import Affinity, Constraint
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.core.on_demand.messages import State

H100S, L4 = machine("big", ["h100", "h100"], BOTH).node, machine("small", ["l4"], BOTH).node
ON_DEMAND = [H100S, L4]
PLAIN = [machine("plain", ["l4", ("a100", {0: "3g.20gb", 4: "3g.20gb"})], {}).node]
MPS = [machine("mps", ["l4", "l4"], UNDER_MPS).node]
IN_USE = {0: naming("10GB@x", "4GB", units=2)}
BUSY = machine("busy", ["l4"], BOTH, IN_USE, lambda grant: grant.type == "10GB@x").node
A_GROUP = Constraint("${device.model}", "=", "NVIDIA H100 80GB HBM3 MIG 1g.20gb")
ONE_CARD = Constraint("${device.ids}", "set_contains", "GPU-small-0")
UNDER = rule("isolation", "=", "mps")


def block(name, *rules, count=1):
    return ask(*rules, name=f"nvidia/{name}", count=count)


def waiting(request, task=None, **more):
    wish = demand("job", request, **more)
    group = replace(wish.group, tasks=(replace(wish.group.tasks[0], **(task or {})),))
    return replace(wish, group=group, job=replace(wish.job, groups=(group,)))


def verdict_on(wish, nodes):
    return explain(wish.job, nodes, {"main": 1})[0]


def is_placed(wish, nodes):
    return bool(Draft(nodes).place(replace(wish, phase=wish.phase.PROPOSED)).found)


def the_finding(request, nodes, **more):
    """What `explain` finds, which is what the planner says, and whose edit has a place."""
    wish = waiting(request, **more)
    (finding,) = verdict_on(wish, nodes).devices[0].problems
    (note,) = plan(nodes, [wish], PlannerMemory(), 0.0).notes
    assert note.state is State.UNSUITED and note.fix
    assert (note.text[1:], note.fix[1:]) == (finding.problem[1:-1], finding.fix[1:].rstrip("."))
    assert str(note).isprintable() and len(str(note)) < 1100
    assert not is_placed(wish, nodes)
    assert finding.request is None or is_placed(waiting(finding.request, **more), nodes)
    return finding


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        *((each, block("20GB")) for each in ("20G", "20", "20GBs", "20GB@", "gpu/20GB", "20 gigs")),
        ("0.02TB", block("20GB")),
        ("0GB", None),
        ("-1GB", None),
        ("@train", block("gpu@train")),
        ("GPU@train", block("gpu@train")),
        ("20G@two words", block("20GB@two-words")),
        pytest.param("20GB@" + "x" * 5000, block("20GB@" + "x" * 40), id="long"),
        pytest.param("x" * 5000 + "@y", None, id="long size"),
        ("20GB@a\x1b\n", block("20GB@a")),
        ("gpu/20GB@x", block("20GB@x")),
        ("gpu-memory@x", block("1GiB@x")),
        ("gpu-shared@x", None),
        ("1g.10gb@x", block("10GB@x", rule("mig_profile", "=", "1g.10gb"))),
        ("l4@x", block("gpu@x", rule("model", "=", "NVIDIA L4"))),
    ],
)
def test_a_misspelt_name_is_corrected_where_that_can_be_guessed(name, meant):
    finding = the_finding(block(name), ON_DEMAND)
    assert "is misspelt" in finding.problem and finding.request == meant


@pytest.mark.parametrize("name", ["4090", "3090ti", "1g.10gb", "a100", "gpu/NVIDIA L4"])
def test_a_model_is_not_taken_for_a_size(name):
    assert why_never_served(waiting(block(name)), ON_DEMAND) is None


@pytest.mark.parametrize(
    ("wish", "nodes", "cause", "fix"),
    [
        (block("100GB"), ON_DEMAND, "81559 MiB, on the NVIDIA H100 80GB HBM3 of big", "81559MiB"),
        (block("20TB"), ON_DEMAND, "misspelt", "81559MiB"),
        (block("40GB", rule("model", "=", "NVIDIA L4")), ON_DEMAND, "L4 of small", "23034MiB"),
        (block("40GB"), [replace(H100S, closed="is draining"), L4], "but is draining", "23034MiB"),
        (block("40GB"), [L4, machine("plain", ["h100"], {}).node], "L4 of small", '"nvidia/gpu"'),
        (block("20GB", count=3), ON_DEMAND, "more than 2", "count = 2"),
        (block("gpu@x", count=0), ON_DEMAND, "count = 0", "Give a count"),
        (block("20GB", UNDER), ON_DEMAND, "isolation", "mps = true"),
        (block("20GB", UNDER, count=2), MPS, "under MPS", "count = 1"),
        (block("20GB", rule("isolation", "=", "MIG")), ON_DEMAND, "in its case", '= "mig"'),
        (block("20GB", A_GROUP), ON_DEMAND, "No group", 'mig_profile} = "1g.20gb"'),
        (block("20GB/H100"), ON_DEMAND, "No group", "${device.attr.model}"),
        (block("4GB", ONE_CARD), ON_DEMAND, "not its card's UUID", '"nvidia/gpu"'),
        (block("20GB/A100"), ON_DEMAND, "No group", "NVIDIA L4"),
        (block("20GB"), PLAIN, "have none", '>= "19073 MiB". Or add `mig_on_demand {}`'),
        (block("20G"), [machine("one", ["l4"], {}).node], "misspelt", "on_demand = true"),
        (block("gpu@x"), PLAIN, "have none", 'mig} = "false"'),
        (block("90GB"), PLAIN, "larger than any card: the NVIDIA A100", "Ask for less"),
        (block("20GB"), [of_an_older_release(H100S)], "release of nomad-gpu on big", "upgrade"),
        (block("40GB"), [of_an_older_release(H100S), L4], "big runs a release", '"nvidia/gpu"'),
        (block("20GB"), [], "have none", "datacenters"),
    ],
)
def test_the_cause_and_the_fix(wish, nodes, cause, fix):
    finding = the_finding(wish, nodes)
    assert cause in finding.problem and fix in finding.fix


@pytest.mark.parametrize(
    ("share", "today"),
    [
        ({"memory_unit": "1GiB"}, block("gpu-memory", count=10)),
        ({"replicas": 2}, block("gpu-shared", rule("memory", ">=", "9536 MiB"))),
    ],
)
def test_the_block_for_today_is_of_the_type_that_the_cluster_has(share, today):
    nodes = [machine("fixed", ["l4"], {"share": [share]}).node]
    assert the_finding(block("10GB"), nodes).request == today


def test_a_block_that_names_a_card_is_judged_on_that_card_s_own_node():
    nodes = [machine(name, ["l4"], BOTH, {0: naming("20GB")}, bool).node for name in "ab"]
    pin = Constraint("${device.ids}", "set_contains", "GPU-b-0::1024mib:4GB:1")
    (note,) = plan(nodes, [waiting(block("4GB", pin))], PlannerMemory(), 0.0).notes
    assert note.state is not State.UNSUITED


def test_a_system_job_is_told_of_a_block_that_needs_no_planner():
    finding = the_finding(block("20GB"), ON_DEMAND, kind="system")
    assert "system job" in finding.problem and finding.request.name == "nvidia/gpu"


def test_nothing_is_concluded_from_reports_that_were_not_read():
    unread, wish = [replace(H100S, report=None), L4], waiting(block("40GB"))
    assert why_never_served(wish, unread) is None
    (finding,) = verdict_on(wish, unread).devices[0].problems
    assert finding.problem == "No such device is free."


@pytest.mark.parametrize("seed", range(3))
def test_a_request_is_never_served_just_if_an_idle_cluster_has_no_place(seed):
    chance = random.Random(seed)
    rules = [UNDER, A_GROUP, rule("mig", "=", "true"), rule("model", "regexp", "L4")]
    rules += [rule("isolation", "!=", "none"), rule("mig_profile", "=", "3g.40gb")]
    for _ in range(100):
        nodes = chance.sample([H100S, L4, *PLAIN, *MPS], chance.randint(1, 3))
        name = chance.choice(["100MiB", "5GB", "23GB@x", "24GB", "40GB", "80GB", "90GB", "gpu@x"])
        request = block(
            name, *chance.sample(rules, chance.randint(0, 2)), count=chance.randint(1, 3)
        )
        task = {"mounts_volumes": chance.random() < 0.3}
        if is_placed(wish := waiting(request, task), nodes):
            assert why_never_served(wish, nodes) is None
        else:
            the_finding(request, nodes, task=task)


@pytest.mark.parametrize(
    "wish",
    [
        block("20GB", count=2),
        block("4GB"),
        replace(block("4GB"), affinities=(Affinity(rule("model", "regexp", "H100")),)),
        block("10GB@y", rule("isolation", "!=", "none")),
        block("gpu@train"),
    ],
)
def test_a_request_that_can_be_served_gets_no_warning(wish):
    verdict = verdict_on(waiting(wish), [H100S, BUSY])
    assert (verdict.lacks, verdict.warnings, verdict.devices[0].problems) == (None, [], ())


def test_a_group_s_name_that_only_a_whole_card_has_is_warned_of():
    (warning,) = verdict_on(waiting(block("4GB/NVIDIA L4")), ON_DEMAND).warnings
    assert "takes a whole NVIDIA L4" in warning.problem and "${device.attr.model}" in warning.fix


@pytest.mark.parametrize("wish", [block("20GB"), block("gpu"), block("gpu-memory", count=20)])
def test_the_holder_of_a_sized_share_is_named_to_whatever_it_keeps_waiting(wish):
    finding = verdict_on(waiting(wish), [BUSY]).devices[0].problems[0]
    assert finding.details == ("busy  GPU-busy-0  held by job-0 (id-0)",)
    assert finding.fix == "Wait for a holder to end."


def test_the_units_beside_sized_shares_are_not_taken_for_the_whole_card():
    finding = verdict_on(waiting(block("gpu-memory", count=30)), [BUSY]).devices[0].problems[0]
    assert finding.request.count == 22
    assert "count = 2" not in str(verdict_on(waiting(block("gpu-shared")), [BUSY]))


@pytest.mark.parametrize(
    ("wish", "nodes", "simplest"),
    [
        (block("gpu-memory", count=10), [H100S], block("10GiB")),
        (block("gpu-mig", rule("memory", ">=", "20 GB")), [L4], block("20GB")),
        (block("gpu", rule("memory", ">=", "8 GiB")), [BUSY], block("8GiB")),
        (block("gpu-memory", count=10), PLAIN, None),
    ],
)
def test_a_size_is_offered_for_another_type_where_it_would_be_served(wish, nodes, simplest):
    edits = [each.request for each in verdict_on(waiting(wish), nodes).devices[0].problems]
    assert [each for each in edits if each and each.sized] == ([simplest] if simplest else [])


@pytest.mark.parametrize(
    "task", [{"mounts_volumes": True}, {"requests": (block("4GB"), block("5GB"))}]
)
def test_no_share_under_mps_is_made_for_a_task_that_could_not_start_on_it(task):
    def modes(wish):
        (placement,) = Draft(MPS).place(wish).found
        return {card.model.kinds[each.kind].share_mode.mps for card, each in placement.steps}

    assert modes(waiting(block("4GB"))) == {True}
    assert modes(wish := waiting(block("4GB"), task)) == {False}
    assert "Under MPS a task cannot have" in verdict_on(wish, MPS).warnings[0].problem
