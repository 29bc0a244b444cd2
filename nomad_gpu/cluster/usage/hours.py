"""GPU-hours, held and used, as `usage` reports them from either of its sources."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

_RUN = re.compile(r"/(periodic|dispatch)-.+")  # what Nomad adds to a job's id for each of its runs


@dataclass(frozen=True)
class Period:
    """A stretch of time, by the wall clock."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


@dataclass(frozen=True)
class Hours:
    """What one job, or with no job a whole namespace, had of one model of GPU."""

    namespace: str
    job: str | None
    model: str
    held: float = 0.0
    measured: float = 0.0  # the part of `held` for which the use is known
    used: float = 0.0  # in that part

    @property
    def unmeasured(self) -> float:
        return max(self.held - self.measured, 0.0)

    @property
    def used_ratio(self) -> float | None:
        return min(self.used / self.measured, 1.0) if self.measured else None


class Gap(NamedTuple):
    """Time for which not all that was held is known, so that the rows may be too low."""

    node: str | None  # the one that did not report, or None for all of them
    period: Period


@dataclass(frozen=True)
class Account:
    """All that one source knows of a period."""

    source: str  # "prometheus" or "nomad"
    period: Period
    hours: Sequence[Hours]  # by job
    coverage: str  # what the figures take in, as sentences
    gaps: Sequence[Gap] = ()
    warnings: Sequence[str] = ()


def summed(hours: Iterable[Hours], by_job: bool) -> list[Hours]:
    """One row for each model of each job or namespace. Those that held the most come first."""
    parts = defaultdict(list)
    for each in hours:
        job = _RUN.sub("", each.job or "") if by_job else None
        parts[each.namespace, job, each.model].append(each)
    rows = [
        replace(
            Hours(*key),
            held=sum(each.held for each in members),
            measured=sum(each.measured for each in members),
            used=sum(each.used for each in members),
        )
        for key, members in parts.items()
    ]
    return sorted(rows, key=lambda row: (-row.held, row.namespace, row.job or "", row.model))
