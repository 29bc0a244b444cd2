"""Shows who is in a waiting job's way."""

from collections.abc import Iterator

from rich.text import Text

from nomad_gpu.cli.views.output import prose
from nomad_gpu.cluster.explain.in_the_way import InTheWay
from nomad_gpu.text import plural


def holder_lines(found: InTheWay, most: int | None = None) -> Iterator[Text]:
    """A line for each holder, or for the first `most`."""
    shown = found.holders[:most]
    for each in shown:
        yield from prose(each.description, "yellow" if each.would_be_down else "", indent=2)
    if more := len(found.holders) - len(shown):
        yield from prose(f"and {more} more, which --json lists", indent=2)
    if found.hidden:
        yield from prose(f"{plural(found.hidden, 'allocation')} of other teams", indent=2)


def in_the_way_lines(job: str, found: InTheWay, most: int) -> Iterator[Text]:
    whom = job if found.allocations == 1 else f"{found.allocations} allocations of {job}"
    yield from prose(f"In the way of {whom}:", "bold")
    yield from holder_lines(found, most)
    yield from prose(f"Next: {found.next_step}", indent=2)
