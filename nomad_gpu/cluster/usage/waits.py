"""The hours for which allocations have waited for GPUs, by what they asked for."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.usage.from_allocations import HeldSpan
from nomad_gpu.cluster.usage.hours import Period
from nomad_gpu.core.sharing.modes import EXCLUSIVE, MEMORY, MIG_TYPE, SHARED
from nomad_gpu.core.sized_types import sized_type

OTHER = "other"  # in place of a type that is none of ours, and of the requests past the limit
MOST_REQUESTS = 64  # that have a series of their own at one time

_USUAL_TYPES = (EXCLUSIVE, MIG_TYPE, SHARED, MEMORY)
_LONGEST_NAME = 60
_WAITING = (Phase.BLOCKED, Phase.PENDING)


class Wait(NamedTuple):
    """Some allocations that have waited together."""

    request: str
    began: float
    ended: float | None = None  # None if they still wait
    allocations: int = 1

    def hours_in(self, period: Period) -> float:
        seconds = min(self.ended or period.end, period.end) - max(self.began, period.start)
        return max(seconds, 0) * self.allocations / 3600


def request_name(counts: Iterable[tuple[str, int]]) -> str:
    """What one allocation asks for, such as `20GB` or `4 gpu`, from each type and its count."""
    wanted: Counter[str] = Counter()
    for kind, count in counts:
        sized = sized_type(kind)
        wanted[sized.size if sized else kind if kind in _USUAL_TYPES else OTHER] += count
    names = (
        kind if count == 1 and sized_type(kind) else f"{count} {kind}"
        for kind, count in sorted(wanted.items())
    )
    name = " + ".join(names)
    return OTHER if OTHER in wanted or len(name) > _LONGEST_NAME else name


def waits_in_queue(asks: Sequence[Ask]) -> list[Wait]:
    """The waits that go on. A retry's delay, or a service that runs until its move, is none."""
    return [
        Wait(request_name((r.parts[1], r.count) for r in a.group.requests), a.since, None, a.count)
        for a in asks
        if a.phase in _WAITING
    ]


def waits_before(spans: Sequence[HeldSpan], blocked_since: Mapping[str, float]) -> list[Wait]:
    """The waits that ended in those allocations. `blocked_since` is by an evaluation's id."""
    return [
        Wait(request_name((grant.type, 1) for grant in span.allocation.grants), since, span.began)
        for span in spans
        if (since := blocked_since.get(span.evaluation))
    ]


def waiting_by_request(asks: Sequence[Ask]) -> dict[str, int]:
    """How many allocations wait now, for each of the commonest requests and for OTHER."""
    counts: Counter[str] = Counter()
    for wait in waits_in_queue(asks):
        counts[wait.request] += wait.allocations
    kept = Counter(dict(counts.most_common(MOST_REQUESTS)))
    # OTHER is there even at 0, so that no wait can be told from no planner.
    return {**kept, OTHER: kept[OTHER] + counts.total() - kept.total()}
