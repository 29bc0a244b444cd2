"""The planner: a pure function from the cluster and its waiting jobs to an order for each card.

Every pass plans afresh from the cards as they are, so it needs no answer to its earlier orders.
An order only asks, and a node checks it again before it acts.

1. Task groups are taken in order: by priority, then by their teams' shares, and then by age.
2. Each allocation within its team's limit claims a device that is there, or has one made where
   that costs least: on a model that it prefers, with little waste, sparing scarce models, and
   using the least room.
3. For one that finds no room, other work is preempted or moved, where its node's config allows.
   Failing that, once it has waited long, batch work is left to run out in one place, and what is
   idle there is lent to work that will not be in its way.
4. A new instance that a smaller job might take is offered once that job has its own.
5. A held device changes hands when it comes free, if its next taker is further back in the queue
   or needs less.
6. What has been idle for a while is given back.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nomad_gpu.cluster.job import Ask, Phase
from nomad_gpu.cluster.node import Card, Node
from nomad_gpu.cluster.planner.card_plans import CardPlan
from nomad_gpu.cluster.planner.evicting import Evictor
from nomad_gpu.cluster.planner.hand_over import hand_over
from nomad_gpu.cluster.planner.keeping import RoomKeeper
from nomad_gpu.cluster.planner.lending import Lender
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.order import in_queue_order, take_turns
from nomad_gpu.cluster.planner.oversize import keep_from_smaller
from nomad_gpu.cluster.planner.placing import Placer
from nomad_gpu.cluster.planner.serving import Serving
from nomad_gpu.cluster.planner.staging import withhold_larger, withhold_parts, withhold_vacated
from nomad_gpu.cluster.planner.tidying import idle_devices, order_for
from nomad_gpu.cluster.planner.timers import USUAL_TIMERS, PlannerTimers
from nomad_gpu.cluster.planner.updates import with_replaced
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.room.verdicts import Holders
from nomad_gpu.cluster.scheduling.draft import Draft
from nomad_gpu.cluster.teams.ledger import Ledger
from nomad_gpu.cluster.teams.settings import Team
from nomad_gpu.core.on_demand.messages import (
    FORMAT,
    CardOrder,
    Note,
    Orders,
    RoomRequest,
    Standing,
)

_NO_ORDER, _NO_PLAN, _NOTHING_KNOWN = CardOrder(), CardPlan(), Running()
_UNRESPONSIVE = "is on a node that does not follow orders; run `nomad-gpu doctor` there"


@dataclass(frozen=True)
class Plan:
    """The result of a pass."""

    orders: dict[str, Orders] = field(default_factory=dict)  # by node id, for those that have any
    notes: list[Note] = field(default_factory=list)  # for the groups that wait, in their order
    memory: PlannerMemory = field(default_factory=PlannerMemory)

    @property
    def teams(self) -> list[Standing]:
        return list(self.memory.teams.standings.values())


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
    waits = {ask.key: memory.wait_of(ask) for ask in asks}
    asks = [replace(ask, since=waits[ask.key].since) for ask in with_replaced(asks, nodes)]
    ledger = Ledger(draft, asks, teams, memory.teams, now)
    holders = Holders(nodes, running, ledger.counter, now)
    evictor = Evictor(draft, holders, ledger, requests, memory.evictions, now, timers)
    plans: dict[Card, CardPlan] = defaultdict(CardPlan)
    keeper = RoomKeeper(draft, plans, asks, ledger.load, memory.patience)
    lender = Lender(draft, asks, running, memory.loans, now)
    placer = Placer(draft, ledger, lender)
    queue = Serving(draft, plans, ledger, placer, evictor, keeper, lender, waits, now, timers)

    take_turns(asks, ledger.load, queue.serve, _starting(nodes, asks, now - timers.served_within))
    keeper.release_handed_on()
    lender.note(plans)
    withhold_larger(queue.served, plans, timers)
    withhold_parts(queue.incomplete, draft, plans)
    evictions_memory = evictor.memory(asks)
    withhold_vacated(evictions_memory.vacated, draft.shapes, plans)
    keep_from_smaller(queue.overdue, draft.shapes, plans, now)
    hand_over(queue.roomless, placer.held_back, draft, ledger, plans, now)
    teams_memory = ledger.finish(timers.reports_within)

    idle_since, expired = idle_devices(draft, memory.idle_since, now, timers)
    evictions, cards = evictor.orders(), dict[str, dict[str, CardOrder]]()
    for card, shape in draft.shapes.items():
        order = order_for(card, shape, plans.get(card, _NO_PLAN), expired, queue.last_served)
        if order != _NO_ORDER:
            cards.setdefault(card.node.id, {})[card.gpu.uuid] = order
    orders = {
        n.id: Orders(FORMAT, n.report.edition, cards.get(n.id, {}), tuple(evictions.get(n.id, ())))
        for n in nodes
        if n.report and (n.id in cards or n.id in evictions)
    }
    memory = replace(
        memory,
        waits=waits,
        idle_since=idle_since,
        kept={card.gpu.uuid: shape.kept for card, shape in draft.shapes.items() if shape.kept},
        patience=keeper.patience(queue.roomless, now, timers.holder_ends_within),
        loans=lender.loans,
        teams=teams_memory,
        evictions=evictions_memory,
    )
    in_order = in_queue_order(asks, ledger.standings, ledger.counter.wanted)
    notes = [queue.notes[ask.key] for ask in in_order if ask.phase is not Phase.MOVING]
    return Plan(orders, notes, memory.after_orders(nodes, orders, now, timers))


def _starting(nodes: Sequence[Node], asks: Sequence[Ask], since: float) -> set[tuple[str, str]]:
    """The jobs that are all or nothing, and of which Nomad has lately placed a part."""
    jobs = {ask.key[:2] for ask in asks if ask.is_all_or_nothing}
    parts = (each for node in (nodes if jobs else ()) for each in node.allocations)
    return jobs & {a.group_key[:2] for a in parts if a.stoppable and a.created_at >= since}
