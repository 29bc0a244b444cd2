"""The rows of the queue, in which the children of one job that wait for the same are folded."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nomad_gpu.core.job_terms import ALL_OR_NOTHING
from nomad_gpu.text import cut_short, plural
from nomad_gpu.workflows.reports.queue import WaitingGroup


@dataclass(frozen=True)
class Sweep:
    """One waiting group, or the same group in several children of one job."""

    groups: Sequence[WaitingGroup]

    @property
    def first(self) -> WaitingGroup:
        return self.groups[0]

    @property
    def job(self) -> str:
        count = len(self.groups)
        return self.first.job if count == 1 else f"{self.first.parent} ({count} jobs)"

    @property
    def positions(self) -> str:
        """The first and the last place, as in `3-58`, with `?` for those that are not known."""
        places = [str(each.position) for each in self.groups if each.position]
        if len(places) < len(self.groups):
            places.append("?")
        return "-".join(dict.fromkeys([places[0], places[-1]]))

    @property
    def queued(self) -> int:
        return sum(each.queued for each in self.groups)

    @property
    def since(self) -> float:
        return min(each.since for each in self.groups)

    @property
    def needs(self) -> str:
        return cut_short(" + ".join(each.in_brief for each in self.first.devices))

    @property
    def status(self) -> str:
        """The status of the first job in each state, after a flag if any is half placed."""
        by_state = defaultdict(list)
        for each in self.groups:
            by_state[each.state].append(each.status)
        if len(by_state) == 1:
            return self._half_placed() + self.first.status
        parts = (f"{plural(len(some), 'job')}: {some[0]}" for some in by_state.values())
        return self._half_placed() + ". ".join(parts)

    def _half_placed(self) -> str:
        half = [each for each in self.groups if each.half_placed]
        if not half:
            return ""
        which = f"{len(half)} of them " if len(self.groups) > 1 else ""
        text = f"{which}HALF PLACED, with {sum(each.running for each in half)} running"
        if half[0].all_or_nothing:
            text += (
                f" in spite of {ALL_OR_NOTHING}, so those hold GPUs in vain until the rest start"
            )
        return f"{text}; "


def count_jobs(waiting: Iterable[WaitingGroup]) -> int:
    return len({(each.namespace, each.job) for each in waiting})


def folded(waiting: Sequence[WaitingGroup]) -> list[Sweep]:
    """The rows for those groups, in their order."""
    sweeps = defaultdict(list)
    for each in waiting:
        job = (each.parent, None) if each.parent else (None, each.job)
        needs = tuple((d.name, d.count, *d.constraints) for d in each.devices)
        sweeps[each.namespace, job, each.group, each.priority, needs].append(each)
    return list(map(Sweep, sweeps.values()))
