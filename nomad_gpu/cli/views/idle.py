"""The marks and lists by which the views show allocations that hold a device and are idle."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from rich.text import Text

from nomad_gpu.cli.views.output import wrapped
from nomad_gpu.cli.views.plan import allocation_as_json
from nomad_gpu.cluster.node import Node
from nomad_gpu.core.allocations import Allocation, with_namespace
from nomad_gpu.text import age, timestamp

_MOST_JOBS = 6


def idle_mark(since: float) -> str:
    return f"IDLE {age(time.time() - since)}"


def idle_as_json(since: float | None) -> dict[str, object]:
    return {"idle": since is not None, "idle_since": None if since is None else timestamp(since)}


def idle_jobs(nodes: Sequence[Node]) -> str:
    """The jobs that are idle on those nodes, the longest first: `nap (3h), web (1 of 4, 40m)`.

    A job that also has devices or shares on which it is not idle says on how many of them it is.
    """
    since = defaultdict(list)
    for idler in sorted((each for node in nodes for each in node.idlers), key=lambda i: i.since):
        since[_job_of(idler.allocation)].append(idler.since)
    held: Counter[str] = Counter()
    for allocation in (each for node in nodes if since for each in node.allocations):
        held[_job_of(allocation)] += len(allocation.grants_by_device)
    names = []
    for job, times in since.items():
        part = f"{len(times)} of {held[job]}, " if len(times) < held[job] else ""
        names.append(f"{job} ({part}{age(time.time() - times[0])})")
    if len(names) > _MOST_JOBS:
        names[_MOST_JOBS:] = [f"{len(names) - _MOST_JOBS} more"]
    return ", ".join(names)


def _job_of(allocation: Allocation) -> str:
    return with_namespace(allocation.namespace, allocation.job)


def idle_in_fleet(nodes: Sequence[Node]) -> Iterator[Text]:
    """A sentence about the idle holders on those nodes, if there are any."""
    if jobs := idle_jobs(nodes):
        text = f"USED includes what these jobs hold idle: {jobs}. `nomad-gpu nodes` says where."
        yield from (Text(line, "yellow") for line in wrapped(text, 0))


def idlers_as_json(node: Node) -> list[dict[str, object]]:
    return [
        allocation_as_json(each.allocation)
        | {"device_uuid": each.device, "idle_since": timestamp(each.since)}
        for each in node.idlers
    ]
