"""The manual's config reference, links, commands and metrics match the product."""

import re

import pytest
from support.manual import PAGES, snippets
from support.processes import REPOSITORY

from nomad_gpu.agent import hcl1
from nomad_gpu.cli.main import COMMANDS
from nomad_gpu.config import Config, NomadAccess, parse_config, schema
from nomad_gpu.config.health import HealthPolicy
from nomad_gpu.config.mig_on_demand import MigOnDemand
from nomad_gpu.config.share import Share
from nomad_gpu.daemon.metrics import HELP

REFERENCE = PAGES[REPOSITORY / "docs/configuration.md"]


@pytest.mark.parametrize(
    ("heading", "settings"),
    [
        ("Configuration", Config),
        ("The `nomad` block", NomadAccess),
        ("The `share` block", Share),
        ("The `mig_on_demand` block", MigOnDemand),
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
    assert set(given) == set(schema.kinds(Config)) - {"share", "mig_on_demand"}


def test_every_link_leads_somewhere():
    for page, text in PAGES.items():
        for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), (page.name, name)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in ("", *slugs), (page.name, name, anchor)


def test_the_manual_has_every_command_and_metric():
    manual = "".join(text for page, text in PAGES.items() if page.name != "architecture.md")
    mentioned = re.findall(r"(?:`nomad-gpu |`|nomad-gpu )(\w+)", manual)
    assert [name for name in COMMANDS if name not in mentioned] == []
    assert [name for name in HELP if f"`{name}`" not in manual] == []
