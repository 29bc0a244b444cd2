"""The lists of jobs by which the fleet's views show the allocations that are idle."""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence

from nomad_gpu.cluster.node import Node
from nomad_gpu.core.allocations import with_namespace
from nomad_gpu.text import age


def idle_jobs(nodes: Sequence[Node]) -> str:
    """The jobs that are idle on those nodes, the longest first: `nap (3h), web (1 of 4, 40m)`.

    A job that also has devices or shares on which it is not idle says on how many of them it is.
    """
    by_job = defaultdict(list)
    for holder in (each for node in nodes for some in node.holders.values() for each in some):
        by_job[with_namespace(holder.namespace, holder.job)].append(holder.idle_since)
    found = []
    for job, times in by_job.items():
        if idle := list(filter(None, times)):
            part = f"{len(idle)} of {len(times)}, " if len(idle) < len(times) else ""
            found.append((min(idle), f"{job} ({part}{age(time.time() - min(idle))})"))
    return _first_few([text for _, text in sorted(found)], 6)


def jobs_on(node: Node) -> str:
    """The jobs with the most allocations there. Those with an idle one come first, and say so."""
    idle_devices = Counter(each.id for each in node.idlers)
    counts: Counter[tuple[str, str]] = Counter()
    for each in node.allocations:
        state = "partly idle" if idle_devices[each.id] < len(each.grants_by_device) else "idle"
        counts[each.job, state if idle_devices[each.id] else ""] += 1
    names = []
    for job, state in sorted(counts, key=lambda key: (not key[1], -counts[key])):
        note = state if counts[job, state] == 1 else f"{counts[job, state]} {state}".strip()
        names.append(f"{job} ({note})" if note else job)
    return _first_few(names, 4) or "-"


def _first_few(names: list[str], most: int) -> str:
    rest = [f"{len(names) - most} more"] if len(names) > most else []
    return ", ".join(names[:most] + rest)
