"""Decides which new instances are offered later, so that each reaches the job it was made for.

Nomad picks at random among the devices that suit a job, so a small job may take a large job's
instance and leave it nothing. Such an instance is withheld until the small job has its own.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nomad_gpu.cluster.planner.sites import CardDraft
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.packing import Search, Step
from nomad_gpu.cluster.scheduling.shapes import Choice
from nomad_gpu.core.on_demand.messages import CardModel

_LONGEST_WITHHELD = 60.0  # from when an instance was planned, however many small jobs keep coming

_Kind = tuple[CardModel, int]  # a form of a model


class _Need(NamedTuple):
    """The kinds of device that suit a task group, and the one that is planned for it."""

    would_take: frozenset[_Kind]
    is_getting: _Kind


class Served(NamedTuple):
    """A task group that is getting devices in this pass."""

    search: Search
    steps: Sequence[Step]
    for_seconds: float


def withhold_larger(served: Sequence[Served], timers: PlannerTimers) -> None:
    """Notes on their cards the instances that another of these groups might take."""
    kinds = {(card.model, choice.kind) for each in served for card, choice in each.steps}
    suiting = [_suiting(each.search, kinds) for each in served]
    # A queue has many groups but few different needs, so they are compared by those.
    rivals: dict[_Need, list[Search]] = defaultdict(list)
    for each, suits in zip(served, suiting, strict=True):
        demand = each.search.demand
        if len(suits) > 1 and demand.queued > demand.retries:
            for kind in {(card.model, choice.kind) for card, choice in each.steps}:
                rivals[_Need(suits, kind)].append(each.search)
    for each, suits in zip(served, suiting, strict=True):
        if each.for_seconds >= timers.longest_withheld:
            continue
        for card, choice in each.steps:
            if _is_new_instance(card, choice) and _might_be_taken(card, choice, suits, rivals):
                card.offered_later |= choice.region


def _might_be_taken(
    card: CardDraft,
    choice: Choice,
    suits: frozenset[_Kind],
    rivals: Mapping[_Need, Sequence[Search]],
) -> bool:
    """Whether a rival could take the instance, and leave a device that is of no use to its job."""
    return any(
        not search.why_excluded(card.node)
        for need, searches in rivals.items()
        if (card.model, choice.kind) in need.would_take and need.is_getting not in suits
        for search in searches
    )


def _suiting(search: Search, kinds: set[_Kind]) -> frozenset[_Kind]:
    return frozenset(
        (model, kind)
        for model, kind in kinds
        for request in search.demand.group.requests
        if (fit := fit_of(request, model)) and fit.groups[kind]
    )


def _is_new_instance(card: CardDraft, choice: Choice) -> bool:
    """Whether it is an unshared MIG instance that the servers do not offer yet."""
    kind = card.model.kinds[choice.kind]
    if kind.is_whole or kind.ids > 1:
        return False
    same = [device for device in card.devices_in(choice.region) if device.kind == choice.kind]
    return not any(device.uuid in card.node.offered for device in same)
