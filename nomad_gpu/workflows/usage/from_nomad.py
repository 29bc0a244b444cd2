"""GPU-hours for the allocations that Nomad has not yet collected as garbage."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from nomad_gpu.cluster.node import Node
from nomad_gpu.cluster.usage.from_allocations import HardwareSizes, HeldSpan, TimeUsed, hours_of
from nomad_gpu.cluster.usage.hours import (
    Account,
    Period,
    WaitRow,
    capacity_rows,
    usage_rows,
    wait_rows,
)
from nomad_gpu.cluster.usage.waits import Wait, waits_before, waits_in_queue
from nomad_gpu.errors import NomadError
from nomad_gpu.nomad.acl import sees_every_namespace
from nomad_gpu.nomad.cluster import read_held_spans, read_nodes
from nomad_gpu.nomad.http import NomadHttp
from nomad_gpu.nomad.queue import QueueReader
from nomad_gpu.nomad.readings import read_time_used
from nomad_gpu.nomad.transport import KEPT_OPEN
from nomad_gpu.nomad.waits import read_blocked_since
from nomad_gpu.text import plural, timestamp


def read_account(http: NomadHttp, period: Period, by: str, with_waits: bool = True) -> Account:
    nodes, spans = read_nodes(http), read_held_spans(http)
    busy = {each.allocation.node for each in spans if each.ended is None}
    asked = [node for node in nodes if node.id in busy and node.status == "ready"]
    time_used, warnings = _time_used(http, asked)
    hours, guesses = hours_of(spans, period, HardwareSizes(nodes), time_used)
    if not sees_every_namespace(http):
        warnings.append("the token cannot read every namespace, so some may be left out")
    rows, waits = usage_rows(hours, by), None
    try:
        if with_waits:
            waits = waits_before(spans, read_blocked_since(http))
            waits += waits_in_queue(QueueReader(http).read())
    except NomadError as error:
        waits = None
        warnings.append(f"the hours waited are not known: {error}")
    # Nomad knows all that is held now, and nothing from before its oldest allocation or wait.
    beginnings = [each.began for each in spans] + [each.began for each in waits or ()]
    oldest = max(min(beginnings, default=period.end), period.start)
    since, until = Period(oldest, period.end).ends if oldest < period.end else (None, None)
    warnings += guesses
    cards = Counter(card.gpu.name for n in nodes if n.status != "down" for card in n.cards)
    covered = max(period.end - oldest, 0) / 3600
    return Account(
        "nomad",
        *period.ends,
        since,
        until,
        by,
        rows,
        _coverage(spans),
        [],
        warnings,
        capacity_rows({model: count * covered for model, count in cards.items()}, rows),
        None if waits is None else _wait_rows(waits, period),
    )


def _wait_rows(waits: Sequence[Wait], period: Period) -> list[WaitRow]:
    hours: dict[str, float] = defaultdict(float)
    for each in waits:
        hours[each.request] += each.hours_in(period)
    return wait_rows(hours)


def _time_used(http: NomadHttp, nodes: Sequence[Node]) -> tuple[dict[str, TimeUsed], list[str]]:
    """The GPU time of every holder on those nodes, and a warning if some did not answer."""
    found: dict[str, TimeUsed] = {}
    failures = []
    threads = ThreadPoolExecutor(KEPT_OPEN)
    try:
        answers = [(node, threads.submit(read_time_used, http, node.id)) for node in nodes]
        for node, answer in answers:
            try:
                found |= answer.result()
            except NomadError as error:
                failures.append(f"{node.name}: {error}")
    finally:
        threads.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for every node
    if failures:
        return found, [
            f"use is not known on {plural(len(failures), 'node')}, such as {failures[0]}"
        ]
    return found, []


def _coverage(spans: Sequence[HeldSpan]) -> str:
    ends = [each.ended for each in spans if each.ended is not None]
    ended = f"{len(ends)} ended"
    if ends:
        ended += f", the first at {timestamp(min(ends))}"
    return (
        f"This covers only the allocations that Nomad still knows: {len(spans) - len(ends)} "
        f"running and {ended}. It forgets an ended one within hours. Use is known only for running "
        "ones, as their mean since their plugin started. Capacity takes the cards of today to have "
        "been there throughout. A wait is known if it goes on, or ended in one of those "
        "allocations, but not if its job was stopped first. For a full account, give --prometheus."
    )
