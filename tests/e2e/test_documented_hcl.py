"""Nomad accepts the HCL in the manual and in example-jobs."""

import json
from dataclasses import replace

from support.explaining import explain
from support.manual import PAGES, snippets
from support.on_demand import planner
from support.processes import REPOSITORY, nomad_gpu

from nomad_gpu.cluster.explain import verdicts
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.nomad.cluster import read_gpu_nodes
from nomad_gpu.nomad.job_spec import translated
from nomad_gpu.nomad.namespaces import read_teams
from nomad_gpu.sim.nomad.agent import wait_until

JOB = """job "j" {{
  task "t" {{
    driver = "raw_exec"
    config {{ command = "/bin/true" }}
    resources {{
      {}
    }}
  }}
}}"""


def test_nomad_accepts_every_hcl_block_and_example(cluster, tmp_path):
    blocks = [block for text in PAGES.values() for block in snippets(text, "hcl")]
    configs = [block for block in blocks if block.startswith("plugin")]
    for block in configs:
        client = cluster.node("l4", start=False)
        (client.config_dir / "gpu.json").unlink()
        (client.config_dir / "gpu.hcl").write_text(block)
        nomad_gpu("--config", client.config_dir, "config", "check")
        assert "valid" in cluster.cli("config", "validate", str(client.config_dir))
    policies = [block for block in blocks if block.startswith("namespace")]  # in test_fleet.py
    (team,) = (block for block in blocks if block.startswith("name ="))
    (tmp_path / "team.hcl").write_text(team)
    cluster.cli("namespace", "apply", str(tmp_path / "team.hcl"))
    assert read_teams(cluster.api)["research"] == Team(weight=2, limit=6)
    jobs = [JOB.format(block) for block in blocks if block not in (*configs, *policies, team)]
    for text in jobs + [path.read_text() for path in REPOSITORY.glob("example-jobs/*.nomad.hcl")]:
        assert "successful" in cluster.cli("job", "validate", "-", stdin=text)


def test_nomad_accepts_the_examples_and_runs_the_one_by_memory(cluster):
    node = cluster.node("t4", "a100", "a100", mig={2: {0: "1g.5gb", 4: "3g.20gb"}})
    folder = REPOSITORY / "example-jobs"
    assert "valid" in cluster.cli("config", "validate", str(folder / "agent.hcl"))
    examples = sorted(folder.glob("*.nomad.hcl"))
    assert len(examples) >= 3
    for example in examples:
        assert "validation successful" in cluster.cli("job", "validate", str(example))

    cluster.cli("job", "run", "-detach", str(folder / "raw-exec-by-memory.nomad.hcl"))
    (allocation,) = wait_until("the example", lambda: cluster.allocations("raw-exec-by-memory"))
    assert cluster.output(allocation, "MIG-").strip() == node.gpus.mig_uuids(2)[0]


def test_explain_finds_nothing_wrong_with_any_example(cluster):
    delivery = {"cdi": True}
    roomy = {"client": {"memory_total_mb": 200_000}}
    share = [{"match": ["NVIDIA L4"], "replicas": 4}, {"match": ["*L40S"], "memory_unit": "1GiB"}]
    cluster.node("pairs", group_by="nvlink", settings=roomy, **delivery)
    cluster.node("l4", "l4", "l40s", "a100", mig={3: {0: "3g.20gb"}}, share=share, **delivery)
    halves = [{"match": ["1g.20gb"], "replicas": 2, "on_demand": True}]
    on_demand = {"mig_on_demand": [{}], "share": halves}
    cluster.node("h100", settings=roomy, **on_demand, **delivery)
    planner(cluster)
    drivers = frozenset(["docker", "podman", "exec", "raw_exec"])
    nodes = [replace(each, drivers=drivers) for each in read_gpu_nodes(cluster.api)]

    for path in sorted(REPOSITORY.glob("example-jobs/*.nomad.hcl")):
        spec = json.loads(cluster.cli("job", "run", "-output", str(path)))["Job"]
        job = translated(spec | {"Namespace": "default"})
        (group,) = verdicts.explain(job, nodes, {job.groups[0].name: 1})
        warnings = [finding.problem for finding in group.warnings]
        assert [each for each in warnings if "NVLink set" not in each] == [], path.name

        # These nodes have one driver, and little disk.
        spec["TaskGroups"][0]["EphemeralDisk"] = None
        spec["TaskGroups"][0]["Tasks"][0] |= {"Driver": "raw_exec", "Config": {"command": "true"}}
        assert "can be placed" in explain(cluster, spec=spec, status=0), path.name
