"""Decides which new instances are offered later, so that each reaches the job it was made for.

Nomad picks at random among the devices that suit a job, so a small job may take a large job's
instance and leave it nothing. Such an instance is withheld until the small job has its own. A
device that is made to order needs none of this, since only its own jobs ask for its name.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.planner.card_plans import CardPlan, Turn
from nomad_gpu.cluster.planner.timers import PlannerTimers
from nomad_gpu.cluster.scheduling.choices import Choice
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.shapes import Shape, Use
from nomad_gpu.cluster.scheduling.sized_shares import without_name
from nomad_gpu.core.on_demand.messages import CardModel

_Kind = tuple[CardModel, int]  # a kind of device, by its number in a model


class _Need(NamedTuple):
    """The kinds of device that suit a task group, and the one that is planned for it."""

    would_take: frozenset[_Kind]
    is_getting: _Kind


def withhold_parts(incomplete: Sequence[Ask], draft: Draft, plans: Mapping[Card, CardPlan]) -> None:
    """Holds back what is idle, on which Nomad would start only some parts of a job that needs all.

    A shared device that others use stays on offer, and only loses the job's names.
    """
    types = {str(request.sized) for ask in incomplete for request in ask.group.requests}
    for card, shape in list(draft.shapes.items()) if types else ():
        devices = []
        for device in shape.devices:
            left = device
            for name in (n for n in device.names if n.use is Use.IDLE and n.name.type in types):
                if device.use is Use.IDLE:
                    plans[card].offered_later |= device.region
                else:
                    left = without_name(card.model.kinds[device.kind], left, name)
            devices.append(left)
        if tuple(devices) != shape.devices:
            draft.reshape(card, shape._replace(devices=tuple(devices)))


def withhold_vacated(
    uuids: Collection[str], shapes: Mapping[Card, Shape], plans: Mapping[Card, CardPlan]
) -> None:
    """Notes those devices on their cards, unless this pass has given them to a job."""
    for card, shape in shapes.items() if uuids else ():
        vacated = {(d.start, d.kind) for d in card.report.devices if d.uuid in uuids}
        for device in shape.devices:
            if (device.start, device.kind) in vacated and device.use is not Use.CLAIMED:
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
