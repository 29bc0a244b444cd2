"""The planner: a pure function from the cluster and its waiting jobs to an order for each card.

Every pass plans afresh from the cards as they are, so it needs no answer to its earlier orders.
It can only rearrange what is idle, and a node checks that again before it acts.

1. Task groups are taken by priority, and then by age.
2. Each allocation claims a device that is there, or has one made where that costs least room.
3. For one that finds no room and has waited long, batch work is left to run out in one place.
4. A new instance that a smaller job might take is offered once that job has its own.
5. While the queue is long, large instances are kept from the jobs that need less.
6. What has been idle for a while is given back.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.cluster.planner import wording
from nomad_gpu.cluster.planner.memory import Memory, WaitRecord
from nomad_gpu.cluster.planner.oversize import keep_from_smaller
from nomad_gpu.cluster.planner.sites import NodeDraft, Site
from nomad_gpu.cluster.planner.staging import Served, withhold_larger
from nomad_gpu.cluster.planner.tidying import idle_devices, order_for
from nomad_gpu.cluster.scheduling.kinds import Demand
from nomad_gpu.cluster.scheduling.packing import Packer, Search, Step
from nomad_gpu.cluster.scheduling.shapes import Aim
from nomad_gpu.core.on_demand.messages import FORMAT, CardModel, CardOrder, Note, Orders, State

_CARDS_FOR_EACH_KEPT = 4  # of one make; small jobs go on in the other three
_NO_ORDER = CardOrder()


@dataclass(frozen=True)
class Plan:
    """The result of a pass."""

    orders: dict[str, Orders] = field(default_factory=dict)  # by node id, for those that have any
    notes: list[Note] = field(default_factory=list)  # in the order of the queue
    memory: Memory = field(default_factory=Memory)


def plan(
    sites: Sequence[Site],
    demands: Sequence[Demand],
    memory: Memory,
    now: float,
    timers: PlannerTimers = USUAL_TIMERS,
) -> Plan:
    """`now` is by the clock that has dated the demands."""
    nodes = [NodeDraft(site, memory.kept) for site in sites]
    for site, node in zip(sites, nodes, strict=True):
        for card in node.cards if memory.is_unresponsive(site, now) else ():
            card.obstacle = "is on a node that does not follow orders; run `nomad-gpu doctor` there"
    queue = _Queue(nodes, now)
    waits = {demand.key: memory.wait_of(demand) for demand in demands}
    notes = []
    for demand in sorted(demands, key=lambda d: (-d.priority, waits[d.key].since, d.key)):
        note, waits[demand.key] = queue.serve(demand, waits[demand.key])
        notes.append(note)
    cards = queue.packer.cards
    withhold_larger(queue.served, timers)
    keep_from_smaller(queue.overdue, cards)

    idle_since = {p: memory.idle_since.get(p, now) for card in cards for p in idle_devices(card)}
    by_node: dict[str, Orders] = {}
    for card in cards:
        if (order := order_for(card, idle_since, queue.last_served, now, timers)) != _NO_ORDER:
            blank = Orders(FORMAT, card.node.report.edition, {})
            by_node.setdefault(card.node.host.id, blank).cards[card.report.uuid] = order
    kept = {card.report.uuid: card.shape.kept for card in cards if card.shape.kept}
    memory = replace(memory, waits=waits, idle_since=idle_since, kept=kept)
    return Plan(by_node, notes, memory.after_orders(sites, by_node, now))


class _Queue:
    """Serves the waiting task groups, one after another."""

    def __init__(self, nodes: Sequence[NodeDraft], now: float, timers: PlannerTimers) -> None:
        self.packer = Packer(nodes)
        self.served: list[Served] = []
        self.overdue: list[Search] = []  # of the groups that have long found no room
        # For each form of a model, the job that is furthest back of those that are getting one.
        self.last_served: dict[tuple[CardModel, int], Demand] = {}
        self._reasons = wording.Reasons(nodes)
        self._now, self._timers = now, timers
        cards = Counter(card.model.name for card in self.packer.cards)
        self._to_keep = {name: max(1, n // _CARDS_FOR_EACH_KEPT) for name, n in cards.items()}
        self._soonest_room = min((node.report.make_room_after for node in nodes), default=0.0)

    def serve(self, demand: Demand, wait: WaitRecord) -> tuple[Note, WaitRecord]:
        def note(state: State, text: str, served: int = 0, fix: str = "") -> Note:
            return Note(*demand.key, demand.queued, wait.since, state, text, served, fix)

        if self._now < wait.ignored_until:
            return note(State.BACKED_OFF, wording.backed_off(wait)), wait
        waited = self._now - wait.since
        search = self.packer.search(demand, Aim.SERVE, waited)
        served: list[list[Step]] = []
        while len(served) < demand.queued and (steps := self.packer.book(search)):
            served.append(steps)
            for card, choice in steps:
                if choice.cost.step:
                    card.made_for[demand.name] = None
                if wait.had_room_kept:
                    card.ready.append((demand, choice))
                self._note_served((card.model, choice.kind), demand)
        is_offered = any(all(map(_is_on_offer, steps)) for steps in served)
        could_start = bool(served) and demand.queued > demand.retries
        wait = wait.after_pass(could_start, could_start and is_offered, self._now)
        if self._now < wait.ignored_until and not served:
            return note(State.BACKED_OFF, wording.backed_off(wait)), wait
        kept = self._keep_room(demand, demand.queued - len(served), waited)
        if len(served) < demand.queued and waited >= self._soonest_room:
            self.overdue.append(search)
        if kept and self._now >= wait.ignored_until:
            wait = replace(wait, had_room_kept=True)
        if served:
            seconds = 0.0 if wait.served_at is None else self._now - wait.served_at
            self.served.append(Served(search, [s for steps in served for s in steps], seconds))
            return note(State.MAKING, wording.served(demand, served), len(served)), wait
        if kept:
            return note(State.KEEPING_ROOM, wording.keeping_room(kept)), wait
        state, problem = self._reasons.why_not(search)
        return note(state, problem.cause, fix=problem.fix), wait

    def _note_served(self, kind: tuple[CardModel, int], demand: Demand) -> None:
        both = self.last_served.get(kind, demand), demand
        self.last_served[kind] = max(both, key=lambda each: (-each.priority, each.job_index))

    def _keep_room(self, demand: Demand, allocations: int, waited: float) -> list[Step]:
        requests, kept = demand.group.requests, []
        is_single = len(requests) == 1 and requests[0].count == 1
        search = self.packer.search(demand, Aim.KEEP_ONE if is_single else Aim.KEEP_MANY, waited)
        for _ in range(allocations if waited >= self._soonest_room else 0):
            search.barred = {name for name, left in self._to_keep.items() if left <= 0}
            if len(search.barred) == len(self._to_keep) or not (steps := self.packer.book(search)):
                break
            kept += steps
            for card, choice in steps:
                card.kept.append((demand, choice))
                if not card.room_for:
                    card.room_for = demand.name
                    self._to_keep[card.model.name] -= 1
        return kept


def _is_on_offer(step: Step) -> bool:
    """Whether the servers already have the device."""
    card, choice = step
    devices = card.devices_in(choice.region)
    return not choice.cost.step and all(device.uuid in card.node.offered for device in devices)
