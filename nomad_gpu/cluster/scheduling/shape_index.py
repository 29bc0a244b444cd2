"""Files cards by their shapes, so that each different shape is judged only once for a request.

A shape that lacks a sized type serves all the labels of that size alike, so they share a ranking.
"""

import heapq
from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from nomad_gpu.cluster.node import Card
from nomad_gpu.cluster.scheduling.choices import Aim, Cost, best_choice
from nomad_gpu.cluster.scheduling.kinds import Fit, Fits
from nomad_gpu.cluster.scheduling.shapes import Shape
from nomad_gpu.core.sized_types import SizedType, sized_type

_Entry = tuple[Cost, int, dict[Card, None]]  # a shape's cost, number and cards


@dataclass
class _Ranking:
    """The shapes that can serve one kind of request, the cheapest first."""

    seen: int = 0  # how many shapes have been looked at
    entries: list[_Entry] = field(default_factory=list)


class ShapeIndex:
    """Some cards, by their shapes."""

    def __init__(self, shapes: Mapping[Card, Shape]) -> None:
        self._cards: dict[Shape, dict[Card, None]] = {}
        self._shapes: list[Shape] = []  # in the order of their first appearance, which numbers them
        self._with_type: dict[str, list[int]] = defaultdict(list)  # those that have each sized type
        self._rankings: dict[object, _Ranking] = defaultdict(_Ranking)
        for card, shape in shapes.items():
            self.file(card, shape)

    def file(self, card: Card, shape: Shape, before: Shape | None = None) -> None:
        if before:
            del self._cards[before][card]
        if shape not in self._cards:
            self._cards[shape] = {}
            for each in {name.type for name in shape.names}:
                self._with_type[each].append(len(self._shapes))
            self._shapes.append(shape)
        self._cards[shape][card] = None

    def ranked(self, fits: Fits, aim: Aim) -> Iterator[dict[Card, None]]:
        """The cards that could give a request a device, by shape, the cheapest shape first."""
        every = range(len(self._shapes))
        name = next((fit.name for fit in fits.values() if fit), "")
        if not name:
            return (cards for _, _, cards in self._ranking(fits, aim, every) if cards)
        having = set(self._with_type[name])
        anonymous = {model: fit and _anonymous(fit) for model, fit in fits.items()}
        lacking = (e for e in self._ranking(anonymous, aim, every) if e[2] and e[1] not in having)
        both = heapq.merge(self._ranking(fits, aim, self._with_type[name]), lacking)
        return (cards for _, _, cards in both if cards)

    def _ranking(self, fits: Fits, aim: Aim, numbers: Sequence[int]) -> list[_Entry]:
        """The ranking of the shapes with those numbers, which are only ever added to."""
        ranking = self._rankings[tuple(fits.values()), aim]
        for number in numbers[ranking.seen :]:
            shape = self._shapes[number]
            if (fit := fits[shape.model]) and (choice := best_choice(shape, fit, aim)):
                insort(ranking.entries, (choice.cost, number, self._cards[shape]))
        ranking.seen = len(numbers)
        return ranking.entries


def _anonymous(fit: Fit) -> Fit:
    asked = sized_type(fit.name)
    return fit._replace(name=str(SizedType(asked.size, "any")), is_anonymous=True) if asked else fit
