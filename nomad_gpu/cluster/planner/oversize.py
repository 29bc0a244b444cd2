"""Picks the held instances that are to be divided once they are free, because the queue is long.

Nomad hands a freed instance to any job that it suits. With a backlog of small jobs that ask for at
least some memory, each large instance would pass from one to the next, and the backlog would grow.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from nomad_gpu.cluster.job import Ask
from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.planner.card_plans import CardPlan, Turn
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.shapes import Shape, Use
from nomad_gpu.core.on_demand.messages import CardModel

_MOST_JOBS = 8  # for one instance; Nomad gives it to one of the first in the queue


def keep_from_smaller(
    overdue: Sequence[Turn],
    shapes: Mapping[Card, Shape],
    plans: Mapping[Card, CardPlan],
    now: float,
) -> None:
    """Notes on each card the jobs, of those that have waited long, that its instances exceed."""
    # A card that renumbers its instances changes only when all of them are idle.
    models = {card.model for card in shapes if not card.model.renumbers}
    turns: dict[tuple[CardModel, int], list[Turn]] = defaultdict(list)
    for turn in overdue:
        for model in models:
            for kind in _too_large(turn.ask, model):
                if len(turns[model, kind]) < _MOST_JOBS:
                    turns[model, kind].append(turn)
    for card, shape in shapes.items() if turns else ():
        for device in shape.devices:
            region, report = device.region, card.node.report
            if device.use is not Use.BATCH or device.names or region & shape.kept or not report:
                continue
            smaller = [
                turn.ask.job
                for turn in turns.get((card.model, device.kind), ())
                if now - turn.ask.since >= report.make_room_after and not turn.excluded[card.node]
            ]
            if smaller:
                plans[card].too_large[region] = smaller


def _too_large(ask: Ask, model: CardModel) -> list[int]:
    """The unshared kinds that a job with one request would take, though less room would do."""
    request, *others = ask.group.requests
    fit = None if others or request.sized else fit_of(request, model)
    if fit is None or fit.make is None:
        return []
    needed = model.kinds[fit.make].profile.size
    return [
        at
        for at, kind in enumerate(model.kinds)
        if fit.groups[at] and kind.ids == 1 and kind.profile.size > needed
    ]
