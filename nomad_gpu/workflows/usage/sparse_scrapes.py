"""The scrape jobs whose samples are further apart than Prometheus carries a sample on.

Each of their samples counts until the next scrape is due, and no longer, so a scrape that failed
or never happened is still a gap.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from nomad_gpu.cluster.usage.hours import Period
from nomad_gpu.workflows.usage.prometheus import NODES, Prometheus, quoted
from nomad_gpu.workflows.usage.steps import Steps

_HOUR = 3600
_SHORTEST = 240  # a little under the five minutes for which Prometheus carries a sample on
_LATENESS = 2  # seconds by which a scrape may miss its time


@dataclass(frozen=True)
class SparseScrapes:
    """Each such job's name with its interval in seconds. A job that was changed has several."""

    intervals: Collection[tuple[str, int]]

    @property
    def longest(self) -> int:
        return max((seconds for _, seconds in self.intervals), default=0)

    def held_over(self, selector: str, usual: str = "") -> str:
        """The usual query for some series, and else their samples from the latest scrape."""
        queries = [usual or selector]
        for job, seconds in sorted(self.intervals):
            window = f"[{seconds + _LATENESS}s]"
            has_no_later = f"count_over_time({NODES}{{job={quoted(job)}}}{window}) == 1"
            queries.append(
                f"last_over_time({selector}{window}) and on (job, instance) {has_no_later}"
            )
        return f"({' or '.join(queries)})"


def find_sparse_scrapes(server: Prometheus, jobs: Collection[str], period: Period) -> SparseScrapes:
    return SparseScrapes({(job, each) for job in jobs for each in _intervals(server, job, period)})


def _intervals(server: Prometheus, job: str, period: Period) -> Iterator[int]:
    """The long intervals at which a job was scraped. It looks into hours with few samples."""
    # `up` has the scrapes that failed too, so a node that seldom answers is not taken for sparse.
    metric = f"up{{job={quoted(job)}}}"
    if not server.labels_of(metric, period.start, period.end):  # federation may leave it out
        metric = f"{NODES}{{job={quoted(job)}}}"
    first, last = math.floor(period.start / _HOUR), math.ceil(period.end / _HOUR)
    query = f"max(count_over_time({metric}[1h])) <= {_HOUR // _SHORTEST}"
    hours_by_count = defaultdict(list)
    for batch in Steps(first * _HOUR, last * _HOUR, _HOUR).batches():
        for series in batch.each(server, query):
            for hour, count in series.values:
                hours_by_count[count].append(hour)
    for hours in hours_by_count.values():
        for series in server.at(median_low(hours) + _HOUR, f"{metric}[4h]"):
            spacings = [b - a for a, b in pairwise(series.times)]
            # One long spacing is an outage. The same one twice in a row is the interval.
            for one, following in pairwise(spacings):
                if one >= _SHORTEST and abs(one - following) < _LATENESS:
                    yield round((one + following) / 2)
