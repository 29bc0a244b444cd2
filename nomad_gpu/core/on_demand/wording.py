"""The sentences in which the planner says what it does for a waiting job, or why it cannot."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from nomad_gpu.core.explain.finding import some
from nomad_gpu.core.on_demand.demand import Demand, fit_of
from nomad_gpu.core.on_demand.memory import Standing
from nomad_gpu.core.on_demand.messages import Model, State
from nomad_gpu.core.on_demand.packing import Search, Step
from nomad_gpu.core.on_demand.sites import CardDraft, NodeDraft
from nomad_gpu.text import timestamp

_MOST_NAMED = 3


def served(demand: Demand, allocations: Sequence[Sequence[Step]]) -> str:
    steps = [step for each in allocations for step in each]
    new = [(card, move) for card, move in steps if move.cost.step]
    text = (
        f"making {_devices(new)}" if new else f"waiting for Nomad to place it on {_devices(steps)}"
    )
    if len(allocations) < demand.queued:
        text += f"; there is no room yet for the other {demand.queued - len(allocations)}"
    return text


def _devices(steps: Sequence[Step]) -> str:
    """Such as `1g.10gb (3) on GPU 0 of gpu-07`."""
    devices = dict.fromkeys((card, move.form, move.region) for card, move in steps)
    counts = Counter(f"{card.model.forms[form]} on {card.name}" for card, form, _ in devices)
    return some((name if n == 1 else f"{n} of {name}" for name, n in counts.items()), _MOST_NAMED)


def keeping_room(steps: Sequence[Step]) -> str:
    cards = some((card.name for card, _ in steps), _MOST_NAMED)
    return f"keeping room on {cards}, where batch work is left to finish"


def backed_off(demand: Demand, standing: Standing) -> str:
    return (
        f"it did not take what was made for it, so nothing more is until "
        f"{timestamp(standing.ignored_until)}; {explain_hint(demand)}"
    )


def explain_hint(demand: Demand) -> str:
    namespace = "" if demand.job.namespace == "default" else f" --namespace {demand.job.namespace}"
    return f"see `nomad-gpu explain {demand.job.id}{namespace}`"


class Reasons:
    """Says why a search found nothing."""

    def __init__(self, nodes: Sequence[NodeDraft]) -> None:
        self._cards: dict[Model, list[CardDraft]] = defaultdict(list)
        self._hindered: dict[Model, list[CardDraft]] = defaultdict(list)
        for card in (card for node in nodes for card in node.cards):
            self._cards[card.model].append(card)
            if card.obstacle or card.report.limit:
                self._hindered[card.model].append(card)

    def why_not(self, search: Search) -> tuple[State, str]:
        demand, requests = search.demand, search.demand.group.requests
        models = [model for model in self._cards if any(fit_of(r, model) for r in requests)]
        if not models:
            return (
                State.UNSUITED,
                f"no on-demand GPU can be made to suit it; {explain_hint(demand)}",
            )
        cards = (card for model in models for card in self._cards[model])
        if all(search.why_excluded(card.node) for card in cards):
            node = self._cards[models[0]][0].node
            why = f"{node.host.name} {search.why_excluded(node)}"
            return State.UNSUITED, f"it cannot run where a GPU would suit it: {why}"
        text = search.refusal or "no GPU that would suit it has room"
        hindered = (card for model in models for card in self._hindered[model])
        if card := next((each for each in hindered if not search.why_excluded(each.node)), None):
            text += f"; {card.name} {card.obstacle or card.report.limit}"
        return State.NO_ROOM, text
