"""The pass: a pure function that turns the last Observed, and what is new, into the next one.

The monitor, the CLI and the property test all use it, so they cannot come to different views.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from nomad_gpu.config import Config
from nomad_gpu.core.allocations import Allocation
from nomad_gpu.core.health.assess import assess, gpus_with_sound_work
from nomad_gpu.core.health.faults import Fault
from nomad_gpu.core.known_gpus import with_silences
from nomad_gpu.core.on_demand.ownership import with_on_demand
from nomad_gpu.core.on_demand.queue_only import with_queue_only
from nomad_gpu.core.records import Intent, LogPosition, Observed
from nomad_gpu.core.sharing.transition import with_config, with_holders, with_names_settled
from nomad_gpu.errors import Problem
from nomad_gpu.model import Event, EventType, Failure, Gpu, Scan


@dataclass(frozen=True)
class News:
    """What has been learnt since the last pass. Whatever is None was not looked at."""

    scan: Scan | None = None
    silences: Sequence[Failure] = ()  # the GPUs that are lost or hung, as known between scans
    events: Sequence[Event] = ()
    kernel_log: LogPosition | None = None  # how far `events` reach in it
    # These two become Observed's `foreign` and `node_problems`.
    foreign: Mapping[str, str] | None = None
    dev_file_problems: Mapping[str, Problem] | None = None
    in_use: Collection[str] = ()  # the new devices that an allocation is known to have
    allocations: Sequence[Allocation] | None = None
    all_visible: bool = False  # whether `allocations` has those of every namespace
    awaits_nomad: bool = False  # it has not answered, but has not been given up on either


@dataclass(frozen=True)
class PassResult:
    """The result of a pass, and what in it is worth writing down."""

    observed: Observed
    raised: Sequence[Fault]
    cleared: Sequence[tuple[Fault, str]]  # with the evidence
    relaid: Sequence[tuple[Gpu, Gpu]]  # the GPUs whose MIG layout changed, before and after


def advance(
    observed: Observed, intent: Intent, news: News, config: Config, now: float
) -> PassResult:
    """Takes in the news. Each step judges by the result of the one before.

    `intent` must be no newer than the latest scan wherever it asks for one (see `needs_new_scan`).
    If nothing has changed, the outcome has the very same Observed.
    """
    # 1. Which GPUs there are, and whether they answer.
    seen = observed.with_scan(news.scan, intent, now) if news.scan else observed
    relaid = _relaid(observed, seen)
    seen = with_on_demand(seen, intent, config)
    if news.silences:
        seen = seen.with_cards(with_silences(seen.cards, news.silences))

    # 2. What stands in a task's way on them.
    if news.foreign is not None:
        seen = replace(seen, foreign=dict(news.foreign))
    if news.dev_file_problems is not None:
        seen = replace(seen, node_problems=dict(news.dev_file_problems))

    # 3. Their faults.
    health = assess(seen, news.events, intent, config, now)
    seen = replace(health.applied_to(seen), kernel_log=news.kernel_log or seen.kernel_log)
    seen = replace(seen, xid_counts=_xid_counts(seen, news.events))
    finishing = gpus_with_sound_work(seen, news.allocations or (), news.all_visible, now)
    seen = replace(seen, finishing=finishing)

    # 4. Who still has them under a grant that is no longer offered.
    seen = with_config(seen, intent, config, now, news.in_use)
    if news.allocations is not None:
        seen = replace(seen, nomad_has_answered=True)
        seen = with_holders(seen, config, news.allocations, news.all_visible, now)
    if not news.awaits_nomad:
        seen = with_names_settled(seen, config, news.allocations or (), news.all_visible, now)

    # 5. What is kept for the jobs that have a label.
    seen = with_queue_only(seen, config, news.allocations or (), news.all_visible)

    return PassResult(observed if seen == observed else seen, health.raised, health.cleared, relaid)


def needs_new_scan(before: Intent, after: Intent) -> bool:
    """Whether an edit is about a layout or the end of a fault, which an older scan would belie."""
    asked_before = (before.layouts, before.changes, before.cleared, before.resets)
    return (after.layouts, after.changes, after.cleared, after.resets) != asked_before


def has_timers(observed: Observed, intent: Intent) -> bool:
    """Whether a pass could soon give another result with no news, so that it should run often."""
    return (
        bool(observed.health.faults or intent.changes)
        or any(card.awaits_mode_change for card in observed.cards)
        or any(history.unregistered_since for history in observed.health.charts.values())
    )


def _xid_counts(observed: Observed, events: Sequence[Event]) -> dict[str, dict[int, int]]:
    """The stored counts with these events' Xids, for the GPUs that are still known."""
    counts = {gpu.uuid: Counter(observed.xid_counts.get(gpu.uuid)) for gpu in observed.gpus}
    for event in events:
        if event.type == EventType.XID and event.gpu in counts and not event.is_repeat:
            counts[event.gpu][event.data] += 1
    return {uuid: dict(of_gpu) for uuid, of_gpu in counts.items() if of_gpu}


def _relaid(before: Observed, after: Observed) -> list[tuple[Gpu, Gpu]]:
    earlier = {gpu.uuid: gpu for gpu in before.gpus if gpu.described and gpu.partitions_known}
    return [
        (earlier[gpu.uuid], gpu)
        for gpu in after.gpus
        if gpu.uuid in earlier and gpu.partitions_known and gpu.layout != earlier[gpu.uuid].layout
    ]
