"""`explain` offers a fix only if it works, and otherwise says what is really in the way."""

import random
import re
from dataclasses import replace

import msgspec
import pytest
from support.planning import demand, gpu, instance, report
from support.pools import A100, ask, mig, nodes_with, replicas, rule, units, whole

from nomad_gpu.cluster.explain.verdicts import explain
from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.core.allocations import Allocation, Amounts, Grant
from nomad_gpu.core.offers.status import Status
from nomad_gpu.core.offers.summary import FORMAT, GpuSummary, NodeSummary, Trouble

L4, L40S, H100 = "NVIDIA L4", "NVIDIA L40S", "NVIDIA H100 80GB HBM3"
WAIT, UNCORDON = "Wait for a holder to end", "`nomad-gpu uncordon GPU`"


def service(*requests, count=1, **more):
    return demand("web", *requests, queued=count, **{"kind": "service", **more}).job


def findings(job, nodes, needed=None, **more):
    verdicts = explain(job, nodes, {g.name: needed or g.count for g in job.groups}, **more)
    blocks = [block for verdict in verdicts for block in verdict.devices]
    return [finding for each in (*blocks, *verdicts) for finding in each.problems]


def holding(node, *jobs):
    """The node with an allocation of each of those jobs on its first devices."""
    grants = [Grant(g.type, g.name, i.id) for g in node.device_groups for i in g.ids]
    return node.running(
        [
            Allocation(
                f"{n}" * 8, "default", job, "main", f"{job}[{n}]", grants=(grant,), node=node.id
            )
            for n, (job, grant) in enumerate(zip(jobs, grants, strict=False))
        ]
    )


def l4s(cards, *jobs):
    return [holding(*nodes_with([whole(L4, 23034, cards=cards)]), *jobs)]


def on_demand(cards, *jobs):
    group = whole(H100, 81559, cards=cards)
    (node,) = nodes_with([group])
    cards = report([gpu(each.id, index) for index, each in enumerate(group.ids)])
    return [holding(replace(node, report=cards), *jobs)]


def test_a_half_placed_job_waits_only_for_other_jobs():
    job, more = service(ask(), count=3), {"needed": 1, "beside": ["main"]}
    (finding,) = findings(job, l4s(3, "web", "web", "other"), **more)
    assert finding.fix == f"{WAIT}."
    (finding,) = findings(job, l4s(2, "web", "web"), **more)
    assert "Even with no other job running, 2 of the 3 would fit" in finding.problem
    assert finding.fix == "Give the group count = 2."
    (finding,) = findings(replace(job, kind="batch"), l4s(2, "web", "web"), **more)
    assert "The rest start as its own allocations finish" in finding.problem
    assert not finding.fix


def test_a_canary_waits_only_for_other_jobs():
    job, more = service(ask()), {"canaries": ["main"]}
    assert findings(job, l4s(2, "web", "other"), **more)[0].fix == f"{WAIT}."
    assert findings(job, l4s(1, "web"), **more)[0].fix.startswith("Set canary = 0")
    assert "A canary runs beside" in findings(job, l4s(2, "web", "web"), **more)[0].problem
    (finding,) = findings(service(instance("1g.10gb")), on_demand(1, "web"), **more)
    assert finding.fix.startswith("Stop the job")


@pytest.mark.parametrize("holders", [(), ("other",), ("other", "other")])
def test_groups_that_do_not_fit_together_are_not_told_to_wait(holders):
    job = service(ask(count=2))
    job = replace(job, groups=(*job.groups, replace(job.groups[0], name="second")))
    found = findings(job, l4s(2, *holders))
    assert found
    assert all("do not fit together" in each.problem and not each.fix for each in found)
    if holders:
        assert all(each.fix == f"{WAIT}." for each in findings(job, l4s(4, *holders, "other")))


def cordoned(held=False):
    group = whole(L4, 23034, unavailable="cordoned: fan", held=held)
    card = GpuSummary(group.ids[0].uuid, 0, L4, "off", "", Status.CORDONED, Trouble("fan"))
    summary = msgspec.json.encode(NodeSummary(FORMAT, "", False, (card,))).decode()
    return [replace(node, summary_text=summary) for node in nodes_with([group])]


def test_an_uncordon_is_advised_only_if_it_is_enough():
    assert findings(service(ask()), cordoned())[0].fix == f"Run {UNCORDON} on its node."
    assert not findings(service(ask(), count=2), cordoned())[0].fix
    (finding,) = findings(service(ask()), cordoned(held=True))
    assert finding.fix.startswith(f"{WAIT}, and run {UNCORDON}")


def test_no_fix_is_offered_to_a_group_that_no_node_has_the_memory_for():
    nodes = nodes_with([whole(A100, 40960, cards=2), *replicas(L4, 22528)])
    for request in (ask(count=3), ask(rule("mig_profile", "=", "1g.5gb")), ask(name="gpu/l4")):
        found = findings(service(request, amounts=Amounts(memory_mb=10**6)), nodes)
        assert not any(each.request or "mig apply" in each.fix for each in found), found


def test_an_update_is_stuck_only_where_its_old_allocation_is_in_the_way():
    job = service(instance("1g.10gb"), version=1)
    assert findings(job, on_demand(2, "web")) == []
    for nodes in (on_demand(1, "web"), on_demand(2, "web", "other")):
        assert "`nomad alloc stop 00000000`" in findings(job, nodes)[0].fix
        asks = [Ask(job, job.groups[0], phase=Phase.BLOCKED)]
        assert "`nomad alloc stop 00000000`" in plan(nodes, asks, PlannerMemory(), 0).notes[0].fix
    (finding,) = findings(job, on_demand(1, "other"))
    assert finding.fix == f"{WAIT}."


def test_mig_apply_is_never_advised_for_a_card_that_may_be_on_demand():
    job = service(ask(rule("mig_profile", "=", "3g.40gb")))
    (reported,) = on_demand(1)
    summary = msgspec.json.encode(NodeSummary(FORMAT, "", False, (), on_demand=True)).decode()
    fixed = replace(reported, report=None)
    assert "mig apply" in str(findings(job, [fixed]))
    for node in (reported, replace(fixed, summary_text=summary)):
        assert "mig apply" not in str(findings(job, [node]))


def generated_nodes(chance):
    def state():
        node = chance.choice(["a", "b"])
        return {
            "node": node,
            **chance.choice([{}, {}, {"held": True}, {"unavailable": "cordoned"}]),
        }

    groups = [
        whole(A100, 40960, cards=chance.randint(1, 3), **state()),
        whole("Tesla T4", 15360, cards=2, **state()),
        mig("3g.20gb", 19968, 2, **state()),
        *replicas(L4, 22528, cards=2),
        *units(L40S, 44),
    ]
    nodes = nodes_with([group for group in groups if chance.random() < 0.6])
    return [replace(node, amounts=Amounts(0, chance.choice([50, 100, 999]), 0)) for node in nodes]


def generated_job(chance):
    kind = chance.choice(["gpu", "gpu", "gpus", "gpu-shared", "gpu-memory"])
    name = f"nvidia/{kind}/{chance.choice(['', '', '', 'a100', 'L4', 'l40s'])}".rstrip("/")
    rules = [rule("memory", ">=", size) for size in ("8 GiB", "16384", "30 GiB", "80 GiB")]
    rules += [rule("vram", ">", "1 GiB"), rule("mig", "=", "true"), rule("model", "=", "t4")]
    request = ask(
        *chance.sample(rules, chance.randint(0, 2)), name=name, count=chance.randint(1, 3)
    )
    return service(request, count=chance.choice([1, 1, 2, 3]), amounts=Amounts(memory_mb=60))


def placed(job, nodes):
    return len(Draft(nodes).place(Ask(job, job.groups[0], job.groups[0].count)).found)


def test_every_fix_that_edits_the_job_makes_the_draft_place_it():
    chance, seen = random.Random(7), dict.fromkeys(["block", "count", "later", "wait"], 0)
    for _ in range(600):
        nodes, job = generated_nodes(chance), generated_job(chance)
        (group,) = job.groups
        found = findings(job, nodes)
        emptied = [node.running([]) for node in nodes]
        best = [node.with_ids(lambda _, each: replace(each, unavailable=None)) for node in emptied]
        for finding in found:
            if finding.request:
                job = service(finding.request, count=group.count, amounts=group.amounts)
                if finding is found[-1]:
                    part = re.search(r"enough for only (\d)", finding.changes)
                    assert placed(job, nodes) == (int(part[1]) if part else group.count), found
                    seen["block"] += 1
                elif finding.changes and not any(
                    f.request for f in found[found.index(finding) + 1 :]
                ):
                    assert placed(job, best) or "mig apply" in str(found), found
                    seen["later"] += 1
            if fewer := re.search(r"the group count = (\d)", finding.fix):
                smaller = replace(job, groups=(replace(job.groups[0], count=int(fewer[1])),))
                assert placed(smaller, nodes) == int(fewer[1]), found
                seen["count"] += 1
            if finding.fix.startswith(WAIT):
                after = best if f"{WAIT}, and" in finding.fix else emptied
                assert placed(job, after) == group.count, found
                seen["wait"] += 1
    assert min(seen.values()) > 10, seen


def test_a_count_that_no_node_has_is_named_beside_on_demand_cards():
    (finding,) = findings(service(ask(count=8)), on_demand(2))
    assert "count = 8 must come from one group on one node" in finding.problem
    assert finding.fix == "Use count = 2."


def test_devices_that_are_still_to_be_made_are_not_called_free():
    (finding,) = findings(service(instance("3g.40gb"), count=3), on_demand(2, "other"))
    assert finding.problem.startswith("There are free devices, or room to make them, for only 2 ")


def test_a_profile_is_suggested_only_while_it_is_in_service():
    job = service(ask(rule("mig_profile", "=", "1g.18gb")))
    (node,) = nodes_with([mig("3g.20gb", 19968, 2)])
    assert "Ask for one of 3g.20gb" in findings(job, [node])[0].fix
    node = node.with_ids(lambda _, each: replace(each, unavailable="re-partitioning to off"))
    assert "3g.20gb" not in findings(job, [node])[0].fix
