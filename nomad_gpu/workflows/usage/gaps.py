"""The gaps in what Prometheus has kept: the times at which a node did not report its allocations.

A step for which a node has no fresh sample is a gap, although Prometheus would carry the last
sample on for five minutes.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median

from nomad_gpu.cluster.usage.hours import Gap, Period, gap
from nomad_gpu.workflows.usage.prometheus import NODES, Labels, Prometheus, quoted
from nomad_gpu.workflows.usage.sparse_scrapes import SparseScrapes
from nomad_gpu.workflows.usage.steps import Steps

LOOKBACK = 300.0  # for how long Prometheus carries a sample on
_COUNTS_GPUS = "nomad_gpu_idle_after_seconds"  # only on a node whose release counts GPU-hours
_MISSED_SCRAPES = 2.5  # after which a sample is too old
_MOST_NAMED = 50  # nodes in one query, which has to fit in a URL


class GapFinder:
    """The record of when each node reported, to which one batch of steps after another is added."""

    def __init__(
        self, server: Prometheus, known: Sequence[Labels], sparse: SparseScrapes, length: int
    ) -> None:
        self._server, self._sparse, self._length = server, sparse, length
        self._heard: list[int] = []  # the steps at which any node reported
        self._oldest = LOOKBACK  # the age up to which a sample is fresh
        self._stale_until = 0.0  # after a gap, Prometheus may carry old samples on until then
        self._nodes = set(map(node_of, known))
        self._scrape_jobs = sorted({labels.get("job", "") for labels in known})
        self._missed: dict[str, list[Period]] = defaultdict(list)  # while another node reported
        self._scraped: dict[str, Period] = {}  # from its first step as a target to its last

    def add(self, steps: Steps) -> None:
        self._learn_scrape_interval(steps)
        if self._add_silences(steps):
            self._stale_until = steps.last + LOOKBACK
        self._add_targets(steps)

    def gaps(self, period: Period, names: Mapping[str, str]) -> list[Gap]:
        return [*_gaps_of_all(self._heard, period, self._length), *self._gaps_of_nodes(names)]

    def may_be_stale(self, steps: Steps) -> bool:
        """Whether Prometheus may carry old samples on into the batch that was last added."""
        return steps.first <= self._stale_until

    def fresh(self, metric: str) -> str:
        """The query for a metric without the samples that are too old."""
        recent = f"{metric} and last_over_time({metric}[{math.ceil(self._oldest * 1000)}ms])"
        return self._sparse.held_over(metric, recent)

    def _learn_scrape_interval(self, steps: Steps) -> None:
        """Learns from the latest samples how old a fresh one can be. With none, it stays."""
        found = self._server.at(steps.last, f"{NODES}[15m]")
        spacings = [[b - a for a, b in pairwise(series.times)] for series in found]
        if longest := max((median(each) for each in spacings if each), default=0):
            self._oldest = longest * _MISSED_SCRAPES

    def _reporting(self, nodes: Sequence[str] = ()) -> str:
        """The query for the nodes, of those or of all, that report all their allocations."""
        metric = NODES
        if 0 < len(nodes) <= _MOST_NAMED:
            metric += f"{{instance=~{quoted('|'.join(map(re.escape, nodes)))}}}"
        counts_gpus = self._sparse.held_over(_COUNTS_GPUS)
        is_usable = f"{self.fresh(metric)} == 1 and on (job, instance) {counts_gpus}"
        return f"max by (instance) ({is_usable})"

    def _add_silences(self, steps: Steps) -> bool:
        """Notes when each node did not report, and returns whether reports began or ended."""
        heard = steps.with_value(self._server, f"count({self._reporting()})")
        self._heard += heard
        found = steps.fold(self._server, "count_over_time", self._reporting())
        counts = {node_of(labels): count for labels, count in found}
        reported: dict[str, set[int]] = {}
        # Only a node that reported at some of the steps has to be asked at which.
        if patchy := [node for node, count in counts.items() if count < len(heard)]:
            for series in steps.each(self._server, self._reporting(patchy)):
                reported[node_of(series.metric)] = set(map(round, series.times))
        for node in (each for each in self._nodes if counts.get(each, 0) < len(heard)):
            missed = self._missed[node]
            for step in (each for each in heard if each not in reported.get(node, ())):
                goes_on = missed and missed[-1].end == step - steps.length
                missed.append(Period(missed.pop().start if goes_on else step - steps.length, step))
        return bool(patchy) or len(heard) <= (steps.last - steps.first) // steps.length

    def _add_targets(self, steps: Steps) -> None:
        """Notes when each node was a target. Prometheus has `up` whether it answers or not."""
        targets = " or ".join([NODES, *(f"up{{job={quoted(job)}}}" for job in self._scrape_jobs)])
        times = f"0 * max by (instance) ({targets}) + time()"
        ends = [steps.fold(self._server, f"{which}_over_time", times) for which in ("min", "max")]
        for labels, time in ends[0] + ends[1]:
            if (node := node_of(labels)) in self._nodes:
                known = self._scraped.get(node, Period(time, time))
                self._scraped[node] = Period(min(known.start, time), max(known.end, time))

    def _gaps_of_nodes(self, names: Mapping[str, str]) -> list[Gap]:
        """When a node did not report, between its first and its last time as a target."""
        gaps = []
        for node, scraped in sorted(self._scraped.items()):
            for missed in self._missed[node]:
                start = max(missed.start, scraped.start - self._length)
                if start < (end := min(missed.end, scraped.end)):
                    gaps.append(gap(node, start, end, names.get(node)))
        return gaps


def _gaps_of_all(heard: Sequence[int], period: Period, length: int) -> Iterator[Gap]:
    """The stretches of at least a step in which no node reported."""
    known_until = period.start
    for step in (*heard, period.end + length):
        if step - length - known_until >= length:
            yield gap(None, known_until, step - length)
        known_until = step


def node_of(labels: Labels) -> str:
    return labels.get("instance", "")
