"""Decides which new instances are offered later, so that each reaches the job it was made for.

Nomad picks at random among the devices that suit a job, so a small job may take a large job's
instance and leave it nothing. Such an instance is withheld until the small job has its own. A
device that is made to order needs none of this, since only its own jobs ask for its name.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.planner.card_plans import CardPlan, Turn
from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.scheduling.choices import Choice
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.shapes import Shape, Use
from nomad_gpu.core.on_demand.messages import CardModel

_Kind = tuple[CardModel, int]  # a kind of device, by its number in a model


class _Need(NamedTuple):
    """The kinds of device that suit a task group, and the one that is planned for it."""

    would_take: frozenset[_Kind]
    is_getting: _Kind


def withhold_parts(
    incomplete: Sequence[Ask], shapes: Mapping[Card, Shape], plans: Mapping[Card, CardPlan]
) -> None:
    """Notes the idle devices on which Nomad would start only some parts of a job that needs all."""
    types = {str(request.sized) for ask in incomplete for request in ask.group.requests}
    for card, shape in shapes.items() if types else ():
        for device in shape.devices:
            if device.use is Use.IDLE and any(each.name.type in types for each in device.names):
                plans[card].offered_later |= device.region


def withhold_larger(
    served: Sequence[Turn], plans: Mapping[Card, CardPlan], timers: PlannerTimers
) -> None:
    """Notes on their cards the instances that another of these groups might take."""
    kinds = {(card.model, choice.kind) for each in served for card, choice in each.steps}
    suiting = [_suiting(each.ask, kinds) for each in served]
    # A queue has many groups but few different needs, so they are compared by those.
    rivals: dict[_Need, list[Turn]] = defaultdict(list)
    for each, suits in zip(served, suiting, strict=True):
        if len(suits) > 1 and each.ask.phase is Phase.BLOCKED:
            for kind in {(card.model, choice.kind) for card, choice in each.steps}:
                rivals[_Need(suits, kind)].append(each)
    for each, suits in zip(served, suiting, strict=True):
        if each.served_for >= timers.longest_withheld:
            continue
        for card, choice in each.steps:
            if _is_new_instance(card, choice) and _might_be_taken(card, choice, suits, rivals):
                plans[card].offered_later |= choice.region


def _might_be_taken(
    card: Card,
    choice: Choice,
    suits: frozenset[_Kind],
    rivals: Mapping[_Need, Sequence[Turn]],
) -> bool:
    """Whether a rival could take the instance, and leave a device that is of no use to its job."""
    return any(
        not turn.excluded[card.node]
        for need, turns in rivals.items()
        if (card.model, choice.kind) in need.would_take and need.is_getting not in suits
        for turn in turns
    )


def _suiting(ask: Ask, kinds: set[_Kind]) -> frozenset[_Kind]:
    return frozenset(
        (model, kind)
        for model, kind in kinds
        for request in ask.group.requests
        if not request.sized and (fit := fit_of(request, model)) and fit.groups[kind]
    )


def _is_new_instance(card: Card, choice: Choice) -> bool:
    """Whether it is an unshared and unnamed MIG instance that the servers do not offer yet."""
    kind = card.model.kinds[choice.kind]
    if kind.is_whole or kind.ids > 1 or choice.name:
        return False
    same = [device for device in card.reported_in(choice.region) if device.kind == choice.kind]
    return not any(device.uuid in card.node.on_offer for device in same)
