"""Printing. Text from users and drivers is shown as it is, never read as markup or escapes."""

import json
import sys
from collections.abc import Iterable, Sequence

import click
from rich.console import Console
from rich.text import Text

from nomad_gpu.text import printable


def say(text: str | Text = "", style: str = "") -> None:
    line = Text(printable(text), style) if isinstance(text, str) else text
    Console(file=sys.stdout, highlight=False).print(line, soft_wrap=True)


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
    widths = [max(len(line[column]) for line in lines) for column in range(len(header))]
    for number, line in enumerate(lines):
        cells = (cell.ljust(width) for cell, width in zip(line, widths, strict=True))
        say("  ".join(cells).rstrip(), "" if number else "bold")
