"""GPU-hours from the plugin's metrics, as a Prometheus server has kept them.

The period is cut into steps, and what is held at a step counts for its length. That needs no
recording rule, and works with any scrape interval. A step for which a node has no fresh sample is a
gap, although Prometheus would carry the last one on for five minutes.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from nomad_gpu.core.usage.hours import Account, Gap, Hours, Period, summed
from nomad_gpu.errors import RefusedError
from nomad_gpu.text import span, timestamp
from nomad_gpu.workflows.usage.prometheus import Labels, Prometheus, Series

_NODES = "nomad_gpu_api_usable"  # every release has it, on every node
_HELD, _USED = "nomad_gpu_allocation_gpus", "nomad_gpu_allocation_used_gpus"
_COUNTS_GPUS = "nomad_gpu_idle_after_seconds"  # only on a node whose release has those two
_STEPS_A_QUERY = 360  # with 100,000 allocations, within Prometheus's limit on samples
_STEPS_WANTED = 3600
_LONGEST_STEP, _LONGEST_IN_A_LARGE_FLEET = 60, 300  # the work grows with steps times allocations
_LARGE_FLEET = 20  # nodes
_SURVEY_STEP = 600
_MISSED_SCRAPES = 2.5  # after which a sample is too old
_LOOKBACK = 300.0  # Prometheus's own limit
_MOST_NAMED = 50  # nodes in one query, which has to fit in a URL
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

    def folded(self, function: str, query: str) -> str:
        """The query for a function such as `sum_over_time` of another's values at these steps."""
        return f"{function}(({query})[{self.last - self.first + self.length}s:{self.length}s])"

    def ask(self, server: Prometheus, folded: str) -> list[tuple[Labels, float]]:
        """It is asked between two steps, since releases differ on whether a range has its start."""
        found = server.at(self.last + 0.5, folded)
        return [(each.metric, each.number) for each in found if math.isfinite(each.number)]

    def fold(self, server: Prometheus, function: str, query: str) -> list[tuple[Labels, float]]:
        return self.ask(server, self.folded(function, query))

    def each(self, server: Prometheus, query: str) -> list[Series]:
        return server.over(self.first, self.last, self.length, query)

    def with_value(self, server: Prometheus, query: str) -> list[int]:
        """The steps at which a query of one series has a value."""
        return [round(time) for series in self.each(server, query) for time in series.times]


def read_account(server: Prometheus, period: Period) -> Account:
    # A node that has been down for weeks is still one of ours.
    known = server.labels_of(_NODES, period.start - _MONTH, period.end)
    is_large = len(set(map(_node, known))) > _LARGE_FLEET
    steps = _steps_with_data(
        server, period, _LONGEST_IN_A_LARGE_FLEET if is_large else _LONGEST_STEP
    )
    ledger = _Ledger(server, known, steps.length)
    for batch in steps.batches():
        ledger.add(batch)
    coverage = (
        f"This is from {server.address}, in steps of {span(steps.length)}. "
        "What went unreported in a gap is in no row."
    )
    gaps = [*_gaps_of_all(ledger.heard, period, steps.length), *ledger.gaps_of_nodes()]
    return Account("prometheus", period, ledger.hours, coverage, gaps, list(server.warnings))


def _steps_with_data(server: Prometheus, period: Period, longest: int) -> _Steps:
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
            fix="check the dates and its retention, and that it scrapes the nodes' metrics_address",
        )
    start = max(heard[0] - _SURVEY_STEP, period.start)
    end = min(heard[-1] + _LOOKBACK, period.end)
    length = min(max(math.ceil((end - start) / _STEPS_WANTED), 1), longest)
    # Each step stands for the time before it, so two periods that meet count none twice.
    return _Steps(
        (math.floor(start / length) + 1) * length, math.floor(end / length) * length, length
    )


class _Ledger:
    """The sums so far, to which one batch of steps after another is added."""

    def __init__(self, server: Prometheus, known: Sequence[Labels], length: int) -> None:
        self.hours: list[Hours] = []
        self.heard: list[int] = []  # the steps at which any node reported
        self._server, self._length = server, length
        self._oldest = _LOOKBACK  # the age up to which a sample is fresh
        self._stale_until = 0.0  # after a gap, Prometheus may carry old samples on until then
        self._nodes = set(map(_node, known))
        self._scrape_jobs = sorted({labels.get("job", "") for labels in known})
        self._missed: dict[str, list[Period]] = defaultdict(list)  # while another node reported
        self._scraped: dict[str, Period] = {}  # from its first step as a target to its last

    def add(self, steps: _Steps) -> None:
        self._learn_scrape_interval(steps)
        if self._add_silences(steps):
            self._stale_until = steps.last + _LOOKBACK
        self._add_targets(steps)
        self._add_hours(steps)
        self.hours = summed(self.hours, by_job=True)

    def _fresh(self, metric: str) -> str:
        return f"{metric} and last_over_time({metric}[{math.ceil(self._oldest * 1000)}ms])"

    def _learn_scrape_interval(self, steps: _Steps) -> None:
        """From the nodes' latest samples. With none, the last batch's interval stands."""
        found = self._server.at(steps.last, f"{_NODES}[15m]")
        spacings = [[b - a for a, b in pairwise(series.times)] for series in found]
        if longest := max((median(each) for each in spacings if each), default=0):
            self._oldest = longest * _MISSED_SCRAPES

    def _reporting(self, nodes: Sequence[str] = ()) -> str:
        """The query for the nodes, of those or of all, that report all their allocations."""
        metric = _NODES
        if 0 < len(nodes) <= _MOST_NAMED:
            metric += f"{{instance=~{_quoted('|'.join(map(re.escape, nodes)))}}}"
        is_usable = f"({self._fresh(metric)}) == 1 and on (job, instance) {_COUNTS_GPUS}"
        return f"max by (instance) ({is_usable})"

    def _add_silences(self, steps: _Steps) -> bool:
        """Notes when each node did not report, and returns whether reports began or ended."""
        heard = steps.with_value(self._server, f"count({self._reporting()})")
        self.heard += heard
        found = steps.fold(self._server, "count_over_time", self._reporting())
        counts = {_node(labels): count for labels, count in found}
        reported: dict[str, set[int]] = {}
        # Only a node that reported at some of the steps has to be asked at which.
        if patchy := [node for node, count in counts.items() if count < len(heard)]:
            for series in steps.each(self._server, self._reporting(patchy)):
                reported[_node(series.metric)] = set(map(round, series.times))
        for node in (each for each in self._nodes if counts.get(each, 0) < len(heard)):
            missed = self._missed[node]
            for step in (each for each in heard if each not in reported.get(node, ())):
                goes_on = missed and missed[-1].end == step - steps.length
                missed.append(Period(missed.pop().start if goes_on else step - steps.length, step))
        return bool(patchy) or len(heard) <= (steps.last - steps.first) // steps.length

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
        held, used = _HELD, _USED
        if steps.first <= self._stale_until:  # this doubles the server's work
            held, used = self._fresh(_HELD), self._fresh(_USED)
        queries = {"held": held, "measured": f"({held}) and {_USED}", "used": used}
        for name, query in queries.items():
            # A device's index can change, and a node can be scraped twice, as by a pair of servers.
            each = f"sum without (gpu, device) ({steps.folded('sum_over_time', query)})"
            once = f"max by (namespace, job_id, model, alloc_id, uuid) ({each})"
            for labels, total in steps.ask(
                self._server, f"sum by (namespace, job_id, model) ({once})"
            ):
                names = (labels.get(key, "") for key in ("namespace", "job_id", "model"))
                namespace, job, model = names
                self.hours.append(
                    Hours(namespace, job, model, **{name: total * steps.length / 3600})
                )

    def gaps_of_nodes(self) -> list[Gap]:
        """When a node did not report, between its first and its last time as a target."""
        gaps = []
        for node, scraped in sorted(self._scraped.items()):
            for missed in self._missed[node]:
                start = max(missed.start, scraped.start - self._length)
                if start < (end := min(missed.end, scraped.end)):
                    gaps.append(Gap(node, Period(start, end)))
        return gaps


def _gaps_of_all(heard: Sequence[int], period: Period, length: int) -> Iterator[Gap]:
    """The stretches of at least a step in which no node reported."""
    known_until = period.start
    for step in (*heard, period.end + length):
        if step - length - known_until >= length:
            yield Gap(None, Period(known_until, step - length))
        known_until = step


def _node(labels: Labels) -> str:
    return labels.get("instance", "")


def _quoted(text: str) -> str:
    """As a string in a query, which has Go's escapes."""
    return json.dumps(text, ensure_ascii=False)
