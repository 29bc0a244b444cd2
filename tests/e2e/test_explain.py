"""`explain` on jobs that are not submitted.

These tests share their nodes, so none may submit a job or change a node.
"""

import itertools
import json
import random

import pytest
from support.cluster import A100, device, job, only, rule
from support.explaining import VERSIONS, explain, start_fleet
from support.manual import PAGE_WIDTH, assert_shown
from support.on_demand import on_node
from support.processes import REPOSITORY, nomad_gpu

from nomad_gpu.cluster.job import Constraint
from nomad_gpu.cluster.scheduling.constraints import attributes_meet
from nomad_gpu.errors import RefusedError
from nomad_gpu.workflows.cluster.explain import explain_job


@pytest.fixture(scope="module")
def shared_fleet(shared_servers):
    with shared_servers.cluster() as cluster:
        try:
            start_fleet(cluster)
        finally:
            cluster.print_logs()
        yield cluster


@pytest.fixture
def cluster(shared_fleet):
    yield shared_fleet
    shared_fleet.print_logs()


@pytest.fixture
def fleet(cluster):
    return cluster.clients


COMMON_MISTAKES = [
    (device(rule("memory", ">=", "16384")), 'Use ${device.attr.memory} >= "16384 MiB"'),
    (device(rule("memory", ">=", "16gb")), '>= "16 GB"'),
    (device(rule("memory", ">", "80 GiB")), '>= "40960 MiB" But: That is less than the job'),
    (device(name="nvidia/gpus"), 'Use device "nvidia/gpu"'),
    (device(rule("model", "=", "3090")), '= "NVIDIA GeForce RTX 3090 Ti"'),
    (device(rule("model", "regexp", "3090")), 'regexp ".*3090"'),
    (device(rule("model", "set_contains", "RTX")), '= "NVIDIA GeForce RTX 3090 Ti"'),
    (device(rule("vram", ">=", "16 GiB")), "no such attribute. Fix: Use ${device.attr.memory}"),
    (device(rule("tensor_cores", "=", "true")), "No group has that attribute"),
    (device(rule("driver_version", ">=", "550")), 'version ">= 550"'),
    (device(name="nvidia/gpu/NVIDIA L4"), 'Use device "nvidia/gpu-shared" with the constraint'),
    (device(rule("mig", "=", "true"), name="nvidia/gpu-shared"), 'Use device "nvidia/gpu"'),
    (device(rule("mig_profile", "=", "1g.18gb")), "Ask for one of 3g.20gb"),
    (device(only("3")), "Ids are UUIDs, not indexes"),
    (device(name="cuda/gpu"), 'Use device "nvidia/gpu"'),
    (device(name="nvidia/gpu/L40S"), "count = 5 is for all its memory"),
    (device(name="nvidia/gpu-memory", count=16384), "not of MiB. Fix: Use count = 2."),
    (device(rule("memory", ">=", "16 GiB"), name="nvidia/gpu-memory"), "with count = 2."),
    (device(count=3), "Unlike devices are not combined"),
    (device(name="nvidia/gpu-memory", count=6), "5 units of 8192 MiB. Fix: Use count = 5"),
    (device(name="nvidia/gpu-memory", count=4), "held by sharer.main[0]"),
    (device(rule("mig", "=", "true"), rule("power", ">", "400 W")), "No group meets them all"),
    (device(rule("mig", "=", "true"), rule("memory", ">", "20 GiB")), "--layout 7g.40gb:max"),
    (device(rule("model", "=", "NVIDIA L4"), name="gpu"), 'is offered as "gpu-shared"'),
    (device(name="gpu/l40s", count=2), "so none can get 2 devices"),
]


@pytest.mark.parametrize(
    ("wants", "said"), COMMON_MISTAKES, ids=[said[:40] for _, said in COMMON_MISTAKES]
)
def test_a_common_mistake_gets_its_cause_and_fix(cluster, wants, said):
    assert said in explain(cluster, spec=job("new", wants))


def test_an_id_must_be_whole_and_goes_with_its_node_s_name(cluster, fleet):
    geforce = fleet[0].gpus.uuid(3)
    said = explain(cluster, spec=job("new", device(only(geforce[4:]))))
    assert f'prefix. Fix: Use ${{device.ids}} set_contains "{geforce}"' in said
    advice = 'the constraint ${node.unique.name} = "gpu-node-1"'
    assert advice in said
    pinned = job("new", device(only(geforce)))
    assert advice in explain(cluster, spec=pinned, status=0)
    assert "Warning" not in explain(
        cluster, spec=pinned | {"Constraints": on_node(fleet[0])}, status=0
    )


def test_an_absent_profile_gets_a_layout_that_the_node_accepts(cluster, fleet):
    first, _ = fleet
    bus = cluster.instances(first)[first.gpus.mig_uuids(2)[0]]["Locality"]["PciBusID"].rstrip("\0")
    said = explain(cluster, spec=job("new", device(rule("mig_profile", "=", "1g.5gb"))))
    assert f"mig apply --gpu {bus} --layout 1g.5gb:max" in said
    planned = cluster.command(first, "mig", "plan", "--gpu", bus, "--layout", "1g.5gb:max")
    assert "3g.20gb:2 -> 1g.5gb:7" in planned.stdout


def test_holders_and_cordons_are_named(cluster, fleet):
    said = explain(cluster, spec=job("new", device(name=f"nvidia/gpu/{A100}")))
    assert f"{fleet[0].gpus.uuid(0)} held by holder.main[0]" in said
    assert f"{fleet[0].gpus.uuid(1)} cordoned: loud fan" in said
    assert "Fix: Wait for a holder to end, or run `nomad-gpu uncordon GPU` on its node" in said


def test_a_datacenter_or_a_count_can_be_the_cause(cluster):
    east = job("new", device(), Datacenters=["east"])
    assert 'gpu-node-1 is in datacenter "dc1"' in explain(cluster, spec=east)
    assert "for only 3 of its 4" in explain(cluster, spec=job("new", device(), count=4))
    explain(cluster, spec=job("new", device(), Type="system"), status=0)


@pytest.mark.parametrize("kind", ["service", "system"])
def test_a_lack_of_memory_is_not_a_lack_of_devices(cluster, kind):
    greedy = job("new", device(), Type=kind)
    resources = greedy["TaskGroups"][0]["Tasks"][0]["Resources"]
    del resources["MemoryMB"]
    resources["memorymb"] = 10**8
    said = explain(cluster, spec=greedy)
    assert "memory (exhausted on 1)" in said
    assert "gpu-node-1 has a free device, but has too little memory left" in said
    answer = json.loads(explain(cluster, "-", "--json", spec=greedy))
    (group,) = answer["groups"]
    assert (answer["devices_fit"], group["room_for"], group["lacks"]) == (True, 1, "amounts")


def test_a_group_with_little_choice_is_placed_first(cluster, fleet):
    picky, pinned = job("new", device(), count=2), device(only(fleet[0].gpus.uuid(3)))
    picky["TaskGroups"] += job("", pinned, group={"Name": "picky"})["TaskGroups"]
    assert explain_job(cluster.api, picky, registered=False).devices_fit


def test_a_canary_is_not_told_to_wait_for_its_own_job(cluster, fleet):
    canary = job("holder", device(only(fleet[0].gpus.uuid(0))), script="sleep 99")
    canary["TaskGroups"][0]["Update"] = {"Canary": 1, "MaxParallel": 1}
    said = explain(cluster, spec=canary)
    assert "held by holder.main[0]" in said
    assert "Fix: Set canary = 0" in said
    assert "Wait" not in said
    canary["TaskGroups"][0]["Update"]["Canary"] = 0
    assert cluster.can_place(canary)


def test_a_null_value_is_empty_and_an_unknown_key_is_not_judged(cluster):
    apart = [{"Operand": "distinct_hosts", "RTarget": None}]
    assert "With distinct_hosts" in explain(
        cluster, spec=job("new", device(), 2, Constraints=apart)
    )
    said = explain(cluster, spec=job("new", device() | {"Cuont": 9}), status=0)
    assert 'not judged, as a device block has the key "Cuont"' in said
    assert "Devices[0].Cuont has no effect" in said
    assert "Fits" not in said


@pytest.mark.parametrize("operator", ["version", "semver"])
def test_versions_with_suffixes_are_judged_as_nomad_judges_them(cluster, operator):
    rules = [">= 5.4", ">= 1.11.0", "< 1.11.0", "= 1.11.0", "!= 1.11.0", "> 1.11.0-beta.2"]
    rules += ["<= 1.11.0-beta", ">= 1.10.0-rc1", "1.11.0-rc1", "> 1.11.0-0, < 2.0.0-0"]
    rules += ["~> 1.11", "~> 1.11.0-beta.1", "~> 1", ">= 1.11.0rc1"] * (operator == "version")
    met = 0
    for (number, version), wanted in itertools.product(enumerate(VERSIONS), rules):
        left = f"${{meta.v{number}}}"
        given = [{"LTarget": left, "Operand": operator, "RTarget": wanted}]
        ours = attributes_meet({left[2:-1]: version}, Constraint(left, operator, wanted))
        assert ours == cluster.can_place(job("new", device(), Constraints=given)), (version, wanted)
        met += ours
    assert met > 30
    kernel = [{"LTarget": "${meta.v0}", "Operand": "version", "RTarget": ">= 5.4"}]
    assert "fails the constraint" in explain(cluster, spec=job("new", device(), Constraints=kernel))


def test_one_run_finds_two_mistakes_as_the_manual_shows(cluster, tmp_path):
    wants = device(rule("memory", ">=", "16384"), name="nvidia/gpu/3090ti")
    (file := tmp_path / "llm.json").write_text(json.dumps({"Job": job("llm", wants)}))
    printed = nomad_gpu("explain", file, env=cluster.env | PAGE_WIDTH, status=1).stdout
    assert_shown("docs/jobs.md", "nomad-gpu explain llm.json", printed)


def test_job_files_are_read_with_their_variables_and_warned_of(cluster, tmp_path):
    said = explain(cluster, REPOSITORY / "example-jobs/raw-exec-by-memory.nomad.hcl", status=0)
    assert "Fits NVIDIA GeForce RTX 3090 Ti on gpu-node-1: 1 of 1 free" in said

    file = tmp_path / "two blocks.hcl"
    file.write_text("""
        variable "kind" {}
        job "two" {
          group "g" {
            task "t" {
              driver = "raw_exec"
              config { command = "/bin/true" }
              env { NVIDIA_VISIBLE_DEVICES = "all" }
              resources {
                device "nvidia/gpu" {}
                device "nvidia/gpu" {
                  constraint {
                    attribute = "${device.attr.mig_profile}"
                    value     = var.kind
                  }
                }
              }
            }
          }
        }""")
    assert "--var NAME=VALUE" in explain(cluster, file)
    (variables := tmp_path / "vars.hcl").write_text('kind = "overridden"')
    said = explain(cluster, file, "--var-file", variables, "--var", "kind=3g.20gb", status=0)
    assert "NVIDIA_VISIBLE_DEVICES" in said
    file.write_text('job "x" {')
    assert "Nomad cannot parse the job" in explain(cluster, file)


def test_the_whole_task_is_read_from_hcl(cluster, tmp_path):
    (file := tmp_path / "job.hcl").write_text("""
        job "j" {
          affinity {
            attribute = "${device.attr.mig}"
            value     = "true"
          }
          task "runtime" {
            driver = "docker"
            config {
              image   = "cuda"
              runtime = "nvidia"
            }
          }
          task "nodes" {
            driver = "docker"
            config {
              image = "cuda"
              devices { host_path = "/dev/nvidia0" }
              devices { host_path = "/dev/nvidiactl" }
            }
          }
          task "script" {
            driver = "raw_exec"
            config { command = "local/run" }
            template {
              destination = "local/run"
              data        = "export CUDA_VISIBLE_DEVICES=0"
            }
            resources {
              device "gpu" {
                affinity {
                  attribute = "${device.attr.memory}"
                  operator  = ">="
                  value     = "16384"
                }
              }
            }
          }
        }""")
    said = explain(cluster, file)
    for warning in (
        'Warning: The affinity ${device.attr.mig} = "true" has no effect outside a device block',
        'task "runtime": It has runtime = "nvidia" and no device block, so it can use other jobs',
        'task "nodes": Its config passes in /dev/nvidia0 past Nomad',
        'task "script": It sets CUDA_VISIBLE_DEVICES to "0", whichever GPUs it is given',
        'has no effect. The value needs a unit. Fix: Use ${device.attr.memory} >= "16384 MiB"',
    ):
        assert warning in said


def recased(value, change):
    """A job with its keys in another case, except those that belong to the task's driver."""
    if isinstance(value, dict):
        return {change(k): v if k == "Config" else recased(v, change) for k, v in value.items()}
    return [recased(each, change) for each in value] if isinstance(value, list | tuple) else value


def test_json_is_read_as_nomad_reads_it(cluster, tmp_path):
    spec, file = job("new", device(rule("memory", ">=", "16384")), count=2), tmp_path / "job.json"
    expected = explain(cluster, spec=spec)
    for document in (recased({"Job": spec}, str.lower), recased(spec, str.upper)):
        file.write_text(json.dumps(document))
        assert "successful" in cluster.cli("job", "validate", "-json", str(file))
        assert explain(cluster, file) == expected

    resources = spec["TaskGroups"][0]["Tasks"][0]["Resources"]
    resources["Device"] = resources.pop("Devices")
    assert "Tasks[0].Resources.Device has no effect" in explain(cluster, spec=spec, status=0)
    for text, message in [
        (json.dumps(spec | {"Meta": {"a": "\udc00"}}), "a string in the job is not UTF-8"),
        (json.dumps(spec | {"Meta": {"\ud800": "a"}}), "a string in the job is not UTF-8"),
        (json.dumps(spec | {"ID": ""}), "that is not a job"),
        (json.dumps(spec | {"TaskGroups": {"main": {}}}), "that is not a job"),
        ('{"Job": 1}', "that is not a job"),
        ('{"ID": ' + "[" * 10**5, "not valid JSON"),
    ]:
        file.write_text(text)
        assert message in explain(cluster, file)


def generated_job(chance, ids):
    names = ["nvidia/gpu"] * 6 + ["gpu", "nvidia/gpu-shared", "gpu-memory", "nvidia", "Nvidia/gpu"]
    names += [f"nvidia/gpu/{A100}", "nvidia/gpu/A100", "nvidia/gpu-shared/NVIDIA L4 replica 1 of 2"]
    values = {
        "memory": ["16384", "16 GiB", "19968MiB", "19.5 GiB", "42 GB", "8 GiB", "16 gib", "1 W"],
        "compute_capability": ["8", "8.0", "8.6", "8.9", "9", "eight"],
        "mig": ["true", "false", "1", "T", "yes"],
        "mig_profile": ["3g.20gb", "1g.5gb", "^3g", "3g.20gb, 1g.5gb"],
        "driver_version": ["580", ">= 550", "~> 580.90", "< 570, > 1", "580.95.05", "~> 570.1"],
        "model": [A100, "A100", "NVIDIA L4", "L4"],
        "power": ["400 W", "0.4 kW", "72000 mW", "400"],
        "index": ["2", "2.0", "2:0"],
        "absent": ["1"],
        "ids": [*chance.sample(ids, 3), ",".join(chance.sample(ids, 2)), ids[0][4:], "^MIG"],
    }
    operators = ["=", "!=", "<", "<=", ">", ">="] * 2 + ["regexp", "version", "semver", "is_set"]
    operators += ["is_not_set", "set_contains", "set_contains", "set_contains_any"]
    rules = []
    for target in chance.sample(list(values), chance.choice([0, 1, 1, 1, 2])):
        operator = chance.choice(operators)
        rules.append(
            rule(target, operator, chance.choice(values[target]) * ("_set" not in operator))
        )
    wants = device(*rules, name=chance.choice(names), count=chance.choice([1, 1, 1, 2, 3]))
    spec = job("new", wants, count=chance.choice([1, 1, 2, 3]))
    if chance.random() < 0.2:
        operator, value = chance.choice(["=", "!=", "<", ">="]), chance.choice(["7", "10", "x"])
        spec["Constraints"] = [{"LTarget": "${meta.rack}", "Operand": operator, "RTarget": value}]
    return spec


def with_request(spec, request):
    """The job with that `device` block, for one allocation."""
    rules = [
        {"LTarget": each.left, "Operand": each.operator, "RTarget": each.right}
        for each in request.constraints
    ]
    wants = device(*rules, name=request.name, count=request.count)
    return job("new", wants, Constraints=spec.get("Constraints"))


def test_verdicts_and_fixes_agree_with_nomad_s_own_plan(cluster, fleet):
    chance, verdicts, followed = random.Random(1), [], 0
    ids = [id_ for node in fleet for id_ in sorted(cluster.instances(node))]
    version = cluster.version()
    for _ in range(600):
        spec = generated_job(chance, ids)
        if "device.ids" in str(spec) and version < (1, 11, 1):
            continue  # it would place the job with fewer devices than it asks for
        try:
            result = explain_job(cluster.api, spec, registered=False)
        except RefusedError:
            continue  # Nomad refuses the job outright, as for a value that is no version
        assert result.devices_fit == cluster.can_place(spec), spec
        (group,) = result.groups
        assert result.devices_fit or group.problems or group.devices[0].problems, spec
        verdicts.append(result.devices_fit)
        if (findings := group.devices[0].problems) and (fixed := findings[-1].request):
            assert cluster.can_place(with_request(spec, fixed)), (spec, findings[-1])
            followed += 1
    assert min(verdicts.count(True), verdicts.count(False)) > 80
    assert followed > 40
