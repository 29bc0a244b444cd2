"""What `explain` says."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    problem: str
    fix: str = ""
    details: tuple[str, ...] = ()


def some(items: Iterable[str], most: int = 5) -> str:
    distinct = list(dict.fromkeys(items))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more
