"""Nomad accepts the HCL in the manual and in example-jobs."""

from support.manual import PAGES, snippets
from support.processes import REPOSITORY, nomad_gpu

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
    jobs = [JOB.format(block) for block in blocks if block not in configs + policies]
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
