"""GPU-hours, held and used, as `usage` reports them from either of its sources.

The field names of Account, and of what it holds, are JSON output.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from nomad_gpu.text import Timestamp

_RUN = re.compile(r"/(periodic|dispatch)-.+")  # what Nomad adds to a job's id for each of its runs
_LEAST_MEASURED = 0.25  # of what was held, for a percentage to say anything of it

USUAL_PERIOD = 30 * 86400.0


@dataclass(frozen=True)
class Period:
    """A stretch of time, by the wall clock."""

    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def ends(self) -> tuple[Timestamp, Timestamp]:
        return Timestamp(self.start), Timestamp(self.end)


@dataclass(frozen=True)
class Hours:
    """What one job, or with no job a whole namespace, had of one model of GPU."""

    namespace: str
    job: str | None
    model: str
    held: float = 0.0
    measured: float = 0.0  # the part of `held` for which the use is known
    used: float = 0.0  # in that part


class Gap(msgspec.Struct):
    """Time for which not all that was held is known, so that the rows may be too low."""

    node: str | None  # the `instance` label of the one that did not report, or None for all
    since: Timestamp
    until: Timestamp
    seconds: int
    node_name: str | None = None  # its name in Nomad, if that is known


class UsageRow(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The hours of one job or namespace on one model of GPU."""

    namespace: str
    job: str | None = None
    model: str
    hours_held: float
    hours_used: float | None  # None if none were measured
    hours_unmeasured: float

    @property
    def use(self) -> float | None:
        """The part of the measured hours that was used. None if too few were measured to say."""
        measured = self.hours_held - self.hours_unmeasured
        if self.hours_used is None or measured <= 0 or measured < self.hours_held * _LEAST_MEASURED:
            return None
        return min(self.hours_used / measured, 1)


class CapacityRow(msgspec.Struct):
    """The card-hours that there were of one model of GPU, and how many of those were held."""

    model: str
    hours_capacity: float
    hours_held: float


class WaitRow(msgspec.Struct):
    """The hours for which allocations waited for one request, such as `20GB` or `4 gpu`."""

    request: str
    hours_waited: float


class Account(msgspec.Struct):
    """All that one source knows of a period."""

    source: str  # "prometheus" or "nomad"
    since: Timestamp  # as asked for, as is the next
    until: Timestamp
    data_since: Timestamp | None  # the part of that which the data covers. None if there is none
    data_until: Timestamp | None
    by: str  # "job" or "namespace"
    usage: list[UsageRow]
    coverage: str  # what the figures take in, as sentences
    gaps: list[Gap]
    warnings: list[str]
    capacity: list[CapacityRow]
    waits: list[WaitRow] | None  # None if the source knows nothing of them


def gap(node: str | None, start: float, end: float, node_name: str | None = None) -> Gap:
    return Gap(node, Timestamp(start), Timestamp(end), round(end - start), node_name)


def usage_rows(hours: Iterable[Hours], by: str) -> list[UsageRow]:
    """The rows of an account, by job or by namespace."""
    return [
        UsageRow(
            namespace=each.namespace,
            job=each.job,
            model=each.model,
            hours_held=round(each.held, 6),
            hours_used=round(each.used, 6) if each.measured else None,
            hours_unmeasured=round(max(each.held - each.measured, 0.0), 6),
        )
        for each in summed(hours, by_job=by == "job")
    ]


def by_namespace(rows: Sequence[UsageRow]) -> dict[str, UsageRow]:
    """Each namespace's sum over every model."""
    hours = []
    for row in rows:
        measured = 0.0 if row.hours_used is None else row.hours_held - row.hours_unmeasured
        hours.append(Hours(row.namespace, None, "", row.hours_held, measured, row.hours_used or 0))
    return {row.namespace: row for row in usage_rows(hours, "namespace")}


def capacity_rows(hours: Mapping[str, float], usage: Sequence[UsageRow]) -> list[CapacityRow]:
    """A row for each model in `hours`. Those with the most come first."""
    held: dict[str, float] = defaultdict(float)
    for row in usage:
        held[row.model] += row.hours_held
    return [CapacityRow(name, each, round(held[name], 6)) for name, each in _most_first(hours)]


def wait_rows(hours: Mapping[str, float]) -> list[WaitRow]:
    """A row for each request in `hours`. Those that waited longest come first."""
    return [WaitRow(*each) for each in _most_first(hours)]


def _most_first(hours: Mapping[str, float]) -> list[tuple[str, float]]:
    rounded = ((name, round(each, 6)) for name, each in hours.items())
    return sorted((each for each in rounded if each[1]), key=lambda each: (-each[1], each[0]))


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
