"""How the views mark an allocation that holds a device and does nothing with it."""

import time
from collections.abc import Iterator, Sequence

from rich.text import Text

from nomad_gpu.cli.views.output import wrapped
from nomad_gpu.cli.views.plan import allocation_as_json
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.fleet.cards import FleetNode
from nomad_gpu.text import age, plural, timestamp

_MOST_JOBS = 6


def idle_mark(since: float) -> str:
    return f"IDLE {age(time.time() - since)}"


def idle_as_json(since: float | None) -> dict[str, object]:
    return {"idle": since is not None, "idle_since": None if since is None else timestamp(since)}


def idle_jobs(idlers: Sequence[tuple[Allocation, int]]) -> str:
    """The jobs of those allocations, the longest idle first, such as `notebook (3h), web (40m)`."""
    oldest: dict[str, int] = {}
    for allocation, since in sorted(idlers, key=lambda each: each[1]):
        namespace = "" if allocation.namespace == "default" else f"{allocation.namespace}/"
        oldest.setdefault(f"{namespace}{allocation.job}", since)
    names = [f"{job} ({age(time.time() - since)})" for job, since in oldest.items()]
    if len(names) > _MOST_JOBS:
        names[_MOST_JOBS:] = [f"{len(names) - _MOST_JOBS} more"]
    return ", ".join(names)


def idle_in_fleet(nodes: Sequence[FleetNode]) -> Iterator[Text]:
    """A sentence about the idle allocations of those nodes, if there are any."""
    idlers = [(each.allocation, each.since) for node in nodes for each in node.idlers]
    if idlers:
        count = plural(len({allocation.id for allocation, _ in idlers}), "idle allocation")
        text = f"USED includes {count}: {idle_jobs(idlers)}. `nomad-gpu nodes` says where."
        yield from (Text(line, "yellow") for line in wrapped(text, 0))


def idlers_as_json(node: FleetNode) -> list[dict[str, object]]:
    return [
        allocation_as_json(each.allocation)
        | {"device_uuid": each.device, "idle_since": timestamp(each.since)}
        for each in node.idlers
    ]
