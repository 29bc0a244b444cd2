"""A few on-demand nodes, their planner and a scheduler, in steps of ten seconds."""

from dataclasses import replace
from itertools import count

from nomad_gpu.cluster.planner.memory import PlannerMemory
from nomad_gpu.cluster.planner.planner import plan
from nomad_gpu.cluster.room.rules import Running
from nomad_gpu.cluster.scheduling.matching import free_ids, matching
from nomad_gpu.cluster.scheduling.node_draft import NodeDraft
from nomad_gpu.cluster.teams.cards import CardCounter
from nomad_gpu.core.allocations import Allocation, Grant, Newcomer
from nomad_gpu.core.offers.inventory import build_inventory
from nomad_gpu.core.offers.summary import summarize
from nomad_gpu.core.on_demand.following import set_aside
from nomad_gpu.core.on_demand.kept_room import Rooms
from nomad_gpu.core.usage.activity import holder_key
from support.planning import demand, sized
from support.sized_planning import Machine

STEP = 10.0


class SmallCluster:
    """Nodes follow their orders at once. Nomad gives a free device to the oldest job it suits."""

    def __init__(self, *cards, teams=None, **config):
        """Each of `cards` is a node's models of card, or its number of H100s."""
        models = [["h100"] * each if isinstance(each, int) else each for each in cards]
        self.machines = [Machine(*own, name=f"n{n}", **config) for n, own in enumerate(models)]
        self.teams, self.requests, self.idle = teams or {}, [], set()
        self.jobs, self.evicted, self.turned_away = {}, [], []
        self.now, self.memory, self.plan = 1000.0, PlannerMemory(), None
        self._numbers, self._only = count(1), None

    def submit(self, name, wants, queued=1, team="default", meta=None, **more):
        request = sized(wants) if isinstance(wants, str) else wants
        ask = demand(name, request, queued=queued, index=next(self._numbers), **more)
        job = replace(ask.job, namespace=team, meta=meta or {})
        self.jobs[name] = replace(ask, job=job, since=self.now + job.index / 1000)

    def start(self, name, wants, queued=1, on=None, **more):
        """Runs a job, on one node if that is given, and goes on until it has all its devices."""
        self.submit(name, wants, queued, **more)
        self._only = None if on is None else self.machines[on]
        self.step(2)
        self._only = None
        assert len(self.of(name)) == queued

    def finish(self, allocation):
        """Ends one allocation for good."""
        ask = self.jobs[allocation.job]
        self.jobs[allocation.job] = replace(ask, count=ask.count - 1)
        self._end(allocation)
        self.schedule()

    def end(self, name):
        self.jobs[name] = replace(self.jobs[name], count=0)
        for each in self.of(name):
            self._end(each)
        self.schedule()

    @property
    def allocations(self):
        return [each for machine in self.machines for each in machine.held.values()]

    def of(self, name):
        return [each for each in self.allocations if each.job == name]

    def held_by(self, team):
        counter = CardCounter(self.nodes())
        return round(sum(counter.held(a) for a in self.allocations if a.namespace == team), 6)

    def note(self, name):
        return next(note for note in self.plan.notes if note.job == name)

    @property
    def victims(self):
        return sorted(each.job for each, _ in self.evicted)

    def nodes(self):
        return [self._node(machine) for machine in self.machines]

    def step(self, times=1):
        for _ in range(times):
            self.now += STEP
            self.make_plan()
            for machine in self.machines:
                machine.follow(self.plan)
            self.schedule()
            for orders in self.plan.orders.values():
                for eviction in orders.evictions:
                    (victim,) = (a for a in self.allocations if a.id == eviction.allocation)
                    self.evicted.append((victim, eviction))
                    self._end(victim)
                    self.schedule()

    def make_plan(self):
        running = Running(
            {(a.namespace, a.job): self.jobs[a.job].job.terms for a in self.allocations},
            {a.key: replace(a, count=1) for a in self.jobs.values() if a.job.kind == "service"},
        )
        more = {"teams": self.teams, "running": running, "requests": self.requests}
        self.plan = plan(self.nodes(), self._waiting(), self.memory, self.now, **more)
        self.memory = self.plan.memory
        return self.plan

    def _node(self, machine):
        idle = {
            holder_key(each.id, grant.uuid): 1
            for each in machine.held.values()
            for grant in each.grants
            if each.job in self.idle
        }
        node, observed = machine.look(), replace(machine.observed, idle=idle)
        inventory = build_inventory(observed, machine.config, machine.intent)
        summary = summarize(observed, machine.intent, inventory, machine.config, [], 0.0)
        closed = "" if self._only in (None, machine) else "is ineligible"
        return replace(node, summary_text=summary, closed=closed)

    def _waiting(self):
        left = (replace(a, count=a.count - len(self.of(name))) for name, a in self.jobs.items())
        return [ask for ask in left if ask.count > 0]

    def _end(self, allocation):
        for machine in self.machines:
            machine.held.pop(allocation.id, None)

    def schedule(self):
        looks = {}
        for ask in sorted(self._waiting(), key=lambda ask: (-ask.job.priority, ask.since)):
            for _ in range(ask.count):
                if not any(self._place(ask, machine, looks) for machine in self.machines):
                    break

    def _place(self, ask, machine, looks):
        if self._only not in (None, machine):
            return False
        if ask.group.apart_from and any(a.node == machine.name for a in self.of(ask.job.id)):
            return False
        node = looks[machine.name] = looks.get(machine.name) or machine.look()
        if NodeDraft.of(node).refusal(ask, None):
            return False
        orders = (
            self.plan.orders[node.id].cards if self.plan and node.id in self.plan.orders else {}
        )
        cards = [(card, orders[card.uuid]) for card in node.report.cards if card.uuid in orders]
        aside = {uuid for card, order in cards for uuid in set_aside(card, order)}
        rooms = Rooms().after([room for _, order in cards for room in order.keep], [], {}, 0)
        (request,) = ask.group.requests
        for group in matching(node.device_groups, request):
            free = [each for each in free_ids(group, request) if each.uuid not in aside]
            if len(free) < request.count:
                continue
            grants = tuple(Grant(group.type, group.name, i.id) for i in free[: request.count])
            names = {each.name for each in self.of(ask.job.id)}
            name = next(n for at in count() if (n := f"{ask.job.id}[{at}]") not in names)
            new = Allocation(f"a{next(self._numbers)}", *ask.key, name, ask.job.kind, grants)
            new = replace(new, node=node.id, created_at=self.now)
            new = replace(new, amounts=ask.group.amounts, ports=ask.group.ports)
            if rooms.turning_away(
                replace(new, newcomer=Newcomer(ask.job.priority, ask.job.index)), 0
            ):
                self.turned_away.append(ask.job.id)
                continue
            machine.held[new.id] = new
            del looks[machine.name]
            return True
        return False
