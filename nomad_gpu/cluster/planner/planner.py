"""The planner: a pure function from the cluster and its waiting jobs to an order for each card.

Every pass plans afresh from the cards as they are, so it needs no answer to its earlier orders.
It can only rearrange what is idle, and a node checks that again before it acts.

1. Task groups are taken in order: by default by priority, and then by age.
2. Each allocation claims a device that is there, or has one made where that costs least: on a
   model that it prefers, with little waste, sparing scarce models, and using the least room.
3. For one that finds no room and has waited long, batch work is left to run out in one place.
4. A new instance that a smaller job might take is offered once that job has its own.
5. While the queue is long, large instances are kept from the jobs that need less.
6. What has been idle for a while is given back.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.cluster.job import Ask, Job, Phase
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.cluster.planner import wording
from nomad_gpu.cluster.planner.card_plans import CardPlan, Turn
from nomad_gpu.cluster.planner.memory import PlannerMemory, WaitRecord
from nomad_gpu.cluster.planner.order import by_priority_and_age
from nomad_gpu.cluster.planner.oversize import keep_from_smaller
from nomad_gpu.cluster.planner.staging import withhold_larger
from nomad_gpu.cluster.planner.tidying import idle_devices, order_for
from nomad_gpu.cluster.planner.timers import USUAL_TIMERS, PlannerTimers
from nomad_gpu.cluster.planner.updates import with_replaced
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.cluster.scheduling.packing import Step
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.core.on_demand.messages import (
    FORMAT,
    CardModel,
    CardOrder,
    Note,
    Orders,
    RoomRequest,
    State,
)

_CARDS_FOR_EACH_KEPT = 4  # of one make; small jobs go on in the other three
_MOST_SIZES = 64  # different ones in a pass, since each has every shape of card judged again
_NO_ORDER, _NO_PLAN = CardOrder(), CardPlan()
_NOTHING_KNOWN = Running()
_UNRESPONSIVE = "is on a node that does not follow orders; run `nomad-gpu doctor` there"


@dataclass(frozen=True)
class Plan:
    """The result of a pass."""

    orders: dict[str, Orders] = field(default_factory=dict)  # by node id, for those that have any
    notes: list[Note] = field(default_factory=list)  # for the groups that wait, in their order
    memory: PlannerMemory = field(default_factory=PlannerMemory)


def plan(
    nodes: Sequence[Node],
    asks: Sequence[Ask],
    memory: PlannerMemory,
    now: float,
    timers: PlannerTimers = USUAL_TIMERS,
    teams: Mapping[str, Team] = {},
    running: Running = _NOTHING_KNOWN,
    requests: Sequence[RoomRequest] = (),
) -> Plan:
    """The plan of one pass. `now` is by the clock that has dated the asks."""
    left_alone = {node.id: _UNRESPONSIVE for node in nodes if memory.is_unresponsive(node, now)}
    waiting = (request for ask in asks for request in ask.group.requests)
    draft = Draft(nodes, memory.kept, left_alone, waiting)
    queue, notes = _Pass(draft, now, timers), []
    waits = {ask.key: memory.wait_of(ask) for ask in asks}
    for ask in by_priority_and_age(
        [replace(a, since=waits[a.key].since) for a in with_replaced(asks, nodes)]
    ):
        note, waits[ask.key] = queue.serve(ask, waits[ask.key])
        if ask.phase is not Phase.MOVING:
            notes.append(note)
    withhold_larger(queue.served, queue.plans, timers)
    keep_from_smaller(queue.overdue, draft.shapes, queue.plans, now)

    idle_since, expired = idle_devices(draft, memory.idle_since, now, timers)
    by_node: dict[str, Orders] = {}
    for card, shape in draft.shapes.items():
        order = order_for(card, shape, queue.plans.get(card, _NO_PLAN), expired, queue.last_served)
        if order != _NO_ORDER and card.node.report:
            blank = Orders(FORMAT, card.node.report.edition, {})
            by_node.setdefault(card.node.id, blank).cards[card.gpu.uuid] = order
    kept = {card.gpu.uuid: shape.kept for card, shape in draft.shapes.items() if shape.kept}
    memory = replace(memory, waits=waits, idle_since=idle_since, kept=kept)
    return Plan(by_node, notes, memory.after_orders(nodes, by_node, now, timers))


class _Pass:
    """Serves the waiting task groups, one after another."""

    def __init__(self, draft: Draft, now: float, timers: PlannerTimers) -> None:
        self.plans: dict[Card, CardPlan] = defaultdict(CardPlan)
        self.served: list[Turn] = []
        self.overdue: list[Turn] = []  # of the groups that have long found no room
        # For each kind of device of a model, the job that is furthest back of those getting one.
        self.last_served: dict[tuple[CardModel, int], Job] = {}
        self._draft, self._now, self._timers = draft, now, timers
        self._reasons = wording.Reasons(draft)
        self._sizes: set[str] = set()  # those that have had a turn
        self._models = {card.model for card in draft.shapes}
        makes = Counter(card.model.name for card in draft.shapes)
        self._to_keep = {name: max(1, n // _CARDS_FOR_EACH_KEPT) for name, n in makes.items()}
        delays = (node.report.make_room_after for node in draft.nodes if node.report)
        self._soonest_room = min(delays, default=0.0)

    def serve(self, ask: Ask, wait: WaitRecord) -> tuple[Note, WaitRecord]:
        """Gives a task group its turn. Returns what is done for it, and its record after that."""

        def note(state: State, text: str, served: int = 0, fix: str = "") -> Note:
            return Note(*ask.key, ask.count, ask.since, state, text, served, fix)

        if self._now < wait.ignored_until:
            return note(State.BACKED_OFF, wording.backed_off(wait)), wait
        if not self._admits(ask):
            return note(State.NO_ROOM, wording.too_many_sizes(_MOST_SIZES)), wait
        served, refusal = self._draft.place(ask)
        steps = [step for placement in served for step in placement.steps]
        self._note_served(ask.job, steps, wait.had_room_kept)
        could_start = bool(served) and ask.phase is Phase.BLOCKED
        is_offered = could_start and any(placement.is_on_offer for placement in served)
        is_offered &= not ask.has_lost_a_race  # it has not refused, and is yet to be asked again
        wait = wait.after_pass(could_start, is_offered, self._now, self._timers)
        if self._now < wait.ignored_until and not served:
            return note(State.BACKED_OFF, wording.backed_off(wait)), wait
        began = ask.since if ask.phase is Phase.MOVING else wait.served_at
        seconds = 0.0 if began is None else self._now - began
        turn, kept = Turn(ask, self._draft.exclusions(ask), steps, seconds), []
        is_due = ask.phase in (Phase.BLOCKED, Phase.RETRYING)
        if refusal and is_due and self._now - ask.since >= self._soonest_room:
            self.overdue.append(turn)
            kept = self._keep_room(ask, len(served))
        if kept and self._now >= wait.ignored_until:
            wait = replace(wait, had_room_kept=True)
        if served:
            self.served.append(turn)
            return note(State.MAKING, wording.served(ask, served), len(served)), wait
        if kept:
            return note(State.KEEPING_ROOM, wording.keeping_room(kept)), wait
        state, problem = self._reasons.why_not(ask, refusal)
        return note(state, problem.cause, fix=problem.fix), wait

    def _admits(self, ask: Ask) -> bool:
        """Whether the ask's sizes are within the limit. One that no card suits is not counted."""
        requests = (r for r in ask.group.requests if any(fit_of(r, m) for m in self._models))
        sizes = self._sizes | {each.sized.size for each in requests if each.sized}
        if len(sizes) <= _MOST_SIZES:
            self._sizes = sizes
        return len(sizes) <= _MOST_SIZES

    def _note_served(self, job: Job, steps: Sequence[Step], had_room_kept: bool) -> None:
        for card, choice in steps:
            if choice.cost.step:
                self.plans[card].made_for[job.name] = None
            if had_room_kept:
                self.plans[card].ready.append((job, choice))
            kind = card.model, choice.kind
            both = self.last_served.get(kind, job), job
            self.last_served[kind] = max(both, key=lambda each: (-each.priority, each.index))

    def _keep_room(self, ask: Ask, served: int) -> list[Step]:
        """Keeps room for the allocations after those that were served. Returns where."""
        kept: list[Step] = []
        for number in range(served, ask.count):
            barred = {name for name, left in self._to_keep.items() if left <= 0}
            if len(barred) == len(self._to_keep):
                break
            one = replace(ask, replaces=ask.replaces[number:])
            if not (placement := self._draft.keep_room(one, self._now - ask.since, barred)):
                break
            kept += placement.steps
            for card, choice in placement.steps:
                if not self.plans[card].kept:
                    self._to_keep[card.model.name] -= 1
                self.plans[card].kept.append((ask.job, choice))
        return kept
