"""Picks the held instances that are to be divided once they are free, because the queue is long.

Nomad hands a freed instance to any job that it suits. With a backlog of small jobs that ask for at
least some memory, each large instance would pass from one to the next, and the backlog would grow.
"""

from collections import defaultdict
from collections.abc import Sequence

from nomad_gpu.cluster.planner.sites import CardDraft
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.packing import Search
from nomad_gpu.cluster.scheduling.shapes import Use
from nomad_gpu.core.on_demand.messages import CardModel

_MOST_JOBS = 8  # for one instance; Nomad gives it to one of the first in the queue


def keep_from_smaller(overdue: Sequence[Search], cards: Sequence[CardDraft]) -> None:
    """Notes on each card the jobs, of those that have waited long, that its instances exceed."""
    cards = [card for card in cards if not card.model.renumbers]  # those change only when idle
    models = {card.model for card in cards}
    jobs: dict[tuple[CardModel, int], list[Search]] = defaultdict(list)
    for search in overdue:
        for model in models:
            for kind in _too_large(search, model):
                if len(jobs[model, kind]) < _MOST_JOBS:
                    jobs[model, kind].append(search)
    for card in cards if jobs else ():
        for device in card.shape.devices:
            region = card.shape.places_of(device)
            if device.use is not Use.BATCH or region & card.shape.kept:
                continue
            smaller = [
                search.demand
                for search in jobs.get((card.model, device.kind), ())
                if search.waited >= card.node.report.make_room_after
                if not search.why_excluded(card.node)
            ]
            if smaller:
                card.too_large[region] = smaller


def _too_large(search: Search, model: CardModel) -> list[int]:
    """The unshared forms that a job with one request would take, though less room would do."""
    request, *others = search.demand.group.requests
    fit = None if others else fit_of(request, model)
    if fit is None or fit.make is None:
        return []
    needed = model.kinds[fit.make].profile.size
    return [
        at
        for at, kind in enumerate(model.kinds)
        if fit.groups[at] and kind.ids == 1 and kind.profile.size > needed
    ]
