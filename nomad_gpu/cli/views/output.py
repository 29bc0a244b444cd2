"""The ways in which commands print: lines, wrapped text, warnings, tables and JSON.

Text from users and drivers is shown as it is, never read as markup or escapes.
"""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence

import click
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from nomad_gpu.text import printable


def say(text: str | Text = "", style: str = "") -> None:
    say_all([Text(printable(text), style) if isinstance(text, str) else text])


def say_all(lines: Iterable[Text]) -> None:
    console = Console(file=sys.stdout, highlight=False)
    if console.is_terminal:
        for line in lines:
            console.print(line, soft_wrap=True)
    else:  # rich takes seconds over a large fleet, and has nothing to add
        print("".join(f"{line.plain}\n" for line in lines), end="", flush=True)


def wrapped(text: str, indent: int, hang: int = 0, columns: int = 0) -> list[str]:
    """The text as lines that fit the terminal, or that many columns.

    It is broken only at spaces outside `commands` and "values", so that those can be copied.
    """
    joined = re.sub(r'`[^`]+`|"[^"]{1,70}"', lambda m: m[0].replace(" ", "\0"), printable(text))
    lines = textwrap.wrap(
        joined,
        max(columns or shutil.get_terminal_size().columns, 40),
        initial_indent=" " * indent,
        subsequent_indent=" " * (indent + hang),
        break_long_words=False,
        break_on_hyphens=False,
    )
    return [line.replace("\0", " ") for line in lines]


def say_wrapped(text: str, indent: int, hang: int = 0, style: str = "") -> None:
    for line in wrapped(text, indent, hang):
        say(line, style)


def say_lines(text: str) -> None:
    for line in text.splitlines():
        say(line)


def warn(text: str) -> None:
    click.echo(f"Warning: {printable(text)}", err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Aligned columns that are never cut or wrapped, so that UUIDs can be copied."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(header))]
    for number, line in enumerate(lines):
        cells = (set_cell_size(cell, width) for cell, width in zip(line, widths, strict=True))
        say("  ".join(cells).rstrip(), "" if number else "bold")
