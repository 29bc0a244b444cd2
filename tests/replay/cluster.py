"""A model of Nomad and of the plugins' timing, in which a policy orders the cards' changes.

It has what decides how long a job waits: a node's changes reach the servers 5 to 10 s after the
first of them, and a free device goes at once to the oldest job that it suits, in a random group.
A job that is turned away is held up until the servers hear, and then goes to the back of the queue.
An evicted allocation is stopped once the servers know that its devices are withdrawn, and a
service's one at a time. Its replacement is queued at once, and batch work starts afresh.
"""

import heapq
import itertools
import random
from collections import defaultdict
from dataclasses import replace

from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.planner.timers import USUAL_TIMERS
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.scheduling.kinds import fit_of
from nomad_gpu.core.allocations import Allocation, Newcomer
from nomad_gpu.core.on_demand.following import change_for, set_aside
from nomad_gpu.core.on_demand.kept_room import Rooms
from nomad_gpu.core.on_demand.messages import CardDevice, Orders
from nomad_gpu.workflows.migrate import LATE_PLACEMENTS
from replay.jobs import Job, Run
from replay.nodes import NO_ORDER, Node, grant_of, sized_type_of
from replay.rules import check_eviction, check_limit

# In seconds, as seen under real Nomad on simulated GPUs.
STARTING, PLANNING, CHANGING = 0.3, 0.5, 2.0
EXITING, HEALTHY = 5.0, 10.0  # Nomad's defaults for kill_timeout and min_healthy_time

_NO_ORDERS = Orders()
_SLICES = 7  # of every model that is replayed
_FOR_EVER = 30 * 86400


class Planner:
    """The real planner, as a policy."""

    def __init__(self):
        self._memory = PlannerMemory()

    def __call__(self, sites, demands, now, teams, running):
        planned = plan(sites, demands, self._memory, now, teams=teams, running=running)
        self._memory = planned.memory
        return planned.orders


class Replay:
    """One run. It fails if a device that is in use is removed, or one that is gone is given out.

    `nodes` is a number of nodes with H100s, or has each node's model. `settings` are theirs.
    """

    def __init__(self, policy, requests, seed, nodes, cards_each, teams=None, **settings):
        self.changes = self.turned_away = 0
        self.runs = []  # all but those that were turned away
        self._policy, self._requests, self._chance = policy, requests, random.Random(seed)
        kinds = ["h100"] * nodes if isinstance(nodes, int) else nodes
        self._nodes = [
            Node.idle(f"node-{n}", kind, cards_each, **settings) for n, kind in enumerate(kinds)
        ]
        self._teams, self._reminder = teams or {}, self._nodes[0].template.make_room_after
        self._events, self._numbers, self._now = [], itertools.count(), 0.0
        self._waiting = {}  # the jobs, as keys, from the one that was queued first
        self._held_back = defaultdict(list)  # by team, tasks that each wait for another to start
        self._is_pass_due = self._is_watching = False

    def run(self, tasks):
        """Each allocation's seconds from being queued to running."""
        for task in tasks:
            if task.arrives is None:
                self._held_back[task.team].append(task)
            else:
                self._at(task.arrives, self._arrive, task)
        while self._events:
            self._now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return [run.started_at + STARTING - run.waited_from for run in self.runs]

    def _at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._numbers), action, arguments))

    def _after(self, seconds, action, *arguments):
        self._at(self._now + seconds, action, *arguments)

    def _arrive(self, task):
        job = Job.of(task, self._requests, next(self._numbers))
        self._queue(job, [(n, task.runs, self._now) for n in range(job.ask.count)])

    def _queue(self, job, allocations):
        since = job.ask.since if job.queued else self._now
        job.queued += allocations
        job.ask = replace(job.ask, count=len(job.queued), since=since)
        self._waiting[job] = None
        self._schedule()
        if job.queued:
            self._after(self._reminder, self._remind, job)

    def _remind(self, job):
        """Has the planner look when a job is due room, and from time to time after that."""
        if job.queued:
            self._plan_soon()
            if not self._is_watching:
                self._watch()

    def _watch(self):
        self._is_watching = bool(self._waiting)
        if self._is_watching:
            oldest = next(iter(self._waiting))
            assert self._now < oldest.ask.since + _FOR_EVER, "a job was left waiting for ever"
            self._plan_soon()
            self._after(self._reminder, self._watch)

    def _schedule(self):
        free = [(n, p) for n in self._nodes for p in n.offered if p.uuid not in n.holders]
        for job in sorted(self._waiting, key=lambda job: -job.task.priority):
            (request,) = job.ask.group.requests
            while job.queued and (groups := _suiting(request, free)):
                node, pieces = self._chance.choice(groups)
                free = [each for each in free if each[1] not in pieces]
                self._place(job, node, pieces)
        self._plan_soon()

    def _place(self, job, node, pieces):
        present = [piece for card in node.cards for piece in card.devices]
        assert all(piece in present for piece in pieces), "it would fail to start"
        number, seconds, waited_from = job.queued.pop(0)
        job.ask = replace(job.ask, count=len(job.queued))
        if not job.queued:
            del self._waiting[job]
        spec, name = job.ask.job, f"{job.ask.job.id}.main[{number}]"
        grants = tuple(grant_of(node.model, piece) for piece in pieces)
        allocation = Allocation(
            f"{name} at {self._now}", *job.ask.key, name, spec.kind, grants, node=node.name
        )
        allocation = replace(allocation, created_at=self._now, exit_seconds=EXITING)
        slices = sum(min(node.model.kinds[p.kind].profile.slices, _SLICES) for p in pieces)
        run = Run(job, allocation, number, seconds, waited_from, slices / _SLICES)
        node.holders |= dict.fromkeys(run.uuids, run)
        node.site = None
        # Only where work was stopped for a job is a service turned away.
        kept = (room for card in node.cards for room in card.order.keep)
        rooms = Rooms().after([r for r in kept if allocation.is_batch or r.is_cleared], [], {}, 0)
        if rooms.turning_away(replace(allocation, newcomer=Newcomer(spec.priority, spec.index)), 0):
            self.turned_away += 1
            run.is_turned_away = True
            self._announce(node)
        else:
            self.runs.append(run)
            if self._held_back[spec.namespace]:
                self._after(0, self._arrive, self._held_back[spec.namespace].pop())
            check_limit(spec.namespace, self._teams, self._going_on())
            self._after(STARTING + seconds, self._end, node, run)
            for each in self._nodes if job.task.replicas else ():
                self._after(HEALTHY + STARTING, self._follow, each)
        self._follow(node)

    def _going_on(self):
        return (run for node in self._nodes for run in node.runs if not run.is_turned_away)

    def _end(self, node, run):
        if run.ended_at is not None:
            return
        run.ended_at = self._now
        _release(node, run)
        self._schedule()
        self._follow(node)
        self._after(USUAL_TIMERS.idle_for + 2 * PLANNING, self._plan_soon)

    def _plan_soon(self):
        if not self._is_pass_due:
            self._is_pass_due = True
            self._after(PLANNING, self._plan)

    def _plan(self):
        self._is_pass_due = False
        jobs = {run.job for node in self._nodes for run in node.holders.values()}
        running = Running(
            {job.ask.key[:2]: job.ask.job.terms for job in jobs},
            {job.ask.key: job.replacement for job in jobs if job.task.replicas},
        )
        sites, demands = [n.as_seen() for n in self._nodes], [job.ask for job in self._waiting]
        orders = self._policy(sites, demands, self._now, self._teams, running)
        for node in self._nodes:
            own = orders.get(node.name, _NO_ORDERS)
            earlier = [card.order for card in node.cards], node.evictions
            for card in node.cards:
                card.order = own.cards.get(card.uuid, NO_ORDER)
            node.evictions = own.evictions
            if ([card.order for card in node.cards], node.evictions) != earlier:
                self._follow(node)

    def _follow(self, node):
        """What the node's controller does."""
        leaving = {uuid for uuid, run in node.holders.items() if run.is_turned_away}
        leaving |= self._evict(node)
        wanted = set(leaving)
        for card in node.cards:
            order = card.order
            if card.is_changing:
                wanted |= {piece.uuid for piece in card.devices} & node.withdrawn.keys()
                continue
            if order is NO_ORDER:
                continue
            wanted |= set_aside(node.report_of(card), order)
            if not change_for(node.gpu, node.report_of(card), node.model, order):
                continue
            removed = [piece.uuid for piece in order.remove]
            wanted.update(removed)
            if self._are_gone(node, removed) and not any(uuid in node.holders for uuid in removed):
                card.is_changing = True
                self._after(CHANGING, self._change, node, card, order)
                self._announce(node)
        wanted -= node.holders.keys() - leaving
        if wanted != node.withdrawn.keys():
            node.withdrawn = {uuid: node.withdrawn.get(uuid) for uuid in wanted}
            self._announce(node)

    def _are_gone(self, node, uuids):
        """Whether no scheduler can place work on those devices any longer."""
        return all(at is not None and at <= self._now for at in map(node.withdrawn.get, uuids))

    def _evict(self, node):
        """Takes each eviction a step further. Returns the devices that are withdrawn for them."""
        ordered, withdrawn = {each.allocation: each for each in node.evictions}, set()
        for run in node.runs:
            eviction = ordered.get(run.allocation.id)
            if eviction or run.evicted_on:
                withdrawn.update(run.uuids)
            if not eviction or run.evicted_on or run.is_turned_away:
                continue
            waiting = next((job for job in self._waiting if job.ask.key == eviction.waiting), None)
            if waiting and self._are_gone(node, run.uuids) and self._keeps_pace(run):
                check_eviction(eviction, run, waiting, node.template, self._going_on(), self._now)
                run.evicted_on = eviction.grounds
                self._after(0, self._stop, node, run)
        return withdrawn

    def _keeps_pace(self, run):
        """Whether it is batch work, or no other allocation of its service is on the move."""
        own = [each for each in self._going_on() if each.job is run.job]
        is_moving = any(each.evicted_on or self._now < each.started_at + HEALTHY for each in own)
        return run.allocation.is_batch or not (is_moving or run.job.queued)

    def _stop(self, node, run):
        run.allocation, node.site = replace(run.allocation, wanted=False, moved=True), None
        done = 0.0 if run.allocation.is_batch else self._now - run.started_at
        self._after(EXITING, self._end, node, run)
        self._queue(run.job, [(run.number, max(run.seconds - done, 0.0), self._now)])

    def _change(self, node, card, order):
        assert not any(piece.uuid in node.holders for piece in order.remove), "it is in use"
        made = [
            CardDevice(
                p.kind, p.start, f"MIG-{next(self._numbers)}" if p.kind else card.uuid, p.naming
            )
            for p in order.make
        ]
        going = {piece.hardware for piece in order.remove}
        pieces = [piece for piece in card.devices if piece.hardware not in going] + made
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
        sent_back = [run for run in node.runs if run.is_turned_away]
        for run in sent_back:
            _release(node, run)
        for run in sent_back:
            self._queue(run.job, [(run.number, run.seconds, run.waited_from)])
        self._schedule()


def _release(node, run):
    for uuid in run.uuids:
        del node.holders[uuid]
    node.site = None


def _suiting(request, free):
    """For each kind of device on each node that could meet the request, the devices to take."""
    name, groups = str(request.sized or ""), defaultdict(list)
    for node, piece in free:
        if sized_type_of(piece) == name:
            fit = fit_of(request, node.model)
            if fit and fit.groups[piece.kind]:
                groups[node, piece.kind].append(piece)
    count = request.count
    return [(node, own[-count:]) for (node, _), own in groups.items() if len(own) >= count]
