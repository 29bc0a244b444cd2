"""The unit of `explain`'s advice, and the short lists that it quotes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nomad_gpu.cluster.job import DeviceRequest
from nomad_gpu.errors import Problem
from nomad_gpu.text import cut_short, printable

_MOST_DETAILS = 16


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a job, what would put it right, and lines of evidence.

    A fix keeps the job's meaning and disturbs nobody, unless `changes` says how it does not.
    """

    problem: str
    fix: str = ""
    details: tuple[str, ...] = ()
    changes: str = ""
    request: DeviceRequest | None = None  # the `device` block after a fix that edits it

    @classmethod
    def of(cls, problem: Problem) -> "Finding":
        cause, fix = (text[:1].upper() + text[1:] for text in (problem.cause, problem.fix))
        return cls(f"{cause}.", fix)


def some(items: Iterable[str], most: int = 5) -> str:
    """The first few distinct items, joined by commas, and how many were left out."""
    distinct = list(dict.fromkeys(items))
    more = f" and {len(distinct) - most} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def quoted(text: str) -> str:
    """A user's text in quotes, cut short and with its control characters escaped."""
    return f'"{printable(cut_short(text, 100))}"'


def shortened(lines: Sequence[str]) -> tuple[str, ...]:
    """The first lines of a finding's evidence, and how many were left out."""
    if len(lines) <= _MOST_DETAILS:
        return tuple(lines)
    return (*lines[:_MOST_DETAILS], f"and {len(lines) - _MOST_DETAILS} more")


def use(request: DeviceRequest, before: DeviceRequest) -> str:
    """The fix that turns one `device` block into another."""
    added = [f"the constraint {r}" for r in request.constraints if r not in before.constraints]
    removed = [str(rule) for rule in before.constraints if rule not in request.constraints]
    if request.count != before.count:
        added.append(f"count = {request.count}")
    fix = f'Use device "{request.name}"'
    if added:
        fix += f" with {' and '.join(added)}"
    if removed:
        fix += f", and remove {' and '.join(removed)}"
    return fix
