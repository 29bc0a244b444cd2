"""The fixes that `explain` suggests keep a job's meaning, or say how they do not."""

import itertools
import re

import pytest
from support.planning import demand
from support.pools import A100, HOLDER, ask, mig, nodes_with, replicas, rule, units, whole

from nomad_gpu.cluster.explain.names import meant_by
from nomad_gpu.cluster.explain.other_types import least_mib
from nomad_gpu.cluster.explain.partitioning import known_profiles
from nomad_gpu.cluster.explain.verdicts import explain
from nomad_gpu.cluster.job import Constraint, Job, Task, TaskGroup
from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.scheduling.matching import large_enough
from nomad_gpu.sim.catalog import MODELS

L4, L40S, A100_80 = "NVIDIA L4", "NVIDIA L40S", "NVIDIA A100-SXM4-80GB"
THIRDS = rule("mig_profile", "=", "3g.20gb")


def advice(request, groups, times=1):
    job = demand("j", request, queued=times, kind="service").job
    (verdict,) = explain(job, nodes_with(groups), {"main": times})
    return [*verdict.devices[0].problems, *verdict.problems]


def commands(findings):
    return re.findall(r"mig apply (.*?)`", " ".join(each.fix for each in findings))


@pytest.mark.parametrize(
    "request_",
    [
        ask(name="gpu"),
        ask(name=f"nvidia/gpu/{L4}"),
        ask(name="gpu/l4"),
        ask(Constraint("${device.model}", "=", L4), name="gpu"),
        ask(Constraint("${device.model}", "regexp", "L4$"), name="gpu"),
        ask(rule("model", "=", L4), name="gpu"),
        ask(rule("model", "=", "l4"), name="gpu", count=2),
        ask(Constraint("${device.ids}", "set_contains", "GPU-L4-00001"), name="gpu"),
    ],
    ids=str,
)
def test_a_model_that_is_only_shared_is_named(request_):
    groups = [whole(A100, 40960, held=True), *replicas(L4, 22528, cards=2)]
    finding = advice(request_, groups)[-1]
    assert f'{L4} would suit, but is offered as "gpu-shared"' in finding.problem
    assert finding.changes
    assert finding.request.count == request_.count
    assert {group.model for group in large_enough(groups, finding.request)} == {L4}


@pytest.mark.parametrize("name", ["nvidia/gpu", f"nvidia/gpu/{L40S}", "nvidia/gpu/L40S"])
def test_two_devices_never_become_units_of_one(name):
    findings = advice(ask(name=name, count=2), units(L40S, 44, cards=2))
    assert "none can get 2 devices" in findings[-1].problem
    assert "Take 2 of them out of the share block" in findings[-1].fix
    assert not any("gpu-memory" in each.fix for each in findings)


@pytest.mark.parametrize(
    ("request_", "count"),
    [
        (ask(), 44),
        (ask(rule("memory", ">=", "10 GiB")), 10),
        (ask(rule("memory", ">", "10 GiB")), 11),
    ],
)
def test_one_device_becomes_its_memory_or_the_memory_asked_for(request_, count):
    (finding,) = advice(request_, units(L40S, 44))
    assert (finding.request.name, finding.request.count) == ("nvidia/gpu-memory", count)


def test_units_never_become_that_many_devices():
    (finding,) = advice(ask(name="nvidia/gpu-memory", count=2), [whole(L4, 23034, cards=2)])
    assert finding.fix == 'Use device "nvidia/gpu" with count = 1'
    assert "Add a constraint on memory" in finding.changes


def test_a_replica_is_not_suggested_where_it_would_be_too_small_or_refused():
    (finding,) = advice(ask(rule("memory", ">=", "16 GiB")), replicas(L4, 22528))
    assert "Each has 11264 MiB, and the task needs 16384 MiB" in finding.problem
    (under_mps,) = advice(ask(count=2), replicas(L4, 22528, cards=2, mps=True))
    assert "only one device" in under_mps.problem
    assert finding.request is under_mps.request is None


def test_every_edit_keeps_the_model_the_memory_and_the_count_or_says_so():
    kinds = [
        [whole(A100, 40960, cards=2)],
        [mig("3g.20gb", 19968, 2)],
        replicas(L4, 22528, cards=2),
        units(L40S, 44, cards=2),
    ]
    mixes = [mix for size in (1, 2, 4) for mix in itertools.combinations(kinds, size)]
    fleets = [list(itertools.chain(*mix)) for mix in mixes]
    edits = 0
    for groups, kind, model, size, count in itertools.product(
        fleets, ("gpu", "gpu-shared"), ("", "a100", "L4", "l40s"), (0, 8, 30, 80), (1, 2, 3)
    ):
        rules = [rule("memory", ">=", f"{size} GiB")] if size else []
        request = ask(*rules, name=f"nvidia/{kind}/{model}".rstrip("/"), count=count)
        said = ""
        for finding in advice(request, groups):
            said += finding.changes
            if not finding.request:
                continue
            edits, fixed = edits + 1, finding.request
            for group in large_enough(groups, fixed):
                in_units = group.type == "gpu-memory"
                memory = int(group.text("memory")) * (fixed.count if in_units else 1)
                assert not model or meant_by(model, [group.model]) or "rules out" in said, finding
                assert memory >= least_mib(request) or re.search("less than|rules out", said)
                assert (1 if in_units else fixed.count) == count or f"not {count}" in said, finding
                assert group.type == kind or said, finding
    assert edits > 500


def test_a_name_that_fits_several_models_keeps_them_all_and_none_of_their_slices():
    groups = [whole(A100, 40960), whole(A100_80, 81920), mig("3g.20gb", 19968, 2), whole(L4, 23034)]
    for request in (ask(name="nvidia/gpu/a100"), ask(Constraint("${device.model}", "=", "A100"))):
        (finding,) = advice(request, groups)
        assert large_enough(groups, finding.request) == groups[:2]
        assert not finding.changes


def test_a_part_of_a_name_never_takes_in_another_product():
    groups = [whole(L4, 23034), whole(L40S, 46068)]
    (finding,) = advice(ask(rule("model", "set_contains", "L4")), groups)
    assert large_enough(groups, finding.request) == groups[:1]

    models = [L40S, L4, "NVIDIA GeForce GTX 1080 Ti", "NVIDIA H100 PCIe", "Tesla T4"]
    assert meant_by("l4", models) == [L4]
    assert meant_by("1080ti", models) == ["NVIDIA GeForce GTX 1080 Ti"]
    assert meant_by("NVIDIA T4", models) == ["Tesla T4"]
    assert meant_by("NVDIA L40S", models) == [L40S]
    assert meant_by("NVIDIA H200 PCIe", models) == meant_by("NVIDIA L40", models) == []


@pytest.mark.parametrize(
    ("written", "fix", "changes"),
    [
        (rule("gpu_memory", ">=", "8 GiB"), '${device.attr.memory} >= "8 GiB"', ""),
        (rule("memory_free", ">=", "8 GiB"), '${device.attr.memory} >= "8 GiB"', "Check that"),
        (rule("memory", ">=", "24 GiB"), '>= "23034 MiB"', "less than the job asks for"),
        (rule("memory", "<", "8 GiB"), '<= "23034 MiB"', "more than the job asks for"),
        (rule("driver_version", "<=", "580"), 'version "< 581"', ""),
        (rule("driver_version", ">", "580"), "There is: 580.95.05", ""),
        (rule("mig_profile", "is_set", ""), "They have", ""),
        (Constraint("${device.ids}", "!=", "GPU-L4-00000"), "There is: GPU-L4-00000", ""),
        (Constraint("${meta.model}", "=", L4), "Move it out of the device block", ""),
    ],
    ids=str,
)
def test_a_constraint_s_fix(written, fix, changes):
    (finding,) = advice(ask(written), [whole(L4, 23034)])
    assert fix in finding.fix
    assert changes in finding.changes
    assert bool(changes) == bool(finding.changes)


@pytest.mark.parametrize("bus", ["0000:07:00.0", "00000000:07:00.0"])
def test_a_partitioned_card_is_named_by_its_bus_id(bus):
    groups = [mig("1g.5gb", 4864, 7, bus=bus)]
    assert commands(advice(ask(THIRDS), groups)) == [f"--gpu {bus} --layout 3g.20gb:max"]
    assert commands(advice(ask(name=f"nvidia/gpu/{A100}"), groups)) == [f"--gpu {bus} --layout off"]


@pytest.mark.parametrize(
    ("request_", "present"),
    [
        (ask(THIRDS), mig("3g.20gb", 19968, 2, held=True)),
        (ask(name=f"nvidia/gpu/{A100} MIG 3g.20gb"), mig("3g.20gb", 19968, 2, held=True)),
        (ask(THIRDS), mig("3g.20gb", 19968, 2, unavailable="cordoned")),
        (ask(THIRDS, count=3), mig("3g.20gb", 19968, 2)),
        (ask(THIRDS, count=2), mig("3g.20gb", 19968, 1, held=True, node="other")),
        (ask(THIRDS, rule("model", "=", A100)), mig("3g.20gb", 19968, 2, model="NVIDIA A800 40GB")),
    ],
)
def test_a_layout_is_advised_although_such_an_instance_exists(request_, present):
    findings = advice(request_, [present, whole(A100, 40960)])
    assert commands(findings) == ["--gpu GPU-40GB-00000 --layout 3g.20gb:max"]


def test_a_layout_is_advised_only_where_it_would_help():
    for request, groups in [
        (ask(THIRDS), [whole(A100, 40960, unavailable="Xid 79")]),
        (ask(THIRDS), [mig("3g.20gb", 19968, 2, held=True)]),
        (ask(THIRDS), replicas(A100, 40000)),
        (ask(THIRDS, count=3), [whole(A100, 40960)]),
        (ask(THIRDS, rule("memory", ">=", "30 GiB")), [whole(A100, 40960)]),
        (ask(THIRDS, rule("model", "=", L4)), [whole(A100, 40960), whole(L4, 23034)]),
        (ask(rule("mig_profile", "=", "3g.20gb+me")), [whole(A100, 40960)]),
        (ask(rule("mig_profile", "=", "3c.4g.20gb")), [whole(A100, 40960)]),
    ]:
        findings = advice(request, groups)
        assert findings
        assert commands(findings) == [], request


def test_a_layout_takes_as_many_cards_as_it_needs_and_names_whom_it_can_stop():
    (finding,) = advice(ask(THIRDS), [whole(A100, 40960, cards=3)], times=3)
    assert "--gpu GPU-40GB-00000,GPU-40GB-00001 " in finding.fix
    (finding,) = advice(ask(THIRDS), [whole(A100, 40960, held=True)], times=3)
    assert "enough for 2 of the 3" in finding.fix
    assert f"It can stop {HOLDER}" in finding.changes


def test_distinct_hosts_is_named_when_it_is_the_limit():
    apart = (Constraint("", "distinct_hosts", "true"),)
    group = TaskGroup("g", 2, (Task("t", "docker", (ask(),)),), apart, apart_from=frozenset("g"))
    facts = {"node.unique.id": "node", "node.datacenter": "dc1", "node.pool": "default"}
    node = Node("node", (whole(L4, 23034, cards=2),), "", frozenset({"docker"}), facts)
    job = Job("j", "default", "service", ("*",), "default", (group,))
    (verdict,) = explain(job, [node], {"g": 2})
    assert [each.problem[:19] for each in verdict.problems] == ["With distinct_hosts"]


def test_the_profiles_in_advice_are_those_that_the_cards_have():
    for model in MODELS.values():
        known, real = known_profiles(model.name), {each.name: each for each in model.profiles}
        assert {name for name in real if name.endswith("gb")} <= set(known)
        for name, most in known.items():
            named_mib = int(re.search(r"(\d+)gb", name)[1]) * 1024
            assert real[name].most == most, (model.name, name)
            assert 0.88 <= real[name].memory_mib / named_mib <= 1, (model.name, name)
        if known:
            assert 0.99 <= model.memory_mib / named_mib <= 1, model.name


def test_another_type_is_suggested_only_if_more_of_the_group_would_run():
    groups = [whole("Tesla T4", 15360, cards=2), *replicas(L4, 22528, cards=2)]
    four = [whole("Tesla T4", 15360, cards=4), *groups[1:]]
    assert [each for each in advice(ask(), four, times=5) if each.request] == []
    _, partly = advice(ask(), groups, times=5)
    assert "only 4 of the 5" in partly.changes
