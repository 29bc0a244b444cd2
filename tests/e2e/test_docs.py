"""The manual's HCL, config reference and links are true."""

import re

import pytest
from support.processes import REPOSITORY, nomad_gpu

from nomad_gpu.agent import hcl1
from nomad_gpu.cli.main import main
from nomad_gpu.config import Config, NomadAccess, parse_config, schema
from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.config.share import Share
from nomad_gpu.daemon.metrics import HELP

PAGES = {path: path.read_text() for path in [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*")]}
REFERENCE = PAGES[REPOSITORY / "docs/configuration.md"]
JOB = """job "j" {{
  task "t" {{
    driver = "raw_exec"
    config {{ command = "/bin/true" }}
    resources {{
      {}
    }}
  }}
}}"""


def snippets(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    ("heading", "settings"),
    [
        ("Configuration", Config),
        ("The `nomad` block", NomadAccess),
        ("The `share` block", Share),
        ("The `health` block", HealthPolicy),
    ],
)
def test_the_reference_has_exactly_the_keys(heading, settings):
    section = REFERENCE.split(f"# {heading}\n")[1].split("\n## ")[0]
    keys = [key for key, kind in schema.kinds(settings).items() if isinstance(kind, schema.Value)]
    assert re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE) == keys


def test_the_reference_s_defaults_are_the_defaults():
    given = hcl1.loads(snippets(REFERENCE, "hcl")[0])["plugin"]["nomad-gpu"]["config"]
    assert parse_config(given) == Config()
    assert set(given) == set(schema.kinds(Config)) - {"share"}


def test_nomad_accepts_every_hcl_block_and_example(cluster, tmp_path):
    blocks = [block for text in PAGES.values() for block in snippets(text, "hcl")]
    configs = [block for block in blocks if block.startswith("plugin")]
    for block in configs:
        client = cluster.node("l4", start=False)
        (client.config_dir / "gpu.json").unlink()
        (client.config_dir / "gpu.hcl").write_text(block)
        nomad_gpu("--config", client.config_dir, "config", "check")
        assert "valid" in cluster.cli("config", "validate", str(client.config_dir))
    jobs = [JOB.format(block) for block in blocks if block not in configs]
    for text in jobs + [path.read_text() for path in REPOSITORY.glob("example-jobs/*.nomad.hcl")]:
        assert "successful" in cluster.cli("job", "validate", "-", stdin=text)


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), (page.name, name)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in ("", *slugs), (page.name, name, anchor)


def test_the_manual_has_every_command_and_metric():
    manual = "".join(PAGES.values())
    assert [name for name in main.commands if not re.search(rf"(`|nomad-gpu ){name}", manual)] == []
    assert [name for name in HELP if f"`{name}`" not in manual] == []
