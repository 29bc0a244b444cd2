"""GPU-hours from the plugin's metrics, as a Prometheus server has kept them.

The period is cut into steps, and what is held at a step counts for its length. That needs no
recording rule.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nomad_gpu.cluster.usage.hours import (
    Account,
    Hours,
    Period,
    capacity_rows,
    summed,
    usage_rows,
    wait_rows,
)
from nomad_gpu.errors import RefusedError
from nomad_gpu.text import span, timestamp
from nomad_gpu.workflows.usage.gaps import LOOKBACK, GapFinder, node_of
from nomad_gpu.workflows.usage.prometheus import NODES, Prometheus
from nomad_gpu.workflows.usage.sparse_scrapes import SparseScrapes, find_sparse_scrapes
from nomad_gpu.workflows.usage.steps import Steps

_HELD, _USED = "nomad_gpu_allocation_gpus", "nomad_gpu_allocation_used_gpus"
_CARDS, _WAITING = "nomad_gpu_healthy", "nomad_gpu_waiting_by_request"
_STEPS_WANTED = 3600
_LONGEST_STEP, _LONGEST_IN_A_LARGE_FLEET = 60, 300  # the work grows with steps times allocations
_LARGE_FLEET = 20  # nodes
_SURVEY_STEP = 600
_MONTH = 31 * 86400


def read_account(server: Prometheus, period: Period, by: str) -> Account:
    # A node that has been down for weeks is still one of ours.
    known = server.labels_of(NODES, period.start - _MONTH, period.end)
    is_large = len(set(map(node_of, known))) > _LARGE_FLEET
    sparse = find_sparse_scrapes(server, {labels.get("job", "") for labels in known}, period)
    steps = _steps_with_data(
        server, period, sparse, _LONGEST_IN_A_LARGE_FLEET if is_large else _LONGEST_STEP
    )
    finder = GapFinder(server, known, sparse, steps.length)
    reported: list[int] = []  # the first and the last step of each batch at which any node did
    hours: list[Hours] = []
    capacity: dict[str, float] = defaultdict(float)
    waited: dict[str, float] = defaultdict(float)
    for batch in steps.batches():
        finder.add(batch)
        hours = summed([*hours, *_hours_in(server, batch, finder, sparse)], by_job=True)
        # A card can be scraped twice, and two nodes can each be the planner for a moment.
        cards = f"count by (model) (max by (model, gpu_uuid) ({finder.fresh(_CARDS)}))"
        _add_hours(capacity, "model", server, batch, cards)
        _add_hours(waited, "request", server, batch, f"max by (request) ({finder.fresh(_WAITING)})")
        found = batch.with_value(server, f"count({finder.fresh(NODES)})")
        reported += found[:1] + found[-1:]
    coverage = (
        f"This is from {server.address}, in steps of {span(steps.length)}. "
        "What went unreported in a gap is in no row. Waits are counted only while a planner of "
        "this release runs, which needs an on-demand GPU."
    )
    rows, gaps = usage_rows(hours, by), finder.gaps(period, _node_names(server, period))
    since, until = _covered(period, reported, steps.length).ends if reported else (None, None)
    knows_waits = bool(server.labels_of(_WAITING, period.start, period.end))
    return Account(
        "prometheus",
        *period.ends,
        since,
        until,
        by,
        rows,
        coverage,
        gaps,
        list(server.warnings),
        capacity_rows(capacity, rows),
        wait_rows(waited) if knows_waits else None,
    )


def _add_hours(
    hours: dict[str, float], label: str, server: Prometheus, steps: Steps, query: str
) -> None:
    """Adds a query's values over those steps to the hours of each value of its one label."""
    for labels, total in steps.fold(server, "sum_over_time", query):
        hours[labels.get(label, "")] += total * steps.length / 3600


def _node_names(server: Prometheus, period: Period) -> dict[str, str]:
    """Each node's name in Nomad, by its `instance` label. One that had several is left out."""
    names = defaultdict(set)
    for labels in server.labels_of("nomad_gpu_node_info", period.start - _MONTH, period.end):
        names[node_of(labels)].add(labels.get("nomad_node", ""))
    return {node: each.pop() for node, each in names.items() if len(each) == 1}


def _covered(period: Period, reported: Sequence[int], length: int) -> Period:
    """The part of the period from the first report to the last. Less than a step is no loss."""
    start, end = reported[0] - length, reported[-1]
    return Period(max(start, period.start), end if end + length <= period.end else period.end)


def _steps_with_data(
    server: Prometheus, period: Period, sparse: SparseScrapes, longest: int
) -> Steps:
    """The steps over the part of the period that has data. They are finer if that is short."""
    first = (math.floor(period.start / _SURVEY_STEP) + 1) * _SURVEY_STEP
    survey = Steps(
        first, max(first, math.ceil(period.end / _SURVEY_STEP) * _SURVEY_STEP), _SURVEY_STEP
    )
    query = f"count(last_over_time({NODES}[{_SURVEY_STEP + sparse.longest}s]))"
    heard = [time for batch in survey.batches() for time in batch.with_value(server, query)]
    if not heard:
        raise RefusedError(
            f"{server.address} has no metrics of nomad-gpu from {timestamp(period.start)} to "
            f"{timestamp(period.end)}",
            fix="check the dates and its retention, and that it scrapes the nodes' metrics_address",
        )
    start = max(heard[0] - _SURVEY_STEP, period.start)
    end = min(heard[-1] + LOOKBACK, period.end)
    length = min(max(math.ceil((end - start) / _STEPS_WANTED), 1), longest)
    # Each step stands for the time before it, so two periods that meet count none twice.
    return Steps(
        (math.floor(start / length) + 1) * length, math.floor(end / length) * length, length
    )


def _hours_in(
    server: Prometheus, steps: Steps, finder: GapFinder, sparse: SparseScrapes
) -> Iterator[Hours]:
    """The hours of one batch. Held, measured and used each come in a row of their own."""
    held, used = sparse.held_over(_HELD), sparse.held_over(_USED)
    if finder.may_be_stale(steps):  # this doubles the server's work
        held, used = finder.fresh(_HELD), finder.fresh(_USED)
    queries = {"held": held, "measured": f"{held} and {sparse.held_over(_USED)}", "used": used}
    for name, query in queries.items():
        # A device's index can change, and a node can be scraped twice, as by a pair of servers.
        each = f"sum without (gpu, device) ({steps.folded('sum_over_time', query)})"
        once = f"max by (namespace, job_id, model, alloc_id, uuid) ({each})"
        for labels, total in steps.ask(server, f"sum by (namespace, job_id, model) ({once})"):
            names = (labels.get(key, "") for key in ("namespace", "job_id", "model"))
            namespace, job, model = names
            yield Hours(namespace, job, model, **{name: total * steps.length / 3600})
