"""Turns a card's planned shape into its order, and gives back what has long been idle."""

from collections.abc import Mapping

from nomad_gpu.cluster.planner.sites import CardDraft
from nomad_gpu.cluster.scheduling.forms import Demand
from nomad_gpu.cluster.scheduling.shapes import Part, Use, new_part
from nomad_gpu.core.on_demand.messages import CardOrder, Kept, Model, Piece

IDLE_FOR = 20.0  # before a device is given back; the next job of a series usually comes sooner
_MOST_JOBS_NAMED = 16

_ByForm = Mapping[tuple[Model, int], Demand]


def idle_pieces(card: CardDraft) -> list[Piece]:
    """Those that nobody holds, and that no job is waiting for."""
    busy = {(part.start, part.form) for part in card.shape.parts if part.use is not Use.IDLE}
    return [piece for piece in card.report.pieces if (piece.start, piece.form) not in busy]


def order_for(
    card: CardDraft, idle_since: Mapping[Piece, float], last_served: _ByForm, now: float
) -> CardOrder:
    pieces = {(piece.start, piece.form): piece for piece in card.report.pieces}
    expired = [
        part
        for part in card.shape.parts
        if part.use is Use.IDLE and not card.shape.places_of(part) & card.shape.kept
        if now >= idle_since[pieces[part.start, part.form]] + IDLE_FOR
    ]
    # A device that is planned where the very same one is, is that one.
    wanted = {(part.start, part.form): part for part in _without(card, expired)}
    is_change = wanted.keys() != pieces.keys()
    return CardOrder(
        remove=tuple(piece for place, piece in pieces.items() if place not in wanted),
        make=tuple(Piece(form, start) for start, form in wanted if (start, form) not in pieces),
        withhold=tuple(
            pieces.get((start, form), Piece(form, start))
            for (start, form), part in wanted.items()
            if card.shape.places_of(part) & card.offered_later
        ),
        made_for=tuple(card.made_for)[:_MOST_JOBS_NAMED] if is_change else (),
        room_for=card.room_for,
        keep=_rooms(card, last_served),
    )


def _rooms(card: CardDraft, last_served: _ByForm) -> tuple[Kept, ...]:
    """The devices from which newcomers are to be turned away."""

    def uuids(region: int) -> tuple[str, ...]:
        return tuple(piece.uuid for piece in card.pieces_in(region))

    rooms = [Kept(d.name, d.priority, d.job_index, uuids(move.region)) for d, move in card.kept]
    for demand, move in card.ready:
        # Jobs that are getting the same kind of device may as well have each other's.
        last = last_served[card.model, move.form]
        rooms.append(Kept(demand.name, last.priority, last.job_index, uuids(move.region), True))
    for region, smaller in card.too_large.items():
        first, indexes = smaller[0], tuple(demand.job_index for demand in smaller)
        rooms.append(
            Kept(first.name, first.priority, first.job_index, uuids(region), False, indexes)
        )
    return tuple(dict.fromkeys(room for room in rooms if room.devices))


def _without(card: CardDraft, expired: list[Part]) -> list[Part]:
    """The card's parts once those that have been idle for long enough are given back."""
    shape, forms = card.shape, card.model.forms
    if len(expired) == len(shape.parts) and not shape.kept:
        for at, form in enumerate(forms):
            if form.is_whole and form.can_be_made:
                return [new_part(card.model, at, 0)]
    parts = []
    for part in shape.parts:
        form = forms[part.form]
        if part in expired and form.is_shared_on_demand and form.twin is not None:
            parts.append(new_part(card.model, form.twin, part.start))
        else:  # an instance stays for the next job of its size
            parts.append(part)
    return parts
