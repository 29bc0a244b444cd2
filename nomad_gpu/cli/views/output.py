"""The ways in which commands print: lines, wrapped text, warnings and JSON.

Text from users and drivers is shown as it is, never read as markup or escapes.
"""

import json
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable

import click
from rich.console import Console
from rich.text import Text

from nomad_gpu.text import printable
from nomad_gpu.workflows.reports import as_builtins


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


def prose(text: str, style: str = "", indent: int = 0, hang: int = 2) -> list[Text]:
    """The text as lines of one style that fit the terminal."""
    return [Text(line, style) for line in wrapped(text, indent, hang)]


def say_wrapped(text: str, indent: int, hang: int = 0, style: str = "") -> None:
    say_all(prose(text, style, indent, hang))


def say_lines(text: str) -> None:
    for line in text.splitlines():
        say(line)


def warn(text: str) -> None:
    click.echo(f"Warning: {printable(text)}", err=True)


def print_json(report: object) -> None:
    """Prints a report. `json` writes the text, since it escapes all that is not ASCII."""
    click.echo(json.dumps(as_builtins(report), indent=2))


def show(report: object, as_json: bool, lines: Iterable[Text], warnings: Iterable[str]) -> None:
    """Prints a report as JSON, or else its lines and its warnings."""
    if as_json:
        print_json(report)
        return
    say_all(lines)
    for warning in warnings:
        warn(warning)
