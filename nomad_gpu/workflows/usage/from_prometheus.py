"""GPU-hours from the plugin's metrics, as a Prometheus server has kept them.

The period is cut into steps, and what is held at a step counts for its length. That needs no
recording rule, and works with any scrape interval. A step for which a node has no fresh sample is a
gap, although Prometheus would carry the last one on for five minutes.
"""

import json
import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from nomad_gpu.core.usage.hours import Account, Gap, Hours, Period, summed
from nomad_gpu.errors import RefusedError
from nomad_gpu.text import span, timestamp
from nomad_gpu.workflows.usage.prometheus import Labels, Prometheus

_NODES = "nomad_gpu_api_usable"  # every release has it, on every node
_HELD, _USED = "nomad_gpu_allocation_gpus", "nomad_gpu_allocation_used_gpus"
_COUNTS_GPUS = "nomad_gpu_idle_after_seconds"  # only on a node whose release has those two
_STEPS_A_QUERY = 360  # with 100,000 allocations, within Prometheus's limit on samples
_LONGEST_STEP, _STEPS_WANTED = 60, 3600
_SURVEY_STEP = 600
_MISSED_SCRAPES = 2.5  # after which a sample is too old
_LOOKBACK = 300.0  # Prometheus's own limit
_MONTH = 31 * 86400


@dataclass(frozen=True)
class _Steps:
    """Some evenly spaced times, each a multiple of `length`, as a subquery's are."""

    first: int
    last: int
    length: int

    def batches(self) -> Iterator["_Steps"]:
        reach = _STEPS_A_QUERY * self.length
        for first in range(self.first, self.last + 1, reach):
            yield _Steps(first, min(first + reach - self.length, self.last), self.length)

    def fold(self, server: Prometheus, function: str, query: str) -> list[tuple[Labels, float]]:
        """A function such as `sum_over_time` of a query's values at these steps."""
        # It is asked between two steps, since releases differ on whether a range has its start.
        reach = self.last - self.first + self.length
        found = server.at(self.last + 0.5, f"{function}(({query})[{reach}s:{self.length}s])")
        return [(each.metric, each.number) for each in found if math.isfinite(each.number)]

    def with_value(self, server: Prometheus, query: str) -> list[int]:
        """The steps at which a query of one series has a value."""
        found = server.over(self.first, self.last, self.length, query)
        return [round(time) for series in found for time in series.times]


def read_account(server: Prometheus, period: Period) -> Account:
    steps = _steps_with_data(server, period)
    ledger = _Ledger(server, period, steps.length)
    for batch in steps.batches():
        ledger.add(batch)
    coverage = (
        f"This is from {server.address}, in steps of {span(steps.length)}. "
        "What went unreported in a gap is in no row."
    )
    gaps = [*_gaps_of_all(ledger.heard, period, steps.length), *ledger.gaps_of_nodes()]
    return Account("prometheus", period, ledger.hours, coverage, gaps, list(server.warnings))


def _steps_with_data(server: Prometheus, period: Period) -> _Steps:
    """The steps over the part of the period that has data. They are finer if that is short."""
    first = (math.floor(period.start / _SURVEY_STEP) + 1) * _SURVEY_STEP
    survey = _Steps(
        first, max(first, math.ceil(period.end / _SURVEY_STEP) * _SURVEY_STEP), _SURVEY_STEP
    )
    query = f"count(last_over_time({_NODES}[{_SURVEY_STEP}s]))"
    heard = [time for batch in survey.batches() for time in batch.with_value(server, query)]
    if not heard:
        raise RefusedError(
            f"{server.address} has no metrics of nomad-gpu from {timestamp(period.start)} to "
            f"{timestamp(period.end)}",
            fix="set metrics_address on the GPU nodes, and have Prometheus scrape it",
        )
    start = max(heard[0] - _SURVEY_STEP, period.start)
    end = min(heard[-1] + _LOOKBACK, period.end)
    length = min(max(math.ceil((end - start) / _STEPS_WANTED), 1), _LONGEST_STEP)
    # Each step stands for the time before it, so two periods that meet count none twice.
    return _Steps(
        (math.floor(start / length) + 1) * length, math.floor(end / length) * length, length
    )


class _Ledger:
    """The sums so far, to which one batch of steps after another is added."""

    def __init__(self, server: Prometheus, period: Period, length: int) -> None:
        self.hours: list[Hours] = []
        self.heard: list[int] = []  # the steps at which any node reported
        self._server, self._length = server, length
        self._oldest = _LOOKBACK  # the age up to which a sample is fresh
        # A node that has been down for weeks is still one of ours.
        known = server.labels_of(_NODES, period.start - _MONTH, period.end)
        self._nodes = set(map(_node, known))
        self._scrape_jobs = sorted({labels.get("job", "") for labels in known})
        self._reports: Counter[str] = Counter()  # at how many steps each reported
        self._scraped: dict[str, Period] = {}  # from its first step as a target to its last

    def add(self, steps: _Steps) -> None:
        self._learn_scrape_interval(steps)
        reporting = f"({self._fresh(_NODES)}) == 1 and on (job, instance) {_COUNTS_GPUS}"
        self.heard += steps.with_value(self._server, f"count({reporting})")
        by_node = f"max by (instance) ({reporting})"
        for labels, count in steps.fold(self._server, "count_over_time", by_node):
            self._reports[_node(labels)] += round(count)
        self._add_targets(steps)
        self._add_hours(steps)
        self.hours = summed(self.hours, by_job=True)

    def _fresh(self, metric: str) -> str:
        return f"{metric} and time() - timestamp({metric}) <= {self._oldest}"

    def _learn_scrape_interval(self, steps: _Steps) -> None:
        """From the nodes' latest samples. With none, the last batch's interval stands."""
        found = self._server.at(steps.last, f"{_NODES}[15m]")
        spacings = [[b - a for a, b in pairwise(series.times)] for series in found]
        if longest := max((median(each) for each in spacings if each), default=0):
            self._oldest = round(longest * _MISSED_SCRAPES, 3)

    def _add_targets(self, steps: _Steps) -> None:
        """Prometheus has `up` for a target whether it answers or not."""
        targets = " or ".join([_NODES, *(f"up{{job={_quoted(job)}}}" for job in self._scrape_jobs)])
        times = f"0 * max by (instance) ({targets}) + time()"
        ends = [steps.fold(self._server, f"{which}_over_time", times) for which in ("min", "max")]
        for labels, time in ends[0] + ends[1]:
            if (node := _node(labels)) in self._nodes:
                known = self._scraped.get(node, Period(time, time))
                self._scraped[node] = Period(min(known.start, time), max(known.end, time))

    def _add_hours(self, steps: _Steps) -> None:
        held, used = self._fresh(_HELD), self._fresh(_USED)
        queries = {"held": held, "measured": f"({held}) and {_USED}", "used": used}
        for name, query in queries.items():
            # A node can be scraped twice, as by a pair of servers.
            once = f"max by (namespace, job_id, model, alloc_id, uuid) ({query})"
            by_job = f"sum by (namespace, job_id, model) ({once})"
            for labels, total in steps.fold(self._server, "sum_over_time", by_job):
                names = (labels.get(each, "") for each in ("namespace", "job_id", "model"))
                namespace, job, model = names
                self.hours.append(
                    Hours(namespace, job, model, **{name: total * steps.length / 3600})
                )

    def gaps_of_nodes(self) -> list[Gap]:
        """The time for which each node did not report, although another did."""
        gaps = []
        for node, scraped in self._scraped.items():
            due = bisect_right(self.heard, scraped.end) - bisect_left(self.heard, scraped.start)
            if (missed := due - self._reports[node]) > 0:
                gaps.append(Gap(missed * self._length, node=node))
        return sorted(gaps, key=lambda gap: (-gap.seconds, gap.node))


def _gaps_of_all(heard: Sequence[int], period: Period, length: int) -> Iterator[Gap]:
    """The stretches of at least a step in which no node reported."""
    known_until = period.start
    for step in (*heard, period.end + length):
        if (seconds := step - length - known_until) >= length:
            yield Gap(seconds, period=Period(known_until, step - length))
        known_until = step


def _node(labels: Labels) -> str:
    return labels.get("instance", "")


def _quoted(text: str) -> str:
    """As a string in a query, which has Go's escapes."""
    return json.dumps(text, ensure_ascii=False)
