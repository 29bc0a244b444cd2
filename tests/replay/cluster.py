"""A model of Nomad and of the plugins' timing, in which a policy orders the cards' changes.

It has what decides how long a job waits: a node's changes reach the servers 5 to 10 s after the
first of them, and a free device goes at once to the oldest job that it suits, in a random group.
A job that is turned away is held up until the servers hear, and then goes to the back of the queue.
"""

import heapq
import itertools
import random
from dataclasses import dataclass, field, replace

from support.planning import demand, gpu, holder, host, report

from nomad_gpu.cluster.devices import DeviceGroup, DeviceId
from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.planner.timers import USUAL_TIMERS
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.core.allocations import Newcomer
from nomad_gpu.core.on_demand.following import change_for, set_aside
from nomad_gpu.core.on_demand.kept_room import Rooms
from nomad_gpu.core.on_demand.messages import CardDevice, CardOrder, CardReport, NodeReport
from nomad_gpu.core.sharing.modes import ShareMode
from nomad_gpu.model import Device, Gpu
from nomad_gpu.workflows.migrate import LATE_PLACEMENTS

# In seconds, as seen under real Nomad on simulated GPUs.
STARTING, PLANNING, CHANGING = 0.3, 0.5, 2.0

_ONE = gpu("GPU-0", layout={})
TEMPLATE = report([_ONE])
(MODEL,) = TEMPLATE.models
_NO_ORDER = CardOrder()


def _type(piece):
    """The sized type of a device, if it has one."""
    return piece.naming.names[0].type if piece.naming.names else ""


def _id(piece):
    if not piece.naming.names:
        return piece.uuid
    return ShareMode().named_id(Device(Gpu(piece.uuid, 0, "")), piece.naming.names[0])


class Planner:
    """The real planner, as a policy."""

    def __init__(self):
        self._memory = PlannerMemory()

    def __call__(self, sites, demands, now):
        planned = plan(sites, demands, self._memory, now)
        self._memory = planned.memory
        return {uuid: o for each in planned.orders.values() for uuid, o in each.cards.items()}


@dataclass
class Card:
    uuid: str
    index: int
    devices: tuple
    order: CardOrder = _NO_ORDER
    is_changing: bool = False


@dataclass
class Node:
    name: str
    cards: list
    withdrawn: dict = field(default_factory=dict)  # by device: from when that is final, or None
    offered: list = field(default_factory=list)  # the pieces that the servers place work on
    holders: dict = field(default_factory=dict)  # by device
    turned_away: dict = field(default_factory=dict)  # the jobs among those, by device
    is_update_due: bool = False
    site: object = None  # as the planner sees it, until anything changes


class Replay:
    """One run. It fails if a device that is in use is removed, or one that is gone is given out."""

    def __init__(self, policy, requests, seed, nodes, cards_each):
        self.changes = self.turned_away = 0
        self._policy, self._requests, self._chance = policy, requests, random.Random(seed)
        fits = {size: fit_of(request, MODEL) for size, request in requests.items()}
        self._suits = {
            size: {(at, fit.name) for at, groups in enumerate(fit.groups) if groups}
            for size, fit in fits.items()
        }
        self._nodes = [self._new_node(f"node-{n}", cards_each) for n in range(nodes)]
        self._events, self._numbers, self._now = [], itertools.count(), 0.0
        self._waiting, self._waits, self._is_pass_due = {}, [], False

    @staticmethod
    def _new_node(name, count):
        uuids = [f"GPU-{name}-{index}" for index in range(count)]
        cards = [Card(uuid, index, (CardDevice(0, 0, uuid),)) for index, uuid in enumerate(uuids)]
        return Node(name, cards, offered=[card.devices[0] for card in cards])

    def run(self, tasks):
        """Each task's seconds from being submitted to running."""
        for task in tasks:
            self._at(task.arrives, self._arrive, task)
        while self._events:
            self._now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        assert not self._waiting, "a job was left waiting for ever"
        return self._waits

    def _at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._numbers), action, arguments))

    def _after(self, seconds, action, *arguments):
        self._at(self._now + seconds, action, *arguments)

    def _arrive(self, task):
        number = next(self._numbers)
        self._queue(task, demand(f"job-{number}", self._requests[task.size], index=number))

    def _queue(self, task, waiting):
        name = waiting.job.id
        self._waiting[name] = task, replace(waiting, since=self._now)
        self._schedule()
        if name in self._waiting:
            self._after(TEMPLATE.make_room_after, self._remind, name)

    def _remind(self, name):
        if name in self._waiting:
            self._plan_soon()
            self._after(TEMPLATE.make_room_after, self._remind, name)

    def _schedule(self):
        free = [(n, p) for n in self._nodes for p in n.offered if p.uuid not in n.holders]
        for name, (task, waiting) in list(self._waiting.items()):
            suits = self._suits[task.size]
            groups = {(n.name, p.kind): (n, p) for n, p in free if (p.kind, _type(p)) in suits}
            if groups:
                node, piece = self._chance.choice(list(groups.values()))
                assert any(piece in card.devices for card in node.cards), "it would fail to start"
                free = [each for each in free if each[1] is not piece]
                node.holders[piece.uuid] = holder(
                    _id(piece), "batch", _type(piece) or MODEL.kinds[piece.kind].type
                )
                node.site = None
                del self._waiting[name]
                rooms = Rooms().after(
                    [r for card in node.cards for r in card.order.keep], [], {}, 0
                )
                new = Newcomer(waiting.job.priority, waiting.job.index)
                if rooms.turning_away(replace(node.holders[piece.uuid], newcomer=new), 0):
                    self.turned_away += 1
                    node.turned_away[piece.uuid] = task, waiting
                    self._announce(node)
                else:
                    self._waits.append(self._now + STARTING - task.arrives)
                    self._after(STARTING + task.runs, self._end, node, piece.uuid)
                self._follow(node)
        self._plan_soon()

    def _end(self, node, uuid):
        del node.holders[uuid]
        node.site = None
        self._schedule()
        self._follow(node)
        self._after(USUAL_TIMERS.idle_for + 2 * PLANNING, self._plan_soon)

    def _plan_soon(self):
        if not self._is_pass_due:
            self._is_pass_due = True
            self._after(PLANNING, self._plan)

    def _plan(self):
        self._is_pass_due = False
        demands = [each for _, each in self._waiting.values()]
        orders = self._policy([self._site(node) for node in self._nodes], demands, self._now)
        for node in self._nodes:
            earlier = [card.order for card in node.cards]
            for card in node.cards:
                card.order = orders.get(card.uuid, _NO_ORDER)
            if [card.order for card in node.cards] != earlier:
                self._follow(node)

    def _site(self, node):
        if node.site is None:
            cards = tuple(self._report(node, card) for card in node.cards)
            pool = DeviceGroup(
                node.name, "", "", {}, tuple(DeviceId(_id(piece)) for piece in node.offered)
            )
            own = NodeReport(TEMPLATE.format, "", TEMPLATE.make_room_after, TEMPLATE.models, cards)
            node.site = host(node.name, node.holders.values(), [pool], report=own)
        return node.site

    @staticmethod
    def _report(node, card):
        withdrawn = tuple(piece.uuid for piece in card.devices if piece.uuid in node.withdrawn)
        return CardReport(card.uuid, card.index, 0, card.devices, withdrawn)

    def _follow(self, node):
        """What the node's controller does."""
        wanted = set(node.turned_away)
        for card in node.cards:
            order = card.order
            if card.is_changing:
                wanted |= {piece.uuid for piece in card.devices} & node.withdrawn.keys()
                continue
            if order is _NO_ORDER:
                continue
            wanted |= set_aside(self._report(node, card), order)
            if not change_for(_ONE, self._report(node, card), MODEL, order):
                continue
            leaving = [piece.uuid for piece in order.remove]
            wanted.update(leaving)
            finals = [node.withdrawn.get(uuid) for uuid in leaving]
            is_final = all(at is not None and at <= self._now for at in finals)
            if is_final and not any(uuid in node.holders for uuid in leaving):
                card.is_changing = True
                self._after(CHANGING, self._change, node, card, order)
                self._announce(node)
        wanted -= node.holders.keys() - node.turned_away.keys()
        if wanted != node.withdrawn.keys():
            node.withdrawn = {uuid: node.withdrawn.get(uuid) for uuid in wanted}
            self._announce(node)

    def _change(self, node, card, order):
        assert not any(piece.uuid in node.holders for piece in order.remove), "it is in use"
        made = [
            CardDevice(
                p.kind, p.start, f"MIG-{next(self._numbers)}" if p.kind else card.uuid, p.naming
            )
            for p in order.make
        ]
        pieces = [piece for piece in card.devices if piece not in order.remove] + made
        card.devices, card.is_changing = tuple(sorted(pieces, key=lambda p: p.start)), False
        self.changes += 1
        self._announce(node)
        self._follow(node)
        self._after(USUAL_TIMERS.idle_for + 2 * PLANNING, self._plan_soon)

    def _announce(self, node):
        node.site = None
        self._plan_soon()
        if not node.is_update_due:
            node.is_update_due = True
            self._after(self._chance.uniform(5, 10), self._update_servers, node)

    def _update_servers(self, node):
        node.is_update_due, node.site = False, None
        node.offered = [p for c in node.cards for p in c.devices if p.uuid not in node.withdrawn]
        final = self._now + LATE_PLACEMENTS
        node.withdrawn = {uuid: at or final for uuid, at in node.withdrawn.items()}
        self._at(final, self._follow, node)
        sent_back, node.turned_away = node.turned_away, {}
        for uuid in sent_back:
            del node.holders[uuid]
        for task, waiting in sent_back.values():
            self._queue(task, waiting)
        self._schedule()
