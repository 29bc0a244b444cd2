"""The evenly spaced times at which `usage` reads Prometheus, and the queries over them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from nomad_gpu.workflows.usage.prometheus import Labels, Prometheus, Series

_STEPS_A_QUERY = 360  # with 100,000 allocations, within Prometheus's limit on samples


@dataclass(frozen=True)
class Steps:
    """Some evenly spaced times, each a multiple of `length`, as a subquery's are."""

    first: int
    last: int
    length: int

    def batches(self) -> Iterator["Steps"]:
        reach = _STEPS_A_QUERY * self.length
        for first in range(self.first, self.last + 1, reach):
            yield Steps(first, min(first + reach - self.length, self.last), self.length)

    def folded(self, function: str, query: str) -> str:
        """The query for a function such as `sum_over_time` of another's values at these steps."""
        return f"{function}(({query})[{self.last - self.first + self.length}s:{self.length}s])"

    def ask(self, server: Prometheus, folded: str) -> list[tuple[Labels, float]]:
        """A folded query's values, asked between steps as releases differ on a range's start."""
        found = server.at(self.last + 0.5, folded)
        return [(each.metric, each.number) for each in found if math.isfinite(each.number)]

    def fold(self, server: Prometheus, function: str, query: str) -> list[tuple[Labels, float]]:
        return self.ask(server, self.folded(function, query))

    def each(self, server: Prometheus, query: str) -> list[Series]:
        return server.over(self.first, self.last, self.length, query)

    def with_value(self, server: Prometheus, query: str) -> list[int]:
        """The steps at which a query of one series has a value."""
        return [round(time) for series in self.each(server, query) for time in series.times]
