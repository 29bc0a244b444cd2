"""The manual's pages, the code blocks in them, and a check of the output that they show."""

import difflib
import re

from support.processes import REPOSITORY

PAGES = {
    path: path.read_text() for path in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]
}

# The environment for a command whose output the manual shows: a terminal as wide as the pages.
PAGE_WIDTH = {"COLUMNS": "100"}

# What differs from one run to the next. Everything else must match, down to the spaces.
_VARYING = {
    r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ": "<time>",
    r"(?<=  )\d+[smhd]  +": "<age>  ",  # a cell of a table, with its padding
    r"has run for (\d+[smhd])+": "has run for <span>",
    r"\([0-9a-f]{8}\)": "(<allocation>)",
    r"127\.0\.0\.1:\d+": "127.0.0.1:<port>",
}


def snippets(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands_in(transcript):
    """Each command after a `$ `, paired with the text between it and the next command."""
    _, *parts = re.split(r"^\$ (.*)\n", transcript, flags=re.MULTILINE)
    return [(parts[at], parts[at + 1].strip("\n")) for at in range(0, len(parts), 2)]


def examples(text):
    """The commands in a page's console blocks, each paired with the output that is shown."""
    return [pair for block in snippets(text, "console") for pair in commands_in(block)]


def assert_shown(page, command, printed):
    """Check that the page shows what the command really printed.

    Give `page` and `command` as plain strings, because test_manual.py looks for them in the tests.
    """
    found = [output for each, output in examples(PAGES[REPOSITORY / page]) if each == command]
    assert len(found) == 1, f"{page} must show `$ {command}` once. It printed:\n\n{printed}"
    shown, real = _masked_lines(found[0]), _masked_lines(printed)
    difference = "\n".join(difflib.unified_diff(shown, real, page, "printed", lineterm=""))
    assert not difference, f"{difference}\n\nTo update {page}, paste:\n\n$ {command}\n{printed}"


def _masked_lines(text):
    for pattern, mask in _VARYING.items():
        text = re.sub(pattern, mask, text)
    return text.strip("\n").splitlines()
