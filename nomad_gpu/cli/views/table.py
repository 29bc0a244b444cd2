"""Tables that use the terminal's width. Nothing is cut: what does not fit goes under its row."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text

from nomad_gpu.cli.views.output import wrapped
from nomad_gpu.text import printable

_GAP = 2
_NARROWEST_LAST = 36  # in which prose is still easy to read
_NO_LIMIT = 1 << 20


@dataclass(frozen=True)
class Row:
    """One row's cells, by their headings. The style is that of the last."""

    cells: Mapping[str, str]
    style: str = ""


def table(
    rows: Sequence[Row], to_spill: Sequence[str] = (), optional: Sequence[str] = ()
) -> Iterator[Text]:
    """The lines of a table. A column that is `optional` is left out if it has only dashes.

    With `to_spill`, the last column is prose, and wraps. If the table is too wide, that column goes
    under the row, and then those in `to_spill`, in that order. In a pipe, each row is one line.
    """
    if not rows:
        return
    empty = {name for name in optional if all(row.cells[name] == "-" for row in rows)}
    cells = [{n: printable(c) for n, c in row.cells.items() if n not in empty} for row in rows]
    *inline, last = cells[0]
    widths = {name: max(len(name), *(cell_len(each[name]) for each in cells)) for name in cells[0]}
    limit = _terminal_width() if to_spill else _NO_LIMIT

    def used() -> int:
        return sum(widths[name] + _GAP for name in inline)

    for name in to_spill:
        if name in inline and used() - _GAP > limit:
            inline.remove(name)
    spilled = [name for name in cells[0] if name not in (*inline, last)]
    has_last = not spilled and used() + min(widths[last], _NARROWEST_LAST) <= limit
    heading = _padded({name: name for name in inline}, inline, widths)
    yield Text(heading + last if has_last else heading.rstrip(), "bold")
    for row, own in zip(rows, cells, strict=True):
        start = _padded(own, inline, widths)
        if has_last and own[last]:
            first, *rest = wrapped(own[last], used(), columns=limit)
            yield Text.assemble(start, (first.lstrip(), row.style))
            yield from (Text(line, row.style) for line in rest)
            continue
        yield Text(start.rstrip())
        if own[last]:
            yield from (Text(line, row.style) for line in wrapped(own[last], 2, 2, limit))
        notes = [f"{name.lower()}: {own[name]}" for name in spilled if own[name] != "-"]
        for line in side_by_side(notes, limit - 2):
            yield from map(Text, wrapped(line, 2, 2, limit))


def side_by_side(notes: Sequence[str], width: int, gap: int = 3) -> list[str]:
    """The notes in as few lines as keep each one whole."""
    lines: list[str] = []
    for note in notes:
        if lines and len(lines[-1]) + gap + len(note) <= width:
            lines[-1] += " " * gap + note
        else:
            lines.append(note)
    return lines


def _padded(cells: Mapping[str, str], names: Sequence[str], widths: Mapping[str, int]) -> str:
    return "".join(cells[n] + " " * (widths[n] + _GAP - cell_len(cells[n])) for n in names)


def _terminal_width() -> int:
    if sys.stdout.isatty() or "COLUMNS" in os.environ:
        return shutil.get_terminal_size().columns
    return _NO_LIMIT
