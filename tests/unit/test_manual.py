"""The manual's config reference, links, commands, examples and metrics match the product."""

import ast
import re

import pytest
from support import hcl
from support.manual import PAGES, assert_shown, examples, snippets
from support.processes import REPOSITORY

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
    keys = [
        key for key, kind in schema.kinds(settings).items() if isinstance(kind, schema.ValueKind)
    ]
    assert re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE) == keys


def test_the_reference_s_defaults_are_the_defaults():
    given = hcl.loads(snippets(REFERENCE, "hcl")[0])["plugin"]["nomad-gpu"]["config"]
    assert parse_config(given) == Config()
    # A copy of the example must not fix the type, whose default depends on mig_on_demand, nor
    # choose a deadline, which would stop work.
    left_out = {"share", "mig_on_demand", "mig_device_type", "drain_deadline"}
    assert set(given) == set(schema.kinds(Config)) - left_out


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
    mentioned = re.findall(r"(?:`nomad-gpu |`|nomad-gpu )(\w+(?:-room)?)", manual)
    assert [name for name in COMMANDS if name not in mentioned] == []
    assert [name for name in HELP if f"`{name}`" not in manual] == []


def test_the_manual_is_short_enough_to_finish():
    pages = [text for page, text in PAGES.items() if page.name != "architecture.md"]
    assert sum(len(text.split()) for text in pages) <= 24_000


def checked_examples():
    """The page and the command that each call of `assert_shown` in the other tests names."""
    for file in REPOSITORY.glob("tests/*/test_*.py"):
        source = file.read_text()
        if "assert_shown" in source and file.name != "test_manual.py":
            for node in ast.walk(ast.parse(source)):
                if isinstance(node, ast.Call) and ast.unparse(node.func) == "assert_shown":
                    page, command = map(ast.literal_eval, node.args[:2])
                    yield page, command


def test_some_test_checks_each_output_that_the_manual_shows():
    shown = {
        (str(page.relative_to(REPOSITORY)), command)
        for page, text in PAGES.items()
        for command, output in examples(text)
        if output
    }
    assert shown == set(checked_examples()), "each example needs a test that calls assert_shown"


def test_every_console_block_is_one_that_the_checks_can_read():
    for page, text in PAGES.items():
        blocks = snippets(text, "console")
        assert len(blocks) == text.count("```console"), f"{page.name} has an indented block"
        assert all(block.startswith("$ ") for block in blocks), f"{page.name} omits a command"


def test_an_example_may_differ_from_the_real_output_only_in_what_varies(monkeypatch):
    page = "```console\n$ list\nweb (2ab4e9ba)  8s   2 GPUs\n\n$ other\nmore\n```\n"
    monkeypatch.setitem(PAGES, REPOSITORY / "page.md", page)
    assert_shown("page.md", "list", "web (c77108b1)  12s  2 GPUs\n")
    for printed in ("web (2ab4e9ba)  8s   3 GPUs", "web (2ab4e9ba)  8s   2 GPUs\nmore", ""):
        with pytest.raises(AssertionError, match=re.escape(f"$ list\n{printed}".strip())):
            assert_shown("page.md", "list", printed)
