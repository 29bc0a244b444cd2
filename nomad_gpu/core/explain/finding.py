"""The unit of `explain`'s advice, and the short lists that it quotes."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a job, what would put it right, and lines of evidence."""

    problem: str
    fix: str = ""
    details: tuple[str, ...] = ()


def some(items: Iterable[str], most: int = 5) -> str:
    """The first few distinct items, joined by commas, and how many were left out."""
    distinct = list(dict.fromkeys(items))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more
